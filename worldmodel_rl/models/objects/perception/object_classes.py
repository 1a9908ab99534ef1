"""Merges appearance clusters into object classes, finds the controlled class, and allocates slots.

Throughout, `detection_class` [N] is the object class of each of `detections`, and `frame_extent` is the
longer side of a frame in pixels.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from worldmodel_rl.models.objects.perception.appearance_clusters import (
    COLOR_SCALE,
    LOG_SIZE_SCALE,
    MAX_CLUSTERS,
)
from worldmodel_rl.models.objects.perception.linked_detections import LinkedDetections

MIN_LINK_RATE = 0.02  # Two clusters merge if this fraction of the rarer one's detections link to the other,
MIN_COOCCURRING_LINK_RATE = 0.2  # or this fraction if they always appear in the same frames.
MAX_EXCLUSIVE_COOCCURRENCE = 0.05  # Classes that co-occur less often may be one object at different times.
SLOT_COUNT_QUANTILE = 0.97  # A class requests slots for this quantile of its nonzero counts per frame.
MIN_SLOT_OCCUPANCY = 0.003  # A slot must be occupied in this fraction of the frames.
MIN_RELATIVE_UTILITY = 0.05  # A slot below this fraction of the highest utility is optional.
NEAR_DISTANCE = 0.2  # The distance at which an object is near the player, as a fraction of the frame.
CONTACT_DISTANCE = 0.06  # The distance at which it may be in contact with the player.
MIN_STRIPE_LENGTH = 0.3  # A class longer than this fraction of the frame is a stripe, such as a skyline,
MIN_STRIPE_ASPECT_RATIO = 12.0  # if its aspect ratio also exceeds this.
MAX_RARE_FREQUENCY = 0.5  # A class in a smaller fraction of the frames may not have covered its region yet.
MIN_MOVING_FRACTION = 0.2  # A class is mobile if it moves in this fraction of its steps.
MOTION_SCORE_WEIGHT = 0.05  # If actions explain less variance than this, the most mobile class is the player.
MOTION_THRESHOLD = 0.25  # An object that moves fewer pixels per step is stationary.


class _ClassSummary(NamedTuple):
    """Statistics of an object class. The arrays are scaled so that a difference of 1 is significant."""

    color: np.ndarray
    log_size: np.ndarray
    region: np.ndarray
    is_mobile: bool
    is_rare: bool
    is_singleton: bool
    """Whether the class has one stable object at a time."""


def merge_clusters(detections: LinkedDetections, frame_count: int, frame_extent: int) -> np.ndarray:
    """Returns [MAX_CLUSTERS]: each cluster's object class, identified by the index of one of its clusters."""
    cluster = detections.cluster
    cluster_class = np.arange(MAX_CLUSTERS)
    is_linked = detections.successor >= 0
    link_counts = np.zeros((MAX_CLUSTERS, MAX_CLUSTERS))
    np.add.at(link_counts, (cluster[is_linked], cluster[detections.successor[is_linked]]), 1)
    link_counts += link_counts.T
    totals = np.bincount(cluster, minlength=MAX_CLUSTERS).astype(float)
    presence = (_count_per_frame(detections.frame, cluster, frame_count) > 0).astype(np.float32)
    joint_counts = presence.T @ presence

    def merge_classes(first: int, second: int) -> None:
        cluster_class[cluster_class == second] = first
        for counts in (link_counts, link_counts.T, totals):
            counts[first] += counts[second]
            counts[second] = 0
        presence[:, first] = np.maximum(presence[:, first], presence[:, second])
        presence[:, second] = 0
        for index in (first, second):
            joint_counts[index] = joint_counts[:, index] = presence[:, index] @ presence

    def compute_cooccurrence() -> np.ndarray:
        frame_counts = joint_counts.diagonal()
        return joint_counts / np.maximum(np.minimum.outer(frame_counts, frame_counts), 1)

    while True:
        min_rate = MIN_LINK_RATE + (MIN_COOCCURRING_LINK_RATE - MIN_LINK_RATE) * compute_cooccurrence() ** 2
        scores = np.triu(link_counts / (np.minimum.outer(totals, totals) * min_rate + 1), 1)
        if scores.max() <= 1:
            break
        merge_classes(*divmod(int(scores.argmax()), MAX_CLUSTERS))

    summaries = {
        index: _summarize_class(detections, cluster_class[cluster] == index, frame_count, frame_extent)
        for index in np.flatnonzero(totals).tolist()
    }
    for first, second in combinations(sorted(summaries, key=lambda index: -totals[index]), 2):
        if (
            totals[first]
            and totals[second]
            and _is_same_class(summaries[first], summaries[second], compute_cooccurrence()[first, second])
        ):
            merge_classes(first, second)
    return cluster_class


