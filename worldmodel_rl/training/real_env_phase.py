"""The phase of an epoch that takes steps in the real env."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.evaluation.evaluator import get_eval_episode_limit
from worldmodel_rl.learners.learner import Learner
from worldmodel_rl.learners.registry import needs_replay
from worldmodel_rl.learners.replay_source import RealReplaySource
from worldmodel_rl.replay import reward_gaps
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.screening import ReadingScreen
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.statistics import make_statistics
from worldmodel_rl.runs.validation import learns_in_real_env
from worldmodel_rl.stats.event_log import EventLog
from worldmodel_rl.stats.metrics import Metrics, add_prefix, average_metrics, record_duration
from worldmodel_rl.training.actor_pool import ActorPool
from worldmodel_rl.training.env_runner import EnvRunner, StepSinks
from worldmodel_rl.training.episode_metrics import EPISODE_METRIC_NAMES
from worldmodel_rl.training.learner_factory import make_bundle_learner
from worldmodel_rl.training.suspect_steps import RolloutRewardFilter

_MAX_EXPLORATION_BOOST = 0.5


def compute_exploration_boost(replay: ReplayBuffer, env_count: int, max_reward_gap: float) -> np.ndarray:
    """Returns each env's minimum epsilon [batch], which increases with its steps since a reward."""
    boost = np.zeros(env_count, np.float32)
    last_indices = replay.get_last_indices()
    last_indices = last_indices[replay["env"][last_indices] >= 0]
    boost[replay["env"][last_indices]] = 1 - reward_gaps.compute_keep_probability(
        replay["steps_since_reward"][last_indices], max_reward_gap
    )
    return _MAX_EXPLORATION_BOOST * boost


