"""Postpones Ctrl-C and SIGTERM during work that must complete."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Runs the Python handler of the first SIGINT or SIGTERM after the block. A second one is immediate."""
    handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
    received_signals: list[int] = []

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        if len(received_signals) > 1:
            handlers[signal_number](signal_number, frame)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, record_signal)
        yield
    finally:
        for signal_number, original_handler in handlers.items():
            signal.signal(signal_number, original_handler)
    if len(received_signals) == 1:
        handlers[received_signals[0]](received_signals[0], None)
