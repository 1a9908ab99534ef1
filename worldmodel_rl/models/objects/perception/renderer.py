"""Renders scenes from stored background images and sprites."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from worldmodel_rl.models.objects.perception.linked_detections import LinkedDetections
from worldmodel_rl.models.objects.perception.scene import Scene
from worldmodel_rl.models.objects.perception.variables import make_state_variable

NUM_POSES = 6  # Sprites per slot.
MAX_SPRITE_PIXELS = 1024
MAX_POSE_CANDIDATES = 200  # The number of detections per class from which the poses are selected.
HEADING_WEIGHT = 0.1  # The weight of the direction of motion in the pose features, relative to log size.

type SpriteExtractor = Callable[[int], tuple[np.ndarray, np.ndarray]]
"""Maps the index of a detection to the coordinates [N, 2] and colors [N, C] of its pixels."""


class Renderer(tf.Module):
    """Copies each terrain cell's background, then scatters each present slot's sprite over it."""

    def __init__(self, frame_shape: tuple[int, int, int], cell_size: tuple[int, int], num_slots: int) -> None:
        super().__init__(name="renderer")
        self.frame_shape = frame_shape
        height, width, channels = frame_shape
        self.cell_size = cell_size
        self.column_count = -(-width // cell_size[1])
        # The default and the changed background, split into strips one pixel high and one cell wide.
        self.strips = make_state_variable(
            "strips", (2 * height * self.column_count, cell_size[1] * channels), tf.uint8
        )
        self.pose = make_state_variable("pose", (num_slots, NUM_POSES, 5))
        self.pixel_count = make_state_variable("pixel_count", (num_slots, NUM_POSES), tf.int64)
        self.offsets = make_state_variable("offsets", (num_slots, NUM_POSES, MAX_SPRITE_PIXELS, 2))
        self.colors = make_state_variable(
            "colors", (num_slots, NUM_POSES, MAX_SPRITE_PIXELS, channels), tf.uint8
        )

    def set_backgrounds(self, background: np.ndarray, changed_background: np.ndarray) -> None:
        """Stores the images [H, W, C] that unchanged and changed terrain cells show."""
        padding = self.column_count * self.cell_size[1] - self.frame_shape[1]
        images = np.pad([background, changed_background], [(0, 0), (0, 0), (0, padding), (0, 0)])
        self.strips.assign(images.reshape(self.strips.shape))

    def fit_sprites(
        self,
        detections: LinkedDetections,
        detection_class: np.ndarray,
        slot_class: np.ndarray,
        extract_sprite: SpriteExtractor,
    ) -> None:
        """Stores representative sprites per slot, given `detection_class` [N] and `slot_class` [K]."""
        pose = np.zeros_like(self.pose.numpy())
        pixel_count = np.zeros_like(self.pixel_count.numpy())
        offsets = np.zeros_like(self.offsets.numpy())
        colors = np.zeros_like(self.colors.numpy())
        velocity = detections.displacement.astype(np.float32)
        features = _compute_pose_features(detections.size, detections.tilt, velocity).numpy()
        for object_class in np.unique(slot_class[slot_class >= 0]):
            slot_mask = slot_class == object_class
            indices = np.flatnonzero(detection_class == object_class)
            indices = indices[:: -(-len(indices) // MAX_POSE_CANDIDATES)]
            for pose_index, index in enumerate(indices[_select_medoids(features[indices], NUM_POSES)]):
                pixels, pixel_colors = extract_sprite(index)
                count = min(len(pixels), MAX_SPRITE_PIXELS)
                subsample = np.linspace(0, len(pixels) - 1, count).round().astype(int)
                pose[slot_mask, pose_index] = features[index]
                pixel_count[slot_mask, pose_index] = count
                offsets[slot_mask, pose_index, :count] = pixels[subsample] - detections.position[index]
                colors[slot_mask, pose_index, :count] = pixel_colors[subsample]
        self.pose.assign(pose)
        self.pixel_count.assign(pixel_count)
        self.offsets.assign(offsets)
        self.colors.assign(colors)

    @tf.function(reduce_retracing=True, autograph=False)
    def __call__(self, scene: Scene) -> tf.Tensor:
        """Renders `scene` as uint8 frames [B, H, W, C]."""
        height, width, channels = self.frame_shape
        is_changed = tf.gather(
            tf.cast(scene.terrain > 0.5, tf.int32), tf.range(height) // self.cell_size[0], axis=1
        )
        strip_count = height * self.column_count
        strip_indices = is_changed * strip_count + tf.reshape(tf.range(strip_count), [height, -1])
        padded_shape = [-1, height, self.column_count * self.cell_size[1], channels]
        frames = tf.reshape(tf.gather(self.strips, strip_indices), padded_shape)[:, :, :width]

        features = _compute_pose_features(scene.size, scene.tilt, scene.velocity)
        pose_distance = tf.reduce_sum(tf.square(features[:, :, None] - self.pose), axis=-1)
        pose_index = tf.clip_by_value(tf.argmin(pose_distance, -1, tf.int32), 0, NUM_POSES - 1)
        # (batch, slot) indices, reversed so that the controlled object is rendered on top.
        slots = tf.cast(tf.where(scene.present > 0.5), tf.int32)[::-1]
        sprite = slots[:, 1] * NUM_POSES + tf.gather_nd(pose_index, slots)
        start = sprite * MAX_SPRITE_PIXELS
        pixel_count = tf.cast(tf.gather(tf.reshape(self.pixel_count, [-1]), sprite), tf.int32)
        pixels = tf.ragged.range(start, start + pixel_count)
        pixel_slots = tf.gather(slots, pixels.value_rowids())
        offsets = tf.gather(tf.reshape(self.offsets, [-1, 2]), pixels.values)
        # Just under 0.5, so that rounding errors cannot split a sprite at a half-integer position.
        position = tf.floor(tf.gather_nd(scene.position, pixel_slots) + offsets + 0.499)
        visible = tf.where(tf.reduce_all((position >= 0) & (position < [height, width]), axis=1))[:, 0]
        target = tf.gather(tf.concat([pixel_slots[:, :1], tf.cast(position, tf.int32)], axis=1), visible)
        colors = tf.gather(tf.reshape(self.colors, [-1, channels]), tf.gather(pixels.values, visible))
        return tf.tensor_scatter_nd_update(frames, target, colors)


def _compute_pose_features(size: tf.Tensor, tilt: tf.Tensor, velocity: tf.Tensor) -> tf.Tensor:
    heading = HEADING_WEIGHT * tf.clip_by_value(velocity, -1.0, 1.0)
    return tf.concat([tf.math.log1p(tf.maximum(size, 0.0)), tilt[..., None], heading], axis=-1)


def _select_medoids(features: np.ndarray, count: int) -> list[int]:
    """Greedily selects `count` rows that minimize the total distance to the nearest selected row."""
    distance = np.linalg.norm(features[:, None] - features, axis=-1)
    medoids = []
    for _ in range(count):
        medoids.append(int(distance.sum(axis=1).argmin()))
        distance = np.minimum(distance, distance[medoids[-1]])
    return medoids
