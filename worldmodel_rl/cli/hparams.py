"""List the named sets, or print the settings of one by group, with values, units and descriptions.

worldmodel-rl hparams
worldmodel-rl hparams rlmb_pixels --loop_hparams=seed=3
"""

from collections.abc import Collection
from typing import Any

from absl import flags

from worldmodel_rl.cli import common
from worldmodel_rl.config.hparam_sets import get_named_sets, get_set_description, load_set
from worldmodel_rl.config.hparams import SETTINGS, HParams
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.config.setting import Group, Setting
from worldmodel_rl.config.specs import Spec
from worldmodel_rl.core.errors import make_unknown_name_error
from worldmodel_rl.core.tf_import import import_tensorflow

MAX_ARGUMENTS = 1


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    flags.DEFINE_string("loop_hparams_set", None, "Named set or TOML file to print.", flag_values=flag_values)
    common.define_overrides_flag(flag_values, "loop_hparams")


def run_command(flag_values: flags.FlagValues, hparams_set: str | None = None) -> None:
    """Prints `hparams_set` with the overrides in `flag_values`, or lists the sets if there are neither."""
    hparams_set = hparams_set or flag_values.loop_hparams_set
    overrides = parse_overrides(flag_values.loop_hparams)
    if not hparams_set and not overrides:
        for name in get_named_sets():
            print(f"{name:31}{get_set_description(name)}")
        print("\nworldmodel-rl hparams SET prints the settings of a set.")
        return
    vector_hparams = load_set(hparams_set, overrides, images=False)
    image_hparams = load_set(hparams_set, overrides, images=True)
    registry_choices = _load_registry_choices()
    for name, choices in registry_choices.items():
        if (value := SETTINGS[name].get_value(vector_hparams)) not in choices:
            raise make_unknown_name_error(name, value, choices)
    sections = []
    for group in Group:
        entries = [
            _format_setting(
                setting, vector_hparams, image_hparams, registry_choices.get(name, setting.choices)
            )
            for name, setting in SETTINGS.items()
            if setting.group is group
        ]
        sections.append("\n".join([f"# {group.value}", *entries]))
    print("\n\n".join(sections))


def _load_registry_choices() -> dict[str, Collection[str]]:
    """Returns the valid values of the settings that select a registry entry. This imports TensorFlow."""
    import_tensorflow()
    from worldmodel_rl.learners.registry import LEARNERS
    from worldmodel_rl.models.registry import MODEL_FAMILIES

    return {"base_algo": LEARNERS, "generative_model": MODEL_FAMILIES}


def _format_setting(
    setting: Setting, vector_hparams: HParams, image_hparams: HParams, choices: Collection[str]
) -> str:
    """Returns two lines: the value and unit of `setting`, and its description and `choices`."""
    vector_value = setting.get_value(vector_hparams)
    image_value = setting.get_value(image_hparams)
    line = f"{setting.name} = {_format_value((vector_value or '') if setting.type is Spec else vector_value)}"
    if image_value != vector_value:
        line += f", or {_format_value(image_value)} for images"
    if setting.unit:
        line += f"  [{setting.unit}]"
    return f"{line}\n    {setting.description}" + (f" One of: {', '.join(choices)}." if choices else "")


def _format_value(value: Any) -> str:
    """Formats `value` in the syntax of a command-line override."""
    if isinstance(value, tuple):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "auto" if value is None else str(value) or '""'
