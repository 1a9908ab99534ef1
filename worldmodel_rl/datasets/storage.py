"""The on-disk dataset format, and reading a run's steps as a dataset.

A dataset consists of `dataset.json` and shards of columns named `part-N.npz`. The shard that is being
recorded is a `StepLog` in `part-N/`, so that a crash loses no step. It is readable like any other shard,
and the next recording finalizes it.
"""

import itertools
import logging
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import CORRUPT_NPZ_ERRORS, atomic_write, read_json
from worldmodel_rl.datasets.dataset import Columns, Dataset
from worldmodel_rl.replay.rows import make_row_dtype
from worldmodel_rl.replay.step_log import LOG_FILENAME, StepLog, read_row_dtype
from worldmodel_rl.stats.run_files import RESULTS_FILENAME, RUN_SPEC_FILENAME

DATASET_FILENAME = "dataset.json"
_MAX_SHARD_ROWS = 2**16
_MAX_SHARD_BYTES = 2**26

_logger = logging.getLogger(__name__)


def compute_shard_capacity(dtype: np.dtype) -> int:
    """Returns the maximum number of rows of `dtype` in one shard."""
    return max(1, min(_MAX_SHARD_ROWS, _MAX_SHARD_BYTES // dtype.itemsize))


def get_shard_path(directory: Path, shard_index: int) -> Path:
    """Returns the directory of a shard's step log. The finalized shard adds the suffix `.npz`."""
    return directory / f"part-{shard_index:06}"


def count_shards(directory: Path) -> int:
    """Returns the number of shards in `directory`, finalized or not."""
    return max((int(path.name[5:11]) + 1 for path in directory.glob(f"part-{'[0-9]' * 6}*")), default=0)


def finalize_shard(shard_path: Path) -> None:
    """Converts the step log at `shard_path`, if there is one, to an `.npz` file.

    A corrupt log is kept in a directory with the prefix `damaged-`.
    """
    if not shard_path.is_dir():
        return
    npz_path = shard_path.with_suffix(".npz")
    if not npz_path.exists():
        for columns in _read_step_log(shard_path, shard_path.with_name(f"damaged-{shard_path.name}")):
            with atomic_write(npz_path) as file:
                np.savez_compressed(file, allow_pickle=False, **columns)
    shutil.rmtree(shard_path)


def open_dataset(directory: Path) -> Dataset:
    """Opens a recorded dataset, or all the training steps of a run."""
    is_run = (directory / RUN_SPEC_FILENAME).is_file()
    if not (is_run or (directory / DATASET_FILENAME).is_file()):
        raise UserError(
            f"{directory} is neither a dataset nor a run: "
            f"it has no {DATASET_FILENAME} or {RUN_SPEC_FILENAME}."
        )
    metadata = read_json(directory / (RUN_SPEC_FILENAME if is_run else DATASET_FILENAME))
    observation_space = spaces.space_from_json(metadata["observation_space"])
    action_space = spaces.space_from_json(metadata["action_space"])
    if not is_run:
        names = make_row_dtype(observation_space, action_space).names or ()
        return Dataset(
            observation_space, action_space, lambda: _read_shards(directory, names), metadata["episode_limit"]
        )
    row_dtype = read_row_dtype(directory / "data")
    if spaces.has_image_shape(observation_space):
        frame_dtype = row_dtype["observation"]
        if frame_dtype != np.dtype((observation_space.dtype, observation_space.shape or ())):
            observation_space = Box(0, 255, frame_dtype.shape, np.uint8)  # The frames were preprocessed.
    return Dataset(
        observation_space,
        action_space,
        lambda: _read_run_steps(directory),
        metadata["episode_limit"],
        metadata["inferred_spaces"],
        has_rewards=metadata.get("has_rewards", True),
        observation_names=tuple(metadata.get("observation_names", ())),
        action_names=tuple(metadata.get("action_names", ())),
        table_schema=metadata.get("table_schema"),
    )


def _read_shards(directory: Path, column_names: Iterable[str]) -> Iterator[Columns]:
    for shard_index in range(count_shards(directory)):
        shard_path = get_shard_path(directory, shard_index)
        npz_path = shard_path.with_suffix(".npz")
        if shard_path.is_dir() and not npz_path.exists():
            yield from _read_step_log(shard_path)
            continue
        try:
            with np.load(npz_path, allow_pickle=False) as file:
                columns = {name: file[name] for name in column_names}
        except (OSError, *CORRUPT_NPZ_ERRORS) as error:
            raise UserError(f"{npz_path} is missing or corrupt: {error}") from None
        yield columns


def _read_run_steps(directory: Path) -> Iterator[Columns]:
    """Yields the steps of the run in `directory`, and warns if there are fewer than its results state."""
    log_path = directory / "data" / LOG_FILENAME
    if not log_path.exists():
        raise UserError(f"{log_path} is missing.")
    results_path = directory / RESULTS_FILENAME
    results = read_json(results_path) if results_path.exists() else {}
    expected_count = results.get("real_steps", 0) + results.get("logged_steps", 0)
    step_count = 0
    for columns in _read_step_log(log_path.parent):
        step_count += int(np.sum(~columns["first"]))
        yield columns
    if step_count < expected_count:
        _logger.warning("%s holds only %d of the run's %d steps.", log_path, step_count, expected_count)


def _read_step_log(directory: Path, backup_directory: Path | None = None) -> Iterator[Columns]:
    """Yields the intact rows in `directory`, which is copied to `backup_directory` if it is corrupt."""
    if not (directory / LOG_FILENAME).exists():
        return
    log = StepLog(directory, read_row_dtype(directory), writable=False)
    try:
        stored_rows = (row for _, row in log.iterate_rows())
        while chunk := list(itertools.islice(stored_rows, compute_shard_capacity(log.dtype))):
            rows = np.frombuffer(b"".join(row.data for row in chunk), log.dtype)
            columns = {name: rows[name] for name in log.dtype.names or ()}
            # A run gives the envs of its logged data negative ids, which a dataset must not have.
            yield columns | {"env": np.where(rows["env"] < 0, 2**30 - rows["env"], rows["env"])}
    finally:
        log.close()
    if log.is_corrupt and backup_directory:
        shutil.copytree(directory, backup_directory, dirs_exist_ok=True)
