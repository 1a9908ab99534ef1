"""Log-likelihoods and mixture sampling for the outputs of world models."""

import math

import tensorflow as tf

from worldmodel_rl.core import random

MASKED_LOGIT = -1e9


def softplus(value: tf.Tensor) -> tf.Tensor:
    """Returns log(1 + exp(value)). `tf.nn.softplus` calls `log1p`, which XLA does not vectorize."""
    return (value + tf.abs(value)) / 2 + tf.math.log(1 + tf.exp(-tf.abs(value)))


def bounded_log_scale(raw_log_scale: tf.Tensor, min_log_scale: float) -> tf.Tensor:
    """Applies the soft lower bound `min_log_scale`, so that an exact fit has a finite likelihood."""
    return min_log_scale + softplus(raw_log_scale - min_log_scale)


def logistic_log_prob(value: tf.Tensor, mean: tf.Tensor, log_scale: tf.Tensor) -> tf.Tensor:
    """Returns the logistic log-density. Its tails are heavier than a Gaussian's, so it resists outliers."""
    standardized = (value - mean) * tf.exp(-log_scale)
    return -standardized - 2 * softplus(-standardized) - log_scale


def laplace_log_prob(value: tf.Tensor, mean: tf.Tensor, log_scale: tf.Tensor) -> tf.Tensor:
    """Returns the Laplace log-density, for which the maximum-likelihood `mean` is the sample median."""
    return -tf.abs(value - mean) * tf.exp(-log_scale) - log_scale - math.log(2)


def bernoulli_log_prob(value: tf.Tensor, logit: tf.Tensor) -> tf.Tensor:
    """Returns the Bernoulli log-probability of `value`, which is 0.0 or 1.0."""
    return value * logit - softplus(logit)


def mixture_log_prob(logits: tf.Tensor, component_log_probs: tf.Tensor, axis: int = -1) -> tf.Tensor:
    """Returns a mixture's log-probability. Both arguments have the mixture components along `axis`."""
    return tf.reduce_logsumexp(logits + component_log_probs, axis) - tf.reduce_logsumexp(logits, axis)


def sample_mixture_component(seed: random.Seed, logits: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
    """Samples a component from `logits` [..., k] and returns its row [..., n] of `parameters` [..., k, n]."""
    one_hot = tf.one_hot(random.categorical(seed, logits), logits.shape[-1])
    return tf.reduce_sum(one_hot[..., None] * parameters, axis=-2)
