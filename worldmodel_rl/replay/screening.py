"""Finds the suspect readings of a replay buffer, and repairs them for everything that reads it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from worldmodel_rl.core import spaces
from worldmodel_rl.replay import outliers
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.repairs import Repair

_CHUNK_BYTES = 2**24
_MAX_TRUSTED_RANGE_GROWTH = 2.0


class _Leaf(NamedTuple):
    """A `Box` of the observation, with the state of its incremental scan."""

    position: int  # Among all leaves.
    field: str
    space: Box
    first_column: int
    ranges: _ColumnRanges


class _ColumnRanges:
    """The running ranges of `size` columns, which tell when the full detection has to run."""

    def __init__(self, size: int) -> None:
        self._low = np.full(size, np.inf)
        self._high = np.full(size, -np.inf)
        self._checked_range = np.zeros(size)
        self._has_sentinel = np.zeros(size, bool)

    def add_values(self, values: np.ndarray) -> None:
        """Includes `values` [rows, size]."""
        self._low = np.minimum(self._low, values.min(axis=0, initial=np.inf))
        self._high = np.maximum(self._high, values.max(axis=0, initial=-np.inf))
        self._has_sentinel |= outliers.is_sentinel(values).any(axis=0)

    def pop_columns_to_check(self) -> set[int]:
        """Returns the columns that have gained a sentinel, or a much wider range, since they were checked."""
        ranges = self._high - self._low
        threshold = np.maximum(outliers.MIN_SUSPECT_RANGE, _MAX_TRUSTED_RANGE_GROWTH * self._checked_range)
        is_due = self._has_sentinel | (ranges > threshold)
        self._checked_range[is_due] = ranges[is_due]
        self._has_sentinel[:] = False
        return set(np.flatnonzero(is_due).tolist())


class ReadingScreen:
    """Keeps `replay.repairs` up to date. A reading is judged again as more steps arrive.

    A suspect observation is interpolated within its episode, and a suspect reward becomes the median reward.
    """

    def __init__(self, replay: ReplayBuffer) -> None:
        self._replay = replay
        self._scanned_count = 0
        self._reward_ranges = _ColumnRanges(1)
        self._leaves = []
        first_column = 0
        leaves = spaces.get_leaves(replay.observation_space, "observation")
        for position, (field, space) in enumerate(leaves.items()):
            size = math.prod(space.shape or ())
            if isinstance(space, Box) and space.low.itemsize > 1 and size:
                self._leaves.append(_Leaf(position, field, space, first_column, _ColumnRanges(size)))
            first_column += size

    def update_repairs(self) -> None:
        """Screens the rows that were appended since the last call."""
        replay = self._replay
        if len(replay) == self._scanned_count:
            return
        steps = replay.get_step_indices(self._scanned_count, include_suspect=True)
        self._reward_ranges.add_values(replay.get_recorded_rewards(steps)[:, None].astype(np.float64))
        repairs = list(self._screen_rewards())
        for leaf in self._leaves:
            for values in self._iterate_chunks(leaf, self._scanned_count):
                leaf.ranges.add_values(values)
            repairs += self._screen_leaf(leaf)
        self._scanned_count = len(replay)
        replay.set_repairs(repairs)

    def _screen_rewards(self) -> Iterator[Repair]:
        replay = self._replay
        if not self._get_elements_to_check("reward", self._reward_ranges):
            return
        steps = replay.get_step_indices(include_suspect=True)
        rewards = replay.get_recorded_rewards(steps).astype(np.float64)
        is_suspect = outliers.find_suspect_rewards(rewards, replay["terminated"][steps])
        if is_suspect.any():
            medians = np.full(is_suspect.sum(), np.quantile(rewards[~is_suspect], 0.5, method="lower"))
            yield Repair("reward", 0, None, steps[is_suspect], rewards[is_suspect], medians)

    def _screen_leaf(self, leaf: _Leaf) -> Iterator[Repair]:
        elements = self._get_elements_to_check(leaf.field, leaf.ranges)
        if not elements:
            return
        columns = np.concatenate([values[:, elements] for values in self._iterate_chunks(leaf, 0)]).T
        for element, values in zip(elements, columns, strict=True):
            bounds = (float(leaf.space.low.flat[element]), float(leaf.space.high.flat[element]))
            is_suspect = outliers.find_suspect_observations(values, self._replay["terminated"], bounds)
            if is_suspect.any():
                rows = np.flatnonzero(is_suspect)
                estimates = _interpolate_in_episodes(self._replay, values, is_suspect)[rows]
                yield Repair(leaf.field, element, leaf.first_column + element, rows, values[rows], estimates)

    def _get_elements_to_check(self, field: str, ranges: _ColumnRanges) -> list[int]:
        repaired = {repair.element for repair in self._replay.repairs if repair.field == field}
        return sorted(repaired | ranges.pop_columns_to_check())

    def _iterate_chunks(self, leaf: _Leaf, start_index: int) -> Iterator[np.ndarray]:
        """Yields the recorded values [rows, size] of `leaf` from row `start_index` on, as float64."""
        replay = self._replay
        chunk_size = max(1, _CHUNK_BYTES // replay.dtype.itemsize)
        for start in range(start_index, len(replay), chunk_size):
            indices = np.arange(start, min(start + chunk_size, len(replay)))
            observations = replay.get_observations(indices, as_recorded=True)
            values = spaces.flatten_value(replay.observation_space, observations)[leaf.position]
            yield values.reshape(len(indices), -1).astype(np.float64)


def _interpolate_in_episodes(replay: ReplayBuffer, values: np.ndarray, is_suspect: np.ndarray) -> np.ndarray:
    """Returns `values` [rows] with the suspect ones interpolated from the valid ones of their episode.

    At an episode's boundary the nearest valid value is held. An episode without one gets the median.
    """
    order = np.argsort(replay["env"], kind="stable")
    episodes = np.cumsum(replay["first"][order])
    ordered = values[order]
    valid = np.flatnonzero(~is_suspect[order])
    missing = np.flatnonzero(is_suspect[order])
    insertion_points = np.searchsorted(valid, missing)
    neighbors = valid[np.clip([insertion_points - 1, insertion_points], 0, len(valid) - 1)]
    weights = (episodes[neighbors] == episodes[missing]) / np.abs(neighbors - missing)
    totals = weights.sum(axis=0)
    medians = np.full(len(missing), np.median(ordered[valid]))
    result = values.copy()
    result[order[missing]] = np.divide(
        np.sum(weights * ordered[neighbors], axis=0), totals, out=medians, where=totals > 0
    )
    return result