def find_controlled_class(
    detections: LinkedDetections, detection_class: np.ndarray, actions: np.ndarray
) -> int:
    """Returns the object class whose displacements are best explained by `actions` [T, A]."""
    counts = _count_per_frame(detections.frame, detection_class, len(actions))
    displacement = detections.displacement
    successor = detections.successor
    # Only tracks of two steps are used, because an action may take effect one step late.
    track_starts = np.flatnonzero((successor >= 0) & (successor[successor] >= 0))
    scores = {}
    for object_class in np.unique(detection_class):
        previous = track_starts[detection_class[track_starts] == object_class]
        current = successor[previous]
        is_present = counts[:, object_class] > 0
        action_features = np.concatenate(
            [actions[detections.frame[current]], actions[detections.frame[previous]]], axis=1
        )
        control = _compute_explained_variance(displacement[current], displacement[previous], action_features)
        speed = np.abs(displacement[detection_class == object_class]).max(axis=1)
        moving_fraction = np.mean(speed > MOTION_THRESHOLD)
        # A scrolling background also responds to actions, but its objects are transient and numerous.
        weight = is_present.mean() / np.sqrt(counts[is_present, object_class].mean())
        scores[int(object_class)] = (control + MOTION_SCORE_WEIGHT * moving_fraction) * weight
    return max(scores, key=lambda object_class: scores[object_class])


def allocate_slots(
    detections: LinkedDetections,
    detection_class: np.ndarray,
    controlled_class: int,
    frame_count: int,
    frame_extent: int,
) -> tuple[list[int], int]:
    """Returns the class of each candidate slot by decreasing utility, and the number of required slots."""
    counts = _count_per_frame(detections.frame, detection_class, frame_count)
    is_player = detection_class == controlled_class
    player_position = np.full((frame_count, 2), np.inf)
    player_position[detections.frame[is_player]] = detections.position[is_player]
    distance = np.linalg.norm(detections.position - player_position[detections.frame], axis=1) / frame_extent
    is_moving = np.abs(detections.displacement).max(axis=1) > MOTION_THRESHOLD
    is_stable = detections.is_stable
    candidates = []
    for object_class in np.setdiff1d(detection_class, [controlled_class]):
        mask = detection_class == object_class
        count = counts[:, object_class]
        moving_fraction = is_moving[mask].mean()
        position_std = detections.position[mask].std(axis=0).max()
        dispersion = min(1.0, position_std / (0.5 * NEAR_DISTANCE * frame_extent))
        is_fixed = dispersion < 0.5 and moving_fraction < MIN_MOVING_FRACTION
        if is_fixed and distance[mask].min() > CONTACT_DISTANCE:
            continue  # A score display or a decoration.
        width, length = np.sort(np.median(detections.size[mask], axis=0))
        if length > MIN_STRIPE_LENGTH * frame_extent and length > MIN_STRIPE_ASPECT_RATIO * width:
            continue
        contact_fraction = np.mean(distance[mask] < CONTACT_DISTANCE)
        proximity = 0.05 + np.sqrt(contact_fraction) + 0.5 * np.mean(distance[mask] < NEAR_DISTANCE)
        relevance = (0.05 + moving_fraction + 0.3 * dispersion) * proximity * is_stable[mask].mean() ** 1.5
        for rank in range(int(np.quantile(count[count > 0], SLOT_COUNT_QUANTILE, method="higher"))):
            occupancy = np.mean(count > rank)
            if occupancy >= MIN_SLOT_OCCUPANCY:
                candidates.append((relevance * np.cbrt(occupancy) / np.sqrt(1 + rank), int(object_class)))
    candidates.sort(reverse=True)
    required_count = sum(utility > MIN_RELATIVE_UTILITY * candidates[0][0] for utility, _ in candidates)
    return [controlled_class] + [object_class for _, object_class in candidates], 1 + required_count


