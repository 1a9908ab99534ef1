"""Clusters detections by appearance: color, size and region of the frame."""

import numpy as np
import tensorflow as tf
from scipy import ndimage

from worldmodel_rl.core.nests import make_tf_function
from worldmodel_rl.models.objects.perception.scene import Detections
from worldmodel_rl.models.objects.perception.variables import make_state_variable

MAX_CLUSTERS = 128
COLOR_SCALE = 30.0  # The color distance that separates two clusters.
LOG_SIZE_SCALE = 0.3  # The distance in log size that separates two clusters.
MAX_COLOR_COST = 3.0  # The color cost saturates here, so that size and region decide between distant colors.
REGION_SCALE = 0.1  # The distance from a cluster's region that costs 1, as a fraction of the frame.
MAX_REGION_COST = 2.5
REGION_GRID_SIZE = 16  # Regions are connected components on a grid with this many cells per side.
MAX_REGIONS = 5  # A cluster with more regions than this is not split by region.
MIN_CLUSTER_SIZE = 3  # In detections.
FRAGMENT_AREA_RATIO = 3.0  # An object has more than this multiple of the area of its fragments.


class AppearanceClusters(tf.Module):
    """A table of appearance clusters, with nearest-neighbor search."""

    def __init__(self, frame_shape: tuple[int, int, int]) -> None:
        super().__init__(name="appearances")
        self.frame_size = frame_shape[:2]
        self.color = make_state_variable("color", (frame_shape[2], MAX_CLUSTERS))
        self.log_size = make_state_variable("log_size", (2, MAX_CLUSTERS))
        self.min_position = make_state_variable("min_position", (2, MAX_CLUSTERS))
        self.max_position = make_state_variable("max_position", (2, MAX_CLUSTERS))
        self.is_unused = make_state_variable("is_unused", (MAX_CLUSTERS,), fill_value=1)

    def fit(self, color: np.ndarray, size: np.ndarray, position: np.ndarray) -> None:
        """Clusters detections by their `color` [N, C], `size` [N, 2] and `position` [N, 2]."""
        log_size = np.log1p(size)
        features = np.concatenate([color / COLOR_SCALE, log_size / LOG_SIZE_SCALE], axis=1)
        clusters = [
            indices[region]
            for indices in _cluster_features(features)
            for region in _split_into_regions(position[indices] / self.frame_size)
            if len(region) >= MIN_CLUSTER_SIZE
        ]
        clusters = sorted(clusters, key=len, reverse=True)[:MAX_CLUSTERS]
        for variable, values, quantile in [
            (self.color, color, 0.5),
            (self.log_size, log_size, 0.5),
            (self.min_position, position, 0.0),
            (self.max_position, position, 1.0),
        ]:
            columns = np.zeros(variable.shape, np.float32)
            for cluster, indices in enumerate(clusters):
                columns[:, cluster] = np.quantile(values[indices], quantile, axis=0)
            variable.assign(columns)
        self.is_unused.assign((np.arange(MAX_CLUSTERS) >= len(clusters)).astype(np.float32))

    @make_tf_function
    def find_nearest(self, detections: Detections) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each detection's nearest cluster, int32 [B, D], and its cost (up to about 1 if known)."""
        position = detections.position[..., None]
        region_offset = tf.maximum(
            tf.maximum(self.min_position - position, position - self.max_position), 0.0
        )
        cost = (
            _compute_appearance_cost(
                detections.color[..., None] - self.color,
                tf.math.log1p(detections.size)[..., None] - self.log_size,
            )
            + tf.minimum(
                _compute_norm(region_offset) / (REGION_SCALE * max(self.frame_size)), MAX_REGION_COST
            )
            + 1e3 * self.is_unused
        )
        return tf.argmin(cost, -1, tf.int32), tf.reduce_min(cost, -1)

    def compute_pairwise_costs(self) -> np.ndarray:
        """Returns [MAX_CLUSTERS, MAX_CLUSTERS]: the color and size cost between clusters."""
        color = self.color.numpy()
        log_size = self.log_size.numpy()
        return _compute_appearance_cost(color.T[..., None] - color, log_size.T[..., None] - log_size).numpy()


@make_tf_function
def find_fragments(detections: Detections) -> tf.Tensor:
    """Returns bool [B, D]: whether each detection lies on a much larger one, such as a wheel on a car."""
    positions = tf.unstack(detections.position, axis=-1)
    half_sizes = tf.unstack(detections.size / 2, axis=-1)
    is_contained = detections.area[:, None] > FRAGMENT_AREA_RATIO * detections.area[..., None]
    for center, half_size in zip(positions, half_sizes, strict=True):
        is_contained &= tf.abs(center[:, None] - center[..., None]) <= half_size[:, None] + 1
    return tf.reduce_any(is_contained, axis=-1)


def _compute_norm(vectors: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(sum(component * component for component in tf.unstack(vectors, axis=-2)))


def _compute_appearance_cost(color_delta: tf.Tensor, log_size_delta: tf.Tensor) -> tf.Tensor:
    color_cost = tf.minimum(_compute_norm(color_delta) / COLOR_SCALE, MAX_COLOR_COST)
    return color_cost + _compute_norm(log_size_delta) / LOG_SIZE_SCALE


def _cluster_features(features: np.ndarray) -> list[np.ndarray]:
    """Returns the row indices in balls of radius 1, each centered on the most frequent unassigned row."""
    keys = np.rint(2 * features).astype(np.int64) @ 64 ** np.arange(features.shape[1])
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    remaining = np.argsort(-counts[inverse], kind="stable")
    clusters: list[np.ndarray] = []
    while len(remaining) and len(clusters) < 2 * MAX_CLUSTERS:
        is_member = np.square(features[remaining] - features[remaining[0]]).sum(axis=1) <= 1
        clusters.append(remaining[is_member])
        remaining = remaining[~is_member]
    return clusters


def _split_into_regions(position: np.ndarray) -> list[np.ndarray]:
    """Returns the row indices in each connected region of `position` [N, 2], which is scaled to [0, 1)."""
    cells = tuple((position * REGION_GRID_SIZE).astype(int).T)
    visited = np.zeros((REGION_GRID_SIZE, REGION_GRID_SIZE), bool)
    visited[cells] = True
    # A small cluster covers its region sparsely. Dilation keeps the gaps from splitting the region.
    dilation = 1 if len(position) > REGION_GRID_SIZE**2 else 3
    labels, region_count = ndimage.label(ndimage.maximum_filter(visited, dilation), np.ones((3, 3)))
    if region_count > MAX_REGIONS:
        return [np.arange(len(position))]
    return [np.flatnonzero(labels[cells] == region + 1) for region in range(region_count)]
