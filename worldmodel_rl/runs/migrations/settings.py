"""Values for settings that did not exist when a run was stored. This module does not import TensorFlow."""

from collections.abc import Mapping
from typing import Any

# One line for each setting added after format 1: its flat name, and the JSON value that reproduces the
# behavior from before the setting existed. That is often not the setting's default. Changing a default needs
# no line, because a run stores the value of every setting that exists.
LEGACY_SETTING_VALUES: dict[str, Any] = {
    "baseline_policy": None,
    "constraints": None,
    "env_kwargs": None,
    "eval_budget_share": 0.0,
    "eval_deployed_temp": 0.0,
    "exogenous": None,
    "max_action_deviation": None,
    "model_history_length": 0,
    "model_holdout_block_length": 1,
    "model_max_dense_skip_width": 0,
    "reward_function": None,
    "screen_readings": False,
    "start_from_baseline": False,
}


def fill_missing_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored `settings`, by flat name, with the legacy value of each setting that they lack."""
    return {**settings} | get_missing_settings(settings)


def get_missing_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the legacy value of each setting that the stored `settings` lack."""
    return {name: value for name, value in LEGACY_SETTING_VALUES.items() if name not in settings}
