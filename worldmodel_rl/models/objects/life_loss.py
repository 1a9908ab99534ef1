"""Finds the step that causes a life loss. Many games report it only after an uninterruptible animation."""

import numpy as np

from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer

_MIN_ANIMATION_STEPS = 4
_MAX_ANIMATION_STEPS = 64
_MIN_LIFE_COUNT = 5
# Only the first lives are measured: an early policy rarely stops moving, but a trained one may.
_MAX_LIFE_COUNT = 40
_ANIMATION_LENGTH_QUANTILE = 0.15


class LifeLossExperience(Experience):
    """An `Experience` that also reports a life loss at the start of each death animation.

    Attributes:
        life_loss_indices: The replay indices of those steps, from `find_life_loss_onsets`.
    """

    def __init__(self, replay: ReplayBuffer, encoder: Encoder) -> None:
        super().__init__(replay, encoder)
        self.life_loss_indices = np.zeros(0, np.int64)

    def get_outcomes(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        reward, terminated, life_lost = super().get_outcomes(indices)
        return reward, terminated, life_lost | np.isin(indices, self.life_loss_indices)


def find_life_loss_onsets(replay: ReplayBuffer, player_position: np.ndarray, tolerance: float) -> np.ndarray:
    """Returns the replay indices at which death animations start, or no indices if the game has none.

    The animation length is a low quantile of the steps for which the player was stationary before each life
    loss. A model rarely predicts a whole animation, so a simulated player would otherwise avoid most deaths.

    Args:
        replay: The real steps.
        player_position: [len(replay), 2]. The player's position at each index, in pixels.
        tolerance: The distance in pixels by which an animation may move the player.
    """
    # Entry n holds the indices n steps before each life loss.
    history = [np.flatnonzero(replay["life_lost"])]
    no_indices = history[0][:0]
    if len(history[0]) < _MIN_LIFE_COUNT:
        return no_indices
    for _ in range(_MAX_ANIMATION_STEPS):
        history.append(np.where(history[-1] == NO_INDEX, NO_INDEX, replay["previous"][history[-1]]))
    preceding = np.array(history[1:])[:, :_MAX_LIFE_COUNT]
    distance = np.abs(player_position[preceding] - player_position[preceding[0]]).max(axis=-1)
    is_stationary = (preceding != NO_INDEX) & (distance <= tolerance)
    animation_length = int(np.quantile(is_stationary.cumprod(axis=0).sum(axis=0), _ANIMATION_LENGTH_QUANTILE))
    if animation_length < _MIN_ANIMATION_STEPS:
        return no_indices
    # One step into the animation, since the last move before it may also have been within `tolerance`.
    onsets = history[animation_length - 1]
    return onsets[onsets != NO_INDEX]
