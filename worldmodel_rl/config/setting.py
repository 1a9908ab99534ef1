"""Declaration of settings as dataclass fields, and parsing and validation of their values."""

import dataclasses
import enum
import math
import types
import typing
from collections.abc import Iterator
from typing import Any

from worldmodel_rl.config import specs
from worldmodel_rl.core.errors import UserError, make_unknown_name_error


class Group(enum.Enum):
    """The groups of settings in display order. Each value is the group's title."""

    RUN = "Run"
    RUNTIME = "Checkpoints, devices and profiling"
    ENV = "Real env"
    PREPROCESSING = "Frame and reward preprocessing"
    EXPLORATION = "Exploration"
    MODEL = "World model"
    SIMULATION = "Simulated rollouts"
    POLICY = "Policy network"
    PPO = "PPO in the simulator"
    REAL_PPO = "PPO in the real env"
    A2C = "A2C"
    DQN = "DQN"
    ES = "Evolution strategies"
    AUXILIARY = "Auxiliary losses"
    PLANNER = "Planner"
    EVALUATION = "Evaluation"
    MODEL_EVALUATION = "World model evaluation"
    COMPONENTS = "Custom components"


def define_setting(
    default: Any,
    description: str,
    unit: str = "",
    minimum: float = 0,
    maximum: float = 1e6,
    choices: tuple[str, ...] = (),
    *,
    group: Group | None = None,
    mutable_on_resume: bool = False,
    overridable_on_eval: bool = False,
    defines_architecture: bool = False,
) -> Any:
    """Returns a dataclass field with the value `default`. `Setting` describes the other parameters.

    The fields of a nested dataclass omit `group`, which `define_group` supplies. A setting that is
    `mutable_on_resume` is always `overridable_on_eval`.
    """
    metadata = {
        "description": description,
        "unit": unit,
        "minimum": minimum,
        "maximum": maximum,
        "choices": choices,
        "group": group,
        "mutable_on_resume": mutable_on_resume,
        "overridable_on_eval": overridable_on_eval or mutable_on_resume,
        "defines_architecture": defines_architecture,
    }
    return dataclasses.field(default=default, metadata=metadata)


def define_group(settings_class: type, group: Group) -> Any:
    """Returns a field for the nested dataclass `settings_class`, whose settings belong to `group`."""
    return dataclasses.field(default=settings_class(), metadata={"group": group})


@dataclasses.dataclass(frozen=True)
class Setting:
    """The declaration of one setting.

    Attributes:
        prefix: The `HParams` field of the nested dataclass that holds the setting, or "" at the top level.
        field: The name of the setting's dataclass field.
        type: The type annotation of that field.
        description: The text that the `hparams` command prints.
        unit: The unit of the value, or "".
        minimum: The inclusive lower bound of a numeric value.
        maximum: The inclusive upper bound of a numeric value.
        choices: The valid values of a string. If empty, any string is accepted.
        group: The group that the setting belongs to.
        mutable_on_resume: Whether a resumed run may use another value, because it does not affect learning.
        overridable_on_eval: Whether the value may be overridden when a finished run is evaluated or deployed.
        defines_architecture: Whether the value determines the world model's architecture, inputs or outputs,
            so that a pretrained model can be reused only with the same value.
    """

    prefix: str
    field: str
    type: Any
    description: str
    unit: str
    minimum: float
    maximum: float
    choices: tuple[str, ...]
    group: Group
    mutable_on_resume: bool
    overridable_on_eval: bool
    defines_architecture: bool

    @property
    def name(self) -> str:
        """The flat name, such as `ppo_gae_gamma`."""
        return f"{self.prefix}_{self.field}" if self.prefix else self.field

    def get_value(self, hparams: Any) -> Any:
        """Returns the value of this setting in `hparams`."""
        return getattr(getattr(hparams, self.prefix) if self.prefix else hparams, self.field)

    def replace_value[Settings: Any](self, hparams: Settings, value: Any) -> Settings:
        """Returns a copy of `hparams` in which this setting is `value`, parsed and validated."""
        changes = {self.field: self._parse_value(value, self.type)}
        if self.prefix:
            changes = {self.prefix: dataclasses.replace(getattr(hparams, self.prefix), **changes)}
        return dataclasses.replace(hparams, **changes)

    def _parse_value(self, value: Any, value_type: Any) -> Any:
        """Converts `value`, a Python or TOML value or a command-line string, to `value_type`."""
        if value_type is specs.Spec:
            return specs.load_spec(self.name, value)
        if isinstance(value_type, types.UnionType):
            is_auto = value is None or str(value).lower() == "auto"
            return None if is_auto else self._parse_value(value, typing.get_args(value_type)[0])
        if typing.get_origin(value_type) is tuple:
            items = value if isinstance(value, list | tuple) else [value]
            if not items:
                raise self._make_value_error(value, "a non-empty list")
            return tuple(self._parse_value(item, typing.get_args(value_type)[0]) for item in items)
        if value_type is bool:
            if (text := str(value).lower()) not in ("true", "false", "1", "0"):
                raise self._make_value_error(value, "true or false")
            return text in ("true", "1")
        if value_type is str:
            if not isinstance(value, str):
                raise self._make_value_error(value, "a string")
            if self.choices and value not in self.choices:
                raise make_unknown_name_error(self.name, value, self.choices)
            return value
        return self._parse_number(value, is_integer=value_type is int)

    def _parse_number(self, value: Any, *, is_integer: bool) -> float:
        text = str(value)
        try:
            number = int(text) if text.isdecimal() else float(text)
        except ValueError:
            number = math.nan
        if not self.minimum <= number <= self.maximum or (is_integer and number != int(number)):
            type_name = "an integer" if is_integer else "a number"
            expected = f"{type_name} from {int(self.minimum):,} to {int(self.maximum):,}"
            raise self._make_value_error(value, expected)
        return int(number) if is_integer else float(number)

    def _make_value_error(self, value: Any, expected: str) -> UserError:
        return UserError(f"The setting {self.name} must be {expected}, got {value!r}.")


def iterate_settings(settings_class: Any, prefix: str = "", group: Group | None = None) -> Iterator[Setting]:
    """Yields the settings of `settings_class` and of its nested dataclasses, in declaration order.

    `prefix` and `group` are those of the field that holds `settings_class`, if it is nested.
    """
    for field in dataclasses.fields(settings_class):
        metadata = {**field.metadata, "group": field.metadata["group"] or group}
        if metadata["group"] is None:
            raise TypeError(f"{settings_class.__name__}.{field.name} does not declare a group.")
        if dataclasses.is_dataclass(field.type):
            yield from iterate_settings(field.type, field.name, metadata["group"])
        else:
            yield Setting(prefix, field.name, field.type, **metadata)
