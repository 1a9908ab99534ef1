"""Renders observations as RGB images."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import spaces
from worldmodel_rl.envs.batched.preprocessing import FramePreprocessor
from worldmodel_rl.runs.run_spec import RunSpec

_BAR_HEIGHT = 16
_IMAGE_WIDTH = 256
_MAX_BAR_COUNT = 64
_BACKGROUND_COLOR = (250, 250, 250)
_BAR_COLOR = (40, 100, 180)
_AXIS_COLOR = (120, 120, 120)


def render_observation(observation: Any, run_spec: RunSpec) -> np.ndarray:
    """Renders a preprocessed `observation` as a uint8 array of shape [height, width, 3].

    Image leaves are stacked vertically, above a bar chart of the remaining values.
    """
    if run_spec.uses_frames:
        return _convert_to_rgb(observation)
    space = run_spec.observation_space
    images = []
    bar_lengths = [np.zeros(0)]
    for (path, leaf_space), value in zip(
        spaces.get_leaves(space).items(), spaces.flatten_value(space, observation), strict=True
    ):
        if path and isinstance(leaf_space, Box) and spaces.is_image(leaf_space):
            frames = FramePreprocessor(leaf_space, HParams())(value[None])
            images.append(_convert_to_rgb(np.asarray(frames)[0]))
        else:
            bar_lengths.append(_normalize_values(value, leaf_space))
    images.append(_render_bars(np.concatenate(bar_lengths)[:_MAX_BAR_COUNT, None]))
    return np.vstack(
        [np.pad(image, [(0, 0), (0, _IMAGE_WIDTH - image.shape[1]), (0, 0)]) for image in images]
    )


def _convert_to_rgb(frame: np.ndarray) -> np.ndarray:
    return np.broadcast_to(frame, (*frame.shape[:2], 3)).copy()


def _render_bars(lengths: np.ndarray) -> np.ndarray:
    """Renders one horizontal bar per row of `lengths`, [bars, 1], on an axis from -1 to 1."""
    x_values = np.linspace(-1, 1, _IMAGE_WIDTH)
    bar_mask = (x_values >= np.minimum(lengths, 0)) & (x_values <= np.maximum(lengths, 0))
    pixel_mask = bar_mask.repeat(_BAR_HEIGHT, axis=0)[..., None]
    image = np.where(pixel_mask, _BAR_COLOR, _BACKGROUND_COLOR).astype(np.uint8)
    image[::_BAR_HEIGHT] = _BACKGROUND_COLOR
    image[:, _IMAGE_WIDTH // 2] = _AXIS_COLOR
    return image


def _normalize_values(observation: np.ndarray, space: Space[Any]) -> np.ndarray:
    """Maps each element of `observation` to [-1, 1]: linearly if it is bounded, and otherwise by softsign."""
    if not isinstance(space, Box):
        starts, sizes = spaces.get_discrete_ranges(space)
        return np.asarray(2 * (np.ravel(observation) - starts + 0.5) / sizes - 1)
    values = np.ravel(observation).astype(np.float64)
    low = np.ravel(space.low).astype(np.float64)
    high = np.ravel(space.high).astype(np.float64)
    is_bounded = (low > -spaces.MAX_FINITE_BOUND) & (high < spaces.MAX_FINITE_BOUND) & (low < high)
    low = np.where(is_bounded, low, -1)
    high = np.where(is_bounded, high, 1)
    return np.where(is_bounded, 2 * (values - low) / (high - low) - 1, values / (1 + np.abs(values)))
