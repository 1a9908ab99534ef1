"""Test episodes during training. They have separate metrics, and are not stored or trained on."""

import collections
from typing import Any

import gymnasium

from worldmodel_rl.config import specs
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.random import make_host_generator, sample_seed
from worldmodel_rl.envs.batched.real import reset_env
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.evaluation.real_env_stack import build_real_env_stack
from worldmodel_rl.rollout.collector import Collector
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.stats.step_statistics import StepStatistics
from worldmodel_rl.training import threads

TEST_INFO_KEY = "is_test"
_MAX_CONSECUTIVE_TEST_EPISODES = 1000


class _PreResetEnv(gymnasium.Env[Any, Any]):
    """A proxy for an env that has already been reset. Its `reset` returns the stored `reset_result`."""

    env: Env
    reset_result: tuple[Any, dict[str, Any]]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.reset_result

    def step(self, action: Any) -> Any:
        return self.env.step(action)


class PeriodicTestRunner:
    """Runs each test episode to its end inside a reset, so that training sees only training episodes.

    The test steps are recorded in `statistics` under `env_index`.
    """

    def __init__(self, policy_bundle: PolicyBundle, statistics: StepStatistics, env_index: int) -> None:
        self._policy_bundle = policy_bundle
        self._hparams = policy_bundle.run_spec.hparams
        self._statistics = statistics
        self._env_index = env_index
        self._proxy_env = _PreResetEnv()
        self._proxy_env.observation_space = policy_bundle.run_spec.observation_space
        self._proxy_env.action_space = policy_bundle.run_spec.action_space
        self._collector: Collector | None = None
        self._episodes_since_test: collections.Counter[int] = collections.Counter()  # By `id(env)`.
        self._reset_options = specs.to_keywords("test_reset_options", self._hparams.test_reset_options)
        self._rng = make_host_generator(self._hparams.seed, "test episodes")

    def reset_env(self, env: Env, seed: int | None) -> tuple[Any, dict[str, Any]]:
        """Runs the test episodes that are due in `env`, and returns the reset of a training episode."""
        for _ in range(_MAX_CONSECUTIVE_TEST_EPISODES):
            is_due = 0 < self._hparams.test_every_episodes <= self._episodes_since_test[id(env)]
            observation, info = reset_env(env, seed, self._reset_options if is_due else None)
            seed = None
            if not (is_due or info.get(TEST_INFO_KEY)):
                self._episodes_since_test[id(env)] += 1
                return observation, info
            self._episodes_since_test[id(env)] = 0
            self._proxy_env.env = env
            self._proxy_env.reset_result = (observation, info)
            if self._collector is None:
                self._collector = self._build_collector()
            self._collector.evaluate(sample_seed(self._rng), 1, self._hparams.eval_sampling_temps[0])
        raise UserError(
            f"The env set info[{TEST_INFO_KEY!r}] in {_MAX_CONSECUTIVE_TEST_EPISODES:,} consecutive "
            "episodes, so there are no training episodes."
        )

    def _build_collector(self) -> Collector:
        blocked_thread_count = max(1, self._hparams.num_actors)
        if threads.get_inter_op_thread_count() <= blocked_thread_count:
            raise UserError(
                "Test episodes require a free TensorFlow inter-op thread. Before TensorFlow's first op, call "
                f"tf.config.threading.set_inter_op_parallelism_threads({blocked_thread_count + 1})."
            )
        env_stack = build_real_env_stack(
            [self._proxy_env],
            self._policy_bundle,
            self._statistics,
            max_episode_steps=self._statistics.max_episode_steps,
            first_env_index=self._env_index,
        )
        return Collector(
            env_stack.env,
            self._policy_bundle.policy,
            max_episodes=1,
            before_step=env_stack.emit_policy_events,
        )
