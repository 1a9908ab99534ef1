"""The split of the real steps into each ensemble member's training and validation steps."""

import math

import numpy as np

from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.replay.buffer import ReplayBuffer

_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# The first epochs have so few real steps that one block would be a large part of them.
_UNBLOCKED_REAL_ROW_COUNT = 256


class HoldoutSplit:
    """Holds out `model_holdout_share` of the steps for each member, in blocks of consecutive replay rows.

    Neighboring steps are correlated, so only a contiguous block tests a multi-step forecast. Members hold out
    different blocks, and a row never changes sides as the replay buffer grows.

    Attributes:
        block_length: The number of rows in a block.
    """

    def __init__(self, settings: ModelSettings, member_count: int) -> None:
        self.block_length = settings.holdout_block_length
        self._fraction = settings.holdout_share
        self._member_count = member_count

    def is_held_out(self, replay: ReplayBuffer, indices: np.ndarray, member: np.ndarray | int) -> np.ndarray:
        """Returns whether `member`, which broadcasts with `indices`, does not train on each step."""
        blocks = np.where(self._is_in_block(replay, indices), indices // self.block_length, indices)
        return (blocks * _INVERSE_GOLDEN_RATIO + member / self._member_count) % 1 < self._fraction

    def is_in_held_out_block(
        self, replay: ReplayBuffer, indices: np.ndarray, member: np.ndarray | int
    ) -> np.ndarray:
        """Like `is_held_out`, but false for the first real steps, which are held out one at a time."""
        return self.is_held_out(replay, indices, member) & self._is_in_block(replay, indices)

    def split_indices(
        self, replay: ReplayBuffer, step_indices: np.ndarray, member: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the training and validation indices of `member`. If either is empty, both are all steps."""
        is_held_out = self.is_held_out(replay, step_indices, member)
        if is_held_out.all() or not is_held_out.any():
            return step_indices, step_indices
        return step_indices[~is_held_out], step_indices[is_held_out]

    @staticmethod
    def _is_in_block(replay: ReplayBuffer, indices: np.ndarray) -> np.ndarray:
        return (indices >= _UNBLOCKED_REAL_ROW_COUNT) | (replay["env"][indices] < 0)
