"""End-to-end tests of the object model. Compilation is slow, so the tests share their training runs."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import worldmodel_rl
from toy_envs import Catch, Rain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def catch_run(tmp_path_factory):
    return worldmodel_rl.train(
        Catch,
        tmp_path_factory.mktemp("catch"),
        num_real_env_frames=1500,
        epochs=3,
        model_num_slots=3,
        ppo_epochs_num=20,
        eval_batch_size=30,
        eval_world_model=False,
    )


@pytest.fixture(scope="module")
def simulator(catch_run):
    return worldmodel_rl.SimulatedGymEnv(catch_run.directory)


@pytest.fixture(scope="module")
def paired_steps(catch_run, simulator):
    """Per-step results of 10 episodes in which the real env and the simulator get the same actions."""
    env = Catch()
    agent = worldmodel_rl.load_agent(catch_run.directory)
    steps = {"real_reward": [], "simulated_reward": [], "wrong_pixel_count": []}
    for seed in range(10):
        frame, _ = env.reset(seed=seed)
        simulator.reset(seed=seed, options={"observations": [frame]})
        agent.reset()
        terminated = False
        while not terminated:
            action = agent.act(frame, deterministic=True)
            frame, reward, terminated, _, _ = env.step(action)
            simulated_frame, simulated_reward, *_ = simulator.step(action)
            error = np.abs(simulated_frame / 255 - frame.transpose(1, 2, 0)).max(axis=-1)
            steps["real_reward"].append(reward)
            steps["simulated_reward"].append(simulated_reward)
            steps["wrong_pixel_count"].append((error > 0.1).sum())
    return steps


def test_policy_learns_catch_from_frames(catch_run):
    assert np.mean(catch_run.results["eval_returns"]) > 0.8


def test_simulator_passes_gymnasium_env_checker(simulator):
    check_env(simulator, skip_render_check=True)


def test_agent_scores_in_real_env_and_simulator(paired_steps):
    assert sum(paired_steps["real_reward"]) >= 6
    assert sum(paired_steps["simulated_reward"]) >= 6


def test_simulated_frames_match_real_frames(paired_steps):
    assert np.mean(paired_steps["wrong_pixel_count"]) < 4  # The ball and the paddle cover 16 pixels.


@pytest.mark.slow
def test_added_slots_are_restored_after_env_failure(tmp_path):
    settings = {"epochs": 2, "eval_batch_size": 0, "eval_world_model": False, "ppo_epochs_num": 0}
    with pytest.raises(ConnectionError):
        worldmodel_rl.train(lambda: Rain(failure_step=300), tmp_path, "rlmb_tiny", **settings)
    assert worldmodel_rl.train(Rain, tmp_path, "rlmb_tiny", **settings).results["real_steps"] == 400
    frame, _ = Rain().reset(seed=1)
    simulated_frame, _ = worldmodel_rl.SimulatedGymEnv(tmp_path).reset(options={"observations": [frame]})
    assert (simulated_frame[..., 0] == frame).all()
