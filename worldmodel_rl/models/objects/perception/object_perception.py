"""The pipeline from frames to scenes and back, and the order in which its stages are fitted."""

import numpy as np
import tensorflow as tf
from scipy.optimize import linear_sum_assignment

from worldmodel_rl.models.objects.perception import object_classes
from worldmodel_rl.models.objects.perception.appearance_clusters import find_fragments
from worldmodel_rl.models.objects.perception.background_estimation import compute_obstacle_map
from worldmodel_rl.models.objects.perception.detector import Detector
from worldmodel_rl.models.objects.perception.frame_sample import sample_frames
from worldmodel_rl.models.objects.perception.linked_detections import LinkedDetections, link_detections
from worldmodel_rl.models.objects.perception.renderer import Renderer
from worldmodel_rl.models.objects.perception.scene import Detections, Scene
from worldmodel_rl.models.objects.perception.tracker import Tracker
from worldmodel_rl.models.objects.perception.variables import make_state_variable

DETECTION_CHUNK_SIZE = 32  # `fit` detects at one batch size, because XLA recompiles for each size.
MAX_TRACKED_CLIPS = 16  # Clips that `fit` tracks, to fit `max_missed_frames` and match the previous slots.
OBSTACLE_WINDOW_FRACTION = 0.025  # Of the frame.
MAX_MATCH_DISTANCE = 0.02  # Two fits track the same object if they agree within this fraction of the frame.


