"""Counts the stored observations that are outside their declared bounds."""

from typing import Any

import numpy as np

from worldmodel_rl.core import columns, spaces
from worldmodel_rl.core.bounds import get_leaf_bounds
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.run_spec import RunSpec

_CHUNK_BYTES = 2**24
_MAX_LISTED_COLUMNS = 8


def count_out_of_bounds(replay: ReplayBuffer, run_spec: RunSpec) -> dict[str, Any]:
    """Returns the entry `out_of_bounds` of `results.json`. Frames are stored clipped, and never count.

    `count` is the number of observations with any value outside its bounds, among `total`. `columns` has the
    count, the declared bounds and the observed range of the columns that are outside most often.
    """
    space = run_spec.preprocessor.space
    leaf_bounds = get_leaf_bounds(space, "")
    result: dict[str, Any] = {"count": 0, "total": len(replay), "columns": {}}
    if not leaf_bounds:
        return result
    low = np.concatenate([bounds.low for bounds in leaf_bounds])
    high = np.concatenate([bounds.high for bounds in leaf_bounds])
    counts = np.zeros(len(low), np.int64)
    minimum = np.full(len(low), np.inf)
    maximum = np.full(len(low), -np.inf)
    chunk_size = max(1, _CHUNK_BYTES // replay.dtype.itemsize)
    for start in range(0, len(replay), chunk_size):
        indices = np.arange(start, min(start + chunk_size, len(replay)))
        leaves = spaces.flatten_value(space, replay.get_observations(indices))
        values = np.hstack([leaves[bounds.leaf_index].reshape(len(indices), -1) for bounds in leaf_bounds])
        is_outside = (values < low) | (values > high)
        result["count"] += int(is_outside.any(axis=1).sum())
        counts += is_outside.sum(axis=0)
        minimum = np.minimum(minimum, values.min(axis=0))
        maximum = np.maximum(maximum, values.max(axis=0))
    if not result["count"]:
        return result
    names = list(run_spec.observation_names) or columns.get_column_names(space)
    offsets = np.cumsum(
        [0, *(np.prod(leaf.shape or (), dtype=int) for leaf in spaces.get_leaves(space).values())]
    )
    elements = [(bounds, index) for bounds in leaf_bounds for index in range(len(bounds.low))]
    for column in np.argsort(-counts, kind="stable")[: min(_MAX_LISTED_COLUMNS, np.count_nonzero(counts))]:
        bounds, index = elements[column]
        declared = (float(bounds.space.low.flat[index]), float(bounds.space.high.flat[index]))
        result["columns"][names[offsets[bounds.leaf_index] + index]] = {
            "count": int(counts[column]),
            "bounds": [bound if np.isfinite(bound) else None for bound in declared],
            "range": [float(minimum[column]), float(maximum[column])],
        }
    return result
