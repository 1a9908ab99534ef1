import math

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

from worldmodel_rl.config.network_settings import PolicySettings
from worldmodel_rl.core.coding import ActionCoding
from worldmodel_rl.learners.auxiliary import compute_cell_changes
from worldmodel_rl.learners.dqn import compute_q_values
from worldmodel_rl.learners.evolution import compute_pair_weights
from worldmodel_rl.learners.policy_gradients import compute_clipped_surrogate
from worldmodel_rl.learners.robotic_priors import compute_prior_losses
from worldmodel_rl.policies.actor_critic import ActorCritic, PolicySpec


def test_ppo_surrogate_clips_gains_but_not_losses():
    log_ratio = tf.math.log([1.5, 1.5, 0.5, 0.5, 1.1])
    objective = compute_clipped_surrogate(log_ratio, tf.constant([2.0, -2, 2, -2, 1]), clip_range=0.2)
    assert objective.numpy() == pytest.approx([2.4, -3, 1, -1.6, 1.1])


def test_q_value_of_best_unmasked_action_equals_state_value():
    spec = PolicySpec(
        tf.TensorSpec([3]), ActionCoding(Discrete(3)), mask_columns=[0, 1, 2], logit_scale=100.0
    )
    policy = ActorCritic(np.random.default_rng(0), spec, PolicySettings())
    policy.action_head.output.kernel.assign(0 * policy.action_head.output.kernel)
    policy.action_head.output.bias.assign([[1.0, 3.0, 9.0]])
    policy.value_head.mean.assign(7.0)
    policy.value_head.scale.assign(2.0)
    q_values = compute_q_values(policy, tf.constant([[1.0, 1, 0]] * 2), tf.constant([[0], [1]]))
    assert q_values.numpy() == pytest.approx([3, 7])


def test_robotic_priors_compare_only_steps_with_equal_actions():
    losses = compute_prior_losses(
        state=tf.constant([[0.0], [1], [5]]),
        next_state=tf.constant([[1.0], [-2], [5]]),
        action=tf.one_hot([0, 0, 1], 2),
        reward=tf.constant([0.0, 1, 2]),
        mask=tf.ones(3),
    )
    expected = [10 / 3, 4, 1 / math.e, 16 / math.e]
    assert [float(loss) for loss in losses.values()] == pytest.approx(expected, rel=1e-3)


def test_pixel_control_reward_is_mean_change_of_cell():
    frames = np.zeros([2, 1, 2, 4, 1], np.uint8)
    frames[0, 0, 0, 0] = 255
    frames[1, 0, 1, 2:] = 51
    assert compute_cell_changes(tf.constant(frames), (2, 2)).numpy().ravel() == pytest.approx(
        [0.5, 0, 0, 0.2]
    )


def test_es_pair_weights_depend_on_rank_not_magnitude():
    assert compute_pair_weights(np.array([[1e9, 0], [1, 2], [3, 3]])) == pytest.approx([1, -0.2, 0])
