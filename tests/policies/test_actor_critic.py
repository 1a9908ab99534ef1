import math

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from worldmodel_rl.config.network_settings import PolicySettings
from worldmodel_rl.core import nests
from worldmodel_rl.core.coding import ActionCoding, Flat
from worldmodel_rl.policies.action_head import ActionDistribution
from worldmodel_rl.policies.actor_critic import ActorCritic, PolicySpec, ValueHead

SEED = tf.constant(0, tf.uint64)


@pytest.fixture
def categorical():
    logits = tf.broadcast_to(tf.math.log([0.25, 0.75]), [4000, 2])
    return ActionDistribution(ActionCoding(Discrete(2)), tf.zeros([4000, 0]), tf.zeros([0]), logits)


@pytest.fixture
def gaussian():
    coding = ActionCoding(Box(-1, 1, (1,)))
    return ActionDistribution(coding, tf.ones([1, 1]), tf.math.log([0.5]), tf.zeros([1, 0]))


def test_categorical_entropy_and_log_prob_match_closed_form(categorical):
    raw_action = Flat(categorical.mean, tf.zeros([4000, 1], tf.int32))
    assert float(categorical.entropy()[0]) == pytest.approx(0.5623, abs=1e-4)
    assert float(categorical.log_prob(raw_action)[0]) == pytest.approx(math.log(0.25))


@pytest.mark.parametrize(("temperature", "expected"), [(1.0, 0.75), (0.5, 0.9), (0.0, 1.0)])
def test_categorical_concentrates_at_low_temperature(categorical, temperature, expected):
    assert categorical.sample(temperature, SEED).choices.numpy().mean() == pytest.approx(expected, abs=0.02)


def test_gaussian_entropy_and_log_prob_match_closed_form(gaussian):
    raw_action = Flat(tf.fill([1, 1], 2.0), tf.zeros([1, 0], tf.int32))
    assert float(gaussian.log_prob(raw_action)[0]) == pytest.approx(-2.2258, abs=1e-4)
    assert float(gaussian.entropy()[0]) == pytest.approx(0.7258, abs=1e-4)


def test_gaussian_returns_mean_at_zero_temperature(gaussian):
    assert gaussian.sample(0.0, SEED).reals[0, 0] == 1


def test_value_head_preserves_predictions_when_statistics_change():
    head = ValueHead(np.random.default_rng(0), 2)
    head.output.kernel.assign([[3.0], [4.0]])
    head.update_statistics(tf.constant(500.0), tf.constant(100.0))
    assert (float(head.mean), float(head.scale)) == pytest.approx((500, 100), abs=1e-3)
    assert float(head(tf.constant([[1.0, 2.0]]))[0]) == pytest.approx(11, abs=1e-3)


@pytest.fixture(scope="module")
def recurrent_values():
    """The stepwise and the unrolled values of two episodes, which start at steps 0 and 3."""
    spec = PolicySpec(tf.TensorSpec([2]), ActionCoding(Discrete(3)))
    policy = ActorCritic(np.random.default_rng(0), spec, PolicySettings(memory_size=4))
    policy.value_head.output.kernel.assign(tf.ones_like(policy.value_head.output.kernel))
    features = np.ones([5, 1, 2], np.float32)
    restarts = np.array([[1], [0], [0], [1], [0]], bool)
    policy_steps = []
    for t, reward in enumerate([1.0, 0.0, 0.0, -1.0, 0.0]):
        if restarts[t]:
            state = policy.initial_state(1)
        state, policy_step = policy.act(state, features[t], 0.0, SEED)
        state = policy.record_transition(state, policy_step.action, tf.constant([reward]))
        policy_steps.append(policy_step)
    stacked = nests.stack(policy_steps)
    _, unrolled_values = policy.unroll(features, stacked.recurrent_state, tf.constant(restarts))
    return stacked.value[:, 0], unrolled_values.numpy()


def test_recurrent_unroll_matches_stepwise_values(recurrent_values):
    stepwise, unrolled = recurrent_values
    assert unrolled == pytest.approx(stepwise, abs=1e-5)


def test_recurrent_state_resets_at_episode_start(recurrent_values):
    _, unrolled = recurrent_values
    assert unrolled[3] == pytest.approx(unrolled[0])


def test_recurrent_value_depends_on_previous_reward(recurrent_values):
    _, unrolled = recurrent_values
    assert abs(unrolled[4] - unrolled[1]) > 1e-3
