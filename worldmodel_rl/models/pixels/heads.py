"""Output heads from a full-resolution feature map [batch, height, width, n] to a frame.

Both losses are clipped, so a pixel whose loss is below `cutoff` has no gradient. Otherwise the background,
which is most of a frame, would dominate the gradient of small objects.
"""

import numpy as np
import tensorflow as tf

from worldmodel_rl.nets import distributions
from worldmodel_rl.nets.layers import Dense

_LEVEL_COUNT = 256
_L2_ERROR_SCALE = 32.0  # An error of this many intensity levels has a loss of one nat.


class SoftmaxPixelHead(tf.Module):
    """Classifies each channel of each pixel as one of 256 intensity levels. `cutoff` is in nats.

    Levels that occur in no real frame are never predicted, so their logits are not computed.
    """

    def __init__(self, rng: np.random.Generator, input_size: int, channels: int, cutoff: float) -> None:
        self.output = Dense(rng, input_size, channels * _LEVEL_COUNT, gain=0.1, is_output=True)
        self.seen = tf.Variable(np.eye(1, _LEVEL_COUNT, dtype=bool).repeat(channels, axis=0), trainable=False)
        self._cutoff = cutoff
        self._channel_offsets = _LEVEL_COUNT * np.arange(channels, dtype=np.int32)

    def fit(self, levels_seen: np.ndarray) -> None:
        """Enables the levels at which `levels_seen` [channels, 256] is true."""
        self.seen.assign(self.seen | levels_seen)

    def predict_frame(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns the uint8 frame of the most likely levels."""
        classes = tf.argmax(self._compute_logits(hidden), axis=-1, output_type=tf.int32)
        levels = tf.cast(tf.reshape(self._get_class_levels(), [-1]), tf.uint8)
        return tf.gather(levels, classes + self._channel_offsets)

    def compute_uncertainty(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns the negative log-probability [batch] of the predicted frame."""
        log_probs = tf.nn.log_softmax(self._compute_logits(hidden))
        return -tf.reduce_sum(tf.reduce_max(log_probs, axis=-1), axis=[1, 2, 3])

    def compute_loss(self, hidden: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """Returns the clipped cross-entropy [batch], summed over the uint8 frame `target`."""
        level_classes = tf.reshape(tf.argsort(self._get_class_levels()), [-1])
        classes = tf.gather(level_classes, tf.cast(target, tf.int32) + self._channel_offsets)
        cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(classes, self._compute_logits(hidden))
        return tf.reduce_sum(tf.nn.relu(cross_entropy - self._cutoff), axis=[1, 2, 3])

    def _get_class_levels(self) -> tf.Tensor:
        """Returns the level [channels, 256] of each class. Enabled levels come first."""
        return tf.argsort(tf.cast(~self.seen, tf.int32), stable=True)

    def _compute_logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns [..., channels, classes], where `classes` is the most enabled levels of any channel."""
        class_count = tf.reduce_max(tf.math.count_nonzero(self.seen, axis=1))
        columns = tf.reshape(self._get_class_levels()[:, :class_count] + self._channel_offsets[:, None], [-1])
        kernel = tf.gather(self.output.kernel, columns, axis=1)
        bias = tf.gather(self.output.bias, columns, axis=1)
        logits = tf.nn.bias_add(tf.reshape(hidden, [-1, hidden.shape[-1]]) @ kernel, bias[0])
        return tf.reshape(logits, [*hidden.shape[:-1], len(self._channel_offsets), -1])


class L2PixelHead(tf.Module):
    """Regresses the intensity of each channel of each pixel. `cutoff` is in squared levels."""

    def __init__(self, rng: np.random.Generator, input_size: int, channels: int, cutoff: float) -> None:
        self.output = Dense(rng, input_size, channels, gain=0.1, is_output=True)
        # A point estimate has no uncertainty, so a second output classifies where its error is large.
        self.uncertainty_output = Dense(rng, input_size, channels, gain=0.1, is_output=True)
        self._cutoff = cutoff

    def fit(self, levels_seen: np.ndarray) -> None:
        """Does nothing, because this head can predict any level."""

    def predict_frame(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns the uint8 frame of the rounded levels."""
        return tf.saturate_cast(tf.round(self._compute_levels(hidden)), tf.uint8)

    def compute_uncertainty(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns the negative log-probability [batch] that no predicted pixel has a large error."""
        return tf.reduce_sum(distributions.softplus(self.uncertainty_output(hidden)), axis=[1, 2, 3])

    def compute_loss(self, hidden: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """Returns the clipped squared error plus the classifier loss [batch], summed over `target`."""
        levels = self._compute_levels(hidden)
        target = tf.cast(target, tf.float32)
        # A prediction beyond 0 or 255 is exact after saturation if the target is at that limit.
        is_saturated = (tf.maximum(levels, target) <= 0) | (tf.minimum(levels, target) >= _LEVEL_COUNT - 1)
        squared_error = tf.where(is_saturated, 0.0, tf.square(levels - target))
        is_large_error = tf.cast(squared_error > _L2_ERROR_SCALE**2, tf.float32)
        error_logits = self.uncertainty_output(tf.stop_gradient(hidden))
        error_log_prob = distributions.bernoulli_log_prob(is_large_error, error_logits)
        pixel_loss = tf.nn.relu(squared_error - self._cutoff) / _L2_ERROR_SCALE**2
        return tf.reduce_sum(pixel_loss - error_log_prob, axis=[1, 2, 3])

    def _compute_levels(self, hidden: tf.Tensor) -> tf.Tensor:
        return _LEVEL_COUNT / 4 * (1 + self.output(hidden))