class ObjectPerception(tf.Module):
    """Converts uint8 frames [H, W, C] to `num_slots` tracked objects and a terrain grid.

    Attributes:
        grid_shape: The rows and columns of the terrain grid.
        cell_size: The height and width of a terrain cell, in pixels.
        slot_class: int64 [K]. The lowest slot index of the same object class, or -1 for an unused slot.
            Slot 0 is the object that the agent controls, and is the only slot of its class.
        obstacle_map: [2, H, W]. For the default and the changed background, the fraction of nearby pixels
            that differ from the traversable area, such as walls, ladders and pellets.
        obstacle_window_size: The side of the window over which `obstacle_map` is averaged, in pixels.
        required_slot_count: The number of slots that the last `fit` required. It may exceed `num_slots`.
    """

    def __init__(self, frame_shape: tuple[int, int, int], num_slots: int = 24) -> None:
        super().__init__(name="perception")
        if len(frame_shape) != 3 or frame_shape[2] not in (1, 3):
            raise ValueError(f"frame_shape must be [height, width, 1 or 3], got {list(frame_shape)}.")
        if num_slots < 1:
            raise ValueError(f"num_slots must be at least 1, got {num_slots}.")
        frame_shape = (int(frame_shape[0]), int(frame_shape[1]), int(frame_shape[2]))
        self.frame_shape = frame_shape
        self.num_slots = num_slots
        self.detector = Detector(frame_shape)
        self.grid_shape = self.detector.grid_shape
        self.cell_size = self.detector.cell_size
        self.tracker = Tracker(frame_shape, num_slots)
        self.renderer = Renderer(frame_shape, self.cell_size, num_slots)
        self.slot_class = make_state_variable("slot_class", (num_slots,), tf.int64, fill_value=-1)
        self.required_slot_count = 0
        self.obstacle_map = make_state_variable("obstacle_map", (2, *frame_shape[:2]))
        self._frame_extent = max(frame_shape[:2])
        self.obstacle_window_size = max(1, round(OBSTACLE_WINDOW_FRACTION * self._frame_extent))

    def make_empty_scene(self, batch_size: int | tf.Tensor) -> Scene:
        """Returns the scene before an episode's first frame: each slot is absent, at its initial position."""
        zeros = tf.zeros([batch_size, self.num_slots])
        zero_pairs = tf.zeros([batch_size, self.num_slots, 2])
        terrain = tf.zeros([batch_size, *self.grid_shape])
        return Scene(
            present=zeros,
            position=zero_pairs + self.tracker.initial_position,
            size=zero_pairs + self.tracker.median_size,
            velocity=zero_pairs,
            missed_frames=zeros,
            tilt=zeros,
            terrain=terrain,
        )

    def detect_objects(self, frames: tf.Tensor) -> Detections:
        """Returns the detections in uint8 `frames` [B, H, W, C]. Each new batch size is compiled once."""
        frames = tf.ensure_shape(tf.convert_to_tensor(frames, tf.uint8), [None, *self.frame_shape])
        return Detections(*(_set_batch_size(field, frames.shape[0]) for field in self.detector(frames)))

    def track_objects(self, scene: Scene, detections: Detections) -> Scene:
        """Advances `scene` by one frame of `detections`. Supports XLA compilation."""
        return self.tracker(scene, detections)

    def render_scene(self, scene: Scene) -> tf.Tensor:
        """Renders a real or simulated `scene` as uint8 frames [B, H, W, C]."""
        return _set_batch_size(self.renderer(scene), scene.present.shape[0])

    def fit(self, clips: list[np.ndarray], actions: list[np.ndarray]) -> None:
        """Refits all stages from scratch, and keeps each object in its previous slot where possible.

        Args:
            clips: Consecutive frames of one episode each, uint8 [T, H, W, C] with T at least 2.
            actions: For each clip, the one-hot or continuous actions between its frames, [T - 1, A].

        Raises:
            ValueError: If `clips` is empty, or a shape or dtype is wrong.
        """
        self._validate_clips(clips, actions)
        tracked_clips = clips[:: -(-len(clips) // MAX_TRACKED_CLIPS)]
        was_used = self.slot_class.numpy() >= 0
        old_scenes = None
        if was_used.any():
            old_scenes = self._track_clips(self._detect_in_clips(tracked_clips), tracked_clips)

        changed_background = self.detector.fit(sample_frames(clips))
        background = self.detector.background.numpy()
        self.renderer.set_backgrounds(background, changed_background)
        detections = self._detect_in_clips(clips)
        linked = self._cluster_and_link(detections, clips)
        cluster_class, slot_class = self._assign_classes(linked, actions)
        detection_class = cluster_class[linked.cluster]
        self.tracker.fit(linked, cluster_class, slot_class)
        images = np.stack([background, changed_background])
        visited_positions = linked.position[np.isin(detection_class, slot_class)]
        self.obstacle_map.assign(compute_obstacle_map(images, visited_positions, self.obstacle_window_size))

        is_tracked = np.concatenate(
            [np.full(len(clip), any(clip is tracked for tracked in tracked_clips)) for clip in clips]
        )
        scenes = self._track_clips(Detections(*(field[is_tracked] for field in detections)), tracked_clips)
        self.tracker.fit_max_missed_frames(scenes, slot_class)
        if old_scenes is not None:
            order = _match_slots(old_scenes, scenes, was_used, slot_class >= 0, self._frame_extent)
            self.tracker.reorder_slots(order)
            slot_class = slot_class[order]
        first_slot_of_class = (slot_class[:, None] == slot_class).argmax(axis=1)
        self.slot_class.assign(np.where(slot_class >= 0, first_slot_of_class, -1).astype(np.int64))

        frames = [frame for clip in clips for frame in clip]
        self.renderer.fit_sprites(
            linked,
            detection_class,
            slot_class,
            lambda index: self._extract_sprite(frames[linked.frame[index]], linked, index),
        )

    def _validate_clips(self, clips: list[np.ndarray], actions: list[np.ndarray]) -> None:
        if not clips or len(clips) != len(actions):
            raise ValueError(
                f"clips and actions must have the same nonzero length, got {len(clips)} and {len(actions)}."
            )
        for clip, clip_actions in zip(clips, actions, strict=True):
            if clip.dtype != np.uint8 or clip.shape[1:] != self.frame_shape or len(clip) < 2:
                raise ValueError(
                    f"Each clip must have at least 2 uint8 frames of shape {self.frame_shape}, "
                    f"got dtype {clip.dtype} and shape {clip.shape}."
                )
            if clip_actions.ndim != 2 or len(clip_actions) != len(clip) - 1:
                raise ValueError(
                    f"actions must have shape [{len(clip) - 1}, A] for a clip of {len(clip)} frames, "
                    f"got {clip_actions.shape}."
                )

    def _detect_in_clips(self, clips: list[np.ndarray]) -> Detections:
        """Returns NumPy detections for the concatenated frames of `clips`."""
        frames = [frame for clip in clips for frame in clip]
        padded = frames + frames[-1:] * (-len(frames) % DETECTION_CHUNK_SIZE)
        chunks = [
            self.detect_objects(np.stack(padded[start : start + DETECTION_CHUNK_SIZE]))
            for start in range(0, len(padded), DETECTION_CHUNK_SIZE)
        ]
        return Detections(*(np.concatenate(field)[: len(frames)] for field in zip(*chunks, strict=True)))

    def _cluster_and_link(self, detections: Detections, clips: list[np.ndarray]) -> LinkedDetections:
        """Fits the appearance clusters to `detections`, and links them between consecutive frames."""
        appearances = self.tracker.appearances
        frame_count = len(detections.area)
        chunk_count = -(-frame_count // DETECTION_CHUNK_SIZE)
        chunks = [
            Detections(*(tf.constant(field[indices]) for field in detections))
            for indices in np.resize(np.arange(frame_count), (chunk_count, DETECTION_CHUNK_SIZE))
        ]
        is_fragment = np.concatenate([find_fragments(chunk) for chunk in chunks])[:frame_count]
        is_valid = (detections.area > 0) & ~is_fragment
        appearances.fit(detections.color[is_valid], detections.size[is_valid], detections.position[is_valid])
        cluster = np.concatenate([appearances.find_nearest(chunk)[0] for chunk in chunks])[:frame_count]
        is_last = np.concatenate([np.arange(len(clip)) == len(clip) - 1 for clip in clips])
        return link_detections(detections, is_valid, cluster, is_last, self._frame_extent)

    def _assign_classes(
        self, detections: LinkedDetections, actions: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the object class of each appearance cluster and of each slot (-1 for an unused slot)."""
        frame_actions = np.concatenate([np.pad(clip_actions, [(0, 1), (0, 0)]) for clip_actions in actions])
        frame_count = len(frame_actions)
        cluster_class = object_classes.merge_clusters(detections, frame_count, self._frame_extent)
        slot_class = np.full(self.num_slots, -1)
        if len(detections.cluster):
            detection_class = cluster_class[detections.cluster]
            controlled = object_classes.find_controlled_class(detections, detection_class, frame_actions)
            requested, self.required_slot_count = object_classes.allocate_slots(
                detections, detection_class, controlled, frame_count, self._frame_extent
            )
            requested = requested[: self.num_slots]
            slot_class[: len(requested)] = sorted(requested, key=requested.index)
        return cluster_class, slot_class

    def _track_clips(self, detections: Detections, clips: list[np.ndarray]) -> Scene:
        """Tracks `clips` as one batch. Returns NumPy scenes [T, MAX_TRACKED_CLIPS], empty past their ends."""
        lengths = np.array([len(clip) for clip in clips] + [0] * (MAX_TRACKED_CLIPS - len(clips)))
        starts = np.cumsum(lengths) - lengths
        scene = self.make_empty_scene(MAX_TRACKED_CLIPS)
        scenes = []
        for step in range(lengths.max()):
            is_active = step < lengths
            indices = np.where(is_active, starts + step, 0)
            step_detections = Detections(*(tf.constant(field[indices]) for field in detections))
            scene = self.track_objects(scene, step_detections)
            scenes.append(scene._replace(present=scene.present.numpy() * is_active[:, None]))
        return Scene(*(np.stack(field) for field in zip(*scenes, strict=True)))

    def _extract_sprite(
        self, frame: np.ndarray, detections: LinkedDetections, index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        labels = self.detector.segment_frames(frame[None])[0].numpy()[0]
        pixels = np.argwhere(labels == detections.color_group[index])
        is_in_box = (np.abs(pixels - detections.position[index]) <= 0.75 * detections.size[index]).all(axis=1)
        pixels = pixels[is_in_box]
        return pixels, frame[tuple(pixels.T)]


def _set_batch_size(tensor: tf.Tensor, batch_size: int | None) -> tf.Tensor:
    """Restores the static batch size, which is unknown in a trace that is shared by all batch sizes."""
    tensor.set_shape([batch_size, *tensor.shape[1:]])
    return tensor


def _match_slots(
    old_scenes: Scene, new_scenes: Scene, was_used: np.ndarray, is_used: np.ndarray, frame_extent: int
) -> np.ndarray:
    """Returns, for each old slot, the new slot whose tracks [T, B, K] agree best. Slot 0 maps to itself."""
    distance = np.abs(old_scenes.position[:, :, :, None] - new_scenes.position[:, :, None]).max(axis=-1)
    both_present = old_scenes.present[..., None] * new_scenes.present[:, :, None]
    agreement = (both_present * (distance <= max(0.5, MAX_MATCH_DISTANCE * frame_extent))).sum(axis=(0, 1))
    # Breaks ties so that a new class takes a previously unused slot.
    agreement -= 0.1 * np.outer(was_used, is_used)
    _, order = linear_sum_assignment(agreement[1:, 1:], maximize=True)
    return np.concatenate([[0], order + 1])
