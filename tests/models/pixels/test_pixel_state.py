import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from worldmodel_rl.models.pixels.state import PixelEncoder, PixelExperience
from worldmodel_rl.replay.buffer import ReplayBuffer

FRAME_SHAPE = (8, 8, 1)


@pytest.fixture
def encoder():
    return PixelEncoder(FRAME_SHAPE, Discrete(2), 3, [1, 1, 0])


@pytest.fixture
def replay(tmp_path):
    """Two episodes, whose constant frames have the values 1 to 4 and 5 to 6."""
    replay = ReplayBuffer(tmp_path, Box(0, 255, FRAME_SHAPE, np.uint8), Discrete(2))
    rows = np.zeros(6, replay.dtype)
    rows["first"] = [1, 0, 0, 0, 1, 0]
    rows["observation"] = np.arange(1, 7)[:, None, None, None]
    replay.append(rows)
    return replay


def test_replay_stacks_are_zero_padded_at_episode_start(replay, encoder):
    stacks = PixelExperience(replay, encoder).get_states(np.array([1, 3, 5])).frames
    assert stacks[:, 0, 0].tolist() == [[0, 1, 2], [2, 3, 4], [0, 5, 6]]


def test_replay_stack_equals_online_encoder_state(replay, encoder):
    frames = replay.get_observations(np.arange(2))
    state = encoder.observe(encoder.encode_initial_state(frames[:1]), tf.zeros([1], tf.int64), frames[1:])
    assert np.array_equal(state.frames, PixelExperience(replay, encoder).get_states(np.array([1])).frames)
