"""The entry point of the training subprocess.

Standard input carries a pickled `OnlineRun`, and later one byte that requests the final epoch and the report.
Standard output carries pickled messages.
"""

import contextlib
import importlib
import logging
import os
import pickle
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.tf_import import import_tensorflow
from worldmodel_rl.training.online.messages import Failure, LogLine


class _ForwardingHandler(logging.Handler):
    def __init__(self, send_message: Callable[[object], None]) -> None:
        super().__init__()
        self._send_message = send_message

    def emit(self, record: logging.LogRecord) -> None:
        self._send_message(LogLine(record.name, record.levelno, self.format(record)))


def _watch_requests(requests: BinaryIO, finish_event: threading.Event) -> None:
    """Exits when the parent's end of the pipe closes, because the parent holds the run directory's lock."""
    while requests.read(1):
        finish_event.set()
    os._exit(1)


def main() -> None:
    """Trains until the parent requests the end. Output of the user's code goes to standard error."""
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    os.dup2(2, 1)
    reply_lock = threading.Lock()

    def send_message(message: object) -> None:
        with reply_lock, contextlib.suppress(BrokenPipeError):  # `_watch_requests` then ends the process.
            replies.write(pickle.dumps(message))
            replies.flush()

    pickled_run = pickle.load(requests)
    finish_event = threading.Event()
    threading.Thread(target=_watch_requests, args=(requests, finish_event), daemon=True).start()
    logging.getLogger("worldmodel_rl").handlers = [_ForwardingHandler(send_message)]
    try:
        import_tensorflow()
        loop = importlib.import_module("worldmodel_rl.training.online.loop")
        loop.run_online_training(pickle.loads(pickled_run), finish_event, send_message)
    except Exception as error:  # noqa: BLE001 - Raised in the parent process.
        description = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        send_message(Failure(description, traceback.format_exc()))


if __name__ == "__main__":
    main()
