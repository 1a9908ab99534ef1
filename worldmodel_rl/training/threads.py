"""TensorFlow's inter-op thread pool. A graph that waits for a real env blocks one of its threads."""

import contextlib
import os

import tensorflow as tf


def reserve_inter_op_threads(blocked_thread_count: int) -> None:
    """Grows the pool to one thread more than `blocked_thread_count`.

    It has no effect if the user has configured the pool, or if TensorFlow is already initialized.
    """
    if not _get_configured_thread_count() and get_inter_op_thread_count() <= blocked_thread_count:
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_inter_op_parallelism_threads(blocked_thread_count + 1)


def get_inter_op_thread_count() -> int:
    """Returns the size of the pool, which defaults to the number of cores."""
    return _get_configured_thread_count() or os.process_cpu_count() or 1


def _get_configured_thread_count() -> int:
    environment_count = int(os.environ.get("TF_NUM_INTEROP_THREADS") or 0)
    return max(0, tf.config.threading.get_inter_op_parallelism_threads() or environment_count)
