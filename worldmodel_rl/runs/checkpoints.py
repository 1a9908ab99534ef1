"""The two most recent checkpoints of a run."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from worldmodel_rl.runs.weights import is_file_intact, save_weights

_logger = logging.getLogger(__name__)


class CheckpointManager:
    """Saves and finds the checkpoints in `directory`. A new one is due every `interval_seconds`."""

    def __init__(self, directory: Path, interval_seconds: float) -> None:
        self._latest_path = directory / "checkpoint.npz"
        self._previous_path = directory / "checkpoint.previous.npz"
        self._interval_seconds = interval_seconds
        self._last_save_time = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether `interval_seconds` have passed since the last `save`, or since construction."""
        return time.monotonic() - self._last_save_time >= self._interval_seconds

    def find_latest(self) -> Path | None:
        """Returns the most recent intact checkpoint, if any. Renames a corrupt one to `*.damaged`."""
        for path in filter(Path.exists, (self._latest_path, self._previous_path)):
            if is_file_intact(path):
                return path
            _logger.warning(
                "%s is corrupt. Training resumes from an earlier state, with all real steps.", path
            )
            path.replace(path.with_suffix(".damaged"))
        return None

    def save(self, modules: Mapping[str, tf.Module]) -> None:
        """Saves the variables of `modules`. If that fails, the previous checkpoint remains usable."""
        if self._latest_path.exists():
            self._latest_path.replace(self._previous_path)
        save_weights(self._latest_path, modules)
        self._last_save_time = time.monotonic()
