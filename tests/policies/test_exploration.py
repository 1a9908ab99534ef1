import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.network_settings import PolicySettings
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.coding import ActionCoding
from worldmodel_rl.policies.actor_critic import ActorCritic, PolicySpec
from worldmodel_rl.policies.exploration import ExplorationPolicy, EZGreedy

SEED = tf.constant(0, tf.uint64)


def make_policy(coding, feature_count=1, mask_columns=()):
    spec = PolicySpec(tf.TensorSpec([feature_count]), coding, mask_columns)
    return ActorCritic(np.random.default_rng(0), spec, PolicySettings())


def run_actor(actor, features, step_count, temperature=0.0):
    act = nests.make_tf_function(actor.act)
    state = actor.initial_state(len(features))
    policy_steps = []
    for t in range(step_count):
        state, policy_step = act(state, features, temperature, random.fold_in(SEED, t))
        policy_steps.append(policy_step)
    return nests.stack(policy_steps)


@pytest.fixture(scope="module", params=[0.0, 0.2, 1.0])
def ez_greedy_steps(request):
    coding = ActionCoding(Discrete(50))
    actor = EZGreedy(make_policy(coding), coding, max_repeat=32, batch_size=200)
    actor.epsilon.assign([request.param] * 200)
    return request.param, run_actor(actor, tf.zeros([200, 1]), 300, temperature=1.0)


def test_ez_greedy_random_fraction_equals_epsilon(ez_greedy_steps):
    epsilon, policy_steps = ez_greedy_steps
    assert 1 - policy_steps.on_policy.mean() == pytest.approx(epsilon, abs=0.02)


def test_ez_greedy_sometimes_repeats_action_for_twenty_steps(ez_greedy_steps):
    epsilon, policy_steps = ez_greedy_steps
    assert (policy_steps.action[100:120] == policy_steps.action[100]).all(axis=0).any() == (epsilon > 0)


@pytest.mark.parametrize(("exploration", "correlation"), [("gaussian", 0.0), ("ornstein_uhlenbeck", 0.85)])
def test_action_noise_has_scheduled_std_and_expected_autocorrelation(exploration, correlation):
    coding = ActionCoding(Box(-10, 10, (1,)))
    hparams = HParams(
        exploration=exploration, exploration_share=0.3, exploration_final_share=0.1, exploration_fade=0.5
    )
    actor = ExplorationPolicy(make_policy(coding), coding, hparams, 3000)
    actor.update_schedule(0.25)
    previous_actions, actions = run_actor(actor, tf.zeros([3000, 1]), 30).action[-2:, :, 0]
    assert actions.std() == pytest.approx(2, abs=0.1)
    assert np.corrcoef(previous_actions, actions)[0, 1] == pytest.approx(correlation, abs=0.05)


def test_epsilon_greedy_samples_unmasked_actions_at_scheduled_rate():
    coding = ActionCoding(Discrete(3))
    policy = make_policy(coding, feature_count=3, mask_columns=[0, 1, 2])
    actor = ExplorationPolicy(policy, coding, HParams(exploration="epsilon", exploration_share=0.8), 3000)
    actor.update_schedule(0.5)
    actions = run_actor(actor, tf.constant([[1.0, 0, 1]] * 3000), 2).action
    assert sorted(np.bincount(actions.ravel()) / 6000) == pytest.approx([0, 0.2, 0.8], abs=0.02)
