"""Network input features of object states. Most of them describe relative positions.

All computation uses the batch-last layout, in which a tensor's axes are reversed: a (y, x) pair is [2, K, N]
and a block of n features is [n, K, N], for K slots and batch size N. Each operation then vectorizes along the
batch instead of a short axis.
"""

import numpy as np
import tensorflow as tf

from worldmodel_rl.models.objects.perception.object_perception import ObjectPerception
from worldmodel_rl.models.objects.state import ObjectState

SLOT_PATCH_SIZE = 3
_PLAYER_OBSTACLE_PATCH_SIZE = 7
_PLAYER_TERRAIN_PATCH_SIZE = 5
_LENGTH_SCALES_PER_FRAME = 50  # Gives about 4 pixels on Atari, which is one step of a fast object.
_POSITION_FREQUENCIES = (1.0, 2.0, 4.0, 8.0)  # In periods per frame.
_OCCUPANCY_BINS = 7
_LOOKAHEAD_STEPS = 4.0
_TERRAIN_POOL_SIZE = 3
# Larger step counts would reveal the elapsed length of a simulated rollout to the value function.
_MAX_POLICY_STEP_COUNT = 8.0
_ABSENT_DISTANCE = 1000.0


def transpose_state(state: ObjectState) -> ObjectState:
    """Converts `state` between batch-first and batch-last. `terrain` is only indexed, and is unchanged."""
    return ObjectState(*map(tf.transpose, state))._replace(terrain=state.terrain)


