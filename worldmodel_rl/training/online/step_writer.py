"""Writes the steps of an online run, in the caller's process."""

import contextlib
import threading
from typing import Any

import numpy as np

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.dataset import Dataset
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.step_log import LOG_FILENAME, StepLog
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.metrics_file import read_epochs
from worldmodel_rl.training.dataset_loader import DatasetLoader
from worldmodel_rl.training.online.graph_function import Leaves
from worldmodel_rl.training.online.interventions import append_intervention

_SYNC_INTERVAL_SECONDS = 1.0


class StepWriter:
    """Repairs the run's step log, completes its logged steps from `dataset`, and then appends real steps.

    A row is in the file when `append_row` returns. A thread flushes the file to the storage device, because
    that can take longer than a control step.

    Attributes:
        real_steps: The number of real steps in the log.
    """

    def __init__(self, directory: RunDirectory, run_spec: RunSpec, dataset: Dataset | None) -> None:
        data_directory = directory.data_directory
        replay = ReplayBuffer(data_directory, run_spec.preprocessor.space, run_spec.action_space)
        with contextlib.closing(replay):
            logged_steps = int(np.sum(~replay["first"] & (replay["env"] < 0)))
            self.real_steps = replay.num_steps - logged_steps
            if logged_steps < run_spec.logged_steps and not (self.real_steps or read_epochs(directory.path)):
                if dataset is None:
                    raise UserError(
                        f"The run has loaded only {logged_steps:,} of its {run_spec.logged_steps:,} logged "
                        "steps. Pass the same data again."
                    )
                replay.clear()
                DatasetLoader(dataset, run_spec, replay).load_steps(run_spec.logged_steps)
        self._path = data_directory / LOG_FILENAME
        self._log = StepLog(data_directory, replay.dtype)
        names = replay.dtype.names or ()
        self._action_columns = [name for name in names if name.partition("/")[0] == "action"]
        self._observation_columns = [name for name in names if name.partition("/")[0] == "observation"]
        self._has_unsynced_rows = False
        self._close_event = threading.Event()
        self._sync_thread = threading.Thread(target=self._sync_periodically, name="online-sync", daemon=True)
        self._sync_thread.start()

    @property
    def log_size(self) -> int:
        """The size of the step log in bytes."""
        return self._path.stat().st_size

    def append_row(
        self, observation: Leaves, action: Leaves | None, *, intervened: bool = False, **columns: Any
    ) -> None:
        """Appends the step that `action` took to `observation`, or a reset if `action` is None."""
        row = np.zeros(1, self._log.dtype)
        columns |= zip(self._observation_columns, observation, strict=True)
        if action is None:
            columns["first"] = True
        else:
            columns |= zip(self._action_columns, action, strict=True)
        for name, value in columns.items():
            row[name] = value
        if intervened:
            append_intervention(self._path.parent, self.real_steps + 1)
        self._log.append(row, sync_if_due=not self._sync_thread.is_alive())
        self._has_unsynced_rows = True
        self.real_steps += action is not None

    def close(self) -> None:
        """Flushes and closes the log."""
        self._close_event.set()
        self._sync_thread.join()
        self._log.close()

    def _sync_periodically(self) -> None:
        # After an error here, `append_row` flushes the file itself, so that the caller sees a lasting error.
        while not self._close_event.wait(_SYNC_INTERVAL_SECONDS):
            if self._has_unsynced_rows:
                self._has_unsynced_rows = False
                self._log.sync()
