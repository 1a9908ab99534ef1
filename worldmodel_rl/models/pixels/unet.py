"""The encoder and decoder of the U-Net that maps a frame stack to a frame (Kaiser et al. 2020)."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from worldmodel_rl.nets.convolutions import Conv, UpConv
from worldmodel_rl.nets.layers import Dense, layer_norm


def get_level_widths(base_width: int, level_count: int, max_doublings: int) -> list[int]:
    """Returns the channel count at full resolution, and after each of `level_count` downsamplings."""
    return [base_width * 2 ** min(level, max_doublings) for level in range(level_count + 1)]


def get_downsampled_size(image_shape: Sequence[int], level_count: int) -> list[int]:
    """Returns the height and width of `image_shape` after `level_count` downsamplings by a factor of 2."""
    return [math.ceil(size / 2**level_count) for size in image_shape[:2]]


class FiLM(tf.Module):
    """Feature-wise linear modulation: scales and shifts each channel by a function of a condition vector."""

    def __init__(self, rng: np.random.Generator, condition_size: int, channels: int) -> None:
        self.dense = Dense(rng, condition_size, 2 * channels)

    def __call__(self, feature_map: tf.Tensor, condition: tf.Tensor) -> tf.Tensor:
        """Modulates `feature_map` [batch, height, width, channels] by `condition` [batch, condition_size]."""
        gate, shift = tf.split(self.dense(condition)[:, None, None], 2, axis=-1)
        return feature_map * (2 * tf.sigmoid(gate)) + shift


class UNetEncoder(tf.Module):
    """The contracting path, from uint8 images to feature maps of decreasing resolution."""

    def __init__(self, rng: np.random.Generator, image_shape: Sequence[int], widths: list[int]) -> None:
        height, width = get_downsampled_size(image_shape, 1)
        channel_pairs = itertools.pairwise([image_shape[-1], *widths[1:]])
        self.layers = [Conv(rng, *channels, kernel_size=4, stride=2) for channels in channel_pairs]
        # Convolutions are translation-equivariant, so absolute position needs an embedding.
        self.row_embedding = tf.Variable(rng.normal(0, 0.1, [height, 1, widths[1]]).astype(np.float32))
        self.column_embedding = tf.Variable(rng.normal(0, 0.1, [1, width, widths[1]]).astype(np.float32))

    def __call__(self, images: tf.Tensor) -> list[tf.Tensor]:
        """Returns the feature map of each level. The first is `images`, scaled to [0, 1]."""
        pixels = tf.cast(images, tf.float32) * (1 / 255)
        hidden = self.layers[0](4 * pixels) + (self.row_embedding + self.column_embedding)
        feature_maps = [pixels, _activate_and_normalize(hidden)]
        for layer in self.layers[1:]:
            feature_maps.append(_activate_and_normalize(layer(feature_maps[-1])))
        return feature_maps


class UNetDecoder(tf.Module):
    """The expanding path. Each level is conditioned on the action and has a skip connection."""

    def __init__(self, rng: np.random.Generator, widths: list[int], action_size: int, channels: int) -> None:
        self.embedding = Dense(rng, channels, widths[0], gain=4.0)
        self.modulations = [FiLM(rng, action_size, width) for width in widths[:0:-1]]
        self.layers = [UpConv(rng, *channel_pair) for channel_pair in itertools.pairwise(widths[::-1])]

    def __call__(self, bottleneck: tf.Tensor, skips: list[tf.Tensor], action: tf.Tensor) -> tf.Tensor:
        """Upsamples `bottleneck` to full resolution. `skips` are the encoder's other maps, largest first."""
        skips = [self.embedding(skips[0]), *skips[1:]]
        hidden = bottleneck
        for modulation, layer, skip in zip(self.modulations, self.layers, skips[::-1], strict=True):
            hidden = _activate_and_normalize(layer(modulation(hidden, action), skip.shape[1:3]), skip)
        return hidden


def _activate_and_normalize(inputs: tf.Tensor, skip: tf.Tensor | float = 0.0) -> tf.Tensor:
    return layer_norm(tf.nn.relu(inputs) + skip)
