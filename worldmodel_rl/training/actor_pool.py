"""Actor threads, which step the real envs while the learner trains."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.nets.variables import get_named_variables
from worldmodel_rl.rollout.buffer import Rollout
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.validation import learns_in_real_env
from worldmodel_rl.training.env_runner import EnvRunner, StepSinks

_POLL_INTERVAL_SECONDS = 0.02
_STEP_CHUNK_SIZE = 32  # Steps per env that an actor reserves when no learner sets the rollout length.


def sync_weights(module: tf.Module, weights: Mapping[str, np.ndarray]) -> None:
    """Assigns the learner's `weights` to an actor's `module`, by variable name.

    Raises:
        UserError: A name or a shape differs. No variable is modified.
    """
    variables = get_named_variables(module)
    for name in sorted(variables.keys() | weights.keys()):
        actor_shape = tuple(variables[name].shape) if name in variables else "no such variable"
        learner_shape = weights[name].shape if name in weights else "no such variable"
        if actor_shape != learner_shape:
            raise UserError(
                f"Shape mismatch for variable {name!r}: learner has {learner_shape}, actor has {actor_shape}."
            )
    for name, variable in variables.items():
        variable.assign(weights[name])


class ActorPool:
    """Runs `num_actors` threads, each with an equal number of envs and its own copy of the policy.

    An actor writes each step to disk immediately. The steps are indexed in the replay buffer on the
    learner's thread, in `iterate_rollouts`, so the buffer never changes while the learner reads it.
    """

    def __init__(self, policy_bundle: PolicyBundle, envs: Sequence[Env], sinks: StepSinks) -> None:
        self._policy = policy_bundle.policy
        self._replay = sinks.replay
        self._hparams = hparams = policy_bundle.run_spec.hparams
        envs_per_actor = len(envs) // hparams.num_actors
        self._runners = [
            EnvRunner(
                policy_bundle.clone_architecture(),
                envs[start_index : start_index + envs_per_actor],
                sinks,
                self._append_rows,
                start_index,
            )
            for start_index in range(0, len(envs), envs_per_actor)
        ]
        self._executors = [ThreadPoolExecutor(1, "actor") for _ in self._runners]
        self._rollout_queue: queue.Queue[Nest] = queue.Queue(hparams.actor_queue_size)
        self._futures: list[Future[None]] = []
        self._stop_event = threading.Event()
        self._remaining_steps_lock = threading.Lock()
        self._remaining_steps = 0
        self._has_learner = learns_in_real_env(hparams)
        self._rollout_readers = [
            nests.make_tf_function(runner.collector.read_rollout, xla=False) for runner in self._runners
        ]
        self._last_rollout = nests.make_variables(self._rollout_readers[0]()) if self._has_learner else ()

    @property
    def is_running(self) -> bool:
        """True from `start_collection` until `iterate_rollouts` is exhausted."""
        return bool(self._futures)

    def read_rollout(self) -> Rollout:
        """Returns the most recently received rollout. A learner calls this inside its own graph."""
        rollout: Rollout = nests.read_variables(self._last_rollout)
        return rollout

    def start_collection(
        self, step_count: int, rng: np.random.Generator, before_rollout: Callable[[EnvRunner], None]
    ) -> None:
        """Starts the actors on `step_count` steps in total. Each calls `before_rollout` with its runner."""
        self._publish_weights()
        self._remaining_steps = step_count
        actor_rngs = rng.spawn(len(self._runners))
        self._futures = [
            executor.submit(self._run_actor, actor_index, actor_rngs[actor_index], before_rollout)
            for actor_index, executor in enumerate(self._executors)
        ]

    def iterate_rollouts(self, on_poll: Callable[[], None]) -> Iterator[None]:
        """Yields after each received rollout until all steps are taken, and re-raises an actor's exception.

        `on_poll` is called each time that the queue has been polled and the new steps have been indexed.
        """
        while self._futures:
            results = [future.result() for future in self._futures if future.done()]
            all_done = len(results) == len(self._futures)
            try:
                rollout = self._rollout_queue.get(timeout=0 if all_done else _POLL_INTERVAL_SECONDS)
            except queue.Empty:
                rollout = None
                if all_done:
                    self._futures = []
            self._replay.index_pending_rows()
            on_poll()
            if rollout is not None:
                nests.assign_variables(self._last_rollout, rollout)
                yield
                self._publish_weights()

    def close(self) -> None:
        """Stops each actor after its current step, and waits for its thread."""
        self._stop_event.set()
        for executor in self._executors:
            executor.shutdown()

    def _publish_weights(self) -> None:
        """Takes a snapshot of the policy's weights, which each actor loads before its next rollout."""
        variables = get_named_variables(self._policy)
        self._weights = {name: variable.numpy() for name, variable in variables.items()}

    def _run_actor(
        self, actor_index: int, rng: np.random.Generator, before_rollout: Callable[[EnvRunner], None]
    ) -> None:
        runner = self._runners[actor_index]
        while step_count := self._reserve_steps(runner):
            sync_weights(runner.policy, self._weights)
            before_rollout(runner)
            if runner.collect_rollout(step_count, rng) and self._has_learner:
                self._enqueue_rollout(self._rollout_readers[actor_index]())

    def _reserve_steps(self, runner: EnvRunner) -> int:
        """Subtracts the next rollout of `runner` from the remaining steps, and returns its step count."""
        max_length = (
            self._hparams.get_learner_settings(real=True).epoch_length
            if self._has_learner
            else _STEP_CHUNK_SIZE
        )
        with self._remaining_steps_lock:
            step_count = runner.compute_rollout_steps(max(0, self._remaining_steps), max_length)
            self._remaining_steps -= step_count
        return 0 if self._stop_event.is_set() else step_count

    def _enqueue_rollout(self, rollout: Nest) -> None:
        while not self._stop_event.is_set():
            with contextlib.suppress(queue.Full):
                self._rollout_queue.put(rollout, timeout=_POLL_INTERVAL_SECONDS)
                return

    def _append_rows(self, rows: np.ndarray) -> None:
        self._replay.append_async(rows)
        if self._stop_event.is_set():
            raise CancelledError
