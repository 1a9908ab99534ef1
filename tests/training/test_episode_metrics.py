import numpy as np
import pytest

from toy_envs import Counter
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.training.episode_metrics import compute_episode_metrics


@pytest.fixture
def replay():
    """Two completed episodes with rewards (1, 2) and (-4, 0, 10), and an incomplete one with reward 5."""
    replay = ReplayBuffer(None, Counter.observation_space, Counter.action_space)
    columns = {
        "first": np.isin(np.arange(9), [0, 3, 7]),
        "reward": np.float32([0, 1, 2, 0, -4, 0, 10, 0, 5]),
        "terminated": np.isin(np.arange(9), [2, 6]),
    }
    replay.append(replay.make_rows(9, columns))
    return replay


def test_episode_means_exclude_incomplete_episode(replay):
    metrics = compute_episode_metrics(replay, 0, 0, clip_rewards=False)
    assert metrics == {"steps": 6, "episodes": 2, "return": 4.5, "length": 2.5, "reward_per_step": 14 / 6}


def test_reward_clipping_applies_only_to_reward_per_step(replay):
    metrics = compute_episode_metrics(replay, 3, 1, clip_rewards=True)
    assert metrics == {"steps": 4, "episodes": 1, "return": 6, "length": 3, "reward_per_step": 0.25}


def test_means_are_omitted_without_new_steps(replay):
    assert compute_episode_metrics(replay, 9, 2, clip_rewards=False) == {"steps": 0, "episodes": 0}
