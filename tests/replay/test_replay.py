import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl.replay import reward_gaps
from worldmodel_rl.replay.buffer import NO_INDEX, Episode, ReplayBuffer


def open_replay(directory, shape=(1,)):
    return ReplayBuffer(Path(directory), Box(0, 255, shape, np.uint8), Discrete(2))


def append_row(replay, **columns):
    row = np.zeros(1, replay.dtype)
    for name, value in columns.items():
        row[name] = value
    replay.append(row)


def append_episode(replay):
    append_row(replay, first=True, observation=1)
    append_row(replay, reward=2, observation=2)
    append_row(replay, reward=3, observation=3, terminated=True)


@pytest.mark.parametrize("shape", [(1,), (64, 64, 3)])
def test_rows_persist_without_close(tmp_path, shape):
    append_episode(open_replay(tmp_path, shape))
    replay = open_replay(tmp_path, shape)
    assert (len(replay), replay.num_steps, replay.episodes) == (3, 2, [Episode(5.0, 2, False)])
    assert replay.get_observations(np.array([2, 0])).reshape(2, -1).mean(axis=1).tolist() == [3, 1]


def test_partial_write_loses_only_last_row(tmp_path):
    replay = open_replay(tmp_path)
    append_episode(replay)
    log_path = tmp_path / "steps.log"
    content = log_path.read_bytes()
    for size in range(replay["offset"][2], len(content)):
        log_path.write_bytes(content[:size])
        append_row(open_replay(tmp_path), first=True, observation=9)
        assert open_replay(tmp_path)["observation"].ravel().tolist() == [1, 2, 9]


@pytest.mark.parametrize("shape", [(1,), (64, 64, 3)])
@pytest.mark.parametrize("writable", [True, False])
def test_flipped_bit_loses_at_most_one_row_and_keeps_original(tmp_path, shape, writable):
    replay = open_replay(tmp_path, shape)
    for value in range(6):
        append_row(replay, first=value == 0, observation=value)
    log_path = tmp_path / "steps.log"
    content = log_path.read_bytes()
    for offset in range(replay["offset"][2], replay["offset"][3], 3):
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1
        log_path.write_bytes(corrupt_content)
        recovered = ReplayBuffer(tmp_path, Box(0, 255, shape, np.uint8), Discrete(2), writable=writable)
        values = recovered.get_observations(np.arange(len(recovered))).reshape(len(recovered), -1)[:, 0]
        assert set(values) >= {0, 1, 3, 4, 5}
        steps = recovered.get_step_indices()
        assert (values[steps] == values[recovered["previous"][steps]] + 1).all()
        assert corrupt_content in [path.read_bytes() for path in tmp_path.glob("steps.log*")]
        assert writable or log_path.read_bytes() == corrupt_content


def test_tail_zeroed_within_a_record_is_reported_and_removed(tmp_path, caplog):
    replay = open_replay(tmp_path)
    append_episode(replay)
    log_path = tmp_path / "steps.log"
    content = log_path.read_bytes()
    log_path.write_bytes(content[: replay["offset"][2] + 9].ljust(4096, b"\0"))
    assert open_replay(tmp_path).num_steps == 1
    assert f"at byte {replay['offset'][2]}" in caplog.text
    assert log_path.read_bytes() == content[: replay["offset"][2]]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=30))
def test_sequence_indices_stay_within_episode(rows):
    with tempfile.TemporaryDirectory() as directory:
        replay = open_replay(directory)
        episode_ids = []
        episode_id_by_env = {}
        for index, (env, is_reset) in enumerate(rows):
            first = is_reset or env not in episode_id_by_env
            append_row(replay, env=env, first=first)
            if first:
                episode_id_by_env[env] = index
            episode_ids.append(episode_id_by_env[env])
        for start, sequence in enumerate(replay.get_sequence_indices(np.arange(len(rows)), 4).T):
            expected = [
                index for index in range(start, len(rows)) if episode_ids[index] == episode_ids[start]
            ]
            assert sequence.tolist() == [*expected, *[NO_INDEX] * 4][:4]


@pytest.mark.parametrize(
    ("rewards", "terminated", "expected"),
    [([0, 0], True, False), ([-1, -1], False, False), ([1, 1], True, True), ([0, 1], False, True)],
)
def test_reward_signal_requires_varying_or_terminating_rewards(tmp_path, rewards, terminated, expected):
    replay = open_replay(tmp_path)
    append_row(replay, first=True)
    append_row(replay, reward=rewards[0])
    append_row(replay, reward=rewards[1], terminated=terminated)
    assert replay.has_reward_signal() == expected


def make_replay_with_rewards(rewards):
    replay = ReplayBuffer(None, Discrete(1), Discrete(1))
    append_row(replay, first=True)
    replay.append(replay.make_rows(len(rewards), {"reward": rewards}))
    return replay


@pytest.fixture(scope="module")
def sparse_reward_replay():
    """Gaps of 50, 100 and 70 steps that end in a reward, then 5000 steps without one."""
    return make_replay_with_rewards([*[0] * 50, 1, *[0] * 100, -1, *[0] * 70, 1, *[0] * 5000])


def test_steps_since_reward_resets_at_nonzero_reward(sparse_reward_replay):
    assert sparse_reward_replay["steps_since_reward"][[50, 51, 52, -1]].tolist() == [50, 0, 1, 5000]


def test_max_reward_gap_is_infinite_before_first_reward():
    assert reward_gaps.compute_max_reward_gap(make_replay_with_rewards([0] * 50)) == np.inf


def test_max_reward_gap_is_three_times_median_gap(sparse_reward_replay):
    assert reward_gaps.compute_max_reward_gap(sparse_reward_replay) == 3 * 70


def test_long_reward_gap_is_subsampled_to_twice_max_gap(sparse_reward_replay):
    kept_indices = reward_gaps.subsample_reward_gaps(sparse_reward_replay)
    assert np.array_equal(kept_indices[:400], np.arange(1, 401))
    assert np.sum(kept_indices > 223) == pytest.approx(2 * 210 - 210**2 / 5000, abs=10)
