"""Detects objects and changed terrain in individual frames."""

import numpy as np
import tensorflow as tf
from scipy.sparse.csgraph import connected_components

from worldmodel_rl.core.nests import make_tf_function
from worldmodel_rl.models.objects.perception.background_model import fit_background_model
from worldmodel_rl.models.objects.perception.components import (
    PixelRuns,
    find_run_edges,
    find_runs,
    label_components,
)
from worldmodel_rl.models.objects.perception.frame_sample import FrameSample
from worldmodel_rl.models.objects.perception.palette import NUM_CLASSES, Palette
from worldmodel_rl.models.objects.perception.scene import Detections
from worldmodel_rl.models.objects.perception.variables import make_state_variable

MAX_DETECTIONS = 64  # Per frame. The smallest objects are dropped first.
MAX_GRID_SHAPE = (21, 20)  # The rows and columns of the terrain grid.
MIN_CHANGED_FRACTION = 0.05  # A cell is changed if this fraction of its pixels differs from the background.
MAX_FLIP_RATE = 0.12  # A cell that flips in a larger fraction of the steps blinks or scrolls, and is masked.
MAX_AREA_FRACTION = 0.12  # The fraction of the frame that one object can cover.
NOISE_AREA = 2  # In photographic frames, components of up to this many pixels are noise.
# Pixels of one color within this fraction of the frame are connected: a fast object can appear twice.
CONNECTION_RADIUS_FRACTION = 1 / 48
MIN_CONTACT_FRACTION = 0.6  # A class is grouped with another if this fraction of its components touch it.
TERRAIN_LABEL = 255  # Labels changed terrain. The background has label 0, and an object its color group.


