"""Writes the steps of one env to a dataset as they occur."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from worldmodel_rl.config.confidential import digest_settings
from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import (
    PathLike,
    check_directory_is_unused,
    lock_directory,
    read_json,
    write_json,
)
from worldmodel_rl.datasets import storage
from worldmodel_rl.replay.rows import make_row_dtype
from worldmodel_rl.replay.step_log import StepLog

_MAX_INFO_COLUMNS = 64
_MAX_INFO_ARRAY_SIZE = 256


class Recorder:
    """Creates a dataset, or appends to one with the same spaces and `source`. Close it after use.

    Each number or small array in an `info` dict is also stored, in a column such as `info/speed`.

    Attributes:
        path: The dataset directory.
        num_steps: The number of steps in the dataset, including those of earlier recordings.
    """

    def __init__(
        self,
        directory: PathLike,
        observation_space: Space[Any],
        action_space: Space[Any],
        episode_limit: int | None,
        source: Mapping[str, Any],
    ) -> None:
        self.path = Path(directory).expanduser().absolute()
        self._spaces = {"observation": observation_space, "action": action_space}
        self._base_dtype = make_row_dtype(observation_space, action_space)
        self._info_shapes: dict[str, tuple[int, ...]] = {}
        self._log: StepLog | None = None
        self._previous_lives: Any = None
        metadata = {f"{role}_space": spaces.space_to_json(space) for role, space in self._spaces.items()}
        if not (self.path / storage.DATASET_FILENAME).exists():
            check_directory_is_unused(self.path, "dataset")
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock_directory(self.path, "recording"))
            self._write_or_verify_metadata(
                {**metadata, "episode_limit": episode_limit, **digest_settings(source)}
            )
            for shard_index in range(storage.count_shards(self.path)):
                storage.finalize_shard(storage.get_shard_path(self.path, shard_index))
            shards = storage.open_dataset(self.path).read_shards()
            self.num_steps = sum(int(np.sum(~columns["first"])) for columns in shards)
            self._exit_stack = stack.pop_all()

    def record_reset(self, observation: Any, info: Mapping[str, Any]) -> None:
        """Records the start of an episode. An episode in progress remains unfinished."""
        self._write_row({"first": True}, {"observation": observation}, info)

    def record_step(
        self,
        action: Any,
        observation: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
        info: Mapping[str, Any],
    ) -> None:
        """Records `action` and the results of `env.step(action)`."""
        lives = info.get("lives")
        life_lost = None not in (self._previous_lives, lives) and lives < self._previous_lives
        columns = {"reward": reward, "terminated": terminated, "truncated": truncated, "life_lost": life_lost}
        self._write_row(columns, {"observation": observation, "action": action}, info)
        self.num_steps += 1

    def close(self) -> None:
        """Finalizes the current shard and releases the directory lock."""
        with self._exit_stack:
            self._finalize_shard()

    def _write_or_verify_metadata(self, metadata: dict[str, Any]) -> None:
        metadata_path = self.path / storage.DATASET_FILENAME
        if not metadata_path.exists():
            write_json(metadata_path, metadata)
        stored = digest_settings(read_json(metadata_path))
        for name, value in metadata.items():
            if stored.get(name) != value:
                raise UserError(
                    f"{self.path} contains a dataset with {name}={stored.get(name)!r}, but this recording "
                    f"has {name}={value!r}. Choose another directory."
                )

    def _write_row(self, columns: dict[str, Any], nests: dict[str, Any], info: Mapping[str, Any]) -> None:
        for role, nest in nests.items():
            leaf_values = spaces.flatten_value(self._spaces[role], nest)
            columns |= zip(spaces.get_leaves(self._spaces[role], role), leaf_values, strict=True)
        self._previous_lives = info.get("lives")
        info_arrays = dict(_iterate_numeric_values(info, "info"))
        unseen = [(name, array.shape) for name, array in info_arrays.items() if name not in self._info_shapes]
        # A shard has a fixed dtype, so a new column starts a new shard.
        if new_shapes := unseen[: _MAX_INFO_COLUMNS - len(self._info_shapes)]:
            self._finalize_shard()
            self._info_shapes.update(new_shapes)
        log = self._log or self._start_shard()
        columns |= {
            name: array for name, array in info_arrays.items() if self._info_shapes.get(name) == array.shape
        }
        row = self._empty_row.copy()
        for name, value in columns.items():
            row[name] = value
        log.append(row)
        self._remaining_rows -= 1
        if not self._remaining_rows:
            self._finalize_shard()

    def _start_shard(self) -> StepLog:
        fields: list[Any] = [(name, self._base_dtype[name]) for name in self._base_dtype.names or ()]
        fields += [(name, np.float64, shape) for name, shape in self._info_shapes.items()]
        self._empty_row = np.zeros(1, fields)
        for name in self._info_shapes:
            self._empty_row[name] = np.nan
        self._shard_path = storage.get_shard_path(self.path, storage.count_shards(self.path))
        self._log = StepLog(self._shard_path, self._empty_row.dtype)
        self._remaining_rows = storage.compute_shard_capacity(self._empty_row.dtype)
        return self._log

    def _finalize_shard(self) -> None:
        if log := self._log:
            self._log = None
            log.close()
            storage.finalize_shard(self._shard_path)


def _iterate_numeric_values(info: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _iterate_numeric_values(value, f"{prefix}/{key}")
        elif isinstance(value, int | float | np.generic | np.ndarray):
            array = np.asarray(value)
            if array.dtype.kind in "biuf" and 0 < array.size <= _MAX_INFO_ARRAY_SIZE:
                yield f"{prefix}/{key}", array
