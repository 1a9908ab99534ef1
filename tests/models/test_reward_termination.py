import numpy as np

from worldmodel_rl.models.reward_termination import split_reward_classes


def test_few_distinct_rewards_are_exact_classes_in_order_of_occurrence():
    classes = split_reward_classes(np.array([0.0, 10, 0, -1]))
    assert [set(rewards) for rewards in classes] == [{0}, {10}, {-1}]


def test_frequent_value_and_rare_bonus_are_separated_from_dense_reward():
    classes = split_reward_classes(np.concatenate([np.linspace(-1, 1, 500), np.zeros(50), [100.0, 100.5]]))
    summaries = [(len(rewards), rewards.min(), rewards.max()) for rewards in classes]
    assert summaries == [(500, -1, 1), (50, 0, 0), (2, 100, 100.5)]
