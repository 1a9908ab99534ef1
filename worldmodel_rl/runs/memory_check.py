"""Rejects a run that cannot fit in memory, before it takes a real step.

Each estimate counts only arrays that must exist simultaneously, so a rejected run would have failed.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.family import FLOAT_BYTES, MemoryEstimate, get_state_bytes
from worldmodel_rl.models.registry import get_model_family
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.validation import learns_in_real_env

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SCALARS_PER_ROLLOUT_STEP = 8


def get_available_bytes() -> int:
    """Returns the machine's total memory, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return int(min(limits))


def estimate_largest_allocation(run_spec: RunSpec, encoder: Encoder) -> MemoryEstimate:
    """Returns a lower bound on the run's peak memory."""
    return max(_estimate_allocations(run_spec, encoder), key=lambda estimate: estimate.byte_count)


def check_memory(run_spec: RunSpec, encoder: Encoder) -> None:
    """Raises a `UserError` that names the responsible settings if the largest allocation cannot fit."""
    largest = estimate_largest_allocation(run_spec, encoder)
    available_bytes = get_available_bytes()
    if largest.byte_count > available_bytes:
        values = run_spec.hparams.values()
        settings = " with ".join(f"{name}={values[name]}" for name in largest.setting_names)
        raise UserError(
            f"{settings} requires at least {largest.byte_count / 1e9:,.1f} GB of memory, "
            f"but only {available_bytes / 1e9:,.1f} GB is available."
        )


def _estimate_allocations(run_spec: RunSpec, encoder: Encoder) -> Iterator[MemoryEstimate]:
    hparams = run_spec.hparams
    observation_space = run_spec.preprocessor.space
    row_bytes = ReplayBuffer.get_row_memory_bytes(observation_space, run_spec.action_space)
    if not (hparams.model_free or run_spec.policy_reads_frames):
        row_bytes += get_state_bytes(encoder)
    row_count = hparams.num_real_env_frames + run_spec.logged_steps
    yield MemoryEstimate(("num_real_env_frames",), row_count * row_bytes)
    if learns_in_real_env(hparams):
        yield from _estimate_rollout_allocations(run_spec, encoder, real=True)
    if not hparams.model_free:
        yield from _estimate_rollout_allocations(run_spec, encoder, real=False)
        family = get_model_family(hparams.generative_model)
        yield from family.estimate_memory(hparams, observation_space, encoder)


def _estimate_rollout_allocations(
    run_spec: RunSpec, encoder: Encoder, *, real: bool
) -> Iterator[MemoryEstimate]:
    hparams = run_spec.hparams
    batch_size_name = "real_batch_size" if real else "simulated_batch_size"
    batch_size = getattr(hparams, batch_size_name)
    feature_bytes = encoder.feature_spec.shape.num_elements() * encoder.feature_spec.dtype.size
    step_bytes = feature_bytes + _SCALARS_PER_ROLLOUT_STEP * FLOAT_BYTES
    yield MemoryEstimate(
        (batch_size_name, f"{hparams.get_learner_prefix(real=real)}_epoch_length"),
        batch_size * hparams.get_learner_settings(real=real).epoch_length * step_bytes,
    )
    yield MemoryEstimate(
        (batch_size_name, "policy_hidden_size"), batch_size * hparams.policy.hidden_size * FLOAT_BYTES
    )
