"""The phase of an epoch that trains the world model, and the policy inside it."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.core import nests
from worldmodel_rl.core.random import Seed, sample_seed
from worldmodel_rl.envs.batched.batch_env import BatchEnv
from worldmodel_rl.envs.batched.simulated import SimulatedBatchEnv, StartStatePool
from worldmodel_rl.envs.batched.wrappers import (
    RewardBonus,
    RewardPenalty,
    TimeLimit,
    TransformObservation,
    wrap_for_training,
)
from worldmodel_rl.learners.constraint_penalty import ConstraintPenalty
from worldmodel_rl.learners.model_evaluator import ModelEvaluator
from worldmodel_rl.learners.model_trainer import ModelTrainer
from worldmodel_rl.learners.registry import get_learner_class, needs_replay
from worldmodel_rl.learners.replay_source import SimulatedReplaySource
from worldmodel_rl.learners.uncertainty_penalty import UncertaintyPenalty
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.state_constraints import StateConstraints
from worldmodel_rl.nets.replicas import SINGLE_REPLICA, Replicas
from worldmodel_rl.policies.actor import Actor
from worldmodel_rl.policies.exploration import ExplorationPolicy
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.rollout.collector import Collector
from worldmodel_rl.rollout.episodes import RolloutSummary
from worldmodel_rl.rollout.known_reward import RecordRewardInputs, relabel_rewards
from worldmodel_rl.runs.builders import make_model
from worldmodel_rl.runs.bundles import NUM_SAVED_START_STATES, PolicyBundle
from worldmodel_rl.runs.schedule import compute_model_update_scale
from worldmodel_rl.stats.metrics import Metrics, add_prefix, average_metrics, record_duration
from worldmodel_rl.training.baseline_phase import BaselinePhase
from worldmodel_rl.training.checkpoint_barrier import CheckpointBarrier
from worldmodel_rl.training.learner_factory import make_bundle_learner

_NUM_START_STATES = 16384


class EpochContext(NamedTuple):
    """The inputs of an epoch's training, in addition to the replay buffer and the weights."""

    first_new_index: int  # The first replay row that was added in this epoch.
    encoder_changed: bool  # Whether previously encoded states are stale.
    progress: float  # The completed fraction of the run's epochs.


