"""Compares two run specs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from worldmodel_rl.config import specs
from worldmodel_rl.config.confidential import redact_setting
from worldmodel_rl.config.hparams import RESUME_MUTABLE_SETTINGS
from worldmodel_rl.runs.run_spec import SPACE_FIELDS, RunSpec


class Difference(NamedTuple):
    """The name of a setting or of a `RunSpec` field, with its stored and its requested value."""

    name: str
    old: Any
    new: Any


def find_differences(stored: RunSpec, requested: RunSpec) -> list[Difference]:
    """Returns the differences in the settings, the spaces and the checksum of the logged data.

    Settings that may change when a run is resumed are not compared.
    """
    old_values = _get_compared_values(stored)
    return [
        Difference(name, old_values[name], new)
        for name, new in _get_compared_values(requested).items()
        if old_values[name] != new and name not in RESUME_MUTABLE_SETTINGS
    ]


def format_differences(differences: Iterable[Difference]) -> str:
    """Formats `differences` for an error message."""
    return "; ".join(map(_format_difference, differences))


def _format_difference(difference: Difference) -> str:
    old = redact_setting(difference.name, difference.old)
    new = redact_setting(difference.name, difference.new)
    if old == new:
        return f"{difference.name} has other keyword values than the stored ones"
    return f"{difference.name} was {old!r} and is now {new!r}"


def _get_compared_values(run_spec: RunSpec) -> dict[str, Any]:
    fields = {name: getattr(run_spec, name) for name in (*SPACE_FIELDS, "logged_digest", "image_encodings")}
    # "auto" and false give the same spaces and networks, and format 1 stored false for "auto".
    fields["action_masks"] = bool(run_spec.hparams.action_masks)
    return specs.to_json(run_spec.hparams.values()) | fields
