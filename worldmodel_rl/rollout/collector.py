"""The one `tf.while_loop` that steps real envs, simulated envs and evaluation envs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests, random
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.envs.batched.batch_env import BatchEnv
from worldmodel_rl.policies.actor import Actor, PolicyStep
from worldmodel_rl.rollout.buffer import Rollout, RolloutBuffer, Step
from worldmodel_rl.rollout.episodes import EpisodeCounters, RolloutSummary, split_episodes_across_envs

_UNLIMITED = np.iinfo(np.int32).max


class _LoopState(NamedTuple):
    env_state: Nest
    actor_state: Nest
    needs_reset: tf.Tensor  # [batch]
    counters: EpisodeCounters


class Collector:
    """Runs an actor in a batch env. If the env supports XLA, the whole loop is compiled.

    Args:
        env: The batch env to step.
        actor: Selects the actions.
        rollout_length: The capacity of the rollout buffer, in steps per env. With 0, no steps are stored.
        reset_probability: The probability that an env starts a rollout with a new episode instead of
            continuing its current one.
        effective_num_agents: The batch size of the rollout that `read_rollout` returns, a multiple of the
            env's batch size. Each env's steps are split into shorter segments to reach it.
        max_episodes: The number of episode returns that can be recorded, and so the maximum `num_episodes`
            of `evaluate`.
        compile_actor: Whether to compile the actor with XLA if the env contains Python ops.
        before_step: Maps the observation and the policy step to ops that must run before the env steps.
    """

    def __init__(
        self,
        env: BatchEnv,
        actor: Actor,
        rollout_length: int = 0,
        *,
        reset_probability: float = 0.0,
        effective_num_agents: int = 0,
        max_episodes: int = 0,
        compile_actor: bool = True,
        before_step: Callable[[Nest, PolicyStep], list[tf.Tensor]] = lambda observation, policy_step: [],
    ) -> None:
        batch_size = env.batch_size
        self._env = env
        self._actor = actor
        self._reset_probability = reset_probability
        self._before_step = before_step
        self._num_segments = max(1, effective_num_agents // batch_size)
        # A loop that contains Python ops cannot be compiled, but the actor inside it can.
        self._act = nests.make_tf_function(actor.act) if env.callback_runner and compile_actor else actor.act
        episodes_per_env = int(split_episodes_across_envs(max_episodes, batch_size).max())
        counters = EpisodeCounters.make_empty(batch_size, episodes_per_env)
        self._initial_state = _LoopState(
            env.initial_state(), actor.initial_state(batch_size), tf.ones([batch_size], tf.bool), counters
        )
        self._state = self._initial_state
        self.buffer = (
            RolloutBuffer(self._infer_step_spec(), rollout_length, batch_size) if rollout_length else None
        )
        self.compiled_loop = nests.make_tf_function(self._run_loop, xla=env.use_xla)

    def collect(
        self, seed: random.Seed, length: int | None = None, temperature: float = 1.0
    ) -> RolloutSummary:
        """Takes `length` steps in each env. The default is the capacity of the rollout buffer."""
        if self.buffer:
            length = self.buffer.capacity if length is None else length
            assert length <= self.buffer.capacity
        assert length is not None
        episode_quotas = np.full(self._env.batch_size, _UNLIMITED)
        self._state = self._call_compiled_loop(self._state, length, episode_quotas, temperature, seed)
        return self._state.counters.summarize(length)

    def get_episode_returns(self) -> list[float]:
        """Returns the returns of the episodes that ended in the last `collect`, within `max_episodes`."""
        counters = self._state.counters
        return counters.get_first_returns(counters.episode_count.numpy())

    def reset_episodes(self) -> None:
        """Discards the episodes in progress, so that the next `collect` resets every env."""
        self._state = self._initial_state

    def evaluate(
        self, seed: random.Seed, num_episodes: int, temperature: float = 1.0
    ) -> tuple[list[float], int]:
        """Runs `num_episodes` new episodes, split across the envs. Returns their returns and step count."""
        assert self.buffer is None
        quotas = split_episodes_across_envs(num_episodes, self._env.batch_size)
        counters = self._call_compiled_loop(
            self._initial_state, _UNLIMITED, quotas, temperature, seed
        ).counters
        return counters.get_first_returns(quotas), int(np.sum(counters.length_sum + counters.episode_length))

    def read_rollout(self) -> Rollout:
        """Returns the steps of the last `collect`. Learners call it inside their graph to avoid a copy."""
        assert self.buffer
        return self.buffer.read(self._num_segments)

    def unroll(
        self, env_state: Nest, actor_state: Nest, temperature: tf.Tensor, seed: random.Seed
    ) -> Rollout:
        """Returns a full-length rollout from `env_state` and `actor_state`, inside the caller's graph."""
        assert self.buffer
        state = self._initial_state._replace(
            env_state=env_state, actor_state=actor_state, needs_reset=~self._initial_state.needs_reset
        )
        episode_quotas = tf.fill([self._env.batch_size], _UNLIMITED)
        self._run_loop(state, tf.constant(self.buffer.capacity), episode_quotas, temperature, seed)
        return self.read_rollout()

    def _call_compiled_loop(
        self,
        state: _LoopState,
        length: int,
        episode_quotas: np.ndarray,
        temperature: float,
        seed: random.Seed,
    ) -> _LoopState:
        arguments = (
            state,
            tf.constant(length, tf.int32),
            tf.constant(episode_quotas, tf.int32),
            tf.constant(temperature, tf.float32),
            seed,
        )
        # Tracing happens here, on the caller's thread, even if the graph then runs on another thread.
        run_graph = functools.partial(self.compiled_loop.get_concrete_function(*arguments), *arguments)
        final_state: _LoopState = (
            self._env.callback_runner.run_graph(run_graph) if self._env.callback_runner else run_graph()
        )
        return final_state

    def _run_loop(
        self,
        start_state: _LoopState,
        length: tf.Tensor,
        episode_quotas: tf.Tensor,
        temperature: tf.Tensor,
        seed: random.Seed,
    ) -> _LoopState:
        """Steps `length` times, or until each env has finished its `episode_quotas` [batch] episodes."""

        def should_continue(t: tf.Tensor, state: _LoopState) -> tf.Tensor:
            return (t < length) & tf.reduce_any(state.counters.episode_count < episode_quotas)

        def take_step(t: tf.Tensor, state: _LoopState) -> tuple[tf.Tensor, _LoopState]:
            reset_seed, act_seed, step_seed = random.split(random.fold_in(seed, t), 3)
            env_state, actor_state = self._reset_finished_envs(state, reset_seed)
            observation = self._env.observe(env_state)
            actor_state, policy_step = self._act(actor_state, observation, temperature, act_seed)
            with tf.control_dependencies(self._before_step(observation, policy_step)):
                env_state, step_result = self._env.step(env_state, policy_step.action, step_seed)
            actor_state = self._actor.record_transition(actor_state, policy_step.action, step_result.reward)
            if self.buffer:
                final_value = tf.cond(
                    tf.reduce_any(step_result.truncated) | (t == length - 1),
                    lambda: self._actor.compute_value(actor_state, self._env.observe(env_state)),
                    lambda: tf.zeros_like(policy_step.value),
                )
                self.buffer.write(t, Step(observation, policy_step, step_result, final_value))
            done = step_result.terminated | step_result.truncated
            counters = state.counters.add_step(step_result.reward, done)
            return t + 1, _LoopState(env_state, actor_state, done, counters)

        seed, forced_reset_seed = random.split(seed, 2)
        is_forced = random.uniform(forced_reset_seed, start_state.needs_reset.shape) < self._reset_probability
        start_state = start_state._replace(
            needs_reset=start_state.needs_reset | is_forced,
            counters=start_state.counters.start_rollout(keep_episode=~is_forced),
        )
        final_state: _LoopState
        step_count, final_state = tf.while_loop(
            should_continue, take_step, (0, start_state), parallel_iterations=1
        )
        if self.buffer:
            self.buffer.length.assign(tf.cast(step_count, tf.int64))
        return final_state

    def _reset_finished_envs(self, state: _LoopState, seed: random.Seed) -> tuple[Nest, Nest]:
        """Returns the env and actor states after any pending resets.

        A reset is deferred until just before the next step, so that a real env gets no unnecessary reset.
        """

        def reset_envs() -> tuple[Nest, Nest]:
            actor_state = nests.where(
                state.needs_reset, self._actor.initial_state(self._env.batch_size), state.actor_state
            )
            return self._env.reset(state.env_state, state.needs_reset, seed), actor_state

        if self._env.use_xla:
            return reset_envs()
        env_state, actor_state = tf.cond(
            tf.reduce_any(state.needs_reset), reset_envs, lambda: (state.env_state, state.actor_state)
        )
        return env_state, actor_state

    def _infer_step_spec(self) -> Step:
        def observe_and_act() -> Nest:
            observation = self._env.observe(self._initial_state.env_state)
            _, policy_step = self._actor.act(
                self._initial_state.actor_state, observation, 1.0, tf.constant(0, tf.uint64)
            )
            return observation, policy_step

        observation, policy_step = nests.infer_output_spec(observe_and_act)
        return Step(observation, policy_step, self._env.step_result_spec, policy_step.value)
