"""A timeout for the calls of a real env."""

import functools
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from worldmodel_rl.core.errors import EXIT_USER_ERROR, EnvFaultError
from worldmodel_rl.envs.gym.types import Env, Wrapper

DEFAULT_TIMEOUT_SECONDS = 3600.0

_GRACE_PERIOD_SECONDS = 5.0
# The default action of this signal is to ignore it, so it is safe to send.
_TIMEOUT_SIGNAL = getattr(signal, "SIGURG", None)


def is_main_thread() -> bool:
    """Returns whether the caller runs on the main thread."""
    return threading.current_thread() is threading.main_thread()


class _TimeoutSignal(BaseException):
    """Interrupts a call. It is not an `Exception`, so that an env's retry loop does not catch it."""


def _handle_timeout_signal(_signal_number: int, frame: FrameType | None) -> None:
    """Raises only inside a call that has timed out, because the call may return before the signal arrives."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code is _MainThreadCaller.call.__code__ and caller.f_locals["self"].has_timed_out:
            raise _TimeoutSignal


class _MainThreadCaller:
    """Calls functions on the main thread, and interrupts an overdue call with a signal.

    If the signal has no effect, because the call is blocked in C code, the program can never continue, and
    the process exits. No real step is lost, since each is stored as soon as it returns.
    """

    def __init__(self, timeout_seconds: float, message: str) -> None:
        self._timeout_seconds = timeout_seconds
        self._message = message
        self._closed = threading.Event()
        self._is_calling = False
        self._call_id = 0
        self._timed_out_call_id = -1
        if _TIMEOUT_SIGNAL:
            signal.signal(_TIMEOUT_SIGNAL, _handle_timeout_signal)
        threading.Thread(target=self._run_watchdog, name="env-watchdog", daemon=True).start()

    @property
    def has_timed_out(self) -> bool:
        return self._is_calling and self._timed_out_call_id == self._call_id

    def call(self, function: Callable[[], Any]) -> Any:
        self._call_id += 1
        try:
            self._is_calling = True
            return function()
        except _TimeoutSignal:
            raise EnvFaultError(self._message) from None
        finally:
            self._is_calling = False

    def close(self) -> None:
        self._closed.set()

    def _run_watchdog(self) -> None:
        # Elapsed time is counted in polls, so that time during which the process was suspended is excluded.
        poll_seconds = min(1.0, self._timeout_seconds / 4)
        previous_call_id = 0
        elapsed_seconds = 0.0
        while not self._closed.wait(poll_seconds):
            call_id = self._call_id
            is_same_call = self._is_calling and call_id == previous_call_id
            elapsed_seconds = elapsed_seconds + poll_seconds if is_same_call else 0.0
            previous_call_id = call_id
            if elapsed_seconds >= self._timeout_seconds + _GRACE_PERIOD_SECONDS:
                # This bypasses `logging`: it is a fatal error, and the hung thread may hold locks.
                print(f"worldmodel-rl: {self._message} All real steps are kept.", file=sys.stderr, flush=True)
                os._exit(EXIT_USER_ERROR)
            if elapsed_seconds >= self._timeout_seconds and _TIMEOUT_SIGNAL:
                self._timed_out_call_id = call_id
                signal.pthread_kill(threading.main_thread().ident or 0, _TIMEOUT_SIGNAL)


class _DedicatedThreadCaller:
    """Calls functions in order on one daemon thread, and abandons an overdue call.

    Python cannot interrupt a blocking call on any thread but the main one.
    """

    def __init__(self, timeout_seconds: float, message: str) -> None:
        self._timeout_seconds = timeout_seconds
        self._message = message
        self._has_timed_out = False
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve_requests, name="env", daemon=True).start()

    def call(self, function: Callable[[], Any], *, has_timeout: bool = True) -> Any:
        if self._has_timed_out:
            raise EnvFaultError(self._message)
        replies: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._requests.put((function, replies))
        poll_seconds = min(1.0, self._timeout_seconds / 4)
        elapsed_seconds = 0.0
        while not has_timeout or elapsed_seconds < self._timeout_seconds:
            try:
                result, error = replies.get(timeout=poll_seconds)
            except queue.Empty:
                elapsed_seconds += poll_seconds
                continue
            if error is not None:
                raise error
            return result
        self._has_timed_out = True
        raise EnvFaultError(self._message)

    def close(self, cleanup: Callable[[], Any]) -> None:
        """Calls `cleanup` and ends the thread. After a timeout, both follow the overdue call."""
        try:
            if self._has_timed_out:
                self._requests.put((cleanup, queue.SimpleQueue()))
            else:
                self.call(cleanup)
        finally:
            self._requests.put(None)

    def _serve_requests(self) -> None:
        for function, replies in iter(self._requests.get, None):
            try:
                replies.put((function(), None))
            except BaseException as error:  # noqa: BLE001 - Re-raised on the caller's thread.
                replies.put((None, error))


class CallTimeout(Wrapper):
    """Raises `EnvFaultError` if a `step`, `reset` or `close` takes longer than `timeout_seconds`.

    An env that only the main thread calls stays on it. After a call from another thread, the env runs on a
    dedicated thread. The wrapper calls `env_factory` itself, so that this also applies to the env's creation.
    """

    def __init__(self, env_factory: Callable[[], Env], timeout_seconds: float) -> None:
        self._caller_arguments = (
            timeout_seconds,
            f"The env did not respond within env_timeout={timeout_seconds:g} seconds.",
        )
        self._main_caller: _MainThreadCaller | None = None
        self._thread_caller: _DedicatedThreadCaller | None = None
        if is_main_thread():
            env = env_factory()
        else:
            self._thread_caller = _DedicatedThreadCaller(*self._caller_arguments)
            try:
                env = self._thread_caller.call(env_factory, has_timeout=False)
            except BaseException:
                self._thread_caller.close(lambda: None)
                raise
        super().__init__(env)

    def reset(self, **kwargs: Any) -> Any:
        return self._get_caller().call(functools.partial(self.env.reset, **kwargs))

    def step(self, action: Any) -> Any:
        return self._get_caller().call(functools.partial(self.env.step, action))

    def close(self) -> None:
        caller = self._get_caller()
        try:
            if isinstance(caller, _DedicatedThreadCaller):
                caller.close(self.env.close)
            else:
                caller.call(self.env.close)
        finally:
            if self._main_caller:
                self._main_caller.close()
            self._main_caller = None
            self._thread_caller = None

    def _get_caller(self) -> _MainThreadCaller | _DedicatedThreadCaller:
        if self._thread_caller or not is_main_thread():
            self._thread_caller = self._thread_caller or _DedicatedThreadCaller(*self._caller_arguments)
            return self._thread_caller
        self._main_caller = self._main_caller or _MainThreadCaller(*self._caller_arguments)
        return self._main_caller
