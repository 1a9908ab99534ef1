"""Model-based training on envs with nested spaces, partial observability and unnormalized units."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import worldmodel_rl
from support import ListWriter, load_example_main
from toy_envs import QUICK_SETTINGS, Boiler, Cue, Workshop
from worldmodel_rl import UserError
from worldmodel_rl.core import nests

BOILER_REWARD_SCALE = 1e-8


def compute_episode_return(agent, env, seed):
    agent.reset()
    observation, _ = env.reset(seed=seed)
    reward = 0.0
    episode_return = 0.0
    while True:
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation, reward))
        episode_return += reward
        if terminated or truncated:
            return episode_return


@pytest.fixture(scope="module")
def workshop_training(tmp_path_factory):
    """A run with an actor thread and a callback, and the metrics that its writer received."""
    writer = ListWriter()
    run = worldmodel_rl.train(
        Workshop,
        tmp_path_factory.mktemp("workshop"),
        writers=writer,
        callbacks={"step_index": lambda env, observation, info: env.step_index},
        num_real_env_frames=450,
        num_actors=1,
        model_picture_components=4,
        **QUICK_SETTINGS,
    )
    return run, writer


@pytest.mark.slow
def test_async_collection_attributes_steps_and_callbacks_to_their_epoch(workshop_training):
    _, epochs = workshop_training
    assert [epoch["real_steps"] for epoch in epochs] == [150, 300, 450]
    assert [epoch["callbacks/step_index"] for epoch in epochs] == [3, 3, 3]


@pytest.mark.slow
def test_policy_learns_nested_spaces_with_image_and_action_mask(workshop_training):
    run, _ = workshop_training
    # A random policy has a return of about -1, and one that uses only the image or only the force 2.5.
    assert np.mean(run.results["eval_returns"]) > 3.5
    assert compute_episode_return(worldmodel_rl.load_agent(run.directory), Workshop(), 0) > 3.5


@pytest.mark.slow
def test_simulator_preserves_nested_image_and_action_mask(workshop_training):
    run, _ = workshop_training
    simulator = gymnasium.make("WorldModel-v0", model_dir=run.directory, render_mode="rgb_array").unwrapped
    check_env(simulator, skip_render_check=True)
    real, _ = Workshop().reset(seed=0)
    simulated, _ = simulator.reset(options={"observations": [real]})
    assert np.array_equal(simulated["picture"], real["picture"])
    assert np.array_equal(simulator.render()[:12, :12, 0], real["picture"])
    assert simulator.policy_outputs()["action_probabilities"][real["action_mask"] == 0] == [0]


@pytest.fixture(scope="module")
def cue_run(tmp_path_factory):
    settings = QUICK_SETTINGS | {
        "epochs": 2,
        "num_real_env_frames": 1200,
        "simulated_batch_size": 64,
        "eval_batch_size": 0,
    }
    directory = tmp_path_factory.mktemp("cue")
    return worldmodel_rl.train(lambda: Cue(20), directory, "rlmb_vector_recurrent", **settings)


@pytest.mark.slow
def test_recurrent_policy_retains_cue(cue_run):
    agent = worldmodel_rl.load_agent(cue_run.directory)
    assert [compute_episode_return(agent, Cue(20), seed) for seed in range(6)] == [1] * 6


@pytest.mark.slow
def test_recurrent_model_retains_cue(cue_run):
    simulator = worldmodel_rl.SimulatedBatchGymEnv(cue_run.directory, 2)
    simulator.reset(seed=0, options={"observations": [[0, 1]]})
    observations = []
    policy_actions = []
    rewards = []
    for _ in range(26):
        policy_actions.append(simulator.policy_outputs()["action"])
        observation, reward, *_ = simulator.step(0)
        observations.append(observation)
        rewards.append(reward)
    query_steps = np.argmax(np.array(observations) == 3, axis=0) + 1
    assert query_steps == pytest.approx([21, 21], abs=2)
    assert np.array(policy_actions)[query_steps, [0, 1]].tolist() == [0, 1]
    assert np.array(rewards)[query_steps, [0, 1]] == pytest.approx([1, -1], abs=0.01)


@pytest.fixture(scope="module")
def boiler_training(tmp_path_factory):
    """A run, and the tracing count of each `tf.function` that it created."""
    functions = []
    make_tf_function = nests.make_tf_function

    def record_tf_function(*args, **kwargs):
        functions.append(make_tf_function(*args, **kwargs))
        return functions[-1]

    settings = QUICK_SETTINGS | {"num_real_env_frames": 400, "eval_world_model": True}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(nests, "make_tf_function", record_tf_function)
        directory = tmp_path_factory.mktemp("boiler")
        run = worldmodel_rl.train(lambda: Boiler(BOILER_REWARD_SCALE), directory, **settings)
    return run, [function.experimental_get_tracing_count() for function in functions]


def test_policy_learns_env_with_unnormalized_units(boiler_training):
    run, _ = boiler_training
    # The initial policy, with a raw action of zero, has a return of about -12.
    assert np.mean(run.results["eval_returns"]) / BOILER_REWARD_SCALE > -2


def test_training_traces_each_function_once(boiler_training):
    _, tracing_counts = boiler_training
    assert max(tracing_counts) == 1


def test_simulator_predicts_in_env_units(boiler_training):
    run, _ = boiler_training
    simulator = worldmodel_rl.SimulatedGymEnv(run.directory)
    simulator.reset(seed=0, options={"observations": [[101_200, 273.15]]})
    observation, reward, *_ = simulator.step([2.0])
    assert observation.tolist() == [pytest.approx(101_240, abs=25), 273.15]
    assert reward / BOILER_REWARD_SCALE == pytest.approx(-0.52, abs=0.08)


@pytest.fixture(scope="module")
def custom_model_example(tmp_path_factory):
    """The run directory of `examples/own_world_model.py`, and the values that the example returns."""
    directory = tmp_path_factory.mktemp("custom_model")
    return directory, load_example_main("own_world_model")(directory)


def test_custom_world_model_example_learns_dynamics_and_policy(custom_model_example):
    _, (real_return, predicted_observation) = custom_model_example
    assert real_return > -6
    assert predicted_observation == pytest.approx([1.1, 0.1], abs=0.01)


def test_simulator_requires_custom_world_model_of_run(custom_model_example):
    directory, _ = custom_model_example
    with pytest.raises(UserError, match="trained with world_model=LinearModel"):
        worldmodel_rl.SimulatedGymEnv(directory)
