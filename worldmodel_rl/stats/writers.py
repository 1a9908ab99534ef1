"""Writers that receive each epoch's metrics."""

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, runtime_checkable

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import make_writable_directory
from worldmodel_rl.stats.console import Console
from worldmodel_rl.stats.metrics import Metrics, filter_finite


@runtime_checkable
class Writer(Protocol):
    """A destination for metrics. An optional `close` method is called at the end of the run."""

    def write(self, metrics: Metrics) -> None:
        """Receives the metrics of one epoch.

        Args:
            metrics: Scalar values by metric key.
        """


class ConsoleTable:
    """Logs each epoch's metrics as a table.

    Args:
        only: A regular expression. Only metrics whose keys contain a match are shown.

    Raises:
        UserError: If `only` is not a valid regular expression.
    """

    def __init__(self, only: str = "") -> None:
        try:
            self._pattern = re.compile(only)
        except re.error as error:
            raise UserError(f"ConsoleTable's only={only!r} is not a regular expression: {error}.") from None

    def write(self, metrics: Metrics) -> None:
        """Logs the matching entries of `metrics`, sorted by key."""
        # Keys contain user-defined names, so terminal control characters are escaped.
        rows = {
            repr(key)[1:-1]: f"{metrics[key]:,.6g}" for key in sorted(metrics) if self._pattern.search(key)
        }
        key_width = max(map(len, rows), default=0)
        value_width = max(map(len, rows.values()), default=0)
        border = f"+-{'-' * key_width}-+-{'-' * value_width}-+"
        lines = [f"| {key:{key_width}} | {value:>{value_width}} |" for key, value in rows.items()]
        Console().print_line("\n".join([border, *lines, border]))


class TensorBoard:
    """Writes metrics as scalars to a TensorBoard event file.

    Args:
        directory: The log directory, which is created if necessary.
        name: The suffix of the event file. Existing event files with this suffix are deleted.
        previous_metrics: The metrics of earlier epochs, which are written first.
    """

    def __init__(self, directory: Path, name: str, previous_metrics: Iterable[Metrics] = ()) -> None:
        if Path(name).name != name:  # It is part of a pattern of files to delete.
            raise UserError(f"TensorBoard's name={name!r} must not contain a path separator.")
        make_writable_directory(directory)
        for path in directory.glob(f"events.out.tfevents.*.{name}"):
            path.unlink()
        self._file = RecordWriter((directory / f"events.out.tfevents.{time.time_ns()}.{name}").open("wb"))
        self._file.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for metrics in previous_metrics:
            self.write(metrics)

    def write(self, metrics: Metrics, step: int | None = None) -> None:
        """Writes the finite `metrics` at `step`, by default the number of real and logged steps."""
        step = int(metrics["real_steps"] + metrics.get("logged_steps", 0)) if step is None else step
        values = [
            Summary.Value(tag=name, simple_value=value) for name, value in filter_finite(metrics).items()
        ]
        self._file.write(
            Event(wall_time=time.time(), step=step, summary=Summary(value=values)).SerializeToString()
        )
        self._file.flush()

    def close(self) -> None:
        """Closes the event file."""
        self._file.close()
