"""The schedule of a run without a budget. Each epoch is added to `run.json` as a stage when it starts."""

import dataclasses
import math
from collections.abc import Sequence

from worldmodel_rl.runs.run_spec import RunSpec, StageBoundary

MIN_EPOCH_STEPS = 64


def compute_epoch_interval(trained_real_steps: int, epochs_scale: float) -> int:
    """Returns the number of new steps that starts an epoch: `train`'s epoch length for that many steps."""
    return max(MIN_EPOCH_STEPS, round(math.sqrt(trained_real_steps) / epochs_scale))


def compute_progress(real_steps: int, half_progress_steps: int) -> float:
    """Returns the substitute for the completed fraction of training. It approaches 1 without reaching it."""
    return real_steps / (real_steps + half_progress_steps)


def replace_epoch_end_steps(run_spec: RunSpec, end_steps: Sequence[int]) -> RunSpec:
    """Returns `run_spec` with the budget and stages for which `compute_epoch_end_steps` is `end_steps`."""
    budget = {"num_real_env_frames": end_steps[-1] - run_spec.logged_steps, "epochs": len(end_steps)}
    logged_stages = [stage for stage in run_spec.stages if run_spec.is_logged_step(stage.steps)]
    real_stages = [
        StageBoundary(steps, epoch)
        for epoch, steps in enumerate(end_steps[:-1], 1)
        if not run_spec.is_logged_step(steps)
    ]
    stages = tuple(sorted([*logged_stages, *real_stages]))
    return dataclasses.replace(run_spec, hparams=run_spec.hparams.replace(budget), stages=stages)
