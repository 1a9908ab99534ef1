"""Exploration wrappers around a policy: epsilon-greedy, its temporally extended form, and action noise."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.hparams import ACTION_NOISE_TYPES, HParams
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.coding import ActionCoding, Flat, make_space_spec
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.nets.distributions import MASKED_LOGIT
from worldmodel_rl.policies.action_head import mask_logits
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.policies.actor_critic import ActorCritic


def linear_schedule(start: float, end: float, decay_fraction: float, progress: float) -> float:
    """Interpolates from `start` at `progress` 0 to `end` at `decay_fraction`, and then stays at `end`."""
    return end + (start - end) * (1 - progress / decay_fraction) if progress < decay_fraction else end


class ActionNoise:
    """Adds Ornstein-Uhlenbeck noise to continuous actions. `reversion_rate` 1 gives white Gaussian noise.

    `PolicyStep.raw_action` keeps the policy's own sample, so a learner treats the noise as part of the env.

    Attributes:
        std: The standard deviation of the noise, in units of half the range of a bounded action.
    """

    def __init__(self, policy: ActorCritic, coding: ActionCoding, reversion_rate: float) -> None:
        self.std = tf.Variable(0.0, trainable=False)
        self.get_action_mask = policy.get_action_mask
        self._policy = policy
        self._coding = coding
        self._correlation = 1 - reversion_rate

    def initial_state(self, batch_size: int) -> Nest:
        """Returns the policy's state and the noise [batch_size, num_reals] before scaling by `std`."""
        return self._policy.initial_state(batch_size), tf.zeros([batch_size, self._coding.num_reals])

    def act(
        self, state: Nest, features: Nest, temperature: tf.Tensor, seed: random.Seed
    ) -> tuple[Nest, PolicyStep]:
        """See `Actor.act`."""
        policy_seed, noise_seed = random.split(seed, 2)
        policy_state, noise = state
        policy_state, policy_step = self._policy.act(policy_state, features, temperature, policy_seed)
        innovation_std = (1 - self._correlation**2) ** 0.5
        noise = self._correlation * noise + innovation_std * random.normal(noise_seed, noise.shape)
        noisy_action = policy_step.raw_action._replace(reals=policy_step.raw_action.reals + self.std * noise)
        return (policy_state, noise), policy_step._replace(action=self._coding.to_action(noisy_action))

    def record_transition(self, state: Nest, action: Nest, reward: tf.Tensor) -> Nest:
        """See `Actor.record_transition`."""
        return self._policy.record_transition(state[0], action, reward), state[1]

    def compute_value(self, state: Nest, features: Nest) -> tf.Tensor:
        """See `Actor.compute_value`."""
        return self._policy.compute_value(state[0], features)


