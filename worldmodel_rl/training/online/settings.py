"""Resolves the settings of an online run, and rejects those that need control over the env."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium

from worldmodel_rl.config.hparam_sets import SetSource, load_set
from worldmodel_rl.config.hparams import HParams, get_setting_names
from worldmodel_rl.config.setting import Group
from worldmodel_rl.core import multi_agent, spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.dataset import Dataset
from worldmodel_rl.runs.differences import find_differences, format_differences
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.env_factory import NO_ENV_OVERRIDES
from worldmodel_rl.runs.resolve import resolve_new_run
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.schedule import compute_epoch_end_steps
from worldmodel_rl.training.online.schedule import MIN_EPOCH_STEPS, replace_epoch_end_steps

_BUDGET_SETTINGS = ("num_real_env_frames", "epochs")
_UNSUPPORTED_SETTINGS = {
    "it has no budget, and trains until it is closed": (*_BUDGET_SETTINGS, "patience"),
    "it trains the policy only in the world model": ("model_free", "learn_from_real_steps"),
    "it takes no real steps for evaluation": ("eval_batch_size", "eval_every_epochs", "test_every_episodes"),
    "the caller creates, resets and steps the env": (
        *NO_ENV_OVERRIDES,
        "action_repeat",
        "actor_queue_size",
        "callbacks",
        "check_bounds",
        "env_kwargs",
        "env_timeout",
        "max_num_noops",
        "num_actors",
        "real_batch_size",
        "real_env_processes",
        "reset_options",
        "rl_env_max_episode_steps",
        "skipped_steps",
        "sticky_actions",
        "test_reset_options",
        "wrappers",
    ),
}
# Values other than the defaults that describe what an online run does.
_IMPLEMENTED_VALUES = {"eval_batch_size": 0, "real_batch_size": 1, "check_bounds": False, "env_timeout": 0}
# Most sets specify these, so only an override of one is an error.
_IGNORED_SET_SETTINGS = (*NO_ENV_OVERRIDES, *_BUDGET_SETTINGS, "eval_batch_size", "real_batch_size")


class OnlineRun(NamedTuple):
    """The inputs of the training subprocess."""

    directory: str
    run_spec: RunSpec
    half_progress_steps: int  # The real steps after which each schedule is halfway: the set's budget.


class _SpacesOnlyEnv(gymnasium.Env[Any, Any]):
    """Supplies the spaces from which a run is resolved. It is never reset or stepped."""

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self.observation_space = observation_space
        self.action_space = action_space


def resolve_online_run(
    directory: RunDirectory,
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    hparams_set: SetSource,
    overrides: Mapping[str, Any],
    dataset: Dataset | None,
) -> OnlineRun:
    """Returns a new run, or the run in `directory` with the components in `overrides`.

    Raises:
        UserError: If a space or a setting is invalid or unsupported, or differs from the stored run's.
    """
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if not isinstance(space, gymnasium.Space):
            raise UserError(f"{name} must be a Gymnasium space, got {type(space).__name__}.")
    if multi_agent.is_multi_agent(observation_space):
        raise UserError("OnlineLearner does not support the spaces of a PettingZoo env.")
    hparams = load_set(hparams_set, overrides, images=spaces.is_image(observation_space))
    _reject_unsupported_settings(hparams, overrides)
    run_spec, env = resolve_new_run(
        hparams_set,
        {
            **directory.read_legacy_settings(),
            **overrides,
            "num_real_env_frames": MIN_EPOCH_STEPS,
            "real_batch_size": 1,
        },
        lambda: _SpacesOnlyEnv(observation_space, action_space),
        dataset,
        allow_ignored_settings=directory.has_run,
    )
    assert env
    env.close()
    if directory.has_run:
        run_spec = _merge_with_stored_run(directory, run_spec, has_dataset=dataset is not None)
    else:
        logged_steps = run_spec.logged_steps
        end_steps = [steps for steps in compute_epoch_end_steps(run_spec) if steps <= logged_steps]
        run_spec = replace_epoch_end_steps(run_spec, [*end_steps, logged_steps + MIN_EPOCH_STEPS])
    return OnlineRun(str(directory.path), run_spec, max(MIN_EPOCH_STEPS, hparams.num_real_env_frames))


def _reject_unsupported_settings(hparams: HParams, overrides: Mapping[str, Any]) -> None:
    values = hparams.values()
    defaults = HParams().values()
    for reason, names in _UNSUPPORTED_SETTINGS.items():
        for name in names:
            if name in _IGNORED_SET_SETTINGS and name not in overrides:
                continue
            is_neutral = values[name] in (defaults[name], _IMPLEMENTED_VALUES.get(name, defaults[name]))
            if not is_neutral or name == "num_real_env_frames":
                source = "the setting" if name in overrides else "a set that changes"
                raise UserError(f"OnlineLearner does not accept {source} {name}: {reason}.")
    if not hparams.epochs_scale:
        raise UserError("OnlineLearner requires an epochs_scale above 0, or it would never start an epoch.")


def _merge_with_stored_run(directory: RunDirectory, requested: RunSpec, *, has_dataset: bool) -> RunSpec:
    """Returns the stored spec with the settings of `requested`, which may differ only where that is safe."""
    stored = directory.load_run_spec()
    if not stored.hparams.num_real_env_frames:
        raise UserError(
            f"The run in {directory.path} was trained only on a log. Pass that log as data, with another "
            "output directory."
        )
    stored_values = stored.hparams.values()
    kept_values = {name: stored_values[name] for name in (*_BUDGET_SETTINGS, *NO_ENV_OVERRIDES)}
    mutable_names = {*kept_values, *get_setting_names(Group.EVALUATION)}
    if not has_dataset:
        mutable_names.add("logged_digest")
    differences = find_differences(stored, requested)
    if conflicts := [difference for difference in differences if difference.name not in mutable_names]:
        raise UserError(
            f"{directory.path} contains a run with different settings: {format_differences(conflicts)}. "
            "Pass the original settings, or choose another output directory."
        )
    return dataclasses.replace(stored, hparams=requested.hparams.replace(kept_values))
