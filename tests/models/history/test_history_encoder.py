import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete

from worldmodel_rl.core.coding import Flat
from worldmodel_rl.models.history.encoder import HistoryEncoder
from worldmodel_rl.models.history.exogenous import ExogenousSequences

OBSERVATIONS = Box(-np.inf, np.inf, (2,), np.float64)
ACTIONS = Box(-1, 1, (1,))


def encode_episode(encoder, observations, actions):
    state = encoder.encode_initial_state(tf.constant([observations[0]], tf.float64))
    for action, observation in zip(actions, observations[1:], strict=True):
        state = encoder.observe(state, tf.constant([[action]]), tf.constant([observation], tf.float64))
    return state


def test_policy_features_are_past_endogenous_differences_and_actions():
    encoder = HistoryEncoder(OBSERVATIONS, ACTIONS, history_length=3, exogenous_columns=[1])
    state = encode_episode(encoder, [[1, 7], [2, 8], [4, 9]], [0.5, -0.25])
    # The third lag is before the episode: it repeats the first observation, and has no action.
    assert encoder.features(state).numpy().tolist() == [[4, 9, -2, -0.25, -3, 0.5, -3, 0]]


def test_custom_policy_gets_only_the_latest_observation():
    encoder = HistoryEncoder(OBSERVATIONS, ACTIONS, history_length=3, policy_reads_history=False)
    assert encoder.features(encode_episode(encoder, [[1, 7], [2, 8]], [0.5])).numpy().tolist() == [[2, 8]]


def test_feature_jacobian_matches_finite_differences():
    encoder = HistoryEncoder(OBSERVATIONS, ACTIONS, history_length=2)
    rng = np.random.default_rng(0)
    encoder.normalizer.std.assign([2, 3])
    encoder.history_normalizer.std.assign(rng.uniform(1, 2, 6))
    observations = rng.normal(size=[3, 2])
    errors = rng.normal(size=3)
    perturbed = observations + 0.5 * errors[::-1, None] * [0, 1]
    before, after = (
        encoder.get_model_features(encode_episode(encoder, values, [0.1, 0.2]))[0].numpy()
        for values in (observations, perturbed)
    )
    jacobian = encoder.compute_feature_jacobian(np.array([1]), tf.constant([0.5], tf.float64)).numpy()
    assert errors @ jacobian == pytest.approx((after - before)[: jacobian.shape[1]], abs=1e-5)


def test_exogenous_columns_of_a_nest_may_be_discrete():
    space = Dict({"day": Discrete(7), "level": Box(0, 9, (2,))})
    exogenous = HistoryEncoder(space, ACTIONS, history_length=0, exogenous_columns=[0, 2]).exogenous
    observation = Flat(tf.constant([[1, 2]], tf.float64), tf.constant([[3]]))
    reals, choices = exogenous.set_values(observation, exogenous.get_values(observation) + 1)
    assert (reals.numpy().tolist(), choices.numpy().tolist()) == ([[1, 3]], [[4]])


def test_exogenous_sequence_continues_in_a_similar_episode():
    sequences = ExogenousSequences(1)
    values = np.concatenate([np.arange(12), np.arange(10.9, 30)])[:, None]
    next_indices = np.arange(1, len(values) + 1)
    next_indices[[11, -1]] = -1
    sequences.fit(values, next_indices)
    rows = sequences.find_rows(tf.constant([[9.1]], tf.float64), tf.constant(0, tf.uint64))
    replayed = []
    for _ in range(4):
        rows, value = sequences.get_next(rows)
        replayed.append(value.numpy().item())
    assert replayed == pytest.approx([10, 11, 11.9, 12.9])


def test_model_features_extrapolate_while_policy_features_are_clipped():
    encoder = HistoryEncoder(OBSERVATIONS, ACTIONS, history_length=1)
    state = encode_episode(encoder, [[0, 0], [50, 0]], [0.5])
    assert encoder.get_model_features(state)[0, :3].numpy().tolist() == [50, 0, -50]
    assert encoder.features(state)[0, :3].numpy().tolist() == [10, 0, -10]
