"""Action distributions: a Gaussian per continuous dimension and a categorical per discrete dimension."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import random
from worldmodel_rl.core.coding import ActionCoding, Flat
from worldmodel_rl.nets.distributions import MASKED_LOGIT
from worldmodel_rl.nets.layers import Dense

_MIN_LOG_STD = -4.0
_MAX_LOG_STD = 0.0
_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


def mask_logits(logits: tf.Tensor, action_mask: tf.Tensor | None) -> tf.Tensor:
    """Gives zero probability where `action_mask` is false. A fully masked categorical becomes uniform."""
    return logits if action_mask is None else tf.where(action_mask, logits, MASKED_LOGIT)


class ActionDistribution(NamedTuple):
    """A distribution over raw actions, which `coding` maps into the action space."""

    coding: ActionCoding
    mean: tf.Tensor  # [batch, num_reals]
    log_std: tf.Tensor  # [num_reals]
    logits: tf.Tensor  # [batch, num_logits]
    bounds: tuple[tf.Tensor, tf.Tensor] | None = None  # Limits on the continuous samples, like `mean`.

    def sample(self, temperature: tf.Tensor, seed: random.Seed) -> Flat:
        """Samples raw actions within `bounds`. `temperature` scales the noise, so 0 gives the mode."""
        return self.clip_to_bounds(self.sample_unclipped(temperature, seed))

    def clip_to_bounds(self, raw_action: Flat) -> Flat:
        """Limits the continuous part of `raw_action` to `bounds`."""
        if self.bounds is None:
            return raw_action
        return raw_action._replace(reals=tf.clip_by_value(raw_action.reals, *self.bounds))

    def sample_unclipped(self, temperature: tf.Tensor, seed: random.Seed) -> Flat:
        """Samples raw actions from the density that `log_prob` describes."""
        continuous_seed, discrete_seed = random.split(seed, 2)
        std = temperature * tf.exp(self.log_std)
        continuous = self.mean + std * random.normal(continuous_seed, self.mean.shape)
        discrete = self.coding.sample_choices(discrete_seed, self.logits / tf.maximum(temperature, 1e-20))
        return Flat(continuous, discrete)

    def mode(self) -> Flat:
        """Returns the most probable raw actions."""
        return Flat(self.mean, self.coding.argmax_choices(self.logits))

    def log_prob(self, raw_action: Flat) -> tf.Tensor:
        """Returns the log-probability [batch] of `raw_action` at temperature 1."""
        z_score = (raw_action.reals - self.mean) * tf.exp(-self.log_std)
        continuous_log_prob = tf.reduce_sum(
            -0.5 * tf.square(z_score) - self.log_std - _LOG_SQRT_TWO_PI, axis=-1
        )
        return continuous_log_prob + self.coding.compute_log_prob(self.logits, raw_action.choices)

    def compute_regret(self, discrete_actions: tf.Tensor) -> tf.Tensor:
        """Returns [batch]: the maximum logit minus that of `discrete_actions`, summed over dimensions."""
        max_log_prob = sum(
            tf.reduce_sum(tf.reduce_max(tf.nn.log_softmax(logits), -1), -1)
            for logits in self.coding.split_logits(self.logits)
        )
        return max_log_prob - self.coding.compute_log_prob(self.logits, discrete_actions)

    def entropy(self) -> tf.Tensor:
        """Returns the entropy [batch] in nats."""
        entropy = tf.zeros(self.mean.shape[:-1]) + tf.reduce_sum(self.log_std + 0.5 + _LOG_SQRT_TWO_PI)
        for log_probs in map(tf.nn.log_softmax, self.coding.split_logits(self.logits)):
            entropy -= tf.reduce_sum(tf.exp(log_probs) * log_probs, axis=[-2, -1])
        return entropy


class ActionHead(tf.Module):
    """Maps hidden features to an `ActionDistribution`.

    `logit_scale` multiplies the logits and divides the standard deviation. At 1, the initial distribution is
    close to uniform.
    """

    def __init__(
        self, rng: np.random.Generator, input_size: int, coding: ActionCoding, logit_scale: float
    ) -> None:
        self._coding = coding
        self._logit_scale = logit_scale
        self.output = Dense(rng, input_size, coding.width, gain=0.01, is_output=True)
        self.raw_log_std = tf.Variable(tf.fill([coding.num_reals], 2.0))

    def set_std(self, std: float) -> None:
        """Sets the trainable standard deviation of the continuous raw actions, before `logit_scale`."""
        fraction = (math.log(std) - _MIN_LOG_STD) / (_MAX_LOG_STD - _MIN_LOG_STD)
        self.raw_log_std.assign(tf.fill(self.raw_log_std.shape, math.log(fraction / (1 - fraction))))

    def __call__(self, hidden: tf.Tensor, action_mask: tf.Tensor | None = None) -> ActionDistribution:
        """Returns the distribution for `hidden` [batch, input_size] and `action_mask` [batch, num_logits]."""
        output = self.output(hidden)
        num_reals = self._coding.num_reals
        log_std = _MIN_LOG_STD + (_MAX_LOG_STD - _MIN_LOG_STD) * tf.sigmoid(self.raw_log_std)
        log_std -= math.log(self._logit_scale)
        logits = mask_logits(self._logit_scale * output[:, num_reals:], action_mask)
        return ActionDistribution(self._coding, output[:, :num_reals], log_std, logits)
