"""Loads logged steps into the replay buffer incrementally.

Each epoch adds a fraction of the dataset, so the model is evaluated on those steps before it trains on them,
as it is with real steps.
"""

import numpy as np
import tensorflow as tf

from worldmodel_rl.datasets.dataset import Dataset
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.builders import adapt_dataset
from worldmodel_rl.runs.run_spec import RunSpec

_ROW_CHUNK_SIZE = 256


class DatasetLoader:
    """Copies `dataset` into `replay`, skipping the rows that it already holds.

    The dataset's envs get the indices -1, -2, ..., which distinguishes them from real envs.
    """

    def __init__(self, dataset: Dataset, run_spec: RunSpec, replay: ReplayBuffer) -> None:
        dataset = adapt_dataset(run_spec, dataset)
        self._replay = replay
        self._preprocessor = run_spec.preprocessor
        self._needs_preprocessing = dataset.observation_space != run_spec.preprocessor.space
        dataset_columns = dataset.dtype.names or ()
        self._column_names = [name for name in replay.dtype.names or () if name in dataset_columns]
        self._shards = dataset.iterate_shards()
        self._pending_rows = np.zeros(0, dataset.dtype)
        skip_count = len(replay)
        if run_spec.added_logs:
            skip_count = _count_rows(dataset, replay.num_steps - run_spec.added_logs[-1].start_step)
        while skip_count > len(self._pending_rows):
            skip_count -= len(self._pending_rows)
            self._pending_rows = next(self._shards)
        self._pending_rows = self._pending_rows[skip_count:]

    def load_steps(self, target_step_count: int) -> None:
        """Appends rows until the replay buffer holds `target_step_count` steps."""
        while (row_count := min(target_step_count - self._replay.num_steps, _ROW_CHUNK_SIZE)) > 0:
            if not len(self._pending_rows):
                self._pending_rows = next(self._shards)
            rows = self._pending_rows[:row_count]
            self._pending_rows = self._pending_rows[row_count:]
            columns = {name: rows[name] for name in self._column_names}
            columns["env"] = -1 - rows["env"]
            if self._needs_preprocessing:
                columns["observation"] = self._preprocessor(tf.constant(rows["observation"]))
            self._replay.append(self._replay.make_rows(len(rows), columns))
        self._replay.sync()


def _count_rows(dataset: Dataset, step_count: int) -> int:
    """Returns the number of rows of `dataset` up to and including its first `step_count` steps."""
    if not step_count:
        return 0
    is_step = np.concatenate([~columns["first"] for columns in dataset.read_shards()])
    return int(np.flatnonzero(is_step)[step_count - 1]) + 1
