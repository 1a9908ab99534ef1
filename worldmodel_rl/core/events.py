"""Typed events that an env, a wrapper or a policy emits, and their reduction to per-epoch metrics."""

import dataclasses
import statistics
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from worldmodel_rl.core.errors import UserError, make_unknown_name_error

type Reducer = Callable[[list[Any]], Any]
Value = bool | int | float | str

_INFO_KEY = "events"
_ACCEPTED_DTYPE_KINDS = {bool: "b", int: "biu", float: "biuf", str: "U"}


@dataclasses.dataclass(frozen=True)
class Statistic:
    """Defines one per-epoch metric of an event as reductions over steps, episodes and the epoch.

    Each reducer takes a list of values. A reducer of None passes the values on unchanged.

    Args:
        field: The name of the event's field to reduce. If None, each event has the value 1.
        step: Reduces the values of one step.
        episode: Reduces the values of a completed episode. With `sum` or `len`, an episode without the event
            contributes 0.
        epoch: Reduces the values of an epoch to one number.
    """

    field: str | None = None
    step: Reducer | None = None
    episode: Reducer | None = sum
    epoch: Reducer = statistics.fmean


@typing.dataclass_transform(frozen_default=True)
class Event:
    """Base class of events. A subclass is a frozen dataclass with fields of type bool, int, float or str.

    Attributes:
        statistics: The metrics of the event by name. The default is the count per episode and the mean of
            each numeric field.

    Raises:
        UserError: When a subclass is defined with an unsupported field type, or with a statistic of an
            unknown field.
    """

    statistics: ClassVar[Mapping[str, Statistic]]
    _field_types: ClassVar[dict[str, type]]

    def __init_subclass__(cls) -> None:
        event_class: Any = dataclasses.dataclass(frozen=True)(cls)
        type_hints = typing.get_type_hints(cls)
        cls._field_types = {field.name: type_hints[field.name] for field in dataclasses.fields(event_class)}
        means = {}
        for name, field_type in cls._field_types.items():
            if field_type not in _ACCEPTED_DTYPE_KINDS:
                raise UserError(
                    f"{cls.__name__}.{name} must have type bool, int, float or str, got {field_type!r}."
                )
            if field_type is not str:
                means[name] = Statistic(name, episode=None)
        if "statistics" not in vars(cls):
            cls.statistics = {"per_episode": Statistic(), **means}
        for statistic in cls.statistics.values():
            if statistic.field not in (None, *cls._field_types):
                category = f"field of {cls.__name__}"
                raise make_unknown_name_error(category, str(statistic.field), cls._field_types)

    def raised_in(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Attaches this event to the info of a step or a reset.

        Args:
            info: The info dict, which is not modified.

        Returns:
            A copy of `info` with this event appended to its events.
        """
        return with_events(info, [*info.get(_INFO_KEY, ()), self])

    def values(self) -> dict[str, Value]:
        """Converts each field to its declared type.

        Returns:
            The values by field name.

        Raises:
            UserError: If a field is not a scalar of its declared type.
        """
        values = {}
        for name, field_type in self._field_types.items():
            value = getattr(self, name)
            array = np.asarray(value)
            if array.size != 1 or array.dtype.kind not in _ACCEPTED_DTYPE_KINDS[field_type]:
                raise UserError(
                    f"{type(self).__name__}.{name} must be a scalar {field_type.__name__}, got {value!r}."
                )
            values[name] = field_type(array.item())
        return values


def get_events(info: Mapping[str, Any]) -> list[Event]:
    """Returns the events in `info`, ignoring other data that an env stores under the same key."""
    entries = info.get(_INFO_KEY)
    if not isinstance(entries, list | tuple):
        return []
    return [entry for entry in entries if isinstance(entry, Event)]


def with_events(info: Mapping[str, Any], events: list[Event]) -> dict[str, Any]:
    """Returns a copy of `info` whose events are replaced by `events`."""
    return {**info, _INFO_KEY: events}
