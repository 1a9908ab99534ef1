"""Gymnasium envs as a batch env, stepped by a host callback."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests, random, spaces
from worldmodel_rl.core.coding import make_space_spec
from worldmodel_rl.core.errors import EnvFaultError
from worldmodel_rl.core.interrupts import defer_interrupts
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.envs.batched.batch_env import STEP_RESULT_SPEC, BatchEnv, StepResult
from worldmodel_rl.envs.batched.host_callbacks import HostCallbackRunner
from worldmodel_rl.envs.batched.recording import HostStepRecorder
from worldmodel_rl.envs.gym.guards import normalize_reset_result, normalize_step_result
from worldmodel_rl.envs.gym.subprocess_env import SubprocessEnv
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.policies.policy_events import PolicyEvents
from worldmodel_rl.stats.step_statistics import StepRecord, StepStatistics

_MAX_REWARD_MAGNITUDE = 1e30
_OBSERVATION_NAME = "The env's observation"


def reset_env(
    env: Env, seed: int | None, options: dict[str, Any] | None = None
) -> tuple[Any, dict[str, Any]]:
    """Resets `env`, and returns the first observation and its info."""
    return normalize_reset_result(env.reset(seed=seed, options=options) if options else env.reset(seed=seed))


def validate_step_result(result: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    """Validates the `result` of an env's `step`, and converts its reward and flags to Python scalars."""
    observation, raw_reward, terminated, truncated, info = normalize_step_result(result)
    try:
        reward = np.asarray(raw_reward, np.float64)
    except TypeError, ValueError:
        reward = np.empty(0)
    if reward.size != 1 or not abs(reward.item()) < _MAX_REWARD_MAGNITUDE:
        raise EnvFaultError(
            f"The env returned the reward {raw_reward!r}. A reward must be one finite number."
        )
    try:
        return observation, reward.item(), bool(terminated), bool(truncated), info
    except ValueError:
        raise EnvFaultError(
            f"The env returned {terminated=} and {truncated=}. Each must be one bool."
        ) from None