class EZGreedy:
    """Temporally extended epsilon-greedy exploration (Dabney et al. 2021): it repeats a random action.

    Independent random actions cancel out and cover little of the state space. Here an action is repeated for
    at least `n` steps with probability `1 / n`, up to `max_repeat`. With `max_repeat=1` this is
    epsilon-greedy. An action that the env's action mask forbids is resampled.

    Attributes:
        epsilon: [batch_size]: the expected fraction of each env's steps that take a random action.
    """

    def __init__(
        self, actor: ActorCritic | ActionNoise, coding: ActionCoding, max_repeat: int, batch_size: int
    ) -> None:
        self.epsilon = tf.Variable(tf.ones([batch_size]), trainable=False)
        self._actor = actor
        self._coding = coding
        self._max_repeat = max_repeat
        self._mean_repeat = float(np.sum(1 / np.arange(1, max_repeat + 1)))

    def initial_state(self, batch_size: int) -> Nest:
        """Returns the actor's state, the repeated action, and the number of its remaining steps."""
        repeated_action = nests.zeros(make_space_spec(self._coding.space), batch_size)
        return self._actor.initial_state(batch_size), repeated_action, tf.zeros([batch_size], tf.int32)

    def make_repeat_state(self, actor_state: Nest, actions: Nest) -> Nest:
        """Returns a state in which the next step, and only that step, is forced to take `actions`."""
        return actor_state, actions, tf.ones(self.epsilon.shape, tf.int32)

    def act(
        self, state: Nest, features: Nest, temperature: tf.Tensor, seed: random.Seed
    ) -> tuple[Nest, PolicyStep]:
        """See `Actor.act`."""
        actor_seed, start_seed, duration_seed, action_seed = random.split(seed, 4)
        actor_state, repeated_action, remaining_steps = state
        actor_state, policy_step = self._actor.act(actor_state, features, temperature, actor_seed)
        shape = remaining_steps.shape
        start_probability = self.epsilon / (self.epsilon + self._mean_repeat * (1 - self.epsilon))
        resample = (remaining_steps == 0) & (random.uniform(start_seed, shape) < start_probability)
        duration = tf.minimum(1 / random.uniform(duration_seed, shape), self._max_repeat)
        remaining_steps = tf.where(resample, tf.cast(duration, tf.int32), remaining_steps)
        logits = tf.zeros([shape[0], self._coding.num_logits])
        if (action_mask := self._actor.get_action_mask(features)) is not None:
            logits = mask_logits(logits, action_mask)
            log_prob = self._coding.compute_log_prob(logits, self._coding.flatten(repeated_action).choices)
            resample |= log_prob < MASKED_LOGIT / 2
        repeated_action = nests.where(
            resample, self._sample_random_action(action_seed, logits), repeated_action
        )
        is_repeating = remaining_steps > 0
        policy_step = policy_step._replace(
            action=nests.where(is_repeating, repeated_action, policy_step.action),
            on_policy=policy_step.on_policy & ~is_repeating,
        )
        return (actor_state, repeated_action, tf.maximum(remaining_steps - 1, 0)), policy_step

    def record_transition(self, state: Nest, action: Nest, reward: tf.Tensor) -> Nest:
        """See `Actor.record_transition`."""
        return self._actor.record_transition(state[0], action, reward), *state[1:]

    def compute_value(self, state: Nest, features: Nest) -> tf.Tensor:
        """See `Actor.compute_value`."""
        return self._actor.compute_value(state[0], features)

    def _sample_random_action(self, seed: random.Seed, logits: tf.Tensor) -> Nest:
        """Samples uniformly from a slightly widened range, so that clipping also produces the bounds."""
        continuous_seed, discrete_seed = random.split(seed, 2)
        uniform = random.uniform(continuous_seed, [logits.shape[0], self._coding.num_reals])
        continuous = (2 * uniform - 1) * self._coding.exploration_bound
        return self._coding.to_action(Flat(continuous, self._coding.sample_choices(discrete_seed, logits)))


class ExplorationPolicy(EZGreedy):
    """Wraps `policy` in the exploration that the `exploration*` settings of `hparams` select."""

    def __init__(self, policy: ActorCritic, coding: ActionCoding, hparams: HParams, batch_size: int) -> None:
        reversion_rate = 1.0 if hparams.exploration == "gaussian" else hparams.exploration_reversion
        self._hparams = hparams
        self._noise = (
            ActionNoise(policy, coding, reversion_rate) if hparams.exploration in ACTION_NOISE_TYPES else None
        )
        max_repeat = 1 if hparams.exploration == "epsilon" else hparams.exploration_max_hold
        super().__init__(self._noise or policy, coding, max_repeat, batch_size)

    def update_schedule(self, progress: float, min_epsilon: float | np.ndarray = 0.0) -> None:
        """Sets epsilon or the noise's standard deviation for `progress`, the completed fraction of training.

        `min_epsilon`, a scalar or [batch_size], is a lower bound on each env's epsilon.
        """
        scheduled_value = compute_exploration_share(self._hparams, progress)
        if self._noise:
            self._noise.std.assign(scheduled_value)
        epsilon = np.full(self.epsilon.shape, 0.0 if self._noise else scheduled_value, np.float32)
        self.epsilon.assign(np.maximum(epsilon, min_epsilon, dtype=np.float32))


def compute_exploration_share(hparams: HParams, progress: float) -> float:
    """Returns the scheduled `exploration_share` at `progress`, the completed fraction of training."""
    return linear_schedule(
        hparams.exploration_share, hparams.exploration_final_share, hparams.exploration_fade, progress
    )