def _count_per_frame(frame: np.ndarray, label: np.ndarray, frame_count: int) -> np.ndarray:
    """Returns [frame_count, MAX_CLUSTERS]: the detection count of each cluster or class `label`."""
    counts = np.bincount(frame * MAX_CLUSTERS + label, minlength=frame_count * MAX_CLUSTERS)
    return counts.reshape(-1, MAX_CLUSTERS)


def _summarize_class(
    detections: LinkedDetections, mask: np.ndarray, frame_count: int, frame_extent: int
) -> _ClassSummary:
    present_frame_count = len(np.unique(detections.frame[mask]))
    bounds = np.quantile(detections.position[mask], [0.05, 0.95], axis=0).ravel()
    is_moving = np.abs(detections.displacement[mask]).max(axis=1) > MOTION_THRESHOLD
    return _ClassSummary(
        color=np.median(detections.color[mask], axis=0) / COLOR_SCALE,
        log_size=np.median(np.log1p(detections.size[mask]), axis=0) / LOG_SIZE_SCALE,
        region=bounds / (NEAR_DISTANCE * frame_extent),
        is_mobile=bool(np.mean(is_moving) > MIN_MOVING_FRACTION),
        is_rare=present_frame_count < MAX_RARE_FREQUENCY * frame_count,
        is_singleton=round(mask.sum() / present_frame_count) == 1 and detections.is_stable[mask].mean() > 0.5,
    )


def _is_same_class(frequent: _ClassSummary, other: _ClassSummary, cooccurrence: float) -> bool:
    """Returns whether two unlinked classes should merge, given the rate of their `cooccurrence`."""

    def is_close(first: np.ndarray, second: np.ndarray) -> bool:
        return bool(np.abs(first - second).max() < 1)

    are_mobile_singletons = (
        frequent.is_mobile and other.is_mobile and frequent.is_singleton and other.is_singleton
    )
    are_alternating = cooccurrence < MAX_EXCLUSIVE_COOCCURRENCE and (
        is_close(frequent.region, other.region) or are_mobile_singletons
    )
    differ_only_in_region = (
        is_close(frequent.color, other.color) and frequent.is_mobile == other.is_mobile and other.is_rare
    )
    return is_close(frequent.log_size, other.log_size) and (are_alternating or differ_only_in_region)


def _compute_explained_variance(
    displacement: np.ndarray, last_displacement: np.ndarray, action_features: np.ndarray
) -> float:
    """Returns the partial R² of `action_features` for `displacement`, given `last_displacement`.

    A penalty for the number of regressors is subtracted, and the result is clipped at 0.
    """
    penalty = 2 * action_features.shape[1] / max(len(displacement), 1)
    if penalty >= 1:
        return 0.0
    limit = np.quantile(np.abs(displacement), 0.95, axis=0) + MOTION_THRESHOLD
    targets = np.clip(displacement, -limit, limit)
    baseline_inputs = np.concatenate(
        [np.clip(last_displacement, -limit, limit), np.ones((len(targets), 1))], axis=1
    )

    def compute_ridge_error(inputs: np.ndarray) -> float:
        weights = np.linalg.solve(inputs.T @ inputs + 1e-3 * np.eye(inputs.shape[1]), inputs.T @ targets)
        return float(np.square(targets - inputs @ weights).mean()) + (MOTION_THRESHOLD / 4) ** 2

    error = compute_ridge_error(np.concatenate([baseline_inputs, action_features], axis=1))
    return max(0.0, 1 - error / compute_ridge_error(baseline_inputs) - penalty)
