import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer
from worldmodel_rl.replay.samplers import (
    LossPrioritizedSampler,
    PrioritizedSampler,
    RewardBalancedSampler,
    UniformSampler,
)
from worldmodel_rl.replay.sum_tree import SumTree


def make_replay(*episode_rewards):
    replay = ReplayBuffer(None, Discrete(1), Discrete(1))
    for rewards in episode_rewards:
        row_count = 1 + len(rewards)
        replay.append(
            replay.make_rows(row_count, {"first": np.arange(row_count) == 0, "reward": [0, *rewards]})
        )
    return replay


def compute_frequencies(indices):
    return np.bincount(indices) / len(indices)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def prioritized_sampler(rng):
    """Steps 1, 2 and 4 have the priorities 1, 3 and 4."""
    sampler = PrioritizedSampler(make_replay([0, 0], [0]), priority_exponent=0.5, importance_exponent=1.0)
    sampler.sample(rng, 1)
    sampler.update_priorities(np.array([1, 2, 4]), np.array([1, -9, 16]))
    return sampler


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5)), min_size=1))
def test_sum_tree_matches_cumulative_sum_search(updates):
    tree = SumTree()
    values = np.zeros(41)
    for index, value in updates:
        tree.set_values(np.array([index]), value)
        values[index] = value
    targets = np.arange(0, values.sum(), 0.5)
    assert tree.total == values.sum()
    assert tree.find_indices(targets).tolist() == np.searchsorted(values.cumsum(), targets, "right").tolist()


def test_prioritized_sampler_starts_uniform_over_steps(rng):
    indices, _ = PrioritizedSampler(make_replay([0, 0], [0]), 0.5, 1.0).sample(rng, 9000)
    assert compute_frequencies(indices) == pytest.approx([0, 1 / 3, 1 / 3, 0, 1 / 3], abs=0.02)


def test_prioritized_sampler_samples_in_proportion_to_priority(prioritized_sampler, rng):
    indices, _ = prioritized_sampler.sample(rng, 9000)
    assert compute_frequencies(indices) == pytest.approx([0, 1 / 8, 3 / 8, 0, 4 / 8], abs=0.02)


def test_prioritized_sampler_weights_are_inverse_priorities(prioritized_sampler, rng):
    indices, weights = prioritized_sampler.sample(rng, 9000)
    assert [weights[indices == index][0] for index in (1, 2, 4)] == pytest.approx([1, 1 / 3, 1 / 4], rel=0.01)


def test_prioritized_sampler_gives_new_step_max_priority(prioritized_sampler, rng):
    prioritized_sampler.replay.append(prioritized_sampler.replay.make_rows(1, {}))
    indices, _ = prioritized_sampler.sample(rng, 9000)
    assert compute_frequencies(indices)[5] == pytest.approx(4 / 12, abs=0.02)


def test_reward_balanced_sampler_gives_rare_reward_half_of_samples(rng):
    indices, _ = RewardBalancedSampler(make_replay([-1] * 99 + [0])).sample(rng, 4000)
    assert compute_frequencies(indices)[100] == pytest.approx(0.5, abs=0.03)


def test_sampled_sequences_stop_at_episode_end(rng):
    indices, _ = UniformSampler(make_replay([0, 0], [0])).sample_sequences(rng, 50, 2)
    assert set(map(tuple, indices.T.tolist())) == {(0, 1, 2), (1, 2, NO_INDEX), (3, 4, NO_INDEX)}


def test_loss_prioritized_sampler_oversamples_high_loss_with_unbiased_weights(rng):
    sampler = LossPrioritizedSampler(0.5)
    all_indices = np.arange(100)
    sampler.sample(rng, all_indices, 1)
    sampler.update_priorities(all_indices, np.where(all_indices == 7, 50.0, 0.0))
    indices, weights = sampler.sample(rng, all_indices, 20_000)
    assert np.mean(indices == 7) == pytest.approx(0.505, abs=0.02)
    assert np.mean(weights * (indices == 7)) == pytest.approx(0.01, abs=0.001)
