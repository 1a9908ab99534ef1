"""Color quantization and sensor noise estimation."""

import numpy as np
import tensorflow as tf
from scipy.spatial import KDTree

from worldmodel_rl.core.nests import make_tf_function
from worldmodel_rl.models.objects.perception.variables import make_state_variable

NUM_CLASSES = 128
UNKNOWN_CLASS = NUM_CLASSES - 1  # The class of colors that are far from all colors in the fitted frames.
BINS_PER_CHANNEL = 64  # The resolution of the lookup table.
BIN_WIDTH = 256 // BINS_PER_CHANNEL
MIN_TOLERANCE = 7.0  # Colors within this distance are equal, even in noise-free frames.
SHADING_TOLERANCE = 22.0  # The maximum shift per channel from soft edges or shadows in photographic frames.
MIN_CLASS_RADIUS = 24.0  # An unseen color within this distance of a class is assigned to that class.
NOISE_SIGMAS = {1: 4.2, 3: 5.0}  # By channel count. Noise exceeds this in about 2 of 100,000 pixels.
MAX_NOISE_STD = 16.0  # Larger differences between frames are attributed to motion.


class Palette(tf.Module):
    """A lookup table from colors to palette classes."""

    def __init__(self, channels: int) -> None:
        super().__init__(name="palette")
        self.channels = channels
        self.lookup = make_state_variable("lookup", (BINS_PER_CHANNEL**channels,), tf.uint8)
        self.tolerance = make_state_variable("tolerance", (), fill_value=MIN_TOLERANCE)

    @property
    def is_photographic(self) -> bool:
        """Whether the fitted frames have sensor noise or smooth shading instead of flat colors."""
        return bool(self.tolerance > MIN_TOLERANCE)

    def fit(self, frames: np.ndarray, next_frames: np.ndarray) -> None:
        """Fits the classes and the tolerance to uint8 `frames` [N, H, W, C] and their `next_frames`."""
        channels = self.channels
        stride = max(1, len(frames) // 16)
        noise_std = estimate_noise_std(frames[::stride], next_frames[::stride])
        tolerance = max(MIN_TOLERANCE, NOISE_SIGMAS[channels] * noise_std)
        if noise_std or np.diff(frames[::stride], axis=2).any(axis=-1).mean() > 0.5:
            tolerance = max(tolerance, SHADING_TOLERANCE * channels**0.5)
        counts = np.bincount(self._get_bins(frames).numpy().ravel(), minlength=BINS_PER_CHANNEL**channels)
        bin_indices = np.indices((BINS_PER_CHANNEL,) * channels).reshape(channels, -1).T
        bin_centers = bin_indices * BIN_WIDTH + (BIN_WIDTH - 1) / 2
        observed_colors = bin_centers[np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]]

        radius = tolerance
        while len(class_colors := _select_cluster_leaders(observed_colors, radius)) > UNKNOWN_CLASS:
            radius *= 1.4
        max_distance = max(MIN_CLASS_RADIUS, 1.5 * radius)
        distance, nearest_class = KDTree(class_colors).query(bin_centers, distance_upper_bound=max_distance)
        self.lookup.assign(np.where(np.isfinite(distance), nearest_class, UNKNOWN_CLASS).astype(np.uint8))
        self.tolerance.assign(tolerance)

    def classify_colors(self, colors: tf.Tensor) -> tf.Tensor:
        """Maps uint8 `colors` [..., C] to uint8 palette classes [...]."""
        return tf.gather(self.lookup, self._get_bins(colors))

    @make_tf_function
    def are_different(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """Returns bool [...]: whether the uint8 colors [..., C] are more than `tolerance` apart."""
        deltas = [
            tf.cast(first[..., channel], tf.float32) - tf.cast(second[..., channel], tf.float32)
            for channel in range(self.channels)
        ]
        return sum(delta * delta for delta in deltas) > self.tolerance**2

    @make_tf_function
    def _get_bins(self, colors: tf.Tensor) -> tf.Tensor:
        bin_index = 0
        for channel in range(self.channels):
            bin_index = bin_index * BINS_PER_CHANNEL + tf.cast(colors[..., channel] // BIN_WIDTH, tf.int32)
        return bin_index


def estimate_noise_std(frames: np.ndarray, next_frames: np.ndarray) -> float:
    """Estimates the standard deviation of the sensor noise from `frames` and their `next_frames`.

    Motion inflates temporal differences and texture inflates spatial ones, so the smaller median is used.
    """
    values = frames.astype(np.int16)
    delta = min(np.median(np.abs(values - next_frames)), np.median(np.abs(np.diff(values, axis=2))))
    # The median absolute difference is 0.954 sigma, and about half of that if half of the values saturate.
    saturated_fraction = min(0.5, float(np.mean((frames == 0) | (frames == 255))))
    return min(MAX_NOISE_STD, float(delta + 0.5 * (delta > 0)) / (0.954 - saturated_fraction))


def _select_cluster_leaders(colors: np.ndarray, radius: float) -> np.ndarray:
    """Selects up to `NUM_CLASSES` of `colors`, skipping those within `radius` of an earlier selection."""
    leaders: list[np.ndarray] = []
    while len(colors) and len(leaders) <= UNKNOWN_CLASS:
        leaders.append(colors[0])
        colors = colors[np.square(colors - colors[0]).sum(axis=1) > radius**2]
    return np.array(leaders)
