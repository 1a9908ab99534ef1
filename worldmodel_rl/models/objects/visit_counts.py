"""Visitation statistics of the real player: its positions, and its proximity to each object class."""

import numpy as np
import tensorflow as tf
from scipy import ndimage

from worldmodel_rl.models.objects.state import ObjectState

# Distances between the boxes of the player and an object, in multiples of `length_scale`.
_DISTANCE_THRESHOLDS = np.array([-0.5, 0.5, 1.5, 3.0], np.float32)
_HALF_NOVELTY_COUNT = 10.0  # The number of steps within a threshold that halves its novelty.


class VisitationMap(tf.Module):
    """A grid of visited cells, each `length_scale / 2` pixels wide. A visit also marks the adjacent cells."""

    def __init__(self, frame_size: tuple[int, int], length_scale: float) -> None:
        self._cell_size = max(1, round(length_scale / 2))
        self._shape = np.array(frame_size, np.int32) // self._cell_size + 1
        self.visited = tf.Variable(tf.ones(self._shape, tf.bool), trainable=False)

    def fit(self, positions: np.ndarray) -> None:
        """Replaces the visited cells with those at `positions` [N, 2], in pixels."""
        visited = np.zeros(self._shape, bool)
        visited[tuple(self._get_cells(positions).numpy().T)] = True
        self.visited.assign(ndimage.maximum_filter(visited, 3))

    def is_visited(self, positions: tf.Tensor) -> tf.Tensor:
        """Returns bool [...]: whether each of `positions` [..., 2] is in a visited cell."""
        return tf.gather_nd(self.visited.value(), self._get_cells(positions))

    def _get_cells(self, positions: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(tf.cast(positions / self._cell_size, tf.int32), 0), self._shape - 1)


class ProximityCounts(tf.Module):
    """Counts the steps in which the player was within each distance threshold of each object class."""

    def __init__(self, slot_class: tf.Variable, length_scale: float) -> None:
        self._slot_class = slot_class
        self._length_scale = length_scale
        self.counts = tf.Variable(
            tf.zeros([slot_class.shape[0] - 1, len(_DISTANCE_THRESHOLDS)]), trainable=False
        )

    def fit(self, states: ObjectState) -> None:
        """Recomputes the counts from `states`, which must be all real states."""
        slot_class = self._slot_class.numpy()[1:]
        is_same_class = np.float32(slot_class[:, None] == slot_class)
        self.counts.assign(is_same_class @ self._compute_proximity(states).numpy().sum(axis=0))

    def compute_novelty(self, state: ObjectState) -> tf.Tensor:
        """Returns [batch], from 0 to 1. It is highest on contact with a class that was never approached."""
        novelty = self._compute_proximity(state) / (1 + self.counts / _HALF_NOVELTY_COUNT)
        return tf.reduce_max(tf.reduce_mean(novelty, axis=-1), axis=-1)

    def _compute_proximity(self, state: ObjectState) -> tf.Tensor:
        """Returns [batch, K - 1, thresholds]: 1 where an object is present and within a threshold."""
        position = state.position
        half_size = state.size / 2
        distance = tf.reduce_max(
            tf.abs(position[:, 1:] - position[:, :1]) - half_size[:, 1:] - half_size[:, :1], axis=-1
        )
        is_near = distance[..., None] < _DISTANCE_THRESHOLDS * self._length_scale
        return tf.where(is_near, state.present[:, 1:, None], 0.0)
