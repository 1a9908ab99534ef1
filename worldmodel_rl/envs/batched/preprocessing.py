"""Conversion of image observations to frames: uint8, channels last, grayscale or RGB."""

import colorsys
import math
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.spaces import MIN_FRAME_SIDE, convert_to_array, get_channel_axis

_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R BT.601


class Preprocessor:
    """The identity preprocessor. `space` is the space of the output."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space

    def __call__(self, observations: tf.Tensor) -> tf.Tensor:
        """Converts a batch of the env's `observations` to values of `space`."""
        return observations

    def is_output(self, observations: Any) -> bool:
        """Returns whether `observations`, one or a batch, are preprocessed and cannot be the env's own."""
        return False


class FramePreprocessor(Preprocessor):
    """Transposes, rescales, resizes and recolors images of `source_space`. Identity stages are skipped.

    The images of a stack, which may be consecutive frames or different cameras, are tiled in one frame.
    """

    def __init__(self, source_space: Box, hparams: HParams) -> None:
        self._source_space = source_space
        shape = source_space.shape[-3:]
        self._is_channels_first = len(shape) == 3 and get_channel_axis(shape) == 0
        self._source_shape = (*shape[1:], shape[0]) if self._is_channels_first else (*shape, 1)[:3]
        height, width, channels = self._source_shape
        image_count = math.prod(source_space.shape[:-3])
        column_count = max(
            count for count in range(1, math.isqrt(image_count) + 1) if not image_count % count
        )
        self._grid_shape = (image_count // column_count, column_count)
        height *= self._grid_shape[0]
        width *= self._grid_shape[1]
        self._tiled_shape = (height, width, channels)
        self._color_matrix = _make_color_matrix(channels, hparams.grayscale)
        height //= hparams.resize_height_factor
        width //= hparams.resize_width_factor
        if min(height, width) < MIN_FRAME_SIDE:
            raise UserError(
                f"resize_height_factor and resize_width_factor give frames of {height} by {width} pixels. "
                f"Each side must be at least {MIN_FRAME_SIDE}."
            )
        factor = math.ceil(max(height, width) / hparams.max_frame_size)
        self._output_size = (max(height // factor, MIN_FRAME_SIDE), max(width // factor, MIN_FRAME_SIDE))
        super().__init__(Box(0, 255, (*self._output_size, self._color_matrix.shape[1]), np.uint8))

    def __call__(self, observations: tf.Tensor) -> tf.Tensor:
        if self._source_space == self.space and self._source_space.dtype == np.uint8:
            return observations
        low = float(self._source_space.low.min())
        high = float(self._source_space.high.max())
        frames = (tf.cast(observations, tf.float32) - low) * (255 / (high - low or 1))
        if self._is_channels_first:
            frames = tf.transpose(tf.reshape(frames, [-1, *self._source_space.shape[-3:]]), [0, 2, 3, 1])
        if self._grid_shape != (1, 1):
            frames = tf.reshape(frames, [-1, *self._grid_shape, *self._source_shape])
            frames = tf.transpose(frames, [0, 1, 3, 2, 4, 5])
        frames = tf.reshape(frames, [-1, *self._tiled_shape])
        if self._output_size != self._tiled_shape[:2]:
            frames = tf.image.resize(frames, self._output_size, method="area")
        if self._color_matrix.shape[0] != self._color_matrix.shape[1]:
            frames = tf.tensordot(frames, self._color_matrix, axes=1)
        return tf.saturate_cast(tf.round(frames), tf.uint8)

    def is_output(self, observations: Any) -> bool:
        frames = convert_to_array(observations, "The observation")
        source_space = self._source_space
        if frames.shape[-3:] != self.space.shape or source_space == self.space:
            return False
        if frames.shape[-len(source_space.shape) :] != source_space.shape:
            return True
        if frames.dtype != np.uint8:
            return False
        # The shapes are equal, so only values that are far above the env's bounds identify a frame.
        low = float(source_space.low.min())
        high = float(source_space.high.max())
        return bool(high > 255 or frames.max() > high + min(high - low, (255 - high) / 2))


def _make_color_matrix(channels: int, grayscale: bool) -> np.ndarray:
    """Returns a matrix [channels, 1 or 3]. Channels other than gray or RGB get evenly spaced hues."""
    if channels == 1:
        return np.ones([1, 1], np.float32)
    hues = np.array([colorsys.hsv_to_rgb(index / channels, 1, 1) for index in range(channels)], np.float32)
    rgb_matrix = hues / hues.sum(axis=0)
    return rgb_matrix @ _LUMA_WEIGHTS if grayscale else rgb_matrix
