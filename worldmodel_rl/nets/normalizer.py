"""Per-column standardization."""

import numpy as np
import tensorflow as tf


class Normalizer(tf.Module):
    """Maps `size` float64 columns to float32 with zero mean and unit standard deviation."""

    def __init__(self, size: int) -> None:
        self.mean = tf.Variable(tf.zeros([size], tf.float64), trainable=False)
        self.std = tf.Variable(tf.ones([size], tf.float64), trainable=False)

    def fit(self, values: np.ndarray) -> None:
        """Sets `mean` and `std` from `values` [rows, size]. They are exact for a constant column."""
        is_constant = np.ptp(values, axis=0) == 0
        self.mean.assign(np.where(is_constant, values[0], values.mean(axis=0)))
        self.std.assign(np.where(is_constant, 0.0, values.std(axis=0)))

    @property
    def nonconstant_mask(self) -> tf.Tensor:
        """[size]: 0.0 for constant columns and 1.0 for the others."""
        return tf.cast(self.std > 0, tf.float32)

    def normalize(self, values: tf.Tensor) -> tf.Tensor:
        """Standardizes `values` [..., size]. Constant columns map to zero."""
        return tf.cast(tf.math.divide_no_nan(values - self.mean, self.std), tf.float32)

    def denormalize(self, normalized: tf.Tensor) -> tf.Tensor:
        """Converts `normalized` [..., size] back to the columns' original units."""
        return self.mean + self.std * tf.cast(normalized, tf.float64)
