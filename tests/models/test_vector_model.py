import gymnasium
import numpy as np
import pytest

import worldmodel_rl
from toy_envs import CoinFlip


def train_model(env, output_directory, step_count, update_count):
    """Trains only a world model, on random actions, and returns the run directory."""
    settings = {"epochs": 1, "ppo_epochs_num": 0, "eval_batch_size": 0, "model_hidden_size": 64}
    return worldmodel_rl.train(
        env, output_directory, num_real_env_frames=step_count, model_train_steps=update_count, **settings
    ).directory


@pytest.mark.slow
def test_model_samples_bimodal_outcomes_at_their_true_frequencies(tmp_path):
    simulator = worldmodel_rl.SimulatedBatchGymEnv(train_model(CoinFlip, tmp_path, 1500, 1500), 2000)
    simulator.reset(seed=0, options={"observations": [np.float32([0.5, -1])]})
    positions, rewards, *_ = simulator.step(np.zeros(2000, int))
    deltas = positions - [0.5, -1]
    is_up = np.abs(deltas - 1).max(axis=1) < 0.1
    is_down = np.abs(deltas + 1).max(axis=1) < 0.1
    assert np.mean(is_up | is_down) > 0.98
    assert is_up.mean() == pytest.approx(0.3, abs=0.08)
    assert np.mean(rewards == 5 * is_up) > 0.98


@pytest.fixture(scope="module")
def pendulum_simulator(tmp_path_factory):
    run_directory = train_model("Pendulum-v1", tmp_path_factory.mktemp("pendulum"), 1200, 2500)
    return worldmodel_rl.SimulatedGymEnv(run_directory)


@pytest.mark.slow
def test_model_predicts_pendulum_ten_steps_ahead(pendulum_simulator):
    real_env = gymnasium.make("Pendulum-v1")
    rng = np.random.default_rng(0)
    errors = []
    no_change_errors = []
    for seed in range(10):
        initial_observation, _ = real_env.reset(seed=seed)
        pendulum_simulator.reset(seed=seed, options={"observations": [initial_observation]})
        for action in rng.uniform(-2, 2, [10, 1]).astype(np.float32):
            observation, reward, *_ = real_env.step(action)
            predicted_observation, predicted_reward, *_ = pendulum_simulator.step(action)
        errors.append(np.linalg.norm(observation - predicted_observation))
        no_change_errors.append(np.linalg.norm(observation - initial_observation))
    assert sum(errors) < 0.1 * sum(no_change_errors)
    assert predicted_reward == pytest.approx(reward, abs=0.7)


@pytest.mark.slow
def test_uncertainty_is_higher_out_of_distribution(pendulum_simulator):
    pendulum_simulator.reset(seed=0)
    in_distribution_uncertainty = pendulum_simulator.uncertainty([0.0])
    pendulum_simulator.reset(options={"observations": [[3.0, 3.0, 20.0]]})
    assert pendulum_simulator.uncertainty([0.0]) > 5 * in_distribution_uncertainty
