import threading

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from worldmodel_rl import UserError
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.coding import ActionCoding
from worldmodel_rl.policies.action_head import ActionDistribution
from worldmodel_rl.policies.baseline_network import BaselineNetwork
from worldmodel_rl.policies.baseline_supervisor import BaselineSupervisor
from worldmodel_rl.policies.host_controller import HostController

VALVE = Box(0, 10, (1,), np.float64)


class Integrator:
    def __init__(self):
        self.total = 0.0

    def act(self, observation):
        self.total += observation[0]
        return [self.total]


@pytest.mark.parametrize("spec", [Integrator(), Integrator, Integrator().act])
def test_each_episode_has_its_own_controller_state(spec):
    controller = HostController("baseline_policy", spec, VALVE)
    steps = [[True, True], [False, False], [False, True]]
    actions = [controller.select_actions(np.array([[1.0], [2.0]]), np.array(flags)) for flags in steps]
    assert np.array(actions)[..., 0].tolist() == [[1, 2], [2, 4], [3, 2]]


def test_controller_that_cannot_be_copied_is_refused():
    controller = Integrator()
    controller.lock = threading.Lock()
    with pytest.raises(UserError, match="deepcopy"):
        HostController("baseline_policy", controller, VALVE)


def select_actions(policy_action, *, is_policy_in_control, space=VALVE, baseline=(4.0,), **settings):
    hparams = HParams().replace({"baseline_policy": lambda observation: baseline, **settings})
    supervisor = BaselineSupervisor(hparams, space, np.random.default_rng(0))
    supervisor.is_policy_in_control = is_policy_in_control
    return np.array([supervisor.select_action(0, None, policy_action, t == 0) for t in range(2000)])


def test_real_actions_are_the_baseline_plus_excitation_until_the_policy_takes_over():
    actions = select_actions(np.array([9.0]), is_policy_in_control=False, exploration_share=0.05)
    assert (actions.mean(), actions.std()) == pytest.approx((4, 0.5), abs=0.07)


def test_real_actions_stay_within_the_deviation_including_excitation():
    actions = select_actions(np.array([6.0]), is_policy_in_control=True, max_action_deviation=0.2)
    assert actions.max() == 6
    assert actions.min() >= 2


def test_discrete_baseline_is_sometimes_replaced_at_random():
    space = Discrete(4, start=1)
    actions = select_actions(1, is_policy_in_control=False, space=space, baseline=3, exploration_share=0.2)
    assert np.bincount(actions)[1:] / len(actions) == pytest.approx([0.05, 0.05, 0.85, 0.05], abs=0.02)


@pytest.mark.parametrize("correction", [-50.0, 0.0, 50.0])
def test_sampled_actions_stay_within_the_deviation_from_the_clone(correction):
    coding = ActionCoding(VALVE)
    network = BaselineNetwork(np.random.default_rng(0), np.zeros(2, bool), coding, 0.1)
    network.clone.output.bias.assign([[-0.2]])  # The raw action of 4.
    distribution = ActionDistribution(
        coding, tf.fill([500, 1], correction), tf.zeros([1]), tf.zeros([500, 0])
    )
    samples = network.add_correction(tf.zeros([500, 2]), distribution).sample(3.0, tf.constant(0, tf.uint64))
    actions = coding.to_action(samples).numpy()
    assert np.abs(actions - 4).max() == pytest.approx(1, abs=1e-5)


def test_no_learner_can_train_the_clone():
    network = BaselineNetwork(np.random.default_rng(0), np.zeros(2, bool), ActionCoding(VALVE), None)
    assert network.variables
    assert not network.trainable_variables
