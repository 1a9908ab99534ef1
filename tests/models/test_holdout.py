import numpy as np
import pytest

from history_support import make_replay
from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.models.holdout import HoldoutSplit


@pytest.fixture(scope="module")
def is_held_out():
    """[members, blocks, rows of a block]."""
    replay, *_ = make_replay(np.zeros([6400, 1]), np.zeros([6400, 1]))
    split = HoldoutSplit(ModelSettings(), 4)
    return split.is_held_out(replay, np.arange(6400), np.arange(4)[:, None]).reshape(4, -1, 32)


def test_logged_steps_are_held_out_in_whole_blocks(is_held_out):
    assert np.array_equal(is_held_out.all(axis=2), is_held_out.any(axis=2))


def test_each_member_holds_out_its_share(is_held_out):
    assert is_held_out.mean(axis=(1, 2)) == pytest.approx([0.1] * 4, abs=0.01)


def test_no_step_is_held_out_by_two_members(is_held_out):
    assert is_held_out.sum(axis=0).max() == 1
