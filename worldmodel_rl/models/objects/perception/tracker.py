"""Multi-object tracking: assigns each object to the same slot in consecutive frames."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.nests import make_tf_function
from worldmodel_rl.models.objects.perception.appearance_clusters import (
    MAX_CLUSTERS,
    AppearanceClusters,
    find_fragments,
)
from worldmodel_rl.models.objects.perception.linked_detections import LinkedDetections
from worldmodel_rl.models.objects.perception.scene import Detections, Scene
from worldmodel_rl.models.objects.perception.variables import make_state_variable

MAX_MISSED_FRAMES = 6  # The upper bound on the frames for which an undetected object stays present.
EXTRA_OCCLUDED_FRAMES = 3.0  # The additional frames allowed while another object occludes it.
SPEED_MARGIN = 0.025  # The margin on a class's maximum speed, as a fraction of the frame.
MAX_REASSIGN_CLUSTER_COST = 2.0  # An occupied slot jumps only to a detection with a lower cluster cost.
MAX_CONFIDENT_CLUSTER_COST = 0.8  # A detection with a lower cluster cost belongs to its cluster's class.
# Costs of assigning a detection to a slot.
CLASS_MISMATCH_COST = 0.5  # For a cluster of another class.
APPEARANCE_COST_WEIGHT = 0.3  # Weights that cluster's distance to the nearest cluster of the slot's class.
CLASS_CHANGE_COST = 1.35  # About the sum of the two for an entirely different color.
MAX_MATCH_COST = 2.0  # An assignment below this cost continues a track.
BIRTH_COST = 10.0  # The base cost of starting a track.
INFEASIBLE_COST = 1e6


class Tracker(tf.Module):
    """Matches slots to detections greedily: existing tracks first, then new tracks."""

    def __init__(self, frame_shape: tuple[int, int, int], num_slots: int) -> None:
        super().__init__(name="tracker")
        self.frame_size = frame_shape[:2]
        self.appearances = AppearanceClusters(frame_shape)
        self.mismatch_cost = make_state_variable(
            "mismatch_cost", (MAX_CLUSTERS, num_slots), fill_value=INFEASIBLE_COST
        )
        self.initial_position = make_state_variable("initial_position", (num_slots, 2))
        self.median_size = make_state_variable("median_size", (num_slots, 2), fill_value=1)
        self.max_speed = make_state_variable("max_speed", (num_slots, 2), fill_value=1)
        self.max_missed_frames = make_state_variable("max_missed_frames", (num_slots,))

    def fit(self, detections: LinkedDetections, cluster_class: np.ndarray, slot_class: np.ndarray) -> None:
        """Fits each slot to the `detections` of its class.

        Args:
            detections: The linked detections of all clips.
            cluster_class: [MAX_CLUSTERS]. The object class of each appearance cluster.
            slot_class: [K]. The object class of each slot, or -1 for an unused slot.
        """
        mismatch_cost = np.full(self.mismatch_cost.shape, INFEASIBLE_COST, np.float32)
        initial_position, median_size, max_speed = np.ones((3, len(slot_class), 2), np.float32)
        initial_position *= np.array(self.frame_size) / 2
        cluster_costs = self.appearances.compute_pairwise_costs()
        speed = np.abs(detections.displacement)
        speed_margin = max(1.0, SPEED_MARGIN * max(self.frame_size))
        for object_class in np.unique(slot_class[slot_class >= 0]):
            slot_mask = slot_class == object_class
            detection_mask = cluster_class[detections.cluster] == object_class
            cluster_mask = cluster_class == object_class
            cost = CLASS_MISMATCH_COST + APPEARANCE_COST_WEIGHT * cluster_costs[:, cluster_mask].min(axis=1)
            mismatch_cost[:, slot_mask] = np.where(cluster_mask, 0, cost)[:, None]
            initial_position[slot_mask] = _compute_lane_centers(
                detections.position[detection_mask], speed[detection_mask], int(slot_mask.sum())
            )
            median_size[slot_mask] = np.median(detections.size[detection_mask], axis=0)
            max_speed[slot_mask] = np.quantile(speed[detection_mask], 0.98, axis=0) + speed_margin
        self.mismatch_cost.assign(mismatch_cost)
        self.initial_position.assign(initial_position)
        self.median_size.assign(median_size)
        self.max_speed.assign(max_speed)
        self.max_missed_frames.assign(tf.fill(self.max_missed_frames.shape, float(MAX_MISSED_FRAMES)))

    def fit_max_missed_frames(self, scenes: Scene, slot_class: np.ndarray) -> None:
        """Fits each class's `max_missed_frames` to `scenes` [T, B, K] tracked with `MAX_MISSED_FRAMES`."""
        missed_frames = scenes.missed_frames
        is_present = scenes.present > 0
        is_missing = is_present[:-1] & (missed_frames[:-1] > 0)
        reappears = is_missing & is_present[1:] & (missed_frames[1:] == 0) & scenes.velocity[1:].any(axis=-1)
        max_missed_frames = np.zeros(len(slot_class), np.float32)
        for object_class in np.unique(slot_class):
            slot_mask = slot_class == object_class
            missing_mask = is_missing[..., slot_mask]
            gaps = missed_frames[:-1, :, slot_mask][missing_mask]
            # Each reappearance scores 1, and each other extrapolated step scores -0.2.
            step_scores = np.where(reappears[..., slot_mask][missing_mask], 1.0, -0.2)
            gap_scores = np.bincount(gaps.astype(int), step_scores, minlength=1)
            max_missed_frames[slot_mask] = np.cumsum(gap_scores[: MAX_MISSED_FRAMES + 1]).argmax()
        max_missed_frames[0] = max(max_missed_frames[0], 2)
        self.max_missed_frames.assign(max_missed_frames)

    def reorder_slots(self, order: np.ndarray) -> None:
        """Moves slot `order[k]` to index `k`."""
        self.mismatch_cost.assign(tf.gather(self.mismatch_cost, order, axis=1))
        for variable in (self.initial_position, self.median_size, self.max_speed, self.max_missed_frames):
            variable.assign(tf.gather(variable, order))

    @make_tf_function
    def __call__(self, scene: Scene, detections: Detections) -> Scene:
        """Advances a batch of scenes by one frame."""
        cost = self._compute_costs(scene, detections)
        assignment = solve_greedy_assignment(cost)
        is_detected = tf.reduce_sum(assignment, axis=2) > 0
        is_continued = is_detected & (tf.reduce_sum(assignment * cost, axis=2) < MAX_MATCH_COST)

        # An object is occluded by or merged with a larger detection if it is predicted inside its box.
        predicted = scene.position + scene.velocity
        offset = _compute_pairwise_deltas(predicted, detections.position) / (detections.size[:, None] / 2 + 1)
        is_larger = (
            tf.reduce_prod(detections.size, -1)[:, None] > 1.2 * tf.reduce_prod(scene.size, -1)[..., None]
        )
        is_occluded = tf.reduce_any((tf.reduce_max(offset, axis=-1) < 1) & is_larger, axis=2)
        is_in_frame = tf.reduce_all((predicted > -1) & (predicted < self.frame_size), axis=-1)
        max_missed_frames = self.max_missed_frames + tf.where(is_occluded, EXTRA_OCCLUDED_FRAMES, 0.0)
        is_extrapolated = (
            (scene.present > 0.5) & ~is_detected & is_in_frame & (scene.missed_frames < max_missed_frames)
        )

        position = tf.where(is_extrapolated[..., None], predicted, scene.position)
        position = tf.where(is_detected[..., None], assignment @ detections.position, position)
        return Scene(
            present=tf.cast(is_detected | is_extrapolated, tf.float32),
            position=position,
            size=tf.where(is_detected[..., None], assignment @ detections.size, scene.size),
            velocity=tf.where((is_continued | is_extrapolated)[..., None], position - scene.position, 0.0),
            missed_frames=tf.where(is_extrapolated, scene.missed_frames + 1, 0.0),
            tilt=tf.where(is_detected, tf.linalg.matvec(assignment, detections.tilt), scene.tilt),
            terrain=tf.where(detections.terrain == 0.5, scene.terrain, detections.terrain),
        )

    def _compute_costs(self, scene: Scene, detections: Detections) -> tf.Tensor:
        """Returns [B, K, D]: the cost of assigning each detection to each slot."""
        cluster, cluster_cost = self.appearances.find_nearest(detections)
        mismatch_cost = tf.transpose(tf.gather(self.mismatch_cost, cluster), [0, 2, 1])
        cluster_cost = cluster_cost[:, None]
        is_present = scene.present[..., None] > 0.5
        missed_frames = scene.missed_frames[..., None]

        def compute_scaled_distance(origin: tf.Tensor) -> tf.Tensor:
            deltas = _compute_pairwise_deltas(origin, detections.position)
            return _compute_norm(deltas / self.max_speed[:, None])

        last_distance = compute_scaled_distance(scene.position)
        # The second term covers an object that has reversed direction.
        distance = tf.minimum(compute_scaled_distance(scene.position + scene.velocity), last_distance + 0.3)
        size_change = _compute_norm(
            _compute_pairwise_deltas(tf.math.log1p(scene.size), tf.math.log1p(detections.size))
        )
        match_cost = (
            distance / tf.sqrt(1 + missed_frames) + mismatch_cost + 0.4 * size_change + 0.05 * missed_frames
        )

        # An object that has changed class, such as an enemy that becomes edible, moves to that class's slot.
        has_slot = tf.reduce_any(mismatch_cost == 0, axis=1, keepdims=True)
        is_player = tf.range(self.max_missed_frames.shape[0])[:, None] == 0
        has_changed_class = (
            has_slot
            & (cluster_cost < MAX_CONFIDENT_CLUSTER_COST)
            & (mismatch_cost > CLASS_CHANGE_COST)
            & ~is_player
        )
        match_cost = tf.where(has_changed_class, INFEASIBLE_COST, match_cost)

        player_deltas = _compute_pairwise_deltas(scene.position[:, :1], detections.position)
        player_distance = _compute_norm(player_deltas) / max(self.frame_size)
        birth_cost = (
            BIRTH_COST
            + tf.math.log1p(last_distance)
            + cluster_cost
            + player_distance
            + tf.where(is_present, 0.5, 0.0)
        )
        is_known = cluster_cost < MAX_REASSIGN_CLUSTER_COST
        can_start_track = (mismatch_cost == 0) & (~is_present | is_known)
        can_start_track &= ~find_fragments(detections)[:, None] | (is_player & is_known)
        cost = tf.where(
            is_present & (match_cost < MAX_MATCH_COST),
            match_cost,
            tf.where(can_start_track, birth_cost, INFEASIBLE_COST),
        )
        return tf.where(detections.area[:, None] > 0, cost, INFEASIBLE_COST)


