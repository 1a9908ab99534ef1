"""The model's response to a sustained change of each action."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from worldmodel_rl.core import random, spaces
from worldmodel_rl.deploy.rollout_sampler import CHUNK_LENGTH, RolloutSampler, ScalarColumns
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.replay.buffer import NO_INDEX

MAX_CHANGE_COUNT = 48
_MAX_DISCRETE_CHANGE_COUNT = 8


class ActionChange(NamedTuple):
    """The action column `column` is held at `high` instead of at `low`."""

    column: int
    low: float
    high: float


def select_action_changes(columns: ScalarColumns, actions: np.ndarray) -> list[ActionChange]:
    """Returns changes between values that occur in `actions` [steps, columns]. A constant column has none.

    A continuous action changes from its lower to its upper quartile, or over its range if those are close.
    A discrete one changes from its most frequent value to each of the next most frequent ones.
    """
    changes = []
    for column, values in enumerate(actions.T):
        if columns.is_discrete[column]:
            categories, counts = np.unique(values, return_counts=True)
            mode, *others = categories[np.argsort(-counts, kind="stable")][: 1 + _MAX_DISCRETE_CHANGE_COUNT]
            changes += [ActionChange(column, mode, other) for other in sorted(others)]
        elif np.ptp(values) > 0:
            low, high = np.quantile(values, [0.25, 0.75], method="inverted_cdf")
            if high - low < values.std() / 2:
                low = values.min()
                high = values.max()
            changes.append(ActionChange(column, low, high))
    return changes[:MAX_CHANGE_COUNT]


def compute_step_responses(
    sampler: RolloutSampler,
    experience: Experience,
    action_space: Space[Any],
    observations: np.ndarray,
    changes: list[ActionChange],
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns each member's mean response [changes, members, time, columns] to each of `changes`.

    All members start from the same real states, with the real values of the other actions and of the
    exogenous columns in `observations` [replay rows, columns]. Both sides of a change get the same noise.
    """
    replay = experience.replay
    first_steps = rng.choice(replay.get_step_indices(), sampler.batch_size // sampler.member_count)
    first_steps = np.tile(first_steps, sampler.member_count)
    rows = replay.get_sequence_indices(first_steps, CHUNK_LENGTH)
    rows = np.where(rows == NO_INDEX, rows.max(axis=0), rows)
    states = experience.get_states(replay["previous"][first_steps])
    exogenous = observations[rows[..., None], sampler.exogenous_indices]
    seed = random.sample_seed(rng)

    def simulate_constant_action(column: int, value: float) -> np.ndarray:
        leaves = [leaf.copy() for leaf in spaces.flatten_value(action_space, replay.get_actions(rows))]
        views = [view for leaf in leaves for view in np.moveaxis(leaf.reshape(*rows.shape, -1), -1, 0)]
        views[column][:] = value
        [samples] = sampler.iterate_chunks(
            states, spaces.unflatten_value(action_space, leaves), exogenous, seed
        )
        by_member = samples.columns.reshape(CHUNK_LENGTH, sampler.member_count, -1, samples.columns.shape[-1])
        return np.asarray(by_member.mean(axis=2).swapaxes(0, 1))

    return np.stack(
        [
            simulate_constant_action(column, high) - simulate_constant_action(column, low)
            for column, low, high in changes
        ]
    )