class ModelBasedPhase(tf.Module):
    """Trains a world model on the replay buffer, and trains the policy on rollouts of that model.

    Attributes:
        experience: The replay buffer, encoded for the model.
        is_model_trained: Whether the model has completed an epoch or was loaded from another run.
        completed_updates: Number of model updates in the current epoch, for resuming within it.
        completed_rollouts: Number of simulated rollouts in the current epoch, for resuming within it.
    """

    def __init__(
        self, policy_bundle: PolicyBundle, replay: ReplayBuffer, replicas: Replicas = SINGLE_REPLICA
    ) -> None:
        run_spec = policy_bundle.run_spec
        encoder = policy_bundle.encoder
        self._hparams = hparams = run_spec.hparams
        self._replicas = replicas
        # All replicas must run collective ops in the same order, which two threads cannot guarantee.
        self._overlap_training = hparams.overlap_training and replicas.count == 1
        self._num_rollouts = round(encoder.train_step_multiplier * hparams.ppo_epochs_num)
        update_scale = encoder.train_step_multiplier * compute_model_update_scale(run_spec)
        self._num_updates = round(update_scale * hparams.model.train_steps)
        self._is_model_only = run_spec.is_model_only
        self._reward_function = None
        if hparams.reward_function is not None and not self._is_model_only:
            self._reward_function = RewardFunction(hparams.reward_function)

        self.model = make_model(run_spec, encoder)
        self._simulator_model = make_model(run_spec, encoder) if self._overlap_training else self.model
        self.experience = self.model.make_experience(replay)
        self.is_model_trained = tf.Variable(False)
        self.completed_updates = tf.Variable(0)
        self.completed_rollouts = tf.Variable(0)
        self.model_trainer = ModelTrainer(self.model, hparams.model, replicas)
        self.model_evaluator = ModelEvaluator(self.model, hparams)

        self.baseline_phase = None
        if policy_bundle.policy.baseline:
            self.baseline_phase = BaselinePhase(policy_bundle, self.model, self.experience)

        self._start_states = StartStatePool(encoder, _NUM_START_STATES)
        self._saved_start_states = StartStatePool(encoder, NUM_SAVED_START_STATES)
        self._intrinsic_reward_scale = tf.Variable(0.0)
        caution = float(not hparams.num_real_env_frames) if hparams.caution is None else hparams.caution
        self._uncertainty_penalty = UncertaintyPenalty(self._simulator_model, caution) if caution else None
        self._constraint_penalty = None
        if run_spec.constraints:
            self._constraint_penalty = ConstraintPenalty(StateConstraints(run_spec.constraints, encoder))
        env = self._build_simulator(encoder)

        self._exploration_policy = None
        if hparams.explore_in_simulator or get_learner_class(hparams.base_algo).needs_exploration:
            self._exploration_policy = ExplorationPolicy(
                policy_bundle.policy, encoder.actions, hparams, env.batch_size
            )
        self._collector = self._build_collector(env, self._exploration_policy or policy_bundle.policy)
        self._replay_source = None
        if needs_replay(hparams):
            self._replay_source = SimulatedReplaySource(self._collector.read_rollout, encoder)
        self.learner = make_bundle_learner(
            policy_bundle,
            lambda: replicas.gather_rollouts(self._collector.read_rollout()),
            self._replay_source,
            real=False,
            replicas=replicas,
        )
        # Round up to a whole number of populations.
        self._num_rollouts += -self._num_rollouts % self.learner.population_size

    def train_epoch(
        self,
        context: EpochContext,
        rng: np.random.Generator,
        checkpoint_callback: Callable[[], None],
        is_checkpoint_due: Callable[[], bool] = lambda: False,
    ) -> Metrics:
        """Evaluates the model on the new steps if they are still held out, then trains model and policy.

        `checkpoint_callback` is called whenever the weights are consistent and can be saved. With
        `overlap_training`, both threads must pause for it, which they do only if `is_checkpoint_due`.
        """
        experience = self.experience
        metrics = Metrics()
        with record_duration(metrics, "encoding"):
            experience.refresh(from_scratch=context.encoder_changed)
        new_step_count = len(experience.replay.get_step_indices(context.first_new_index))
        has_held_out_steps = new_step_count and not self.completed_updates
        if self.is_model_trained and self._hparams.eval_world_model and has_held_out_steps:
            with record_duration(metrics, "model_check"):
                model_metrics = self.model_evaluator.evaluate(experience, context.first_new_index, rng)
                metrics |= add_prefix("model", model_metrics)
        model_rng, policy_rng = rng.spawn(2)
        is_up_to_date = self.is_model_trained and not new_step_count
        if self.baseline_phase and not is_up_to_date:
            metrics |= self.baseline_phase.update_clone(rng)
        if self._is_model_only:
            metrics |= self._train_model(model_rng, checkpoint_callback)
        elif is_up_to_date:
            self._sync_simulator_weights()
            metrics |= self.train_policy(context.progress, policy_rng, checkpoint_callback)
        # The policy must wait for a model that is untrained, or that was trained on stale states.
        elif self._overlap_training and self.is_model_trained and not context.encoder_changed:
            self._sync_simulator_weights()
            barrier = CheckpointBarrier(2, is_checkpoint_due, checkpoint_callback)

            def train_model() -> Metrics:
                with barrier.enter_thread():
                    return self._train_model(model_rng, barrier.save_if_due)

            with ThreadPoolExecutor(1) as executor:
                with barrier.enter_thread():
                    model_future = executor.submit(train_model)
                    metrics |= self.train_policy(context.progress, policy_rng, barrier.save_if_due)
                    # The model's thread may still save a checkpoint, which must not repeat the rollouts.
                    self.completed_rollouts.assign(self._num_rollouts)
                metrics |= model_future.result()
            self.completed_rollouts.assign(0)
        else:
            metrics |= self._train_model(model_rng, checkpoint_callback)
            self._sync_simulator_weights()
            metrics |= self.train_policy(context.progress, policy_rng, checkpoint_callback)
        if self.baseline_phase:
            metrics |= self.baseline_phase.update_control(rng)
        nests.assign_variables([self.is_model_trained, self.completed_updates], [True, 0])
        return metrics

    def train_policy(
        self, progress: float, rng: np.random.Generator, checkpoint_callback: Callable[[], None]
    ) -> Metrics:
        """Runs the learner on simulated rollouts that start from states in the replay buffer."""
        metrics = Metrics()
        summaries = []
        update_metrics = []
        with record_duration(metrics, "policy"):
            self._start_states.refill(self._simulator_model, self.experience, rng)
            self._update_reward_coefficients(progress, rng)
            if self._exploration_policy:
                self._exploration_policy.update_schedule(progress, self.learner.get_min_epsilon(progress))
            if self._replay_source:
                self._replay_source.reset()
            with self.learner.training_scope(rng):
                for _ in range(int(self.completed_rollouts), self._num_rollouts):
                    seeds = [sample_seed(rng) for _ in range(self._replicas.process_count)]
                    summaries.append(self._collect_rollout(seeds[self._replicas.process_index]))
                    update_metrics.append(self._update_policy(rng, progress))
                    if self.learner.population_size == 1:
                        self.completed_rollouts.assign_add(1)
                        checkpoint_callback()
        self.completed_rollouts.assign(0)
        step_count = self._replicas.process_count * sum(summary.steps for summary in summaries)
        rollout_metrics = {
            **average_metrics([{"reward_per_step": summary.reward_per_step} for summary in summaries]),
            "steps": step_count,
            "steps_per_second": step_count / metrics["seconds/policy"],
        }
        metrics |= add_prefix("imagined", rollout_metrics)
        return metrics | add_prefix(self._hparams.base_algo, average_metrics(update_metrics))

    def estimate_training_seconds(self, num_epochs: int) -> float:
        """Estimates the wall time of `num_epochs` calls of `train_epoch`, from updates that it reverts."""
        hparams = self._hparams
        experience = self.experience
        seed = tf.constant(0, tf.uint64)
        rng = np.random.default_rng(0)
        rollout_length = hparams.get_learner_settings(real=False).epoch_length
        experience.refresh()
        if self._num_updates:
            self.model.fit(experience)

        def update_policy_once() -> int:
            self._update_policy(rng, 0.0)
            return 1

        model_update_seconds = 0.0
        if self._num_updates:
            model_update_seconds = _measure_unit_seconds(
                lambda: self.model_trainer.run_dry_updates(experience)
            )
        model_update_count = (num_epochs - 1 + self._get_update_multiplier()) * self._num_updates
        if self._is_model_only:
            return model_update_count * model_update_seconds
        original_values = [variable.numpy() for variable in self.learner.variables]
        self._start_states.refill(self.model, experience, rng)
        step_seconds = _measure_unit_seconds(
            lambda: self._collector.collect(seed, min(2, rollout_length)).steps
        )
        with self.learner.training_scope(rng):
            policy_update_seconds = _measure_unit_seconds(update_policy_once)
        nests.assign_variables(self.learner.variables, original_values)
        self._collector.reset_episodes()
        rollout_seconds = step_seconds * hparams.simulated_batch_size * rollout_length + policy_update_seconds
        return model_update_count * model_update_seconds + num_epochs * self._num_rollouts * rollout_seconds

    def sample_start_states(self, rng: np.random.Generator) -> StartStatePool:
        """Returns a small pool of real states, from which a saved model can start without the replay."""
        self.experience.refresh()
        self._saved_start_states.refill(self.model, self.experience, rng)
        return self._saved_start_states

    def _build_simulator(self, encoder: Encoder) -> BatchEnv:
        """Returns the simulated env, with the observations and rewards that the policy trains on."""
        hparams = self._hparams
        env: BatchEnv = SimulatedBatchEnv(
            self._simulator_model,
            self._start_states,
            self._replicas.get_local_batch_size(hparams.simulated_batch_size),
            random_starts=hparams.simulation_random_starts,
            first_at_episode_start=hparams.simulation_flip_first_random_for_beginning,
            conservative=True,
        )
        if self._reward_function:
            env = RecordRewardInputs(env)
        env = wrap_for_training(TransformObservation(env, encoder.features), hparams)
        env = RewardBonus(
            env,
            lambda state: self._simulator_model.compute_intrinsic_reward(state, self._intrinsic_reward_scale),
        )
        if self._uncertainty_penalty:
            env = RewardPenalty(env, self._uncertainty_penalty.compute_penalty)
        if self._constraint_penalty:
            env = RewardBonus(env, self._constraint_penalty.compute_reward_change)
        return env

    def _build_collector(self, env: BatchEnv, actor: Actor) -> Collector:
        hparams = self._hparams
        settings = hparams.get_learner_settings(real=False)
        rollout_length = settings.epoch_length
        horizon = hparams.simulated_rollout_length
        if not get_learner_class(hparams.base_algo).has_value_function:
            horizon = rollout_length  # A truncated episode could not be bootstrapped.
        return Collector(
            TimeLimit(env, horizon) if horizon < rollout_length else env,
            actor,
            rollout_length,
            # With a fixed horizon, the value function could infer the time step from the state, and would
            # diverge on the states past the horizon, where it is never trained. Random resets prevent this.
            reset_probability=rollout_length / horizon,
            effective_num_agents=(
                settings.effective_num_agents * env.batch_size // hparams.simulated_batch_size
            ),
        )

    def _get_update_multiplier(self) -> int:
        """Returns the factor on this epoch's model updates. An untrained model needs more of them."""
        return 1 if self.is_model_trained else self._hparams.initial_epoch_train_steps_multiplier

    def _sync_simulator_weights(self) -> None:
        """Copies the model's weights to the simulator's model, which stays fixed while the model trains."""
        nests.assign_variables(self._simulator_model.variables, self.model.variables)

    def _train_model(self, rng: np.random.Generator, checkpoint_callback: Callable[[], None]) -> Metrics:
        def record_updates(update_count: int) -> None:
            self.completed_updates.assign_add(update_count)
            checkpoint_callback()

        metrics = Metrics()
        with record_duration(metrics, "model"):
            if num_updates := self._get_update_multiplier() * self._num_updates:
                self.model.fit(self.experience)
                train_metrics = self.model_trainer.train(
                    self.experience, num_updates, rng, int(self.completed_updates), record_updates
                )
                metrics |= add_prefix("model", train_metrics)
        return metrics

    def _update_reward_coefficients(self, progress: float, rng: np.random.Generator) -> None:
        """Updates the coefficients of the intrinsic reward and the penalties from the real rewards.

        `progress` is the completed fraction of training.
        """
        hparams = self._hparams
        replay = self.experience.replay
        rewards = replay["reward"][replay.get_step_indices()].astype(np.float64)
        if hparams.clip_rewards:
            rewards = np.sign(rewards)
        # Exploration has no benefit in a run that takes no real steps.
        scale = hparams.intrinsic_reward_scale if hparams.num_real_env_frames else 0.0
        model_scale = self._simulator_model.get_intrinsic_reward_scale(rewards, progress)
        self._intrinsic_reward_scale.assign(scale * model_scale)
        if self._constraint_penalty:
            self._constraint_penalty.calibrate(rewards)
        if self._uncertainty_penalty:
            self._uncertainty_penalty.calibrate(self.experience, rewards, rng)

    def _collect_rollout(self, seed: Seed) -> RolloutSummary:
        summary = self._collector.collect(seed)
        if not self._reward_function:
            return summary
        assert self._collector.buffer
        clip_rewards = bool(self._hparams.clip_rewards)
        mean_change = relabel_rewards(
            self._collector.buffer, self._reward_function, clip_rewards=clip_rewards
        )
        return summary._replace(reward_per_step=summary.reward_per_step + mean_change)

    def _update_policy(self, rng: np.random.Generator, progress: float) -> Metrics:
        """Updates the policy from the collector's last rollout."""
        if self._replay_source:
            self._replay_source.refresh()
        return self.learner.update(rng, progress)


def _measure_unit_seconds(function: Callable[[], int]) -> float:
    """Returns the wall time per unit of work, where `function` returns its number of units.

    The first call includes compilation, so only the second call is timed.
    """
    function()
    start_time = time.perf_counter()
    unit_count = function()
    return (time.perf_counter() - start_time) / unit_count
