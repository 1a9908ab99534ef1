"""The replay buffer: one row per observation, linked into episodes."""

import collections
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space
from numpy.lib.recfunctions import repack_fields

from worldmodel_rl.core import spaces
from worldmodel_rl.replay.repairs import Repair, find_first_changed_row
from worldmodel_rl.replay.rows import make_row_dtype
from worldmodel_rl.replay.step_log import StepLog, read_row_dtype

NO_INDEX = -1
# Larger observations stay compressed on disk and are read on demand.
_MAX_IN_MEMORY_OBSERVATION_BYTES = 2048
# Columns that are derived when rows are indexed, and never written to disk.
_DERIVED_COLUMNS = [(name, np.int64) for name in ("offset", "previous", "next", "steps_since_reward")]
_INITIAL_CAPACITY = 1024


class Episode(NamedTuple):
    """The summary of a finished episode."""

    episode_return: float
    length: int
    truncated: bool


class _EpisodeProgress(NamedTuple):
    """The running totals of an env's most recent episode."""

    last_index: int
    episode_return: float = 0.0
    length: int = 0
    steps_since_reward: int = 0


def read_callback_shapes(directory: Path) -> dict[str, tuple[int, ...]]:
    """Returns the `callbacks` argument that opens the replay buffer stored in `directory`."""
    dtype = read_row_dtype(directory)
    prefix = "callbacks/"
    return {
        name.removeprefix(prefix): dtype[name].shape for name in dtype.names or () if name.startswith(prefix)
    }


def _get_in_memory_columns(dtype: np.dtype) -> list[str]:
    names = list(dtype.names or ())
    observation_names = [name for name in names if name.partition("/")[0] == "observation"]
    observation_bytes = sum(dtype[name].itemsize for name in observation_names)
    if observation_bytes <= _MAX_IN_MEMORY_OBSERVATION_BYTES:
        return names
    return names[: -len(observation_names)]


