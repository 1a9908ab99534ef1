"""Imports TensorFlow without its startup messages, and with GPU memory growth."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_STDERR_DESCRIPTOR = 2


def import_tensorflow() -> None:
    """Enables GPU memory growth, unless `TF_FORCE_GPU_ALLOW_GROWTH` is set or a GPU is initialized.

    It also suppresses TensorFlow's logs, unless it is already imported or `TF_CPP_MIN_LOG_LEVEL` is set.
    """
    # By default the first process reserves all GPU memory, and a second one, such as a sweep's, fails.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if "tensorflow" in sys.modules or "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some messages are written by C++ code before the log level is read.
    with suppress_stderr():
        importlib.import_module("tensorflow").get_logger().setLevel("ERROR")


@contextlib.contextmanager
def suppress_stderr() -> Iterator[None]:
    """Redirects the standard error descriptor to the null device, which also covers C++ code."""
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
            yield
    finally:
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)
