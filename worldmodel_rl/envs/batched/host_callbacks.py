"""Python callbacks as graph ops that run on the thread that called the graph."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.nests import Nest

_ABORT = object()


class _Request(NamedTuple):
    callback: Callable[[], Any]
    needs_reply: bool


class HostCallbackRunner:
    """Runs a graph on a worker thread, and its Python ops on the caller's thread.

    A plain `tf.numpy_function` runs on an arbitrary pool thread and wraps exceptions. Envs that hold an
    OpenGL context, a database connection or a signal handler must stay on the thread that created them, their
    exceptions should keep their types, and Ctrl-C should not wait for the end of a rollout.

    Outside `run_graph`, callbacks run directly on the op's thread.
    """

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_running = False
        self._deferred_error: BaseException | None = None

    def call_sync(
        self, function: Callable[..., list[np.ndarray]], arguments: list[tf.Tensor], output_spec: Nest
    ) -> Nest:
        """Adds an op that calls `function` with `arguments` as arrays, and returns its outputs.

        `function` returns a list with one array for each leaf of `output_spec`, in `tf.nest.flatten` order.
        """
        specs = tf.nest.flatten(output_spec)

        def call_function(*arrays: np.ndarray) -> Any:
            return self._call_and_wait(lambda: function(*arrays))

        outputs = tf.nest.flatten(tf.numpy_function(call_function, arguments, [spec.dtype for spec in specs]))
        outputs = [tf.ensure_shape(output, spec.shape) for output, spec in zip(outputs, specs, strict=True)]
        return tf.nest.pack_sequence_as(output_spec, outputs)

    def call_async(self, function: Callable[..., None], arguments: list[tf.Tensor]) -> tf.Tensor:
        """Adds an op that enqueues a call of `function` without waiting. Calls run in the order enqueued."""

        def enqueue_call(*arrays: np.ndarray) -> np.bool_:
            if self._is_running:
                self._requests.put(_Request(functools.partial(function, *arrays), needs_reply=False))
            else:
                function(*arrays)
            return np.True_

        return tf.numpy_function(enqueue_call, arguments, tf.bool)

    def defer_error(self, error: BaseException) -> None:
        """Raises `error` instead of the next synchronous call, after pending asynchronous ones."""
        if not self._is_running:
            raise error
        self._deferred_error = error

    def run_graph(self, graph_function: Callable[[], Any]) -> Any:
        """Runs `graph_function`, which contains this runner's ops, and returns its result or re-raises."""
        self._requests = queue.SimpleQueue()
        self._replies = queue.SimpleQueue()
        outcome: dict[str, Any] = {}

        def run_worker() -> None:
            try:
                outcome["result"] = graph_function()
            except BaseException as error:  # noqa: BLE001 - Re-raised on the caller's thread.
                outcome["error"] = error
            self._requests.put(None)

        worker = threading.Thread(target=run_worker, daemon=True)
        self._is_running = True
        self._deferred_error = None
        worker.start()
        try:
            while (request := self._requests.get()) is not None:
                if not request.needs_reply:
                    request.callback()
                elif self._deferred_error:
                    break
                else:
                    self._replies.put(request.callback())
        finally:
            self._replies.put(_ABORT)
            worker.join()
            self._is_running = False
            # After Ctrl-C, the queue may still hold a request to store a real step.
            while not self._requests.empty():
                if (request := self._requests.get()) and not request.needs_reply:
                    request.callback()
        if error := self._deferred_error or outcome.get("error"):
            raise error
        return outcome["result"]

    def _call_and_wait(self, callback: Callable[[], Any]) -> Any:
        if not self._is_running:
            return callback()
        self._requests.put(_Request(callback, needs_reply=True))
        if (reply := self._replies.get()) is _ABORT:
            self._replies.put(_ABORT)
            # TensorFlow aborts the graph on StopIteration without logging a traceback.
            raise StopIteration
        return reply
