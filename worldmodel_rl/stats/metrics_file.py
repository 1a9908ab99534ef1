"""Reading and writing of `metrics.jsonl`, which has one line per epoch."""

import json
import os
from pathlib import Path

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import atomic_write, translate_file_errors
from worldmodel_rl.stats.metrics import Metrics, filter_finite

_FILENAME = "metrics.jsonl"


def read_epochs(directory: Path) -> list[Metrics]:
    """Returns the metrics of each epoch of the run in `directory`, ignoring an incomplete last line."""
    path = directory / _FILENAME
    with translate_file_errors(path, "read"):
        content = path.read_bytes() if path.exists() else b""
    try:
        return [json.loads(line) for line in content.split(b"\n")[:-1]]
    except ValueError as error:
        raise UserError(f"{path} is corrupt: {error}.") from None


class MetricsFile:
    """Appends to the `metrics.jsonl` in `directory`.

    An epoch's line is written before its checkpoint, so opening truncates the file to `completed_epochs`.

    Attributes:
        epochs: The metrics of each epoch in the file.
    """

    def __init__(self, directory: Path, completed_epochs: int) -> None:
        self._path = directory / _FILENAME
        self.epochs = read_epochs(directory)[:completed_epochs]
        with atomic_write(self._path) as file:
            file.writelines(map(_encode_line, self.epochs))

    def write(self, metrics: Metrics) -> None:
        """Appends the `metrics` of one epoch, omitting non-finite values."""
        self.epochs.append(filter_finite(metrics))
        with self._path.open("ab") as file:
            file.write(_encode_line(self.epochs[-1]))
            file.flush()
            os.fsync(file.fileno())


def _encode_line(metrics: Metrics) -> bytes:
    return json.dumps(metrics).encode() + b"\n"
