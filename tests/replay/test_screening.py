import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from worldmodel_rl.replay import outliers
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.screening import ReadingScreen

ROW_COUNT = 600
NO_TERMINATIONS = np.zeros(ROW_COUNT, bool)
UNBOUNDED = (-np.inf, np.inf)
FAULTS = [
    (1e12, [123]),
    (-1e12, [0]),
    (3e38, [ROW_COUNT - 1]),
    (-9999, [123]),
    (-9999, range(200, 212)),
    (-9999, range(7, ROW_COUNT, 25)),
    (1e12, range(7, ROW_COUNT, 25)),
]


def generate_column(rng):
    """Returns a valid column: continuous, constant, a clock, heavy-tailed or rarely nonzero."""
    scale = 10 ** rng.uniform(-3, 2)
    is_event = rng.random(ROW_COUNT) < rng.choice([0.002, 0.02])
    return [
        scale * rng.normal(3, 1, ROW_COUNT),
        np.full(ROW_COUNT, scale),
        np.arange(ROW_COUNT, dtype=float),
        scale * rng.lognormal(0, 1, ROW_COUNT) / 10,
        scale * is_event,
        rng.normal(0, 1e-4, ROW_COUNT) - 100 * is_event,
    ][rng.integers(6)]


@pytest.mark.parametrize(("value", "rows"), FAULTS)
def test_exactly_the_faulty_readings_are_suspect(value, rows):
    rng = np.random.default_rng(0)
    for _ in range(30):
        values = generate_column(rng)
        values[rows] = value
        for is_suspect in (
            outliers.find_suspect_rewards(values, NO_TERMINATIONS),
            outliers.find_suspect_observations(values, NO_TERMINATIONS, UNBOUNDED),
        ):
            assert np.flatnonzero(is_suspect).tolist() == list(rows)


@pytest.mark.parametrize(("noise", "rare_reward"), [(0, 1), (0, 1e6), (0.01, -100), (0.01, 9999), (1, -1e5)])
def test_true_rare_reward_is_kept(noise, rare_reward):
    rewards = np.random.default_rng(0).normal(0, noise, ROW_COUNT)
    rewards[123] = rare_reward
    assert not outliers.find_suspect_rewards(rewards, NO_TERMINATIONS).any()


@pytest.mark.parametrize("penalty", [-999, -9999, -1e12])
def test_repeated_terminal_penalty_is_kept(penalty):
    terminated = np.arange(ROW_COUNT) % 100 == 99
    assert not outliers.find_suspect_rewards(np.where(terminated, penalty, 1.0), terminated).any()


@pytest.mark.parametrize(
    "values",
    [
        np.where(np.arange(ROW_COUNT) == 5, 4e8, 0),
        np.where(np.arange(ROW_COUNT) % 50 == 0, 3000, np.sin(np.arange(ROW_COUNT))),
        1.05 ** np.arange(ROW_COUNT),
        np.arange(ROW_COUNT) + 400.0,
    ],
    ids=["rarely_nonzero", "repeated_peak", "exponential", "counter_reaching_999"],
)
def test_valid_observation_column_is_kept(values):
    assert not outliers.find_suspect_observations(values, NO_TERMINATIONS, UNBOUNDED).any()


def test_sentinel_at_a_declared_bound_is_kept():
    values = np.where(np.arange(ROW_COUNT) % 9 == 0, 999.0, 5)
    assert not outliers.find_suspect_observations(values, NO_TERMINATIONS, (0, 999)).any()


@pytest.fixture(params=[2, 600], ids=["in_memory", "on_disk"])
def faulty_replay(request, tmp_path):
    """Two interleaved envs with one episode of 20 steps each, and the rows as they were appended."""
    space = Dict({"a": Discrete(2), "b": Box(-np.inf, np.inf, (request.param,), np.float32)})
    replay = ReplayBuffer(tmp_path, space, Discrete(2))
    times, envs = np.divmod(np.arange(42), 2)
    values = np.repeat((times + 50.0 * envs)[:, None], request.param, axis=1)
    values[[10, 12], 1] = -9999
    columns = {"env": envs, "first": times == 0, "truncated": times == 20, "reward": times > 0}
    rows = replay.make_rows(42, columns | {"observation": {"a": envs, "b": values}})
    rows["reward"][21] = -1e12
    screen = ReadingScreen(replay)
    for part in np.split(rows, [11, 30]):
        replay.append(part)
        screen.update_repairs()
    yield replay, rows
    replay.close()


def test_suspect_observation_is_interpolated_within_its_episode(faulty_replay):
    replay, _ = faulty_replay
    assert replay.get_observations(np.arange(8, 15))["b"][:, 1].tolist() == [4, 54, 5, 55, 6, 56, 7]


def test_episode_returns_exclude_suspect_rewards(faulty_replay):
    assert [episode.episode_return for episode in faulty_replay[0].episodes] == [20, 20]


def test_steps_with_a_suspect_reading_are_not_sampled(faulty_replay):
    assert set(range(2, 42)) - set(faulty_replay[0].get_step_indices()) == {10, 12, 14, 21}


def test_stored_rows_stay_as_recorded(faulty_replay):
    replay, rows = faulty_replay
    assert replay.get_rows(np.arange(42)).tobytes() == rows.tobytes()


def test_value_that_becomes_frequent_is_restored():
    replay = ReplayBuffer(None, Box(-np.inf, np.inf, (1,)), Discrete(2))
    values = np.where(np.arange(200) % 20 == 10, 5000, np.sin(np.arange(200)))[:, None]
    rows = replay.make_rows(200, {"first": np.arange(200) == 0, "observation": values})
    screen = ReadingScreen(replay)
    repair_counts = []
    for part in np.split(rows, [20]):
        replay.append(part)
        screen.update_repairs()
        repair_counts.append(len(replay.repairs))
    assert repair_counts == [1, 0]
    assert replay.revised_rows == [10, 10]
