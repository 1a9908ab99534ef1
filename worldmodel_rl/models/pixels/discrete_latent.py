"""The binary latent variable that makes a pixel model stochastic."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.network_settings import LATENT_GROUP_BITS, ModelSettings
from worldmodel_rl.core import random
from worldmodel_rl.models.pixels.unet import UNetEncoder, get_downsampled_size, get_level_widths
from worldmodel_rl.nets import distributions
from worldmodel_rl.nets.layers import Dense, layer_norm, lstm_step

# [256, 8]: the bits of each byte value.
_BYTE_BITS = (np.arange(2**LATENT_GROUP_BITS)[:, None] >> np.arange(LATENT_GROUP_BITS) & 1).astype(np.float32)
_POSTERIOR_KL_WEIGHT = 0.2  # KL balancing: the weight of the prior's gradient is 1.


class DiscreteLatent(tf.Module):
    """Latent bits with a posterior that reads the real next frame, and an LSTM prior over their bytes.

    Training samples the posterior, and simulation samples the prior. The KL penalty makes the bits encode the
    env's randomness instead of information that the past already determines.
    """

    def __init__(
        self, rng: np.random.Generator, frame_shape: Sequence[int], context_size: int, settings: ModelSettings
    ) -> None:
        height, width, channels = frame_shape
        level_count = settings.num_compress_steps
        state_size = settings.latent_state_size
        base_width = math.ceil(settings.hidden_size / 2)
        widths = get_level_widths(base_width, level_count, settings.filter_double_steps)
        bottleneck_size = math.prod(get_downsampled_size(frame_shape, level_count)) * widths[-1]
        self._byte_count = settings.latent_bits // LATENT_GROUP_BITS
        # The posterior.
        self.unet_encoder = UNetEncoder(rng, (height, width, 2 * channels), widths)
        self.posterior_hidden = Dense(rng, bottleneck_size, state_size)
        self.inference = Dense(rng, state_size, settings.latent_bits, gain=2.0)
        # The prior.
        self.prior_initializer = Dense(rng, context_size, 3 * state_size)
        self.gates = Dense(rng, LATENT_GROUP_BITS + 2 * state_size, 4 * state_size)
        self.output = Dense(rng, state_size, len(_BYTE_BITS), gain=0.1, is_output=True)

    def sample_posterior(
        self, context: tf.Tensor, frame: tf.Tensor, next_frame: tf.Tensor, seed: random.Seed
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns bits [batch, n] of -1 or 1 with straight-through gradients, and the KL loss [batch]."""
        bottleneck = self.unet_encoder(tf.concat([frame, next_frame], axis=-1))[-1]
        hidden = self.posterior_hidden(tf.reshape(bottleneck, [bottleneck.shape[0], -1]))
        logits = self.inference(layer_norm(tf.nn.relu(hidden)))
        bits = tf.cast(logits > random.logistic(seed, logits.shape), tf.float32)
        probabilities = tf.sigmoid(logits)
        byte_logits = tf.reshape(logits, [-1, self._byte_count, LATENT_GROUP_BITS])
        posterior = byte_logits @ _BYTE_BITS.T
        posterior -= tf.reduce_sum(distributions.softplus(byte_logits), -1, keepdims=True)
        _, prior = self._unroll_prior(context, tf.split(bits, self._byte_count, axis=-1), seed)
        kl_loss = _compute_kl_divergence(tf.stop_gradient(posterior), prior)
        kl_loss += _POSTERIOR_KL_WEIGHT * _compute_kl_divergence(posterior, tf.stop_gradient(prior))
        return 2 * (bits + probabilities - tf.stop_gradient(probabilities)) - 1, kl_loss

    def sample_prior(self, context: tf.Tensor, seed: random.Seed) -> tf.Tensor:
        """Returns bits [batch, n] of -1 or 1, conditioned on `context` [batch, context_size]."""
        bits, _ = self._unroll_prior(context, None, seed)
        return 2 * bits - 1

    def _unroll_prior(
        self, context: tf.Tensor, forced_bytes: list[tf.Tensor] | None, seed: random.Seed
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the bits and each byte's conditional log-probabilities [batch, bytes, 256].

        The bits are `forced_bytes` (teacher forcing), or are sampled if it is None.
        """
        embedding, hidden, cell = tf.split(tf.tanh(self.prior_initializer(context)), 3, axis=-1)
        bits = [tf.zeros([context.shape[0], LATENT_GROUP_BITS])]
        log_probs = []
        for index in range(self._byte_count):
            hidden, cell = lstm_step(self.gates(tf.concat([4 * bits[-1] - 2, embedding, hidden], -1)), cell)
            log_probs.append(tf.nn.log_softmax(4 * self.output(hidden)))
            if forced_bytes:
                bits.append(forced_bytes[index])
            else:
                bits.append(random.one_hot(random.fold_in(seed, index), log_probs[-1]) @ _BYTE_BITS)
        return tf.concat(bits[1:], axis=-1), tf.stack(log_probs, axis=1)


def _compute_kl_divergence(log_q: tf.Tensor, log_p: tf.Tensor) -> tf.Tensor:
    """Returns KL(q || p) [batch], summed over the bytes of log-probabilities [batch, bytes, 256]."""
    return tf.reduce_sum(tf.exp(log_q) * (log_q - log_p), axis=[1, 2])