class RealEnvPhase(tf.Module):
    """Runs the policy in the real envs, on the calling thread or on actor threads.

    Attributes:
        learner: Trains the policy on the real steps. It is None if the policy trains only in the simulator.
    """

    def __init__(
        self,
        policy_bundle: PolicyBundle,
        envs: Sequence[Env],
        replay: ReplayBuffer,
        event_log: EventLog,
        on_step: Callable[[], None],
    ) -> None:
        run_spec = policy_bundle.run_spec
        self._hparams = hparams = run_spec.hparams
        self._replay = replay
        self._on_step = on_step
        self._logged_steps = run_spec.logged_steps
        self._sinks = sinks = StepSinks(
            replay,
            make_statistics(run_spec, "real", hparams.rl_env_max_episode_steps, event_log),
            make_statistics(run_spec, "test", get_eval_episode_limit(run_spec), event_log),
        )
        sinks.train_statistics.started_episode_count = int(np.sum(replay["first"] & (replay["env"] >= 0)))
        self._actor_pool: ActorPool | None = None
        if hparams.num_actors:
            self._actor_pool = ActorPool(policy_bundle, envs, sinks)
            read_rollout = self._actor_pool.read_rollout
        else:
            self._runner = EnvRunner(policy_bundle, envs, sinks, self._append_rows)
            read_rollout = self._runner.collector.read_rollout
        self._replay_source = None
        if hparams.model_free and needs_replay(hparams):
            self._replay_source = RealReplaySource(
                replay, policy_bundle.encoder, clip_rewards=bool(hparams.clip_rewards)
            )
        self._screen = ReadingScreen(replay)
        self._reward_filter = RolloutRewardFilter()
        self.learner: Learner | None = None
        if learns_in_real_env(hparams):
            self.learner = make_bundle_learner(
                policy_bundle,
                lambda: self._reward_filter.replace_rewards(read_rollout()),
                self._replay_source,
                real=True,
            )

    def collect_steps(
        self,
        target_step_count: int,
        rng: np.random.Generator,
        checkpoint_callback: Callable[[], None],
        *,
        warm_up: bool,
    ) -> Metrics:
        """Takes real steps until the replay buffer holds `target_step_count` steps.

        Args:
            target_step_count: The total number of steps, including logged steps and earlier epochs.
            rng: The source of the rollout seeds and of the learner's minibatches.
            checkpoint_callback: Called whenever the weights are consistent and can be saved.
            warm_up: Whether to take only random actions, without training.

        Returns:
            The metrics of the steps and updates, except those of `compute_episode_metrics`.
        """
        metrics = Metrics()
        learner = None if warm_up else self.learner
        update_metrics = []
        with record_duration(metrics, "real_env"):
            with learner.training_scope(rng) if learner else contextlib.nullcontext():
                for _ in self._iterate_rollouts(target_step_count, rng, warm_up):
                    if learner:
                        if self._hparams.screen_readings:
                            self._screen.update_repairs()
                            self._reward_filter.update_intervals(self._replay)
                        if self._replay_source:
                            self._replay_source.refresh()
                        update_metrics.append(learner.update(rng, self._compute_progress()))
                        if learner.population_size == 1:
                            checkpoint_callback()
            self._replay.sync()
            test_metrics = self._sinks.test_statistics.pop_metrics()
            step_metrics = self._sinks.train_statistics.pop_metrics()
        real_metrics = {
            name: value for name, value in step_metrics.items() if name not in EPISODE_METRIC_NAMES
        }
        # The throughput counts only the steps that this process took.
        real_metrics["steps_per_second"] = step_metrics["steps"] / metrics["seconds/real_env"]
        return {
            **add_prefix("real", real_metrics),
            **add_prefix("test", test_metrics if test_metrics["steps"] else {}),
            **add_prefix(f"real_{self._hparams.base_algo}", average_metrics(update_metrics)),
            **metrics,
        }

    def start_async_collection(self, target_step_count: int, rng: np.random.Generator) -> None:
        """Starts the actor threads on the steps of the next `collect_steps` call, and returns immediately.

        It has no effect without actor threads, if a learner has to consume their rollouts, or if constraints
        are enforced with the model that is about to be trained.
        """
        if self._actor_pool and not self.learner and self._hparams.constraints is None:
            step_count = target_step_count - self._replay.num_steps
            self._actor_pool.start_collection(step_count, rng, self._make_exploration_updater(warm_up=False))

    def reencode_replay(self) -> None:
        """Discards the learner's encoded states. Call it after the encoder has changed."""
        if self._replay_source:
            self._replay_source.reset()

    def close(self) -> None:
        """Stops the actor threads."""
        if self._actor_pool:
            self._actor_pool.close()

    def _iterate_rollouts(
        self, target_step_count: int, rng: np.random.Generator, warm_up: bool
    ) -> Iterator[None]:
        """Takes the steps, and yields whenever a new rollout is available to the learner."""
        hparams = self._hparams
        replay = self._replay
        update_exploration = self._make_exploration_updater(warm_up=warm_up)
        if pool := self._actor_pool:
            if not pool.is_running:
                pool.start_collection(target_step_count - replay.num_steps, rng, update_exploration)
            yield from pool.iterate_rollouts(self._on_step)
            return
        max_reward_gap = math.inf
        if hparams.exploration_share and not self.learner:
            max_reward_gap = reward_gaps.compute_max_reward_gap(replay)
        max_length = (
            hparams.get_learner_settings(real=True).epoch_length if self.learner else max_reward_gap / 2
        )
        while (remaining_steps := target_step_count - replay.num_steps) > 0:
            update_exploration(
                self._runner, compute_exploration_boost(replay, hparams.real_batch_size, max_reward_gap)
            )
            step_count = self._runner.compute_rollout_steps(remaining_steps, max_length)
            if self._runner.collect_rollout(step_count, rng):
                yield

    def _make_exploration_updater(self, *, warm_up: bool) -> Callable[..., None]:
        """Returns a function that sets a runner's exploration rate before each rollout of this epoch."""
        # A policy trained in a model with constant rewards is uninformative, so all actions are random.
        is_fully_random = warm_up or not (self._hparams.model_free or self._replay.has_reward_signal())
        progress = self._compute_progress()

        def update_exploration(runner: EnvRunner, exploration_boost: np.ndarray | float = 0.0) -> None:
            learner_epsilon = self.learner.get_min_epsilon(self._compute_progress()) if self.learner else 0.0
            min_epsilon = np.maximum(1.0 if is_fully_random else learner_epsilon, exploration_boost)
            runner.update_exploration(progress, min_epsilon)

        return update_exploration

    def _append_rows(self, rows: np.ndarray) -> None:
        self._replay.append(rows)
        self._on_step()

    def _compute_progress(self) -> float:
        """Returns the fraction of `num_real_env_frames` that has been taken."""
        return (self._replay.num_steps - self._logged_steps) / self._hparams.num_real_env_frames
