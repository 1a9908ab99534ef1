"""The state, encoder and experience of the pixel-space models."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import Space

from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.encoder import FrameStack
from worldmodel_rl.models.experience import StackedExperience
from worldmodel_rl.replay.buffer import ReplayBuffer


class PixelState(NamedTuple):
    """The state of a pixel model. At a real step, `recurrent_state` and `uncertainty` are zero."""

    frames: tf.Tensor  # [..., height, width, n] uint8: the frame stack, oldest first along the channel axis
    recurrent_state: tf.Tensor  # [..., rows, columns, n]: the LSTM states; n is 0 for non-recurrent models
    uncertainty: tf.Tensor  # [...]: the model's uncertainty about the newest frame, in nats


class PixelEncoder(FrameStack):
    """A frame stack whose state also holds the values that the model carries between simulated steps."""

    def __init__(
        self,
        frame_shape: tuple[int, ...],
        action_space: Space[Any],
        stack_size: int,
        recurrent_state_shape: list[int],
    ) -> None:
        super().__init__(frame_shape, action_space, stack_size)
        self.recurrent_state_shape = recurrent_state_shape

    def initial_state(self, batch_size: int) -> PixelState:
        recurrent_state = tf.zeros([batch_size, *self.recurrent_state_shape])
        return PixelState(super().initial_state(batch_size), recurrent_state, tf.zeros([batch_size]))

    def update_state(
        self, state: PixelState, action_features: tf.Tensor, observation_features: tf.Tensor
    ) -> PixelState:
        frames = super().update_state(state.frames, action_features, observation_features)
        return state._replace(frames=frames)

    def features(self, state: PixelState) -> tf.Tensor:
        return state.frames


class PixelExperience(StackedExperience):
    """The replay buffer as `PixelState` values.

    Attributes:
        levels_seen: [channels, 256] bool, whether each intensity level occurs in any real frame.
    """

    def __init__(self, replay: ReplayBuffer, encoder: PixelEncoder) -> None:
        super().__init__(replay, encoder)
        self._recurrent_state_shape = encoder.recurrent_state_shape
        self.levels_seen = np.zeros([encoder.frame_shape[-1], 256], bool)

    def refresh(self, *, from_scratch: bool = False) -> None:
        channels = np.arange(len(self.levels_seen))
        for index in range(self._encoded_count, len(self.replay)):
            self.levels_seen[channels, self.replay.get_observations(np.array([index]))] = True
        super().refresh()

    def get_states(self, indices: np.ndarray) -> Nest:
        recurrent_state = np.zeros([*indices.shape, *self._recurrent_state_shape], np.float32)
        return PixelState(super().get_states(indices), recurrent_state, np.zeros(indices.shape, np.float32))
