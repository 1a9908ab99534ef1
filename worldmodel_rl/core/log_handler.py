"""The default handler of the `worldmodel_rl` logger, which prints progress lines to standard output."""

import logging
import sys
import threading

from tqdm import tqdm

_PACKAGE_LOGGER_NAME = "worldmodel_rl"


class ProgressBar(tqdm):
    """A tqdm bar with a thread lock.

    tqdm's default lock is a multiprocessing lock, whose resource tracker prints a warning after SIGKILL.
    """

    _lock = threading.RLock()


class StdoutHandler(logging.Handler):
    """Writes each message to the current `sys.stdout`, above any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Writes `record`. I/O errors propagate as from `print`, so a closed pipe ends the command."""
        ProgressBar.write(self.format(record), file=sys.stdout)
        sys.stdout.flush()


def install_default_handler() -> None:
    """Configures the package logger to print INFO messages, keeping any level or handler set earlier.

    Propagation is disabled along with the default handler, so that a root handler does not repeat each line.
    """
    logger = logging.getLogger(_PACKAGE_LOGGER_NAME)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(StdoutHandler())
        logger.propagate = False


def is_printed_to_stdout(logger: logging.Logger, level: int) -> bool:
    """Returns whether a message of `level` on `logger` reaches a `StdoutHandler`."""
    current = logger if logger.isEnabledFor(level) else None
    while current is not None:
        if any(isinstance(handler, StdoutHandler) and handler.level <= level for handler in current.handlers):
            return True
        current = current.parent if current.propagate else None
    return False