class ObjectFeatureExtractor:
    """Computes batch-first features from batch-last states.

    Attributes:
        frame_size: [2, 1, 1]. The height and width of a frame, in pixels.
        length_scale: The number of pixels by which distances and velocities are normalized.
    """

    def __init__(self, perception: ObjectPerception) -> None:
        self.perception = perception
        self.frame_size = _make_column(perception.frame_shape[:2])
        self.length_scale = max(1.0, max(perception.frame_shape[:2]) / _LENGTH_SCALES_PER_FRAME)
        self._cell_size = _make_column(perception.cell_size)
        row_blocks, column_blocks = (
            np.eye(size, dtype=np.float32)[np.arange(size) // _TERRAIN_POOL_SIZE]
            for size in perception.grid_shape
        )
        blocks = np.kron(row_blocks[:, row_blocks.any(axis=0)], column_blocks[:, column_blocks.any(axis=0)])
        self._terrain_pooling_matrix = blocks / blocks.sum(axis=0)

    @property
    def median_size(self) -> tf.Tensor:
        """[2, K, 1] The median size of each slot's object, in pixels."""
        return tf.transpose(self.perception.tracker.median_size)[..., None]

    def compute_state_features(self, state: ObjectState) -> tf.Tensor:
        """Returns [N, n] for the policy: the player, all objects relative to it, and the terrain."""
        scale = self.length_scale
        player_position = state.position[:, :1]
        offset = self._compute_player_offset(state)
        batch_size = offset.shape[-1]
        unsorted = [state.present[None], offset, state.velocity / scale, self._encode_shape(state)]
        present, sorted_offset, velocity, shape = tf.split(
            self._sort_by_distance(tf.concat(unsorted, axis=0), state.present, offset), [1, 2, 2, 3]
        )
        future_offset = offset + _LOOKAHEAD_STEPS * state.mean_velocity / scale
        cells = tf.cast(tf.reshape(state.terrain, [batch_size, -1]), tf.float32)
        blocks = [
            self._encode_position(player_position),
            _softsign(state.last_velocity[:, 0] / scale),
            _softsign(state.size_delta[:, 0] / scale),
            _encode_step_count(tf.minimum(state.idle_steps[:1], _MAX_POLICY_STEP_COUNT)),
            state.heading[:, 0],
            state.action,
            present,
            *(
                present * block
                for block in (sorted_offset / 16, _softsign(sorted_offset / 2), _softsign(velocity), shape)
            ),
            _softsign(tf.minimum(state.age, _MAX_POLICY_STEP_COUNT) / 4),
            _compute_occupancy_grid(offset[:, 1:], state.present[1:]),
            _compute_occupancy_grid(future_offset[:, 1:], state.present[1:]),
            self._gather_obstacles(state, player_position, _PLAYER_OBSTACLE_PATCH_SIZE),
            self._gather_terrain(state, self.get_patch_indices(player_position, _PLAYER_TERRAIN_PATCH_SIZE)),
        ]
        features = tf.concat([tf.reshape(block, [-1, batch_size]) for block in blocks], axis=0)
        return tf.concat([tf.transpose(features), cells @ self._terrain_pooling_matrix], axis=-1)

    def compute_slot_features(self, state: ObjectState) -> tf.Tensor:
        """Returns [N, K, n] for the shared slot network: each object's position, motion and neighbors."""
        scale = self.length_scale
        offset = self._compute_player_offset(state)
        velocity = state.velocity / scale
        pair_offset = offset[:, :, None] - offset[:, None]
        pair_mask = state.present[:, None] * (1 - np.eye(offset.shape[1], dtype=np.float32))[..., None]
        proximity = pair_mask / (1 + (pair_offset[0] * pair_offset[0] + pair_offset[1] * pair_offset[1]) / 9)
        next_offset = offset + velocity - velocity[:, :1]
        clearance = tf.abs(next_offset) - (state.size + state.size[:, :1]) / (2 * scale)
        next_position = state.position + state.velocity
        blocks = [
            state.present[None],
            self._encode_position(state.position),
            2 * _get_fractional_part(next_position / self._cell_size) - 1,
            tf.clip_by_value(velocity, -4.0, 4.0),
            _softsign(4 * velocity),
            _softsign(2 * state.last_velocity / scale),
            _softsign(2 * state.mean_velocity / scale),
            self._encode_shape(state),
            2 * _softsign(state.size_delta / scale),
            _encode_step_count(state.idle_steps),
            _encode_step_count(state.age),
            offset / 16,
            2 * _softsign(offset / 2),
            2 * _softsign(next_offset),
            2 * _softsign(tf.maximum(clearance[:1], clearance[1:])) - 1,
            proximity,
            tf.reduce_sum(proximity * proximity * pair_offset, axis=1),
            2 * self._gather_obstacles(state, next_position, SLOT_PATCH_SIZE),
        ]
        return tf.transpose(tf.concat(blocks, axis=0))

    def compute_event_features(self, state: ObjectState) -> tf.Tensor:
        """Returns [N, n] for the model: the steps since the last reward and since the last life loss."""
        step_counts = state.steps_since_event
        return tf.transpose(tf.reshape(_encode_step_count(step_counts), [-1, step_counts.shape[-1]]))

    def get_patch_indices(self, position: tf.Tensor, patch_size: int) -> tf.Tensor:
        """Returns [patch_size**2, K, N]: the cells around `position`, in the batch's flattened terrain."""
        return self._get_cell_indices(*self._make_patch_points(position, patch_size, self._cell_size))

    def _gather_obstacles(self, state: ObjectState, position: tf.Tensor, patch_size: int) -> tf.Tensor:
        """Returns [patch_size**2, K, N]: the obstacle map on a grid of points around `position`."""
        height, width, _ = self.perception.frame_shape
        y, x = self._make_patch_points(position, patch_size, self.perception.obstacle_window_size)
        image_index = tf.cast(self._gather_terrain(state, self._get_cell_indices(y, x)), tf.int32)
        pixel_index = (image_index * height + tf.cast(y, tf.int32)) * width + tf.cast(x, tf.int32)
        return tf.gather(tf.reshape(self.perception.obstacle_map, [-1]), pixel_index)

    def _make_patch_points(
        self, position: tf.Tensor, patch_size: int, spacing: np.ndarray | int
    ) -> list[tf.Tensor]:
        """Returns the y and x of `patch_size**2` points around `position`, clipped to the frame."""
        grid = np.indices([patch_size, patch_size], np.float32).reshape(2, -1, 1)
        offsets = (grid - patch_size // 2) * spacing
        return [
            tf.clip_by_value(position[axis] + offsets[axis, ..., None], 0.0, self.frame_size[axis].item() - 1)
            for axis in (0, 1)
        ]

    def _get_cell_indices(self, y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        rows, columns = self.perception.grid_shape
        cell_height, cell_width = self.perception.cell_size
        row = tf.cast(y / cell_height, tf.int32)
        column = tf.cast(x / cell_width, tf.int32)
        return (tf.range(y.shape[-1]) * rows + row) * columns + column

    def _gather_terrain(self, state: ObjectState, cell_indices: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(tf.reshape(state.terrain, [-1]), cell_indices), tf.float32)

    def _compute_player_offset(self, state: ObjectState) -> tf.Tensor:
        return (state.position - state.position[:, :1]) / self.length_scale

    def _encode_shape(self, state: ObjectState) -> tf.Tensor:
        """Returns [3, K, N]: the deviation from the median size, and the tilt."""
        size_deviation = (state.size - self.median_size) / self.length_scale
        return 2 * _softsign(tf.concat([size_deviation, 4 * state.tilt[None]], axis=0))

    def _encode_position(self, position: tf.Tensor) -> tf.Tensor:
        """Returns [18, K, N]: `position` and its triangle-wave encoding, which resolves sharp boundaries."""
        fraction = position / self.frame_size
        frequencies = _make_column(tuple(np.repeat(_POSITION_FREQUENCIES, 2)))
        phases = _make_column((0, 0.25) * len(_POSITION_FREQUENCIES))
        waves = 4 * tf.abs(_get_fractional_part(fraction[:, None] * frequencies + phases) - 0.5) - 1
        return tf.concat([4 * fraction - 2, tf.reshape(waves, [-1, *position.shape[1:]])], axis=0)

    def _sort_by_distance(self, values: tf.Tensor, present: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        """Returns `values` [n, K, N] with the slots of each class sorted by distance from the player."""
        slot_count = present.shape[0]
        slot_class = self.perception.slot_class
        same_class = tf.cast(slot_class[:, None] == slot_class, tf.float32)[..., None]
        index_in_class = tf.reduce_sum(
            same_class * np.tri(slot_count, k=-1, dtype=np.float32).T[..., None], axis=0
        )
        # The sort keys are integers, with the slot index as the least significant digit to break ties.
        keys = tf.where(present > 0, tf.round(4 * (tf.abs(offset[0]) + tf.abs(offset[1]))), _ABSENT_DISTANCE)
        keys = keys * slot_count + np.arange(slot_count, dtype=np.float32)[:, None]
        rank = tf.reduce_sum(same_class * tf.clip_by_value(keys - keys[:, None], 0.0, 1.0), axis=0)
        permutation = same_class * tf.nn.relu(1 - tf.abs(rank[:, None] - index_in_class))
        # XLA fuses a sum of slices into one loop, whereas a reduction would materialize all the products.
        return sum(
            value[:, None] * one_hot
            for value, one_hot in zip(tf.unstack(values, axis=1), tf.unstack(permutation), strict=True)
        )


def _make_column(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values, np.float32)[:, None, None]


def _softsign(values: tf.Tensor) -> tf.Tensor:
    return values / (1 + tf.abs(values))


def _get_fractional_part(values: tf.Tensor) -> tf.Tensor:
    return values - tf.floor(values)


def _encode_step_count(step_count: tf.Tensor) -> tf.Tensor:
    """Returns [3, K, N]: `step_count` [K, N] on three time scales."""
    return 2 * _softsign(step_count / _make_column((1, 8, 64))) - 1


def _compute_occupancy_grid(offset: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
    """Returns [bins, bins, N]: a soft histogram of the objects at `offset`, finer near the player."""
    coordinates = (_softsign(offset / 6) + 1) * (_OCCUPANCY_BINS + 1) / 2 - 1
    bin_centers = _make_column(tuple(range(_OCCUPANCY_BINS)))
    row_weights, column_weights = tf.unstack(tf.nn.relu(1 - tf.abs(coordinates[:, None] - bin_centers)))
    return tf.reduce_sum((row_weights * present)[:, None] * column_weights, axis=2)