class RealBatchEnv(BatchEnv):
    """A batch of Gymnasium envs. The in-graph state is only the latest observation.

    Each env is seeded at its first reset and then uses its own generator, as in the Gymnasium API. If one env
    fails, the steps of the others are still returned, and the error is raised before the next step. The extra
    `is_valid` is true for the envs that completed the step.

    Args:
        envs: The envs. Instances of `SubprocessEnv` step concurrently.
        callbacks: The shape of each value in `info["callbacks"]` that is returned as an extra.
        reset: Resets an env, given a seed or None.
        statistics: Receives each reset and step.
        first_env_index: The index of `envs[0]` in `statistics`.

    Attributes:
        num_active: The number of envs that `step` advances, starting from the first.
        step_recorder: If set, receives each env's step as soon as it completes.
    """

    callback_runner: HostCallbackRunner

    def __init__(
        self,
        envs: Sequence[Env],
        callbacks: Mapping[str, tuple[int, ...]] | None = None,
        reset: Callable[[Env, int | None], tuple[Any, dict[str, Any]]] = reset_env,
        statistics: StepStatistics | None = None,
        first_env_index: int = 0,
    ) -> None:
        self.batch_size = len(envs)
        self.num_active = len(envs)
        self.step_recorder: HostStepRecorder | None = None
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self.callback_runner = HostCallbackRunner()
        self._envs = envs
        self._callback_shapes = callbacks or {}
        self._reset_env = reset
        self._statistics = statistics
        self._first_env_index = first_env_index
        self._unseeded_indices = set(range(len(envs)))
        self._lives: list[Any] = [None] * len(envs)
        self._observation_spec = nests.make_batch_spec(make_space_spec(self.observation_space), len(envs))
        self._leaf_spaces = spaces.get_leaves(self.observation_space, _OBSERVATION_NAME)
        extra_specs = {**STEP_RESULT_SPEC.extras, "is_valid": tf.TensorSpec([], tf.bool)}
        for name, shape in self._callback_shapes.items():
            extra_specs[f"callbacks/{name}"] = tf.TensorSpec(shape, tf.float64)
        self.step_result_spec = STEP_RESULT_SPEC._replace(extras=extra_specs)
        self._extra_names = list(extra_specs)

    def initial_state(self) -> Nest:
        return nests.zeros(self._observation_spec)

    def reset(self, state: Nest, mask: tf.Tensor, seed: random.Seed) -> Nest:
        seeds = random.fold_in(seed, tf.range(self.batch_size))
        arguments = [mask, seeds, *tf.nest.flatten(state)]
        return self.callback_runner.call_sync(self._reset_on_host, arguments, self._observation_spec)

    def step(self, state: Nest, action: Nest, seed: random.Seed) -> tuple[Nest, StepResult]:
        # The extras cross the op boundary as a list, in the order of `_extra_names`.
        result_spec = nests.make_batch_spec(self.step_result_spec, self.batch_size)
        result_spec = result_spec._replace(extras=[result_spec.extras[name] for name in self._extra_names])
        observation, result = self.callback_runner.call_sync(
            self._step_on_host, tf.nest.flatten(action), (self._observation_spec, result_spec)
        )
        return observation, result._replace(extras=dict(zip(self._extra_names, result.extras, strict=True)))

    def observe(self, state: Nest) -> Nest:
        return state

    def emit_policy_events(
        self, policy: ActorCritic, features: tf.Tensor, policy_step: PolicyStep
    ) -> list[tf.Tensor]:
        """Returns the ops that pass `policy`'s events to the statistics. They must run before the step."""
        policy_events = PolicyEvents(policy, features, policy_step)
        statistics = self._statistics
        if not (policy_events.tensors and statistics):
            return []

        def record_events(*arrays: np.ndarray) -> None:
            for index, event in policy_events.decode_events(arrays):
                statistics.add_policy_event(self._first_env_index + index, event)

        return [self.callback_runner.call_async(record_events, policy_events.tensors)]

    def _reset_on_host(self, mask: np.ndarray, seeds: np.ndarray, *state: np.ndarray) -> list[np.ndarray]:
        observations = [leaf.copy() for leaf in state]
        for index in np.flatnonzero(mask).tolist():
            seed = int(seeds[index]) % 2**31 if index in self._unseeded_indices else None
            observation, info = self._reset_env(self._envs[index], seed)
            self._unseeded_indices.discard(index)
            self._write_observation(observation, observations, index)
            self._lives[index] = info.get("lives")
            if self.step_recorder:
                self.step_recorder.start_episode(index)
            if self._statistics:
                self._statistics.start_episode(self._first_env_index + index, info)
        return observations

    def _step_on_host(self, *actions: np.ndarray) -> list[np.ndarray]:
        batch_size = self.batch_size
        observations = [
            np.zeros([batch_size, *(space.shape or ())], space.dtype) for space in self._leaf_spaces.values()
        ]
        rewards = np.zeros(batch_size, np.float32)
        terminated, truncated, life_lost, is_valid = np.zeros([4, batch_size], bool)
        extras = {"life_lost": life_lost, "is_valid": is_valid}
        for name, shape in self._callback_shapes.items():
            extras[f"callbacks/{name}"] = np.zeros([batch_size, *shape])
        records = []

        def store_result(index: int, result: Any) -> None:
            observation, reward, is_terminated, is_truncated, info = validate_step_result(result)
            terminated[index] = is_terminated
            truncated[index] = is_truncated
            self._write_observation(observation, observations, index)
            previous_lives = self._lives[index]
            lives = info.get("lives")
            self._lives[index] = lives
            life_lost[index] = previous_lives is not None and lives is not None and lives < previous_lives
            for name in self._callback_shapes:
                extras[f"callbacks/{name}"][index] = info["callbacks"][name]
            rewards[index] = reward
            is_valid[index] = True
            records.append(
                StepRecord(self._first_env_index + index, reward, is_terminated or is_truncated, info)
            )
            if self.step_recorder:
                columns = {"reward": rewards, "terminated": terminated, "truncated": truncated, **extras}
                del columns["is_valid"]
                self.step_recorder.record_step(index, actions, observations, columns)

        # A subprocess completes its step even if this process is interrupted, so its result is awaited.
        is_concurrent = isinstance(self._envs[0], SubprocessEnv)
        try:
            with defer_interrupts() if is_concurrent else contextlib.nullcontext():
                self._step_active_envs(actions, store_result)
        except KeyboardInterrupt as interrupt:
            self.callback_runner.defer_error(interrupt)
        if self._statistics and records:
            self._statistics.add_steps(
                [leaf[is_valid] for leaf in actions], [leaf[is_valid] for leaf in observations], records
            )
        return [*observations, rewards, terminated, truncated, *(extras[name] for name in self._extra_names)]

    def _step_active_envs(
        self, action_leaves: Sequence[np.ndarray], store_result: Callable[[int, Any], None]
    ) -> None:
        """Steps subprocess envs concurrently, and in-process envs sequentially."""
        envs = self._envs[: self.num_active]
        actions = [
            spaces.unflatten_value(self.action_space, leaves)
            for leaves in zip(*map(np.copy, action_leaves), strict=True)
        ]
        for env, action in zip(envs, actions, strict=False):
            if isinstance(env, SubprocessEnv):
                env.step_async(action)
        errors = []
        for index, env in enumerate(envs):
            try:
                result = env.receive() if isinstance(env, SubprocessEnv) else env.step(actions[index])
                store_result(index, result)
            except BaseException as error:  # noqa: BLE001 - The callback runner re-raises it.
                errors.append(error)
                if not (isinstance(env, SubprocessEnv) and isinstance(error, Exception)):
                    break
        if errors:
            self.callback_runner.defer_error(errors[0])

    def _write_observation(self, observation: Any, columns: list[np.ndarray], index: int) -> None:
        """Validates `observation`, and writes each of its leaves to row `index` of that leaf's column."""
        leaves = spaces.flatten_value(self.observation_space, observation, _OBSERVATION_NAME)
        for (name, space), leaf, column in zip(self._leaf_spaces.items(), leaves, columns, strict=True):
            column[index] = spaces.validate_value(space, leaf, name)
