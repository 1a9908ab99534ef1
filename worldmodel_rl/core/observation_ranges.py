"""The range of each continuous observation column in a run's data, and the columns far outside it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.core import spaces

# The flattened minima and maxima of each `Box` leaf, by path.
type ObservationRanges = Mapping[str, Sequence[Sequence[float]]]

_MARGIN_FRACTION = 0.5  # Of the range's width.
_RELATIVE_TOLERANCE = 1e-4  # For a column that has been constant.


def extend_ranges(
    ranges: ObservationRanges, space: Space[Any], observations: Any, ignored_paths: Collection[str]
) -> ObservationRanges:
    """Returns `ranges` widened to include `observations` [batch, ...], except leaves at `ignored_paths`."""
    extended = {}
    leaves = zip(spaces.get_leaves(space).items(), spaces.flatten_value(space, observations), strict=True)
    for (path, leaf_space), leaf in leaves:
        if isinstance(leaf_space, Box) and path not in ignored_paths:
            values = np.vstack([leaf.reshape(len(leaf), -1), *ranges.get(path, ())])
            extended[path] = [values.min(axis=0).tolist(), values.max(axis=0).tolist()]
    return extended


class RangeChecker:
    """Finds the columns of an observation of `space` that exceed `ranges` by over half of their width."""

    def __init__(self, space: Space[Any], ranges: ObservationRanges) -> None:
        self._space = space
        self._leaves = []
        offset = 0
        for leaf_index, (path, leaf_space) in enumerate(spaces.get_leaves(space).items()):
            if path in ranges:
                low, high = np.array(ranges[path], np.float64)
                margin = np.maximum(_MARGIN_FRACTION * (high - low), _RELATIVE_TOLERANCE * np.abs(high))
                self._leaves.append((leaf_index, offset, low, high, low - margin, high + margin))
            offset += int(np.prod(leaf_space.shape or ()))

    def find_outliers(self, observation: Any) -> dict[int, tuple[float, float, float]]:
        """Returns the value and the data's minimum and maximum for each such column, by column index."""
        leaves = spaces.flatten_value(self._space, observation)
        outliers = {}
        for leaf_index, offset, low, high, min_value, max_value in self._leaves:
            values = leaves[leaf_index].ravel()
            for index in ((values < min_value) | (values > max_value)).nonzero()[0].tolist():
                outliers[offset + index] = (float(values[index]), float(low[index]), float(high[index]))
        return outliers
