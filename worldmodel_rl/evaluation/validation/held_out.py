"""Forecasts each ensemble member's held-out blocks with that member."""

import dataclasses
from typing import NamedTuple

import numpy as np

from worldmodel_rl.core import random
from worldmodel_rl.deploy.rollout_sampler import CHUNK_LENGTH, GROUP_SIZE, RolloutSampler
from worldmodel_rl.evaluation.validation.calibration import NOMINAL_COVERAGE
from worldmodel_rl.models.arx import subsample_evenly
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.models.holdout import HoldoutSplit
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer

_MAX_SEQUENCE_COUNT = 256
_START_INTERVAL = 4


@dataclasses.dataclass(frozen=True)
class HeldOutSequences:
    """Sequences of real steps, each of which one member has never trained on.

    Attributes:
        rows: [1 + CHUNK_LENGTH, sequences]: replay indices, of the start state and then of the steps. After a
            sequence's end, its first step is repeated.
        is_valid: [CHUNK_LENGTH, sequences]: false after a sequence's end.
        members: [sequences]: the member that holds each sequence out.
        blocks: [sequences]: the block in which each starts. Sequences of the same block overlap.
        training_steps: The replay indices that each member trains on.
    """

    rows: np.ndarray
    is_valid: np.ndarray
    members: np.ndarray
    blocks: np.ndarray
    training_steps: list[np.ndarray]


class HeldOutForecasts(NamedTuple):
    """Summaries [CHUNK_LENGTH, sequences, columns] of the sampled rollouts. The last column is the reward."""

    mean: np.ndarray
    low: np.ndarray  # The uncalibrated interval.
    high: np.ndarray
    squared_errors: np.ndarray  # Of the mean. For a discrete column, half the Brier score.


def select_sequences(replay: ReplayBuffer, holdout: HoldoutSplit, member_count: int) -> HeldOutSequences:
    """Starts a sequence at the beginning of each held-out block, and at intervals within it."""
    steps = replay.get_step_indices()
    training_steps = [holdout.split_indices(replay, steps, member)[0] for member in range(member_count)]
    member_rows = []
    member_masks = []
    for member, training in enumerate(training_steps):
        held_out = np.setdiff1d(steps[holdout.is_in_held_out_block(replay, steps, member)], training)
        is_start = (held_out % _START_INTERVAL == 0) | ~np.isin(replay["previous"][held_out], held_out)
        first_steps = subsample_evenly(held_out[is_start], max(1, _MAX_SEQUENCE_COUNT // member_count))
        rows = replay.get_sequence_indices(replay["previous"][first_steps], CHUNK_LENGTH + 1)
        is_valid = np.logical_and.accumulate((rows[1:] != NO_INDEX) & np.isin(rows[1:], held_out))
        rows[1:] = np.where(is_valid, rows[1:], first_steps)
        member_rows.append(rows)
        member_masks.append(is_valid)
    rows = np.concatenate(member_rows, axis=1)
    members = np.repeat(np.arange(member_count), [mask.shape[1] for mask in member_masks])
    is_valid = np.concatenate(member_masks, axis=1)
    return HeldOutSequences(rows, is_valid, members, rows[1] // holdout.block_length, training_steps)


def forecast_sequences(
    sampler: RolloutSampler,
    experience: Experience,
    values: np.ndarray,
    sequences: HeldOutSequences,
    rng: np.random.Generator,
) -> HeldOutForecasts:
    """Samples `GROUP_SIZE` rollouts of each sequence, with its real actions and exogenous values.

    `values` [replay rows, columns] holds the columns of `sampler`, followed by the reward.
    """
    groups_per_member = sampler.batch_size // GROUP_SIZE // sampler.member_count
    member_sequences = [np.flatnonzero(sequences.members == member) for member in range(sampler.member_count)]
    is_discrete = np.append(sampler.columns.is_discrete, False)
    levels = [(1 - NOMINAL_COVERAGE) / 2, (1 + NOMINAL_COVERAGE) / 2]
    summaries = np.zeros([len(HeldOutForecasts._fields), *sequences.is_valid.shape, values.shape[1]])
    for start in range(0, max(map(len, member_sequences)), groups_per_member):
        # Padding groups have the index -1. They are simulated, and then dropped.
        batch = np.full([sampler.member_count, groups_per_member], -1)
        for member, indices in enumerate(member_sequences):
            selected = indices[start : start + groups_per_member]
            batch[member, : len(selected)] = selected
        batch = batch.ravel()
        rows = np.repeat(sequences.rows[:, batch], GROUP_SIZE, axis=1)
        [rollouts] = sampler.iterate_chunks(
            experience.get_states(rows[0]),
            experience.replay.get_actions(rows[1:]),
            values[rows[1:, :, None], sampler.exogenous_indices],
            random.sample_seed(rng),
        )
        samples = np.concatenate([rollouts.columns, rollouts.rewards[..., None]], axis=-1)
        samples = samples.reshape(CHUNK_LENGTH, len(batch), GROUP_SIZE, -1)
        real = values[sequences.rows[1:, batch]]
        mean = samples.mean(axis=2)
        # With this estimator, a further sample falls inside the interval with the nominal probability.
        low, high = np.quantile(samples, levels, axis=2, method="weibull")
        mismatch_rate = np.mean(samples != real[:, :, None], axis=2)
        half_brier_score = mismatch_rate - np.mean(samples != np.roll(samples, 1, axis=2), axis=2) / 2
        squared_errors = np.where(is_discrete, half_brier_score, np.square(mean - real))
        summaries[:, :, batch[batch >= 0]] = np.stack([mean, low, high, squared_errors])[:, :, batch >= 0]
    return HeldOutForecasts(*summaries)
