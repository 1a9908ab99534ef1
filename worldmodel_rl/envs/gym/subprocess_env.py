"""A Gymnasium env in a subprocess, which imports neither TensorFlow nor the user's main script."""

import contextlib
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.envs.gym.wrappers import get_max_episode_steps

_CLOSE_TIMEOUT_SECONDS = 10
_APPLY_FUNCTION = "apply_function"


class SubprocessEnv(gymnasium.Env[Any, Any]):
    """Proxies the env that `env_factory` creates in a subprocess.

    The constructor does not wait for the subprocess, so that several can start concurrently. Call `connect`
    before any other method.
    """

    def __init__(self, env_factory: Callable[[], Env]) -> None:
        try:
            pickled_factory = cloudpickle.dumps(env_factory)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"real_env_processes=true cannot pickle the env for a subprocess: {error}."
            ) from None
        # With a new session, Ctrl-C reaches only the parent process, which then closes the env cleanly.
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        self._send(pickled_factory)

    def connect(self) -> None:
        """Waits for the subprocess, and reads the env's spaces and time limit."""
        self.observation_space, self.action_space, max_episode_steps = self.receive()
        if max_episode_steps:
            self._max_episode_steps = max_episode_steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._send(("reset", (), {"seed": seed, **({"options": options} if options else {})}))
        return self.receive()

    def step(self, action: Any) -> Any:
        self.step_async(action)
        return self.receive()

    def step_async(self, action: Any) -> None:
        """Sends `action` without waiting. `receive` returns the result of the step."""
        self._send(("step", (action,), {}))

    def apply_function(self, function: Callable[[Env], Any]) -> Any:
        """Returns the result of `function` for the env in the subprocess. `function` must be picklable."""
        self._send((_APPLY_FUNCTION, (function,), {}))
        return self.receive()

    def receive(self) -> Any:
        """Returns the subprocess's next reply, or re-raises its exception with the traceback as a note."""
        assert self._process.stdout
        try:
            result, error_traceback = pickle.load(self._process.stdout)
        except EOFError, pickle.UnpicklingError:
            raise UserError(f"The env's subprocess exited with code {self._process.wait()}.") from None
        if error_traceback:
            result.add_note(f"In the env's subprocess:\n{error_traceback}")
            raise result
        return result

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process.returncode is None:
                self._process.communicate(timeout=_CLOSE_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.wait()

    def _send(self, message: Any) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the exit of the subprocess.
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()


def _serve_requests() -> None:
    """Handles requests until the parent closes its pipe.

    Both pipes move to descriptors that are not inherited. The env and its child processes read the null
    device as standard input, and their output goes to standard error.
    """
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    os.dup2(2, 1)

    def send_reply(result: Any, error_traceback: str = "") -> None:
        replies.write(cloudpickle.dumps((result, error_traceback)))
        replies.flush()

    try:
        env_factory = pickle.loads(pickle.load(requests))
        with env_factory() as env:
            send_reply((env.observation_space, env.action_space, get_max_episode_steps(env)))
            while requests.peek(1):
                method_name, args, kwargs = pickle.load(requests)
                if method_name == _APPLY_FUNCTION:
                    send_reply(args[0](env))
                else:
                    send_reply(getattr(env, method_name)(*args, **kwargs))
    except Exception as error:  # noqa: BLE001 - Re-raised in the parent process.
        with contextlib.suppress(BrokenPipeError):
            send_reply(_make_picklable(error), traceback.format_exc())


def _make_picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except TypeError, pickle.PicklingError:
        return RuntimeError(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _serve_requests()