def solve_greedy_assignment(cost: tf.Tensor) -> tf.Tensor:
    """Pairs the rows and columns of `cost` [B, K, D] by increasing cost, below `INFEASIBLE_COST`.

    Returns float32 [B, K, D], with 1 for each pair.
    """
    _, rows, columns = cost.shape

    def assign_mutual_minima(cost: tf.Tensor, assignment: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_best_column = tf.argmin(cost, 2, tf.int32)[:, :, None] == tf.range(columns)
        is_best_row = tf.argmin(cost, 1, tf.int32)[:, None] == tf.range(rows)[:, None]
        pairs = is_best_column & is_best_row & (cost < INFEASIBLE_COST)
        is_assigned = tf.reduce_any(pairs, 2, keepdims=True) | tf.reduce_any(pairs, 1, keepdims=True)
        return tf.where(is_assigned, INFEASIBLE_COST, cost), assignment + tf.cast(pairs, tf.float32)

    _, assignment = tf.while_loop(
        lambda cost, _: tf.reduce_any(cost < INFEASIBLE_COST),
        assign_mutual_minima,
        (cost, tf.zeros_like(cost)),
    )
    return assignment


def _compute_lane_centers(position: np.ndarray, speed: np.ndarray, lane_count: int) -> np.ndarray:
    """Returns the mean `position` in each of `lane_count` bands parallel to the direction of motion."""
    lateral_position = position[:, speed.mean(axis=0).argmin()]
    lanes = np.array_split(np.argsort(lateral_position), lane_count)
    return np.array([position[indices].mean(axis=0) for indices in lanes])


def _compute_pairwise_deltas(slots: tf.Tensor, detections: tf.Tensor) -> tf.Tensor:
    """Returns [B, K, D, 2]: the absolute differences of `slots` [B, K, 2] and `detections` [B, D, 2]."""
    return tf.abs(slots[:, :, None] - detections[:, None])


def _compute_norm(vectors: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)