class ReplayBuffer:
    """Rows from any number of envs in chronological order, backed by a `StepLog`.

    A row holds an observation with the action, reward and end flags of the step that produced it. The row of
    a reset has `first` set and is not a step. The columns `previous` and `next` link the rows of an episode,
    so an episode that a crash interrupted simply has no further rows. `steps_since_reward` counts the
    episode's steps since its last nonzero reward. Each leaf of a nested space is a column, such as
    "observation/arm/0".

    Rewards, observations and episode returns are read with the `repairs` applied. The step log and `get_rows`
    keep the recorded values.

    Args:
        directory: The directory of the step log, or None to keep the rows in memory only.
        observation_space: The space of the observations as they are stored.
        action_space: The space of the actions.
        callbacks: The shape of each step callback's result, by name.
        writable: Whether rows may be appended.

    Attributes:
        dtype: The structured dtype of a row.
        num_steps: The number of rows that are steps. A trainer adds the steps that its log has lost.
        episodes: The finished episodes, in order of completion.
        repairs: The suspect readings and their replacements, as a `ReadingScreen` found them.
        revised_rows: The first affected index of each change of `repairs`, for invalidating caches.

    Raises:
        UserError: If the step log was recorded with different spaces.
    """

    def __init__(
        self,
        directory: Path | None,
        observation_space: Space[Any],
        action_space: Space[Any],
        callbacks: Mapping[str, tuple[int, ...]] | None = None,
        *,
        writable: bool = True,
    ) -> None:
        self._spaces = {"action": action_space, "observation": observation_space}
        self.observation_space = observation_space
        self.repairs: list[Repair] = []
        self.revised_rows: list[int] = []
        self._suspect_steps = np.zeros(0, np.int64)
        self.dtype = make_row_dtype(observation_space, action_space, callbacks)
        all_columns = list(self.dtype.names or ())
        self._in_memory_columns = _get_in_memory_columns(self.dtype) if directory else all_columns
        self._is_fully_in_memory = len(self._in_memory_columns) == len(all_columns)
        fields = [(name, self.dtype[name]) for name in self._in_memory_columns]
        self._table = np.zeros(_INITIAL_CAPACITY, fields + _DERIVED_COLUMNS)
        self._row_count = 0
        self._progress_by_env: dict[int, _EpisodeProgress] = {}
        self._pending: collections.deque[tuple[np.ndarray, list[int]]] = collections.deque()
        self._write_lock = threading.Lock()
        self.num_steps = 0
        self.episodes: list[Episode] = []
        self._log = StepLog(directory, self.dtype, writable) if directory else None
        for offset, rows in self._log.iterate_rows() if self._log else ():
            self._index_rows(rows, [offset])

    @staticmethod
    def get_row_memory_bytes(observation_space: Space[Any], action_space: Space[Any]) -> int:
        """Returns the bytes of memory that one row of a disk-backed buffer with these spaces occupies."""
        dtype = make_row_dtype(observation_space, action_space)
        stored_bytes = sum(dtype[name].itemsize for name in _get_in_memory_columns(dtype))
        return stored_bytes + np.dtype(_DERIVED_COLUMNS).itemsize

    def __len__(self) -> int:
        """Returns the number of rows, which includes resets."""
        return self._row_count

    def __getitem__(self, column: str) -> np.ndarray:
        """Returns a view of `column`, such as "reward" or "previous", over all rows."""
        return self._table[column][: self._row_count]

    @property
    def was_repaired(self) -> bool:
        """Whether the step log had corrupt records when it was opened."""
        return bool(self._log and self._log.is_corrupt)

    @property
    def max_current_episode_length(self) -> int:
        """The greatest number of steps in the most recent episode of any env, which may be unfinished."""
        return max((progress.length for progress in self._progress_by_env.values()), default=0)

    def flatten_columns(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `columns` with the nests "observation" and "action" split into one column per leaf."""
        flat_columns = {name: values for name, values in columns.items() if name not in self._spaces}
        for prefix, space in self._spaces.items():
            if prefix in columns:
                flat_columns |= zip(
                    spaces.get_leaves(space, prefix),
                    spaces.flatten_value(space, columns[prefix]),
                    strict=True,
                )
        return flat_columns

    def make_rows(self, shape: int | tuple[int, ...], columns: Mapping[str, Any]) -> np.ndarray:
        """Returns an array of rows with the given `shape`. Columns absent from `columns` are zero."""
        rows = np.zeros(shape, self.dtype)
        for name, values in self.flatten_columns(columns).items():
            rows[name] = values
        return rows

    def append(self, rows: np.ndarray) -> None:
        """Writes `rows`, an array of `dtype`, and makes them readable."""
        self.append_async(rows)
        self.index_pending_rows()

    def append_async(self, rows: np.ndarray) -> None:
        """Writes `rows` from any thread. They become readable at the next `index_pending_rows`."""
        with self._write_lock:
            offsets = self._log.append(rows) if self._log else [0] * len(rows)
            if not self._is_fully_in_memory:
                rows = repack_fields(rows[self._in_memory_columns])
            self._pending.append((rows, offsets))

    def index_pending_rows(self) -> None:
        """Makes the rows from `append_async` readable. Only the reading thread may call it."""
        while self._pending:
            self._index_rows(*self._pending.popleft())

    def index_external_rows(self) -> None:
        """Makes the rows readable that another process has appended to the step log."""
        for offset, rows in self._log.iterate_new_rows() if self._log else ():
            self._index_rows(rows, [offset])

    def sync(self) -> None:
        """Flushes the step log to the storage device."""
        if self._log:
            self._log.sync()

    def clear(self) -> None:
        """Deletes all rows, also from the step log."""
        if self._log:
            self._log.clear()
        self._row_count = 0
        self.num_steps = 0
        self._progress_by_env.clear()
        self.episodes.clear()

    def close(self) -> None:
        """Flushes and closes the step log."""
        if self._log:
            self._log.close()

    def get_step_indices(self, start_index: int = 0, *, include_suspect: bool = False) -> np.ndarray:
        """Returns the indices, from `start_index` on, of the rows that are steps and not resets.

        Without `include_suspect`, steps with a repaired reading are omitted, unless they are the majority.
        """
        indices = start_index + np.flatnonzero(~self["first"][start_index:])
        if include_suspect or not len(self._suspect_steps):
            return indices
        valid_indices = indices[~np.isin(indices, self._suspect_steps)]
        return valid_indices if 2 * len(valid_indices) >= len(indices) else indices

    def get_recorded_rewards(self, indices: np.ndarray) -> np.ndarray:
        """Returns the rewards at `indices`, without repairs."""
        rewards = self["reward"][indices]
        for repair in self.repairs:
            if repair.field == "reward":
                repair._replace(replacements=repair.recorded).replace_values(rewards, indices)
        return rewards

    def set_repairs(self, repairs: list[Repair]) -> None:
        """Replaces the current repairs by `repairs`."""
        if not (repairs or self.repairs):
            return
        if (first_row := find_first_changed_row(self.repairs, repairs)) is not None:
            self.revised_rows.append(first_row)
        rewards = self.get_recorded_rewards(np.arange(len(self)))
        is_suspect = np.zeros(len(self), bool)
        for repair in repairs:
            if repair.field == "reward":
                rewards[repair.rows] = repair.replacements
                is_suspect[repair.rows] = True
            else:
                next_rows = self["next"][repair.rows]
                rows = np.concatenate([repair.rows, next_rows[next_rows != NO_INDEX]])
                # A termination is too informative to lose over one column.
                is_suspect[rows[~self["terminated"][rows]]] = True
        self._set_rewards(rewards)
        self._suspect_steps = np.flatnonzero(is_suspect)
        self.repairs = repairs

    def get_last_indices(self) -> np.ndarray:
        """Returns the index of the last row of each env that has a row."""
        return np.array([progress.last_index for progress in self._progress_by_env.values()], np.int64)

    def find_last_episode_start(self) -> int:
        """Returns the first index of the last finished episode, or of the last started if none finished."""
        end_indices = np.flatnonzero(self["terminated"] | self["truncated"])
        if not len(end_indices):
            return int(np.flatnonzero(self["first"])[-1])
        end_index = end_indices[-1]
        is_start = self["first"][:end_index] & (self["env"][:end_index] == self["env"][end_index])
        return int(np.flatnonzero(is_start)[-1])

    def get_observations(self, indices: np.ndarray, *, as_recorded: bool = False) -> Any:
        """Returns the nest of observations at `indices`. Large observations are read from disk."""
        rows = None
        if self._log and not self._is_fully_in_memory:
            rows = [self._log.read(offset) for offset in self["offset"][indices]]

        def read_leaf(name: str) -> np.ndarray:
            values = self[name][indices] if rows is None else np.concatenate([row[name] for row in rows])
            for repair in () if as_recorded else self.repairs:
                if repair.field == name:
                    repair.replace_values(values, indices)
            return values

        return self._build_nest("observation", read_leaf)

    def get_rows(self, indices: np.ndarray) -> np.ndarray:
        """Returns the rows at `indices` as they were appended."""
        columns = {name: self[name][indices] for name in self._in_memory_columns}
        columns["reward"] = self.get_recorded_rewards(indices)
        columns["observation"] = self.get_observations(indices, as_recorded=True)
        return self.make_rows(len(indices), columns)

    def get_actions(self, indices: np.ndarray) -> Any:
        """Returns the nest of actions that produced the rows at `indices`."""
        return self._build_nest("action", lambda name: self[name][indices])

    def get_sequence_indices(
        self, start_indices: np.ndarray, length: int, link: Literal["next", "previous"] = "next"
    ) -> np.ndarray:
        """Returns indices [length, len(start_indices)] that follow the column `link` from each start.

        Entries past the boundary of the episode are `NO_INDEX`.
        """
        indices = np.empty([length, len(start_indices)], np.int64)
        indices[0] = start_indices
        for t in range(1, length):
            indices[t] = np.where(indices[t - 1] == NO_INDEX, NO_INDEX, self[link][indices[t - 1]])
        return indices

    def has_reward_signal(self) -> bool:
        """Returns whether the steps can rank policies: rewards vary, or a termination ends nonzero ones."""
        rewards = self["reward"][self.get_step_indices()]
        return bool(len(rewards) and (np.ptp(rewards) > 0 or (rewards[0] != 0 and self["terminated"].any())))

    def _set_rewards(self, rewards: np.ndarray) -> None:
        """Overwrites the reward column, and sums the returns of the affected episodes again."""
        changed_rows = np.flatnonzero(rewards != self["reward"])
        self["reward"][:] = rewards
        end_rows = np.flatnonzero(self["terminated"] | self["truncated"])
        for env in np.unique(self["env"][changed_rows]).tolist():
            rows = np.flatnonzero(self["env"] == env)
            episodes = np.cumsum(self["first"][rows])
            returns = np.bincount(episodes, np.where(self["first"][rows], 0, rewards[rows]))
            for index in np.flatnonzero(self["env"][end_rows] == env):
                episode_return = float(returns[episodes[np.searchsorted(rows, end_rows[index])]])
                self.episodes[index] = self.episodes[index]._replace(episode_return=episode_return)
            progress = self._progress_by_env[env]
            self._progress_by_env[env] = progress._replace(episode_return=float(returns[-1]))

    def _build_nest(self, prefix: str, get_column: Callable[[str], np.ndarray]) -> Any:
        space = self._spaces[prefix]
        return spaces.unflatten_value(space, map(get_column, spaces.get_leaves(space, prefix)))

    def _index_rows(self, rows: np.ndarray, offsets: list[int]) -> None:
        """Copies `rows` into the table, and updates the derived columns and the episode totals."""
        start_index = self._row_count
        self._row_count += len(rows)
        if self._row_count > len(self._table):
            self._table = np.resize(self._table, 2 * self._row_count)
        previous_indices = []
        reward_gaps = []
        columns = (rows[name].tolist() for name in ("env", "first", "reward", "terminated", "truncated"))
        for index, row in enumerate(zip(*columns, strict=True), start_index):
            env, first, reward, terminated, truncated = row
            if first:
                previous_indices.append(NO_INDEX)
                progress = _EpisodeProgress(index)
            else:
                previous = self._progress_by_env[env]
                previous_indices.append(previous.last_index)
                reward_gap = 0 if reward else previous.steps_since_reward + 1
                progress = _EpisodeProgress(
                    index, previous.episode_return + reward, previous.length + 1, reward_gap
                )
                self.num_steps += 1
            reward_gaps.append(progress.steps_since_reward)
            self._progress_by_env[env] = progress
            if terminated or truncated:
                self.episodes.append(Episode(progress.episode_return, progress.length, truncated))
        new_rows = self._table[start_index : self._row_count]
        for name in self._in_memory_columns:
            new_rows[name] = rows[name]
        new_rows["offset"] = offsets
        new_rows["previous"] = previous_indices
        new_rows["next"] = NO_INDEX
        new_rows["steps_since_reward"] = reward_gaps
        step_indices = np.flatnonzero(~rows["first"])
        self._table["next"][new_rows["previous"][step_indices]] = start_index + step_indices
