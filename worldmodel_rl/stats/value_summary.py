"""Streaming summaries of actions or observations, in constant memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from worldmodel_rl.core import spaces
from worldmodel_rl.stats.metrics import Metrics

_MAX_COLUMNS = 16  # A leaf with more columns is pooled into one summary.
_MAX_DISCRETE_VALUES = 32  # A discrete column with more values is summarized as continuous.
_MAX_DENSE_ELEMENTS = 4096  # Larger values, such as frames, are subsampled with `_SPARSE_STRIDE`.
_SPARSE_STRIDE = 61
_MAX_PENDING_ELEMENTS = 2**20
_MAX_PENDING_BATCHES = 256


class ValueSummary:
    """Summarizes each leaf of a space by its value frequencies, or else by its mean, std, min and max.

    Args:
        space: The space of the summarized values.
        name: The prefix of the metric keys.
        transform: For a space with one leaf, maps an added batch to values of `space`.
    """

    def __init__(
        self, space: Space[Any], name: str, transform: Callable[[np.ndarray], Any] = lambda batch: batch
    ) -> None:
        self.space = space
        self._leaves = spaces.get_leaves(space, name)
        self._transform = transform
        element_count = sum(math.prod(leaf.shape or ()) for leaf in self._leaves.values())
        self._stride = _SPARSE_STRIDE if element_count > _MAX_DENSE_ELEMENTS else 1
        self._max_pending_batches = min(_MAX_PENDING_BATCHES, _MAX_PENDING_ELEMENTS // max(1, element_count))
        self._reset()

    def add(self, leaves: Sequence[np.ndarray]) -> None:
        """Adds a batch as one array per leaf. `leaves` are not copied and must not be modified afterward."""
        if self._batch_count % self._stride == 0:
            self._pending_batches.append(leaves)
            if len(self._pending_batches) > self._max_pending_batches:
                self._flush_pending_batches()
        self._batch_count += 1

    def pop_metrics(self) -> Metrics:
        """Returns the metrics of the values added since the last call."""
        self._flush_pending_batches()
        metrics = Metrics()
        for name, accumulator in self._accumulators.items() if self._batch_count else ():
            columns = accumulator.compute_column_metrics()
            for column_index, column_metrics in enumerate(columns):
                prefix = f"{name}/{column_index}" if len(columns) > 1 else name
                metrics |= {f"{prefix}/{key}": float(value) for key, value in column_metrics.items()}
        self._reset()
        return metrics

    def _reset(self) -> None:
        self._accumulators = {name: _make_accumulator(leaf) for name, leaf in self._leaves.items()}
        self._pending_batches: list[Sequence[np.ndarray]] = []
        self._batch_count = 0

    def _flush_pending_batches(self) -> None:
        batches_by_leaf = zip(*self._pending_batches, strict=True)
        for accumulator, batches in zip(self._accumulators.values(), batches_by_leaf, strict=False):
            values = np.asarray(self._transform(np.concatenate(batches)))
            if column_count := math.prod(values.shape[1:]):
                accumulator.add(values.reshape(-1, column_count if column_count <= _MAX_COLUMNS else 1))
        self._pending_batches.clear()


class _Moments:
    """Running moments per column, merged by batch (Chan, Golub and LeVeque 1979) for numerical stability."""

    def __init__(self) -> None:
        self._count = 0
        self._mean: Any = 0.0
        self._squared_deviations: Any = 0.0
        self._minimum: Any = np.inf
        self._maximum: Any = -np.inf

    def add(self, values: np.ndarray) -> None:
        values = values.astype(np.float64)
        total_count = self._count + len(values)
        delta = values.mean(axis=0) - self._mean
        self._squared_deviations += len(values) * (values.var(axis=0) + delta**2 * self._count / total_count)
        self._mean = self._mean + delta * len(values) / total_count
        self._count = total_count
        self._minimum = np.minimum(self._minimum, values.min(axis=0))
        self._maximum = np.maximum(self._maximum, values.max(axis=0))

    def compute_column_metrics(self) -> list[Metrics]:
        if not self._count:
            return []
        std = np.sqrt(self._squared_deviations / self._count)
        columns = zip(self._mean, std, self._minimum, self._maximum, strict=True)
        return [dict(zip(("mean", "std", "min", "max"), column, strict=True)) for column in columns]


class _Frequencies:
    """The relative frequency of each value of each discrete column."""

    def __init__(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        self._starts = starts
        self._counts = [np.zeros(size) for size in sizes]

    def add(self, values: np.ndarray) -> None:
        for counts, indices in zip(self._counts, (values - self._starts).astype(int).T, strict=True):
            counts += np.bincount(indices, minlength=len(counts))

    def compute_column_metrics(self) -> list[Metrics]:
        return [
            {f"share_of_{start + index}": count / counts.sum() for index, count in enumerate(counts)}
            for start, counts in zip(self._starts, self._counts, strict=True)
        ]


def _make_accumulator(leaf: Space[Any]) -> _Moments | _Frequencies:
    starts, sizes = spaces.get_discrete_ranges(leaf)
    is_small_discrete = 0 < len(sizes) <= _MAX_COLUMNS and sizes.max() <= _MAX_DISCRETE_VALUES
    return _Frequencies(starts, sizes) if is_small_discrete else _Moments()
