"""Weighted reductions over all axes of a tensor. A weight of 0 masks an element."""

import tensorflow as tf


def compute_weighted_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns the weighted sum of `values` divided by `max(sum(weights), 1)`, so 0 if all weights are 0."""
    return tf.reduce_sum(values * weights) / tf.maximum(tf.reduce_sum(weights), 1.0)


def compute_mean_and_std(values: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the weighted mean and standard deviation of `values` as float32.

    They are computed in float64, because the square of an extreme reward can overflow or underflow float32.
    """
    values = tf.cast(values, tf.float64)
    weights = tf.cast(weights, tf.float64)
    weights /= tf.maximum(tf.reduce_sum(weights), 1.0)
    mean = tf.reduce_sum(weights * values)
    std = tf.sqrt(tf.reduce_sum(weights * tf.square(values - mean)))
    return tf.cast(mean, tf.float32), tf.cast(std, tf.float32)
