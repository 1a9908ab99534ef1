"""Sampling strategies for the replay buffer. Samplers work on row indices and store no rows."""

from typing import NamedTuple

import numpy as np

from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.sum_tree import SumTree

_PRIORITY_EPSILON = 1e-3


class SampledIndices(NamedTuple):
    """Row indices with their importance weights, which are 1 if the sampler does not correct its bias."""

    indices: np.ndarray
    weights: np.ndarray


class UniformSampler:
    """Samples every step of `replay` with equal probability."""

    def __init__(self, replay: ReplayBuffer) -> None:
        self.replay = replay

    def sample(self, rng: np.random.Generator, count: int) -> SampledIndices:
        """Samples `count` steps with replacement."""
        return SampledIndices(rng.choice(self.replay.get_step_indices(), count), np.ones(count, np.float32))

    def update_priorities(self, indices: np.ndarray, errors: np.ndarray) -> None:
        """Records the learner's `errors` on the steps at `indices`. Uniform sampling ignores them."""

    def sample_sequences(self, rng: np.random.Generator, count: int, length: int) -> SampledIndices:
        """Samples indices [1 + length, count]: the row before a sampled step, then `length` steps.

        Entries past the end of an episode are `NO_INDEX`.
        """
        indices, weights = self.sample(rng, count)
        start_indices = self.replay["previous"][indices]
        return SampledIndices(self.replay.get_sequence_indices(start_indices, length + 1), weights)


class RewardBalancedSampler(UniformSampler):
    """Takes half of its samples from steps whose reward differs from the median (Jaderberg et al. 2016)."""

    def sample(self, rng: np.random.Generator, count: int) -> SampledIndices:
        step_indices = self.replay.get_step_indices()
        is_rare = self.replay["reward"][step_indices] != compute_median_reward(self.replay)
        if is_rare.all() or not is_rare.any():
            return super().sample(rng, count)
        rare_indices = rng.choice(step_indices[is_rare], count)
        common_indices = rng.choice(step_indices[~is_rare], count)
        indices = np.where(rng.random(count) < 0.5, rare_indices, common_indices)
        return SampledIndices(indices, np.ones(count, np.float32))


class PrioritizedSampler(UniformSampler):
    """Prioritized experience replay (Schaul et al. 2016). A new step gets the maximum priority so far.

    Args:
        replay: The buffer to sample from.
        priority_exponent: The paper's alpha. A step's priority is its last absolute error to this power.
        importance_exponent: The paper's beta. At 1 the importance weights fully correct the sampling bias.
    """

    def __init__(self, replay: ReplayBuffer, priority_exponent: float, importance_exponent: float) -> None:
        super().__init__(replay)
        self._priority_exponent = priority_exponent
        self._importance_exponent = importance_exponent
        self._tree = SumTree()
        self._indexed_row_count = 0
        self._max_priority = 1.0

    def sample(self, rng: np.random.Generator, count: int) -> SampledIndices:
        if len(self.replay) > self._indexed_row_count:
            self._tree.set_values(self.replay.get_step_indices(self._indexed_row_count), self._max_priority)
            self._indexed_row_count = len(self.replay)
        indices = self._tree.find_indices(rng.random(count) * self._tree.total)
        weights = self._tree[indices] ** -self._importance_exponent
        return SampledIndices(indices, (weights / weights.max()).astype(np.float32))

    def update_priorities(self, indices: np.ndarray, errors: np.ndarray) -> None:
        priorities = (np.abs(errors) + _PRIORITY_EPSILON) ** self._priority_exponent
        self._max_priority = max(self._max_priority, float(priorities.max()))
        self._tree.set_values(indices, priorities)


def compute_median_reward(replay: ReplayBuffer) -> float:
    """Returns the lower median of the rewards in `replay`, which is always an observed reward."""
    return float(np.quantile(replay["reward"][replay.get_step_indices()], 0.5, method="lower"))


class LossPrioritizedSampler:
    """Samples `prioritized_fraction` of a batch in proportion to a world model's loss, the rest uniformly.

    Collisions and rewards make up a few percent of the steps but determine the policy. The importance weights
    let the model see such steps often and still learn their true probabilities.
    """

    def __init__(self, prioritized_fraction: float) -> None:
        self._prioritized_fraction = prioritized_fraction
        self._losses = np.zeros(0)  # By row index; NaN where no loss has been recorded.

    def sample(self, rng: np.random.Generator, indices: np.ndarray, count: int) -> SampledIndices:
        """Samples `count` of the ascending `indices`. A row without a recorded loss gets a high one."""
        missing_count = max(0, indices[-1] + 1 - len(self._losses))
        self._losses = np.pad(self._losses, (0, missing_count), constant_values=np.nan)
        losses = self._losses[indices]
        recorded_losses = losses[~np.isnan(losses)]
        low_loss, high_loss = (
            np.percentile(recorded_losses, [10, 90]) if len(recorded_losses) else np.zeros(2)
        )
        excess_loss = np.maximum(np.nan_to_num(losses, nan=high_loss) - low_loss, 0) + 1e-6
        fraction = self._prioritized_fraction
        priorities = 1 - fraction + fraction * excess_loss / excess_loss.mean()
        positions = rng.choice(len(indices), count, p=priorities / priorities.sum())
        return SampledIndices(indices[positions], (1 / priorities[positions]).astype(np.float32))

    def update_priorities(self, indices: np.ndarray, losses: np.ndarray) -> None:
        """Records the `losses` of the sampled rows at `indices`."""
        self._losses[indices] = losses
