import gymnasium
import numpy as np
import pytest

from history_support import make_series, simulate_tank
from worldmodel_rl.models.history.selection import select_history_length


def select_length(observations, actions):
    series = make_series(observations, actions)
    return select_history_length(series, series.replay.get_step_indices(), 0)


def simulate_pendulum(step_count):
    env = gymnasium.make("Pendulum-v1", max_episode_steps=step_count)
    actions = np.repeat(np.random.default_rng(0).uniform(-1, 1, [step_count // 2, 1]), 2, axis=0)
    observations = [env.reset(seed=0)[0], *(env.step(2 * action)[0] for action in actions[:-1])]
    return np.array(observations, np.float64), actions


@pytest.mark.parametrize("seed", range(3))
def test_fully_observed_noisy_plant_gets_no_history(seed):
    assert select_length(*simulate_tank(300, seed, process_std=0.2)) == 0


def test_fully_observed_nonlinear_env_gets_no_history():
    assert select_length(*simulate_pendulum(300)) == 0


def test_hidden_velocity_gets_history():
    observations, actions = simulate_pendulum(300)
    assert select_length(observations[:, :2], actions) > 0


@pytest.mark.parametrize("dead_time", [3, 12, 25])
def test_history_covers_the_dead_time(dead_time):
    assert select_length(*simulate_tank(500, 0, dead_time=dead_time, process_std=0.05)) >= dead_time


def test_noisy_sensor_gets_history():
    assert select_length(*simulate_tank(500, 0, sensor_std=0.3)) > 0
