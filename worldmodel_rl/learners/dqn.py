"""Deep Q-learning (Mnih et al. 2015) with double Q-learning, a dueling network and n-step targets."""

import functools
from typing import Self

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.learner_settings import DQNSettings
from worldmodel_rl.core import nests
from worldmodel_rl.core.coding import Coding
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.learners.auxiliary import AuxiliaryLosses
from worldmodel_rl.learners.learner import Learner, LearnerContext, compute_learning_rate
from worldmodel_rl.learners.reductions import compute_mean_and_std
from worldmodel_rl.learners.replay_source import ReplaySource, SamplerFactory, SequenceBatch
from worldmodel_rl.nets.optimizer import MuonAdamOptimizer
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.policies.exploration import linear_schedule
from worldmodel_rl.replay.samplers import PrioritizedSampler, RewardBalancedSampler, UniformSampler
from worldmodel_rl.stats.metrics import Metrics, average_metrics

_MAX_UPDATES_PER_CALL = 16


def compute_q_values(policy: ActorCritic, features: tf.Tensor, discrete_actions: tf.Tensor) -> tf.Tensor:
    """Returns the Q-values [batch] of `discrete_actions`, treating `policy` as a dueling network.

    The value head gives the Q-value of the best action, and the logits give the advantages relative to it.
    """
    distribution, value, _ = policy(features)
    regret = distribution.compute_regret(discrete_actions)
    return value - policy.value_head.scale * regret / policy.task.logit_scale


