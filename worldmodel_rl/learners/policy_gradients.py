"""PPO (Schulman et al. 2017) and A2C (Mnih et al. 2016), which differ in how they use a rollout."""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.learner_settings import A2CSettings, GradientSettings, PPOSettings
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.learners.auxiliary import AuxiliaryLosses
from worldmodel_rl.learners.learner import Learner, LearnerContext, compute_learning_rate
from worldmodel_rl.learners.reductions import compute_mean_and_std
from worldmodel_rl.learners.returns import compute_gae
from worldmodel_rl.nets.optimizer import MuonAdamOptimizer
from worldmodel_rl.nets.replicas import SINGLE_REPLICA, Replicas
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.rollout.buffer import Rollout
from worldmodel_rl.stats.metrics import Metrics

_LOSS_METRIC_NAMES = ("policy_loss", "value_loss", "entropy", "kl", "value")
_ENTROPY_FLOOR_COEFFICIENT = 0.2


class _Batch(NamedTuple):
    """The training data of a rollout, each field [time, batch, ...]."""

    observation: Nest
    policy_step: PolicyStep
    restarts: tf.Tensor
    advantage: tf.Tensor
    value_target: tf.Tensor
    mask: tf.Tensor  # 1.0 for valid on-policy steps, and 0.0 otherwise.


def compute_clipped_surrogate(log_ratio: tf.Tensor, advantage: tf.Tensor, clip_range: float) -> tf.Tensor:
    """Returns PPO's objective, which does not reward a probability ratio beyond 1 +/- `clip_range`."""
    ratio = tf.exp(tf.minimum(log_ratio, 10.0))
    return tf.minimum(ratio * advantage, tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range) * advantage)