class Detector(tf.Module):
    """Labels pixels by table lookup, then measures the connected components of the object pixels."""

    def __init__(self, frame_shape: tuple[int, int, int]) -> None:
        super().__init__(name="detector")
        self.frame_shape = frame_shape
        height, width, channels = frame_shape
        self.cell_size = (-(-height // MAX_GRID_SHAPE[0]), -(-width // MAX_GRID_SHAPE[1]))
        self.grid_shape = (-(-height // self.cell_size[0]), -(-width // self.cell_size[1]))
        radius = CONNECTION_RADIUS_FRACTION * max(height, width)
        self.connection_radius = 1 if radius < 1 else max(2, int(radius))
        self.palette = Palette(channels)
        self.background = make_state_variable("background", frame_shape, tf.uint8)
        self.labels = make_state_variable("labels", (NUM_CLASSES * height * width,), tf.uint8)
        self.terrain_mask = make_state_variable("terrain_mask", self.grid_shape, fill_value=1)
        self.noise_area = make_state_variable("noise_area", ())

    def fit(self, sample: FrameSample) -> np.ndarray:
        """Fits the lookup tables to `sample`, and returns the changed background image [H, W, C]."""
        frames = sample.frames
        self.palette.fit(frames, sample.adjacent_frames)
        model = fit_background_model(self.palette, sample)
        self.background.assign(model.background)
        has_noise = self.palette.is_photographic and self.connection_radius > 1
        self.noise_area.assign(NOISE_AREA * float(has_noise))

        def assign_labels(class_labels: np.ndarray) -> None:
            object_labels = class_labels.astype(np.uint8)[:, None, None]
            self.labels.assign(np.where(model.is_object, object_labels, np.uint8(TERRAIN_LABEL)).ravel())

        assign_labels(np.arange(NUM_CLASSES) + 1)
        assign_labels(self._group_colors(frames) + 1)

        self.terrain_mask.assign(tf.ones(self.grid_shape))
        flips = np.abs(self.segment_frames(frames)[2] - self.segment_frames(sample.adjacent_frames)[2]) == 1
        is_stable = flips.mean(axis=0) <= max(MAX_FLIP_RATE, 2 / len(frames))
        self.terrain_mask.assign(is_stable.astype(np.float32))
        return model.changed_background

    @tf.function(reduce_retracing=True, autograph=False)
    def __call__(self, frames: tf.Tensor) -> Detections:
        """Returns the detections in uint8 `frames` [B, H, W, C]."""
        height, width, channels = self.frame_shape
        object_labels, edges, terrain = self.segment_frames(frames)
        runs = find_runs(object_labels, edges)
        component = label_components(runs, (height, width), self.connection_radius)
        properties = self._measure_components(frames, runs, component)

        area = properties[:, 0]
        frame = tf.cast(tf.round(properties[:, -1]), tf.int32)
        order = tf.math.top_k(tf.cast(area, tf.int32) - frame * height * width, tf.size(area)).indices
        is_valid = (area > self.noise_area) & (area <= MAX_AREA_FRACTION * height * width)
        order = tf.boolean_mask(order, tf.gather(is_valid, order))
        properties = tf.gather(properties, order)
        frame = tf.gather(frame, order)
        rank = tf.range(tf.size(frame)) - tf.searchsorted(frame[None], frame[None])[0]
        target = tf.where(rank < MAX_DETECTIONS, frame * MAX_DETECTIONS + rank, -1)
        packed = tf.math.unsorted_segment_sum(properties, target, tf.shape(frames)[0] * MAX_DETECTIONS)
        packed = tf.reshape(packed, [-1, MAX_DETECTIONS, channels + 8])
        area, position, size, tilt, color, group, _ = tf.split(packed, [1, 2, 2, 1, channels, 1, 1], axis=-1)
        return Detections(
            area=area[..., 0],
            position=position,
            size=size,
            color=color,
            color_group=tf.cast(group[..., 0] + 0.5, tf.int32),
            tilt=tilt[..., 0],
            terrain=terrain,
        )

    @make_tf_function
    def segment_frames(self, frames: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the color group of each object pixel [B, H, W], the run edges, and the terrain grid."""
        height, width, _ = self.frame_shape
        pixel = tf.reshape(tf.range(height * width), [height, width])
        classes = tf.cast(self.palette.classify_colors(frames), tf.int32)
        labels = tf.gather(self.labels, classes * height * width + pixel)
        background_label = tf.zeros([], tf.uint8)
        labels = tf.where(self.palette.are_different(frames, self.background), labels, background_label)
        object_labels = tf.where(labels == TERRAIN_LABEL, background_label, labels)

        min_pixels = max(1, round(MIN_CHANGED_FRACTION * self.cell_size[0] * self.cell_size[1]))
        is_changed = self._count_per_cell(labels == TERRAIN_LABEL) >= min_pixels
        may_be_changed = self._count_per_cell(labels != 0) >= min_pixels
        # In photographic frames, the blurred edge of an object is not a change in the adjacent terrain.
        object_pixels = tf.cast(self._count_per_cell(object_labels != 0), tf.float32)[..., None]
        is_changed &= (self.noise_area == 0) | (
            tf.nn.max_pool2d(object_pixels, 3, 1, "SAME")[..., 0] <= self.noise_area
        )
        terrain = (tf.cast(is_changed, tf.float32) + tf.cast(may_be_changed, tf.float32)) / 2
        return object_labels, find_run_edges(object_labels), terrain * self.terrain_mask

    def _count_per_cell(self, mask: tf.Tensor) -> tf.Tensor:
        height, width, _ = self.frame_shape
        rows, columns = self.grid_shape
        cell_height, cell_width = self.cell_size
        padding = [[0, 0], [0, rows * cell_height - height], [0, columns * cell_width - width]]
        padded = tf.pad(tf.cast(mask, tf.uint8), padding)
        bands = tf.reshape(padded, [-1, rows, cell_height, columns * cell_width])
        # XLA vectorizes sums of slices, but not reductions over short axes.
        strips = tf.reshape(sum(tf.unstack(bands, axis=2)), [-1, rows, columns, cell_width])
        return tf.reduce_sum(tf.cast(strips, tf.int32), axis=-1)

    def _measure_components(self, frames: tf.Tensor, runs: PixelRuns, component: tf.Tensor) -> tf.Tensor:
        """Returns [components, C + 8]: area, centroid, size, tilt, color, color group and frame index."""
        midpoints = tf.stack([runs.frame, runs.row, runs.start + runs.length // 2], axis=1)
        color = tf.cast(tf.gather_nd(frames, midpoints), tf.float64)
        frame, group, y, start, length = tf.unstack(tf.cast(tf.stack(runs), tf.float64))
        x = start + (length - 1) / 2
        # A pixel is a unit square, so the size of a solid box is exactly its side lengths.
        terms = tf.stack([y, x, y * y + 1 / 12, x * x + length * length / 12, y * x], axis=1)
        terms = tf.concat([terms, color, tf.stack([group, frame, tf.ones_like(x)], axis=1)], axis=1)
        component_count = tf.reduce_max(tf.concat([component, [-1]], axis=0)) + 1
        sums = tf.math.unsorted_segment_sum(terms * length[:, None], component, component_count)
        totals, area = tf.split(sums, [-1, 1], axis=1)
        position, second_moment, cross_moment, other_means = tf.split(totals / area, [2, 2, 1, -1], axis=1)
        size = tf.sqrt(12 * (second_moment - position * position))
        tilt = 12 * (cross_moment - position[:, :1] * position[:, 1:]) / (size[:, :1] * size[:, 1:])
        return tf.cast(tf.concat([area, position, size, tilt, other_means], axis=1), tf.float32)

    def _group_colors(self, frames: np.ndarray) -> np.ndarray:
        """Returns [NUM_CLASSES]: a group index that the palette classes of one sprite have in common.

        `labels` must hold a separate label for each class.
        """
        object_labels, edges, _ = self.segment_frames(frames)
        runs = find_runs(object_labels, edges)
        component = label_components(runs, self.frame_shape[:2], self.connection_radius).numpy()
        frame, label, row, start, length = (field.numpy() for field in runs)
        image = np.pad(object_labels.numpy(), [(0, 0), (1, 1), (1, 1)])
        touches = np.zeros((component.max(initial=-1) + 1, NUM_CLASSES + 1), bool)
        for column in (start - 1, start, start + length // 2, start + length - 1, start + length):
            for shift in (-1, 0, 1):
                touches[component, image[frame, row + 1 + shift, column + 1]] = True
        component_class = np.zeros(len(touches), int)
        component_class[component] = label - 1

        min_contacts = MIN_CONTACT_FRACTION * np.bincount(component_class, minlength=NUM_CLASSES)
        contacts = np.zeros((NUM_CLASSES, NUM_CLASSES))
        np.add.at(contacts, component_class, touches[:, 1:].astype(float))
        np.fill_diagonal(contacts, 0)
        is_frequent = contacts > min_contacts[:, None]
        # A blend of two sprites' colors touches both and must not merge them, so a one-sided contact counts
        # only for the most frequent neighbor.
        adjacency = np.eye(NUM_CLASSES, dtype=bool)[contacts.argmax(axis=1)] & is_frequent
        adjacency |= is_frequent & is_frequent.T
        return connected_components(adjacency, directed=False)[1]
