import numpy as np
import pytest

import worldmodel_rl
from history_support import simulate_tank

SENSOR_STD = 0.1
WEATHER = np.round(np.sin(np.arange(1200) / 9), 6)
BATCH_SIZE = 256


def simulate_room():
    """A tank with two steps of dead time and a noisy sensor, plus the effect of the exogenous `WEATHER`."""
    levels, actions = simulate_tank(len(WEATHER), 0, dead_time=2, sensor_std=SENSOR_STD)
    return {"observation": np.column_stack([levels[:, 0] + WEATHER, WEATHER]), "action": actions}


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("room")
    worldmodel_rl.train(None, directory, data=simulate_room(), exogenous=1, model_train_steps=200)
    return worldmodel_rl.SimulatedBatchGymEnv(directory, BATCH_SIZE, max_episode_steps=-1)


def simulate_actions(simulator, actions, history_length=20):
    """Returns the observations [time, batch, 2] that follow the log's step 100."""
    log = simulate_room()
    steps = slice(100 - history_length, 100)
    history = {"observations": log["observation"][steps.start : 101], "actions": log["action"][steps]}
    simulator.reset(seed=0, options=history)
    return np.stack([simulator.step(np.full([BATCH_SIZE, 1], action))[0] for action in actions])


def test_action_takes_effect_after_the_dead_time(simulator):
    opened, closed = (simulate_actions(simulator, [action, 0, 0, 0]) for action in (0.5, -0.5))
    assert (opened - closed)[..., 0].mean(axis=1) == pytest.approx([0, 0, 0.5, 0.45], abs=0.06)


def test_sensor_noise_does_not_accumulate(simulator):
    levels = simulate_actions(simulator, np.zeros(40)) @ [1, -1]
    # As process noise, it would grow to sqrt(2) * SENSOR_STD / sqrt(1 - 0.9 ** 2) = 3.2 * SENSOR_STD.
    assert 0.8 * SENSOR_STD < levels[-1].std() < 1.7 * SENSOR_STD


def test_exogenous_column_takes_only_recorded_values(simulator):
    assert np.isin(simulate_actions(simulator, np.zeros(40))[..., 1], WEATHER).all()


def test_exogenous_column_follows_a_recorded_sequence(simulator):
    weather = simulate_actions(simulator, np.zeros(20))[:, 0, 1]
    assert weather == pytest.approx(WEATHER[101:121], abs=1e-6)


def test_what_if_from_one_observation_is_wider_than_with_history(simulator):
    alone, with_history = (simulate_actions(simulator, [0], length)[0] @ [1, -1] for length in (0, 20))
    assert 1.5 * with_history.std() < alone.std() < 1


def test_exogenous_is_refused_with_model_memory(tmp_path):
    with pytest.raises(worldmodel_rl.UserError, match="cannot be combined with model_memory"):
        worldmodel_rl.train("Pendulum-v1", tmp_path, exogenous=2, model_memory=True)


@pytest.mark.slow
def test_distinct_outcomes_are_not_averaged(tmp_path):
    rng = np.random.default_rng(0)
    positions = np.zeros([1500, 1])
    for t in range(1499):
        positions[t + 1] = 0.8 * positions[t] + (1 if rng.random() < 0.3 else -1)
    data = {"observation": positions, "action": rng.uniform(-1, 1, [1500, 1])}
    worldmodel_rl.train(None, tmp_path, data=data, model_history_length=4)
    simulator = worldmodel_rl.SimulatedBatchGymEnv(tmp_path, 2000)
    simulator.reset(seed=0, options={"observations": positions[:10], "actions": data["action"][:9]})
    jumps = simulator.step(np.zeros([2000, 1]))[0][:, 0] - 0.8 * positions[9]
    assert np.mean(np.abs(np.abs(jumps) - 1) < 0.2) > 0.95
    assert np.mean(jumps > 0) == pytest.approx(0.3, abs=0.1)