class PolicyGradient(Learner):
    """An on-policy actor-critic learner. It calls `read_rollout` inside its update graph."""

    supports_replicas = True

    # Added to the advantages' standard deviation when normalizing, as a fraction of that of the returns.
    _advantage_epsilon = 1e-3
    # The fraction of the mean advantage that is added directly to the value head's mean after each rollout.
    _value_bias_correction = 0.0

    def __init__(
        self,
        policy: ActorCritic,
        read_rollout: Callable[[], Rollout],
        settings: GradientSettings,
        auxiliary: AuxiliaryLosses,
        replicas: Replicas = SINGLE_REPLICA,
    ) -> None:
        self._policy = policy
        self._read_rollout = read_rollout
        self._settings = settings
        self._replicas = replicas
        self.auxiliary = auxiliary
        # On a CPU, XLA's convolution gradients are slower than TensorFlow's kernels.
        use_xla = not policy.reads_frames and replicas.count == 1
        self.optimizer = MuonAdamOptimizer(
            {"policy": policy, "auxiliary": auxiliary.heads},
            settings.clip_grad_norm,
            compile_step=not use_xla,
            replicas=replicas,
        )
        self._metric_names = (*_LOSS_METRIC_NAMES, *auxiliary.names, "gradient_norm")
        self._compiled_update = nests.make_tf_function(self._train_on_rollout, xla=use_xla)

    @classmethod
    def from_context(cls, context: LearnerContext) -> Self:
        assert isinstance(context.settings, GradientSettings)
        return cls(
            context.policy, context.read_rollout, context.settings, context.auxiliary, context.replicas
        )

    def update(self, rng: np.random.Generator, progress: float) -> Metrics:
        metrics = self._compiled_update(
            random.sample_seed(rng), tf.constant(progress, tf.float32), self.auxiliary.sample_batch(rng)
        )
        return dict(zip(self._metric_names, metrics.numpy().tolist(), strict=True))

    @abc.abstractmethod
    def _train_on_rollout(self, seed: random.Seed, progress: tf.Tensor, auxiliary_batch: Nest) -> tf.Tensor:
        """Takes gradient steps on the last rollout, and returns the mean metrics of `_apply_gradients`."""

    @abc.abstractmethod
    def _compute_objective(self, log_ratio: tf.Tensor, advantage: tf.Tensor) -> tf.Tensor:
        """Returns the objective per step. `log_ratio` is the current minus the behavior log-probability."""

    def _prepare_batch(self) -> _Batch:
        """Computes normalized advantages and value targets, and updates the value head's normalization."""
        rollout = self._read_rollout()
        policy_step = rollout.policy_step
        result = rollout.step_result
        advantage = compute_gae(
            result.reward,
            policy_step.value,
            rollout.next_value,
            result.terminated,
            # Rewards after an off-policy action do not estimate the policy's return, so the trace is cut.
            result.truncated | ~tf.roll(policy_step.on_policy, -1, axis=0),
            self._settings.gae_gamma,
            self._settings.gae_lambda,
        )
        mask = tf.cast(rollout.valid & policy_step.on_policy, tf.float32)
        value_target = advantage + policy_step.value
        value_head = self._policy.value_head
        value_head.update_statistics(*compute_mean_and_std(value_target, mask))
        mean, std = compute_mean_and_std(advantage, mask)
        if self._value_bias_correction:
            value_head.mean.assign_add(self._value_bias_correction * mean)
        advantage = (advantage - mean) / (std + self._advantage_epsilon * value_head.scale)
        return _Batch(rollout.observation, policy_step, rollout.restarts, advantage, value_target, mask)

    def _apply_gradients(
        self,
        batch: _Batch,
        auxiliary_batch: Nest,
        progress: tf.Tensor,
        policy_weight: tf.Tensor | float = 1.0,
    ) -> tf.Tensor:
        """Takes one gradient step and returns its metrics. `policy_weight` 0 disables the actor's losses."""

        def compute_total_loss() -> tuple[tf.Tensor, list[tf.Tensor]]:
            loss, metrics = self._compute_loss(batch, progress, policy_weight)
            auxiliary_loss, auxiliary_metrics = self.auxiliary.compute_loss(auxiliary_batch)
            return loss + auxiliary_loss, metrics + auxiliary_metrics

        learning_rate = compute_learning_rate(self._settings, progress)
        gradient_norm, metrics = self.optimizer.step(compute_total_loss, learning_rate)
        return tf.stack([*metrics, gradient_norm])

    def _compute_loss(
        self, batch: _Batch, progress: tf.Tensor, policy_weight: tf.Tensor | float
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the actor-critic loss, and the metrics in the order of `_LOSS_METRIC_NAMES`."""
        settings = self._settings
        step_count = tf.maximum(tf.reduce_sum(batch.mask), 1.0)
        batch, mask = self._replicas.shard_batch(batch, batch.mask)
        distribution, value = self._policy.unroll(
            batch.observation, batch.policy_step.recurrent_state, batch.restarts
        )
        batch = nests.reshape_leading(batch._replace(mask=mask), 2, value.shape)
        log_ratio = distribution.log_prob(batch.policy_step.raw_action) - batch.policy_step.log_prob
        step_metrics = (
            -self._compute_objective(log_ratio, batch.advantage),
            0.5 * tf.square((value - batch.value_target) / self._policy.value_head.scale),
            distribution.entropy(),
            0.5 * tf.square(log_ratio),
            value,
        )
        local_sums = tf.stack([tf.reduce_sum(metric * batch.mask) for metric in step_metrics])
        metrics = tf.unstack(self._replicas.all_reduce_sum(local_sums) / step_count)
        policy_loss, value_loss, entropy, *_ = metrics
        entropy_bonus = settings.entropy_loss_coef * entropy
        if max_entropy := math.log(math.prod(distribution.coding.choice_sizes)):
            entropy_floor = max_entropy * settings.entropy_floor * (1 - 2 / 3 * progress)
            entropy_bonus -= _ENTROPY_FLOOR_COEFFICIENT * tf.square(tf.nn.relu(entropy_floor - entropy))
        loss = (
            policy_weight * policy_loss
            + settings.value_loss_coef * value_loss
            - policy_weight * entropy_bonus
        )
        return loss, metrics


class PPO(PolicyGradient):
    """Runs several epochs of minibatches: of time steps, or of whole sequences for a recurrent policy."""

    _settings: PPOSettings

    def _compute_objective(self, log_ratio: tf.Tensor, advantage: tf.Tensor) -> tf.Tensor:
        return compute_clipped_surrogate(log_ratio, advantage, self._settings.clipping_coef)

    def _train_on_rollout(self, seed: random.Seed, progress: tf.Tensor, auxiliary_batch: Nest) -> tf.Tensor:
        settings = self._settings
        batch = self._prepare_batch()
        axis = 1 if self._policy.memory_size else 0
        rollout_length = batch.mask.shape[0]
        axis_size = batch.mask.shape[axis]
        minibatch_size = -(
            -axis_size * min(settings.optimization_batch_size, rollout_length) // rollout_length
        )
        minibatches_per_epoch = -(-axis_size // minibatch_size)
        update_count = settings.optimization_epochs * minibatches_per_epoch
        # Each epoch visits every step. Its last minibatch is padded with elements of its first.
        permutations = tf.argsort(random.uniform(seed, [settings.optimization_epochs, axis_size]))
        padded = tf.gather(permutations, tf.range(minibatches_per_epoch * minibatch_size) % axis_size, axis=1)
        minibatch_indices = tf.reshape(padded, [-1, minibatch_size])

        def run_update(index: tf.Tensor, metric_sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            minibatch = nests.gather(batch, minibatch_indices[index], axis)
            return index + 1, metric_sums + self._apply_gradients(minibatch, auxiliary_batch, progress)

        _, metric_sums = tf.while_loop(
            lambda index, _: index < update_count,
            run_update,
            (0, tf.zeros([len(self._metric_names)])),
            parallel_iterations=1,
        )
        return metric_sums / update_count


class A2C(PolicyGradient):
    """One gradient step per rollout. With actor threads it is A3C with a single optimizer."""

    _settings: A2CSettings
    # Without clipping, normalization would amplify the noise of a solved task enough to degrade the policy.
    _advantage_epsilon = 0.1
    # With one step per rollout, the value function would lag far behind increasing returns.
    _value_bias_correction = 0.5

    def _compute_objective(self, log_ratio: tf.Tensor, advantage: tf.Tensor) -> tf.Tensor:
        # Truncated importance weights correct for the policy lag of actor threads (Espeholt et al. 2018).
        return tf.stop_gradient(tf.exp(tf.minimum(log_ratio, 0.0))) * log_ratio * advantage

    def _train_on_rollout(self, seed: random.Seed, progress: tf.Tensor, auxiliary_batch: Nest) -> tf.Tensor:
        is_burn_in_done = self.optimizer.step_count >= self._settings.critic_burn_in
        batch = self._prepare_batch()
        return self._apply_gradients(batch, auxiliary_batch, progress, tf.cast(is_burn_in_done, tf.float32))
