import numpy as np
import pytest
from gymnasium.spaces import Box

from worldmodel_rl import UserError
from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.datasets.dataset import Dataset
from worldmodel_rl.datasets.labeling import label_rewards


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.0, r"shape \(3,\), got \(\)"),
        ([1, np.nan, 2], "returned nan for 1 of 3"),
        ("high", "must return numbers"),
    ],
)
def test_invalid_rewards_are_refused(result, message):
    with pytest.raises(UserError, match=message):
        RewardFunction(lambda *_: result).compute_rewards(None, None, None, 3)


def test_labels_follow_each_env_across_shards():
    def make_shard(envs, firsts, observations):
        flags = dict.fromkeys(["reward", "terminated", "truncated", "life_lost"], np.zeros(len(envs)))
        columns = {"env": envs, "first": firsts, "observation": observations, "action": np.ones(len(envs))}
        return flags | {name: np.array(values) for name, values in columns.items()}

    shards = [
        make_shard([0, 1, 0], [True, True, False], [1.0, 5, 2]),
        make_shard([1, 0, 0, 0], [False, False, True, False], [6.0, 3, 8, 9]),
    ]
    space = Box(-np.inf, np.inf, (1,), np.float64)
    function = RewardFunction(lambda observation, action, result: 100 * observation + 10 * action + result)
    labeled = label_rewards(Dataset(space, space, lambda: iter(shards)), function)
    rewards = np.concatenate([shard["reward"] for shard in labeled.iterate_shards()])
    assert rewards.tolist() == [0, 0, 112, 516, 213, 0, 819]
