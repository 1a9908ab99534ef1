"""Consistent checkpoints of weights that several threads update."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class CheckpointBarrier:
    """Calls `save_checkpoint` only while each of `thread_count` threads is between updates or finished."""

    def __init__(
        self, thread_count: int, is_due: Callable[[], bool], save_checkpoint: Callable[[], None]
    ) -> None:
        self._is_due = is_due
        self._save_checkpoint = save_checkpoint
        self._condition = threading.Condition()
        self._updating_count = thread_count
        self._has_failed = False

    @contextlib.contextmanager
    def enter_thread(self) -> Iterator[None]:
        """Encloses one thread's updates. After an exception, which may interrupt one, nothing is saved."""
        try:
            yield
        except BaseException:
            self._has_failed = True
            raise
        finally:
            with self._condition:
                self._updating_count -= 1
                self._condition.notify_all()

    def save_if_due(self) -> None:
        """If a checkpoint is due, waits for the updates of the other threads and saves it."""
        if not self._is_due():
            return
        with self._condition:
            self._updating_count -= 1
            try:
                self._condition.wait_for(
                    lambda: self._has_failed or not self._updating_count or not self._is_due()
                )
                if not (self._has_failed or self._updating_count):
                    self._save_checkpoint()
            finally:
                self._updating_count += 1
                self._condition.notify_all()
