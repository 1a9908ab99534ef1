"""The cap on rewards at unvisited positions applies to policy training, and not to the user's simulator."""

import numpy as np
import pytest
import tensorflow as tf

import worldmodel_rl
from toy_envs import Catch
from worldmodel_rl.envs.batched.simulated import StartStatePool
from worldmodel_rl.runs.builders import make_encoder, make_model
from worldmodel_rl.runs.bundles import NUM_SAVED_START_STATES, ModelBundle
from worldmodel_rl.runs.resolve import resolve_new_run


@pytest.fixture(scope="module")
def model_bundle():
    """A model that always predicts a reward of 5, with a median reward of 0 and no visited position."""
    run_spec, _ = resolve_new_run("rlmb_tiny", {"model_xla": False}, Catch)
    model = make_model(run_spec, make_encoder(run_spec))
    for variable in (model.outcome.class_min, model.outcome.class_max, model.outcome.class_mean):
        variable.assign(tf.fill(variable.shape, 5.0))
    model.visitation.visited.assign(tf.zeros_like(model.visitation.visited))
    return ModelBundle(run_spec, model, StartStatePool(model.encoder, NUM_SAVED_START_STATES))


def test_gym_simulator_returns_predicted_reward_at_unvisited_position(model_bundle, tmp_path):
    model_bundle.save(tmp_path)
    simulator = worldmodel_rl.SimulatedGymEnv(tmp_path)
    simulator.reset(seed=0)
    assert simulator.step(0)[1] == 5


def test_conservative_simulator_caps_reward_at_unvisited_position(model_bundle):
    env = model_bundle.make_simulator(1, conservative=True)
    _, result = env.step(env.initial_state(), np.int64([0]), tf.constant(0, tf.uint64))
    assert result.reward.numpy() == [0]


def test_object_model_has_no_int32_variable(model_bundle):
    variables = (*model_bundle.model.variables, *model_bundle.start_states.variables)
    assert tf.int32 not in {variable.dtype for variable in variables}
