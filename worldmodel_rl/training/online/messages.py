"""The messages from the training subprocess, other than a `PolicySnapshot`. It does not import TensorFlow."""

from typing import NamedTuple


class LogLine(NamedTuple):
    """A log record, which the caller's logging configuration handles."""

    logger_name: str
    level: int
    text: str


class Idle(NamedTuple):
    """No epoch is due for the first `log_size` bytes of the step log."""

    log_size: int


class Failure(NamedTuple):
    """The exception that ended training."""

    description: str
    traceback: str
