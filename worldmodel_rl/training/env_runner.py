"""Runs a policy in a subset of a run's real envs, and records every step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from worldmodel_rl.core.random import make_host_generator, sample_seed
from worldmodel_rl.envs.batched.host_actions import SelectActionOnHost
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.evaluation.real_env_stack import build_real_env_stack
from worldmodel_rl.policies.actor import Actor
from worldmodel_rl.policies.baseline_supervisor import BaselineSupervisor
from worldmodel_rl.policies.exploration import ExplorationPolicy, compute_exploration_share
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.rollout.collector import Collector
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.env_factory import get_callback_shapes
from worldmodel_rl.runs.validation import learns_in_real_env
from worldmodel_rl.stats.step_statistics import StepStatistics
from worldmodel_rl.training.periodic_tests import PeriodicTestRunner


class StepSinks(NamedTuple):
    """The destinations of real steps, shared by all of a run's `EnvRunner`s."""

    replay: ReplayBuffer
    train_statistics: StepStatistics
    test_statistics: StepStatistics


class EnvRunner:
    """Collects rollouts of the policy, with exploration, in a batch of real envs.

    Args:
        policy_bundle: The policy and its encoder.
        envs: The envs that this runner steps.
        sinks: The destinations of the steps.
        append_rows: Stores the replay rows of each step and reset.
        first_env_index: The index of `envs[0]` among all envs of the run.
    """

    def __init__(
        self,
        policy_bundle: PolicyBundle,
        envs: Sequence[Env],
        sinks: StepSinks,
        append_rows: Callable[[np.ndarray], None],
        first_env_index: int = 0,
    ) -> None:
        self._hparams = hparams = policy_bundle.run_spec.hparams
        self._env_count = len(envs)
        self.policy = policy_bundle.policy
        test_runner = PeriodicTestRunner(policy_bundle, sinks.test_statistics, first_env_index)
        self._supervisor = None
        if hparams.baseline_policy is not None:
            rng = make_host_generator(hparams.seed, "excitation", first_env_index, len(sinks.replay))
            self._supervisor = BaselineSupervisor(hparams, envs[0].action_space, rng)
        env_stack = build_real_env_stack(
            envs,
            policy_bundle,
            sinks.train_statistics,
            max_episode_steps=hparams.rl_env_max_episode_steps,
            first_env_index=first_env_index,
            callback_shapes=get_callback_shapes(hparams),
            reset_function=test_runner.reset_env,
            replay=sinks.replay,
            append_rows=append_rows,
            clip_rewards=bool(hparams.clip_rewards),
            get_baseline_actions=self._supervisor.get_baseline_actions if self._supervisor else None,
        )
        self._base_env = env_stack.base_env
        env = env_stack.env
        actor: Actor = self.policy
        self._temperature = hparams.real_sampling_temp
        if self._supervisor is None:
            self._exploration_policy = ExplorationPolicy(
                self.policy, policy_bundle.encoder.actions, hparams, len(envs)
            )
            actor = self._exploration_policy
        else:
            env = SelectActionOnHost(env, self._supervisor.select_actions)
            self._temperature = 0.0  # The excitation is the only exploration.
        settings = hparams.get_learner_settings(real=True)
        self.collector = Collector(
            env,
            actor,
            settings.epoch_length if learns_in_real_env(hparams) else 0,
            effective_num_agents=settings.effective_num_agents * len(envs) // hparams.real_batch_size,
            before_step=env_stack.emit_policy_events,
        )

    def update_exploration(self, progress: float, min_epsilon: np.ndarray | float) -> None:
        """Sets the exploration of the next rollouts. A run with a baseline ignores `min_epsilon`."""
        if self._supervisor:
            assert self.policy.baseline
            self._supervisor.excitation = compute_exploration_share(self._hparams, progress)
            self._supervisor.is_policy_in_control = bool(self.policy.baseline.is_policy_in_control)
        else:
            self._exploration_policy.update_schedule(progress, min_epsilon)

    def compute_rollout_steps(self, remaining_steps: int, max_length: float) -> int:
        """Returns the next rollout's step count over all envs, with at most `max_length` steps per env."""
        length = int(min(remaining_steps // self._env_count, max_length))
        return length * self._env_count or remaining_steps

    def collect_rollout(self, step_count: int, rng: np.random.Generator) -> bool:
        """Takes `step_count` steps over all envs, and returns whether they form a rollout.

        After an env failure, fewer steps than envs can remain. Only some envs then step, and the result is
        False.
        """
        is_full_batch = step_count >= self._env_count
        self._base_env.num_active = min(step_count, self._env_count)
        length = max(1, step_count // self._env_count)
        self.collector.collect(sample_seed(rng), length, self._temperature)
        if not is_full_batch:
            self.collector.reset_episodes()
        return is_full_batch
