"""Links detections between consecutive frames, before object classes and slots are fitted."""

from typing import NamedTuple

import numpy as np

from worldmodel_rl.models.objects.perception.appearance_clusters import (
    COLOR_SCALE,
    LOG_SIZE_SCALE,
    MAX_COLOR_COST,
)
from worldmodel_rl.models.objects.perception.scene import Detections

MAX_DISPLACEMENT_FRACTION = 0.12  # The fraction of the frame that an object can cross in one step,
SMALL_FRAME_DISPLACEMENT = 2.0  # or this many pixels if that is more.
# Link costs, relative to a cost of 1 for the maximum displacement.
SAME_GROUP_COLOR_COST = 0.2  # For the maximum color change within a color group.
OTHER_GROUP_COLOR_COST = 0.6  # For the maximum color change across color groups.
SIZE_COST = 0.33  # Per unit of log size.
MAX_LINK_COST = 1.1
LINK_CHUNK_SIZE = 64  # The number of frames linked at once, which bounds memory use.


class LinkedDetections(NamedTuple):
    """The N detections in a list of clips, one per row, with fields as in `Detections`."""

    frame: np.ndarray
    position: np.ndarray
    size: np.ndarray
    tilt: np.ndarray
    color: np.ndarray
    color_group: np.ndarray
    cluster: np.ndarray
    """The index of the nearest appearance cluster."""
    successor: np.ndarray
    """The index of the same object's detection in the next frame, or -1."""

    @property
    def displacement(self) -> np.ndarray:
        """[N, 2] The offset to the successor, or 0 if there is none."""
        return (self.position[self.successor] - self.position) * (self.successor >= 0)[:, None]

    @property
    def is_stable(self) -> np.ndarray:
        """[N] Whether there is a successor of similar size, which excludes flashes and animated water."""
        log_size_delta = np.abs(np.log1p(self.size[self.successor]) - np.log1p(self.size)).max(axis=1)
        return (self.successor >= 0) & (log_size_delta < LOG_SIZE_SCALE)


def link_detections(
    detections: Detections, is_valid: np.ndarray, cluster: np.ndarray, is_last: np.ndarray, frame_extent: int
) -> LinkedDetections:
    """Links the detections in consecutive frames that are mutual nearest neighbors.

    Args:
        detections: NumPy detections [T, D] of concatenated clips.
        is_valid: bool [T, D]. The detections to keep.
        cluster: [T, D]. The appearance cluster of each detection.
        is_last: bool [T]. Whether a frame ends its clip.
        frame_extent: The longer side of a frame, in pixels.
    """
    output_index = np.cumsum(is_valid).reshape(is_valid.shape) - 1
    successor = np.full(is_valid.shape, -1)
    max_displacement = max(SMALL_FRAME_DISPLACEMENT, MAX_DISPLACEMENT_FRACTION * frame_extent)
    frame_indices = np.flatnonzero(~is_last)
    for chunk in np.array_split(frame_indices, -(-len(frame_indices) // LINK_CHUNK_SIZE)):
        width = 1 + np.flatnonzero((is_valid[chunk] | is_valid[chunk + 1]).any(axis=0)).max(initial=0)
        first = Detections(*(field[chunk, :width] for field in detections))
        second = Detections(*(field[chunk + 1, :width] for field in detections))
        is_feasible = is_valid[chunk, :width, None] & is_valid[chunk + 1, None, :width]
        cost = np.where(is_feasible, _compute_link_costs(first, second, max_displacement), np.inf)
        nearest = cost.argmin(axis=2)
        is_mutual = np.take_along_axis(cost.argmin(axis=1), nearest, axis=1) == np.arange(width)
        nearest_index = np.take_along_axis(output_index[chunk + 1], nearest, axis=1)
        successor[chunk, :width] = np.where(is_mutual & (cost.min(axis=2) < MAX_LINK_COST), nearest_index, -1)
    return LinkedDetections(
        frame=np.nonzero(is_valid)[0],
        position=detections.position[is_valid],
        size=detections.size[is_valid],
        tilt=detections.tilt[is_valid],
        color=detections.color[is_valid],
        color_group=detections.color_group[is_valid],
        cluster=cluster[is_valid],
        successor=successor[is_valid],
    )


def _compute_link_costs(first: Detections, second: Detections, max_displacement: float) -> np.ndarray:
    """Returns [T, D, D]: the cost of linking each detection in `first` to each in `second`."""
    color_delta = np.minimum(
        _compute_distances(first.color, second.color) / (COLOR_SCALE * MAX_COLOR_COST), 1
    )
    is_same_group = first.color_group[:, :, None] == second.color_group[:, None]
    return (
        _compute_distances(first.position, second.position) / max_displacement
        + color_delta * np.where(is_same_group, SAME_GROUP_COLOR_COST, OTHER_GROUP_COLOR_COST)
        + SIZE_COST * _compute_distances(np.log1p(first.size), np.log1p(second.size))
    )


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares = (
        np.square(first[:, :, None, axis] - second[:, None, :, axis]) for axis in range(first.shape[2])
    )
    return np.sqrt(sum(squares))
