"""Distributes a run's real steps over its epochs.

A run has one or more stages: the logged data, the initial budget, and each later log or budget increase.
"""

import dataclasses
import math

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.runs.run_spec import RunSpec, StageBoundary
from worldmodel_rl.runs.validation import learns_in_real_env

_REFERENCE_LOG_STEPS = 1000


def make_schedule(run_spec: RunSpec) -> RunSpec:
    """Sets the stages and epochs of a new run. By default, epochs grow with the square root of the steps."""
    hparams = run_spec.hparams
    logged_steps = run_spec.logged_steps
    logged_weight = math.sqrt(logged_steps)
    total_weight = logged_weight + math.sqrt(hparams.num_real_env_frames)
    default_epochs = 1 if run_spec.is_model_only else max(2, round(hparams.epochs_scale * total_weight))
    requested_epochs = hparams.epochs or default_epochs
    logged_epochs = min(logged_steps, max(1, round(requested_epochs * logged_weight / total_weight)))
    real_epochs = _clamp_epoch_count(requested_epochs - logged_epochs, hparams.num_real_env_frames, hparams)
    return dataclasses.replace(
        run_spec,
        hparams=hparams.replace({"epochs": logged_epochs + real_epochs}),
        stages=(StageBoundary(logged_steps, logged_epochs),) if logged_steps else (),
    )


def extend_schedule(run_spec: RunSpec, completed: StageBoundary) -> RunSpec:
    """Adds a stage for the steps between `completed` and the increased budget of `run_spec`."""
    hparams = run_spec.hparams
    total_steps = run_spec.logged_steps + hparams.num_real_env_frames
    requested_epochs = round(completed.epochs * (math.sqrt(total_steps / completed.steps) - 1))
    added_epochs = _clamp_epoch_count(requested_epochs, total_steps - completed.steps, hparams)
    return dataclasses.replace(
        run_spec,
        hparams=hparams.replace({"epochs": completed.epochs + added_epochs}),
        stages=(*(stage for stage in run_spec.stages if stage.epochs < completed.epochs), completed),
    )


def add_log_stage(run_spec: RunSpec, completed: StageBoundary) -> RunSpec:
    """Adds a stage after `completed` for the last of the `added_logs` of `run_spec`."""
    step_count = run_spec.added_logs[-1].step_count
    requested_epochs = round(completed.epochs * (math.sqrt(1 + step_count / completed.steps) - 1))
    added_epochs = 1 if run_spec.is_model_only else min(max(2, requested_epochs), step_count)
    log_stage = StageBoundary(completed.steps + step_count, completed.epochs + added_epochs)
    earlier_stages = (stage for stage in run_spec.stages if stage.epochs < completed.epochs)
    return dataclasses.replace(
        run_spec,
        hparams=run_spec.hparams.replace({"epochs": log_stage.epochs}),
        stages=(*earlier_stages, completed, log_stage),
    )


def compute_epoch_end_steps(run_spec: RunSpec) -> list[int]:
    """Returns the cumulative step count after each epoch. A stage is split evenly, in whole rollouts."""
    hparams = run_spec.hparams
    last_stage = StageBoundary(run_spec.logged_steps + hparams.num_real_env_frames, hparams.epochs or 1)
    end_steps: list[int] = []
    for stage in (*run_spec.stages, last_stage):
        start_step = end_steps[-1] if end_steps else 0
        epoch_count = stage.epochs - len(end_steps)
        if run_spec.is_logged_step(stage.steps) and run_spec.fits_log_once:
            end_steps += [stage.steps] * epoch_count
            continue
        rollout_steps = 1 if run_spec.is_logged_step(stage.steps) else _get_min_epoch_steps(hparams)
        rollout_count = math.ceil((stage.steps - start_step) / rollout_steps)
        end_steps += [
            min(stage.steps, start_step + rollout_steps * (rollout_count * (epoch + 1) // epoch_count))
            for epoch in range(epoch_count)
        ]
    return end_steps


def compute_model_update_scale(run_spec: RunSpec) -> float:
    """Returns the factor on `model_train_steps`, which grows with a log that is fitted in a single epoch."""
    has_one_epoch_per_log = (run_spec.hparams.epochs or 1) <= len(run_spec.stages)
    is_fitted_once = run_spec.fits_log_once or (run_spec.is_model_only and has_one_epoch_per_log)
    if not is_fitted_once or run_spec.hparams.num_real_env_frames:
        return 1.0
    return max(1.0, math.sqrt(run_spec.logged_steps / _REFERENCE_LOG_STEPS))


def _clamp_epoch_count(epoch_count: int, step_count: int, hparams: HParams) -> int:
    """Raises `epoch_count` to at least 1, then limits it so that no epoch is without steps."""
    return min(max(1, epoch_count), math.ceil(step_count / _get_min_epoch_steps(hparams)))


def _get_min_epoch_steps(hparams: HParams) -> int:
    rollout_length = (
        hparams.get_learner_settings(real=True).epoch_length if learns_in_real_env(hparams) else 1
    )
    return hparams.real_batch_size * rollout_length
