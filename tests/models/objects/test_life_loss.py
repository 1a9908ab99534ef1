import numpy as np
import pytest
from gymnasium.spaces import Discrete

from worldmodel_rl.models.encoder import FrameStack
from worldmodel_rl.models.objects.life_loss import LifeLossExperience, find_life_loss_onsets
from worldmodel_rl.replay.buffer import ReplayBuffer


def make_lives(directory, stationary_steps):
    """Returns a replay buffer with one 30-step life per entry of `stationary_steps`, and the positions.

    The player moves 10 pixels per step, and is then stationary for that many steps.
    """
    replay = ReplayBuffer(directory, Discrete(1), Discrete(1))
    rows = np.zeros(1 + 30 * len(stationary_steps), replay.dtype)
    rows["first"][0] = True
    rows["life_lost"][30::30] = True
    replay.append(rows)
    x = np.concatenate([*(10 * np.minimum(np.arange(30), 30 - count) for count in stationary_steps), [0]])
    return replay, np.stack([np.zeros_like(x), x], axis=1)


def test_onsets_use_low_quantile_of_stationary_steps(tmp_path):
    replay, player_position = make_lives(tmp_path, [8, 8, 20, 8, 8, 12])
    onsets = find_life_loss_onsets(replay, player_position, tolerance=4)
    assert onsets.tolist() == [23, 53, 83, 113, 143, 173]


@pytest.mark.parametrize(
    "stationary_steps", [[1, 1, 20, 20, 20, 1], [8, 8]], ids=["no_animation", "too_few_lives"]
)
def test_onsets_are_empty_without_evidence_of_animation(tmp_path, stationary_steps):
    assert not len(find_life_loss_onsets(*make_lives(tmp_path, stationary_steps), tolerance=4))


def test_experience_reports_onsets_and_recorded_life_losses(tmp_path):
    replay, _ = make_lives(tmp_path, [8])
    experience = LifeLossExperience(replay, FrameStack((4, 4, 1), Discrete(1), 1))
    experience.life_loss_indices = np.array([23])
    _, _, life_lost = experience.get_outcomes(np.arange(len(replay)))
    assert np.flatnonzero(life_lost).tolist() == [23, 30]
