"""The caller's handle on the training subprocess."""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable

import cloudpickle

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.training.online.messages import Failure, Idle, LogLine
from worldmodel_rl.training.online.policy_snapshot import PolicySnapshot
from worldmodel_rl.training.online.settings import OnlineRun


class BackgroundTrainingError(UserError):
    """The training subprocess of an `OnlineLearner` raised an exception or was killed."""


def serialize_run(run: OnlineRun) -> bytes:
    """Pickles `run`, and raises a `UserError` that names a setting that cannot be pickled."""
    for name, value in run.run_spec.hparams.values().items():
        try:
            cloudpickle.dumps(value)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise UserError(
                f"OnlineLearner trains in a subprocess, so cloudpickle must accept {name}: {error}."
            ) from None
    return bytes(cloudpickle.dumps(run))


class TrainingProcess:
    """Starts the subprocess on `pickled_run`, and calls `load_policy` on a thread with each new policy.

    Attributes:
        failure: Why training ended before `finish`, or None.
    """

    def __init__(self, pickled_run: bytes, load_policy: Callable[[PolicySnapshot], None]) -> None:
        self.failure: Failure | None = None
        self._load_policy = load_policy
        self._has_policy = False
        self._has_exited = False
        self._is_finishing = False
        self._idle_log_size = -1
        self._condition = threading.Condition()
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        environment.pop("TF_CONFIG", None)
        # With a new session, Ctrl-C reaches only the caller, which then closes the learner.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__.rpartition(".")[0]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_messages, name="online-training", daemon=True)
        self._reader.start()
        self._send_request(pickle.dumps(pickled_run))

    def wait_for_policy(self) -> None:
        """Returns when the first policy is loaded or the subprocess has exited."""
        with self._condition:
            self._condition.wait_for(lambda: self._has_policy or self._has_exited)

    def wait_until_idle(self, log_size: int, timeout: float | None) -> bool:
        """Returns True once no epoch is due for `log_size` bytes of steps, or the subprocess has exited."""
        with self._condition:
            return self._condition.wait_for(
                lambda: self._idle_log_size >= log_size or self._has_exited, timeout
            )

    def finish(self) -> None:
        """Waits until the subprocess has trained on all steps, finalized the run and exited."""
        self._is_finishing = True
        self._send_request(b"\n")
        self._reader.join()

    def close(self) -> None:
        """Kills the subprocess if it is still running. The run then resumes from its last checkpoint."""
        self._process.kill()
        self._reader.join()
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            with contextlib.suppress(BrokenPipeError):
                pipe.close()

    def _send_request(self, content: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `_read_messages` reports the exit of the subprocess.
            self._process.stdin.write(content)
            self._process.stdin.flush()

    def _read_messages(self) -> None:
        assert self._process.stdout
        try:
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    self._handle_message(pickle.load(self._process.stdout))
        except Exception as error:  # noqa: BLE001 - Raised on the caller's thread.
            self.failure = Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
            self._process.kill()
        exit_code = self._process.wait()
        if not self.failure and (exit_code or not self._is_finishing):
            cause = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with code {exit_code}"
            self.failure = Failure(f"The training subprocess {cause}.", "")
        with self._condition:
            self._has_exited = True
            self._condition.notify_all()

    def _handle_message(self, message: object) -> None:
        match message:
            case PolicySnapshot():
                self._load_policy(message)
                self._has_policy = True
            case Idle(log_size):
                self._idle_log_size = log_size
            case LogLine(logger_name, level, text):
                logging.getLogger(logger_name).log(level, "%s", text)
            case Failure():
                self.failure = message
        with self._condition:
            self._condition.notify_all()
