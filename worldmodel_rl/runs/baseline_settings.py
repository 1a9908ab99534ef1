"""Resolves and validates the settings of a known reward and of a baseline."""

import dataclasses

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.core import multi_agent
from worldmodel_rl.core.coding import ActionCoding
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.learners.registry import get_learner_class
from worldmodel_rl.policies.host_controller import HostController
from worldmodel_rl.runs.run_spec import RunSpec


def resolve_baseline_settings(run_spec: RunSpec) -> RunSpec:
    """Replaces `start_from_baseline=auto`, and validates the settings that depend on it.

    It becomes true with a `baseline_policy`, and for a policy that is trained on a log of vectors alone.
    """
    hparams = run_spec.hparams
    if hparams.start_from_baseline is None:
        trains_on_log = bool(run_spec.logged_steps and hparams.ppo_epochs_num and run_spec.has_rewards)
        is_log_baseline = trains_on_log and not (hparams.num_real_env_frames or _find_conflict(run_spec))
        is_requested = hparams.baseline_policy is not None or hparams.max_action_deviation is not None
        hparams = hparams.replace({"start_from_baseline": is_requested or is_log_baseline})
        run_spec = dataclasses.replace(run_spec, hparams=hparams)
    validate_baseline_settings(run_spec)
    return run_spec


def validate_baseline_settings(run_spec: RunSpec) -> None:
    """Raises `UserError` if `reward_function`, `baseline_policy` or a related setting cannot be used."""
    hparams = run_spec.hparams
    if hparams.reward_function is not None:
        if hparams.model_free or run_spec.uses_frames:
            raise UserError("reward_function requires a model-based run whose observations are not an image.")
        RewardFunction(hparams.reward_function)
    if not hparams.start_from_baseline:
        if hparams.baseline_policy is not None or hparams.max_action_deviation is not None:
            raise UserError(
                "baseline_policy and max_action_deviation do not work with start_from_baseline=false."
            )
        return
    if conflict := _find_conflict(run_spec):
        raise UserError(f"A baseline policy does not work with {conflict}.")
    if hparams.baseline_policy is not None:
        HostController("baseline_policy", hparams.baseline_policy, run_spec.action_space)
    elif not run_spec.logged_steps:
        raise UserError(
            "max_action_deviation and start_from_baseline require baseline_policy or logged data."
        )
    _validate_action_deviation(hparams, ActionCoding(run_spec.action_space))


def _validate_action_deviation(hparams: HParams, actions: ActionCoding) -> None:
    if hparams.max_action_deviation is None:
        return
    if not hparams.max_action_deviation:
        raise UserError("max_action_deviation must be above 0, or the policy could only repeat the baseline.")
    if not actions.num_reals or actions.is_unbounded.any():
        raise UserError(f"max_action_deviation requires bounded continuous actions, got {actions.space}.")


def _find_conflict(run_spec: RunSpec) -> str | None:
    hparams = run_spec.hparams
    conflicts = {
        "a model-free set": hparams.model_free,
        "learn_from_real_steps=true": hparams.learn_from_real_steps,
        "image observations": run_spec.uses_frames,
        "a PettingZoo env": multi_agent.is_multi_agent(run_spec.observation_space),
        "a custom actor_critic": hparams.actor_critic is not None,
        f"base_algo={hparams.base_algo}": get_learner_class(hparams.base_algo).needs_exploration,
    }
    return next((description for description, applies in conflicts.items() if applies), None)
