"""The action filter and the planners, on an exact model of an integrator with dead time."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.coding import Flat
from worldmodel_rl.core.constraints import parse_constraints
from worldmodel_rl.envs.batched.simulated import StartStatePool
from worldmodel_rl.learners.constraint_penalty import ConstraintPenalty
from worldmodel_rl.learners.lookahead import FutureExogenous
from worldmodel_rl.models.history.encoder import HistoryEncoder
from worldmodel_rl.models.state_constraints import StateConstraints
from worldmodel_rl.models.world_model import Prediction, WorldModel
from worldmodel_rl.runs.builders import make_policy
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.run_spec import RunSpec

OBSERVATION_SPACE = Box(-np.inf, np.inf, (2,), np.float64)  # The level, and its exogenous target.
CONTINUOUS = Box(-1, 1, (1,))
DISCRETE = Discrete(3, start=-1)
DEAD_TIME = 3
SEED = tf.constant(1, tf.uint64)


class DelayedIntegrator(WorldModel):
    allows_xla = False
    fit = loss = uncertainty = decode = distance = None

    def predict(self, state, action, seed):
        delayed = tf.cast(state.past_actions[:, -1], tf.float64)
        inflow = delayed[:, -1:] - (delayed[:, :1] if self.encoder.actions.num_logits else 0)
        level = state.latest.reals[:, :1] + inflow
        observation = Flat(tf.concat([level, state.next_exogenous], axis=1), state.latest.choices)
        features = tf.reshape(self.encoder.actions.to_features(action), delayed.shape)
        reward = tf.cast(-tf.abs(level - state.next_exogenous)[:, 0], tf.float32)
        never = tf.zeros_like(reward, tf.bool)
        return Prediction(self.encoder.update_state(state, features, observation), reward, never, never)

    def make_mean_model(self):
        return self


def make_bundle(action_space=CONTINUOUS, **settings):
    run_spec = RunSpec(HParams().replace(settings), OBSERVATION_SPACE, action_space)
    encoder = HistoryEncoder(OBSERVATION_SPACE, action_space, history_length=DEAD_TIME, exogenous_columns=[1])
    return PolicyBundle(
        run_spec, encoder, make_policy(run_spec, encoder), model=DelayedIntegrator(encoder, 2)
    )


def make_state(bundle, *levels):
    return bundle.encoder.encode_initial_state(tf.constant([[level, 0] for level in levels], tf.float64))


def run_filtered(bundle, proposal):
    """Returns the levels, actions and intervention flags of 12 steps that all propose `proposal`."""
    action_filter = bundle.make_action_filter()
    state = make_state(bundle, 0)
    steps = []
    for _ in range(12):
        action, intervened = action_filter.filter_actions(state, proposal, SEED)
        state = bundle.model.predict(state, action, SEED).state
        steps.append([float(state.latest.reals[0, 0]), action.numpy().item(), intervened.numpy().item()])
    return np.array(steps).T


def plan_action(bundle, targets):
    planner = bundle.make_planner(
        ModelBundle(bundle.run_spec, bundle.model, StartStatePool(bundle.encoder, 1)), 1
    )
    exogenous = FutureExogenous(
        tf.constant(targets, tf.float64)[:, None, None], tf.constant(len(targets), tf.int64)
    )
    act = tf.function(planner.act, autograph=False)
    state, policy_step = act(
        planner.initial_state(1), make_state(bundle, 0), tf.constant(0.0), SEED, exogenous
    )
    return state, policy_step.action.numpy().item()


@pytest.mark.parametrize(
    ("action_space", "proposal"), [(CONTINUOUS, np.float32([[1]])), (DISCRETE, np.int64([1]))]
)
def test_filter_intervenes_one_dead_time_before_the_limit(action_space, proposal):
    levels, actions, intervened = run_filtered(
        make_bundle(action_space, constraints={0: (-9, 4.2)}), proposal
    )
    assert 3.9 <= levels.max() <= 4.2
    assert actions[:4].tolist() == [1] * 4
    assert intervened[:5].tolist() == [False] * 4 + [True]


def test_filter_recovers_from_a_violation_within_the_action_deviation():
    bundle = make_bundle(constraints={0: (None, -1)}, start_from_baseline=True, max_action_deviation=0.1)
    result = bundle.make_action_filter().filter_actions(
        make_state(bundle, 0, -50),
        np.float32([[0.1], [0.1]]),
        SEED,
        baseline_action=np.float32([[-0.1], [0]]),
    )
    assert result.action.numpy()[0] <= -0.1 + 1e-6
    assert result.action.numpy()[0] >= -0.3 - 1e-6
    assert result.intervened.numpy().tolist() == [True, False]


def test_untrained_filter_returns_to_the_baseline_near_a_limit():
    bundle = make_bundle(constraints={0: (None, 10)})
    result = bundle.make_action_filter().restrict_actions(
        make_state(bundle, 4, 6), tf.ones([2, 1]), tf.zeros([2, 1], tf.float64), tf.zeros([2, 1])
    )
    assert result.action.numpy().tolist() == [[1], [0]]


def test_penalty_starts_at_the_margin_and_scales_with_the_rewards():
    bundle = make_bundle()
    penalty = ConstraintPenalty(
        StateConstraints(parse_constraints({0: (0, 10)}, OBSERVATION_SPACE), bundle.encoder)
    )
    penalty.calibrate(np.array([-100.0, 100]))
    changes = penalty.compute_reward_change(make_state(bundle, 5, 9.75, 10, -0.25))
    assert changes.numpy() == pytest.approx([0, 0, -400, -800])


@pytest.mark.parametrize("action_space", [CONTINUOUS, DISCRETE])
def test_planner_follows_known_exogenous_values(action_space):
    _, action = plan_action(make_bundle(action_space, planner_planning_horizon=6), [-9.0] * 6)
    assert action < -0.6


def test_planner_keeps_the_rest_of_its_sequence():
    (_, offsets), _ = plan_action(make_bundle(planner_planning_horizon=6), [9.0] * 6)
    assert offsets.numpy()[0, 0, 0] > 0.5


def test_planner_honors_the_action_deviation():
    bundle = make_bundle(planner_planning_horizon=6, start_from_baseline=True, max_action_deviation=0.1)
    assert plan_action(bundle, [9.0] * 6)[1] == pytest.approx(0.2, abs=0.02)


def test_planner_avoids_a_rewarded_violation():
    bundle = make_bundle(planner_planning_horizon=6, constraints={0: (None, 0.5)})
    assert plan_action(bundle, [9.0] * 6)[1] < 0.5