class DQN(Learner):
    """Trains `policy` on steps from `replay_source`. `target` is a network of the same architecture."""

    logit_scale = 100.0
    uses_replay = True
    uses_target_network = True
    needs_exploration = True

    def __init__(
        self,
        policy: ActorCritic,
        target: ActorCritic,
        replay_source: ReplaySource,
        settings: DQNSettings,
        auxiliary: AuxiliaryLosses,
    ) -> None:
        self._policy = policy
        self._replay_source = replay_source
        self._settings = settings
        self.target = target
        self.auxiliary = auxiliary
        self.optimizer = MuonAdamOptimizer(
            {"policy": policy, "auxiliary": auxiliary.heads},
            settings.clip_grad_norm,
            compile_step=policy.reads_frames,
        )
        sampler_factories: dict[str, SamplerFactory] = {
            "uniform": UniformSampler,
            "prioritised": functools.partial(
                PrioritizedSampler,
                priority_exponent=settings.priority_exponent,
                importance_exponent=settings.importance_exponent,
            ),
            "rewarding": RewardBalancedSampler,
        }
        self._sampler_factory = sampler_factories[settings.sampler]
        self._updates_per_call = min(_MAX_UPDATES_PER_CALL, settings.target_period)
        self._pending_updates = 0.0
        self._compiled_updates = nests.make_tf_function(self._run_updates, xla=not policy.reads_frames)

    @classmethod
    def from_context(cls, context: LearnerContext) -> Self:
        assert context.replay_source
        assert isinstance(context.settings, DQNSettings)
        target = context.clone_policy()
        return cls(context.policy, target, context.replay_source, context.settings, context.auxiliary)

    @classmethod
    def get_unsupported_settings(cls, hparams: HParams) -> list[str]:
        return ["policy_memory_size", "learn_from_real_steps"]

    @classmethod
    def validate_actions(cls, coding: Coding) -> None:
        if coding.num_reals:
            raise UserError(f"base_algo=dqn requires a fully discrete action space, got {coding.space}.")

    def get_min_epsilon(self, progress: float) -> float:
        return linear_schedule(1.0, self._settings.epsilon, self._settings.epsilon_fade, progress)

    def update(self, rng: np.random.Generator, progress: float) -> Metrics:
        settings = self._settings
        source = self._replay_source
        update_count = self._updates_per_call
        shape = (update_count, settings.batch_size)
        metric_names = ("loss", "value", *self.auxiliary.names, "gradient_norm")
        call_metrics = []
        if source.replay.num_steps >= max(1, settings.warm_up):
            self._pending_updates += settings.epoch_length / settings.update_interval
        while self._pending_updates >= update_count:
            self._pending_updates -= update_count
            if int(self.optimizer.step_count) % settings.target_period < update_count:
                nests.assign_variables(self.target.variables, self._policy.variables)
            sampler = source.get_sampler(self._sampler_factory)
            indices, weights = sampler.sample_sequences(
                rng, update_count * settings.batch_size, settings.num_steps
            )
            td_errors, metrics = self._compiled_updates(
                source.get_sequences(indices.reshape(-1, *shape)),
                weights.reshape(shape),
                self.auxiliary.sample_batch(rng),
                tf.constant(progress, tf.float32),
            )
            sampler.update_priorities(indices[1], td_errors.numpy().ravel())
            call_metrics.append(dict(zip(metric_names, metrics.numpy().tolist(), strict=True)))
        return average_metrics(call_metrics)

    def _run_updates(
        self, batches: SequenceBatch, weights: tf.Tensor, auxiliary_batch: Nest, progress: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Trains on `batches` [1 + steps, updates, batch] with importance `weights` [updates, batch].

        Returns the normalized TD errors [updates, batch] from before each update, and the mean metrics.
        """
        policy = self._policy

        def run_update(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            sequences = nests.gather(batches, index, axis=1)
            targets = self._compute_targets(sequences)
            features = self._replay_source.compute_features(nests.index(sequences.state, 0))
            actions = policy.task.actions.flatten(nests.index(sequences.action, 1)).choices

            def compute_loss() -> tuple[tf.Tensor, Nest]:
                q_values = compute_q_values(policy, features, actions)
                td_errors = (q_values - targets) / policy.value_head.scale
                clipped_errors = tf.minimum(tf.abs(td_errors), 1.0)
                huber_loss = tf.reduce_mean(
                    weights[index] * clipped_errors * (tf.abs(td_errors) - clipped_errors / 2)
                )
                auxiliary_loss, auxiliary_metrics = self.auxiliary.compute_loss(auxiliary_batch)
                metrics = [huber_loss, tf.reduce_mean(q_values), *auxiliary_metrics]
                return huber_loss + auxiliary_loss, (td_errors, metrics)

            learning_rate = compute_learning_rate(self._settings, progress)
            gradient_norm, (td_errors, metrics) = self.optimizer.step(compute_loss, learning_rate)
            return td_errors, targets, tf.stack([*metrics, gradient_norm])

        td_errors, targets, metrics = tf.map_fn(
            run_update,
            tf.range(self._updates_per_call),
            fn_output_signature=(tf.float32,) * 3,
            parallel_iterations=1,
        )
        policy.value_head.update_statistics(*compute_mean_and_std(targets, tf.ones_like(targets)))
        return td_errors, tf.reduce_mean(metrics, axis=0)

    def _compute_targets(self, sequences: SequenceBatch) -> tf.Tensor:
        """Returns n-step targets [batch]. The policy selects the last action, and `target` evaluates it."""
        last_time = tf.reduce_sum(tf.cast(sequences.valid, tf.int32), axis=0) - 1
        last_indices = tf.stack([last_time, tf.range(last_time.shape[0])], axis=1)
        last_states = tf.nest.map_structure(lambda leaf: tf.gather_nd(leaf, last_indices), sequences.state)
        features = self._replay_source.compute_features(last_states)
        greedy_actions = self._policy(features)[0].sample(0.0, tf.constant(0, tf.uint64)).choices
        # Only the value of the last valid state contributes to an n-step return.
        values = tf.broadcast_to(
            compute_q_values(self.target, features, greedy_actions), sequences.valid.shape
        )
        return sequences.compute_returns(sequences.reward[1:], values, self._settings.gae_gamma)[0]
