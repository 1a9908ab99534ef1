"""Subsampling of reward gaps: long runs of consecutive steps with zero reward.

Such steps carry little information. Without subsampling they dominate the replay buffer, and the world model
forgets the transitions that yield rewards.
"""

import math

import numpy as np

from worldmodel_rl.replay.buffer import ReplayBuffer

_MIN_GAP_THRESHOLD = 128  # steps
_MEDIAN_GAP_MULTIPLIER = 3


def compute_max_reward_gap(replay: ReplayBuffer) -> float:
    """Returns the number of steps without a reward above which a gap in `replay` is abnormally long.

    The result is infinite until some gap has ended in a reward.
    """
    step_indices = replay.get_step_indices()
    rewarded_indices = step_indices[replay["reward"][step_indices] != 0]
    gaps = replay["steps_since_reward"][replay["previous"][rewarded_indices]]
    if not gaps.any():
        return math.inf
    return max(_MIN_GAP_THRESHOLD, _MEDIAN_GAP_MULTIPLIER * float(np.median(gaps)))


def compute_keep_probability(gaps: np.ndarray, max_reward_gap: float) -> np.ndarray:
    """Returns 1 for `gaps` up to `max_reward_gap`, and an inverse-square decay above it.

    Summed over an infinite gap, the probabilities give `2 * max_reward_gap` steps.
    """
    return np.asarray(np.maximum(gaps / max_reward_gap, 1.0) ** -2)


def subsample_reward_gaps(replay: ReplayBuffer) -> np.ndarray:
    """Returns the step indices of `replay`, with long reward gaps subsampled.

    Whether a step is kept depends only on the steps before it, so the reward distribution stays unbiased.
    """
    step_indices = replay.get_step_indices()
    quasi_random = (step_indices + len(replay)) * math.sqrt(2) % 1
    gaps = replay["steps_since_reward"][replay["previous"][step_indices]]
    return step_indices[quasi_random < compute_keep_probability(gaps, compute_max_reward_gap(replay))]
