"""Convolutional layers over feature maps of shape [batch, height, width, channels]."""

import math

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.network_settings import PolicySettings
from worldmodel_rl.nets.layers import Dense

_MIN_FEATURE_MAP_SIZE = 8


class Conv(tf.Module):
    """A convolution with a square kernel, whose weights are stored as a `Dense` layer over one patch."""

    def __init__(
        self,
        rng: np.random.Generator,
        input_channels: int,
        output_channels: int,
        kernel_size: int,
        stride: int = 1,
    ) -> None:
        self.patch = Dense(rng, kernel_size**2 * input_channels, output_channels, gain=math.sqrt(2))
        self._kernel_shape = [kernel_size, kernel_size, input_channels, output_channels]
        self._stride = stride

    def __call__(self, inputs: tf.Tensor, padding: str = "SAME") -> tf.Tensor:
        """Convolves `inputs`. "SAME" padding divides the height and width by the stride, rounding up."""
        kernel = tf.reshape(self.patch.kernel, self._kernel_shape)
        return tf.nn.bias_add(tf.nn.conv2d(inputs, kernel, self._stride, padding), self.patch.bias[0])


class UpConv(tf.Module):
    """A transposed 4×4 convolution of stride 2, computed as four 2×2 sub-pixel convolutions."""

    def __init__(self, rng: np.random.Generator, input_channels: int, output_channels: int) -> None:
        self.phases = Conv(rng, input_channels, 4 * output_channels, 2)

    def __call__(self, inputs: tf.Tensor, output_size: tf.TensorShape) -> tf.Tensor:
        """Upsamples `inputs` to `output_size` (height, width), which is at most twice the input's size."""
        phases = self.phases(tf.pad(inputs, [[0, 0], [1, 1], [1, 1], [0, 0]]), "VALID")
        return tf.nn.depth_to_space(phases, 2)[:, 1 : 1 + output_size[0], 1 : 1 + output_size[1]]


class ConvNet(tf.Module):
    """Strided convolutions over uint8 frames, then one dense layer. Small frames use smaller strides."""

    def __init__(
        self, rng: np.random.Generator, frame_shape: tuple[int, ...], settings: PolicySettings
    ) -> None:
        height, width, input_channels = frame_shape
        self.layers: list[Conv] = []
        for output_channels, max_kernel_size, max_stride in zip(
            settings.conv_channels, settings.conv_sides, settings.conv_strides, strict=True
        ):
            stride = max(1, min(max_stride, max(height, width) // _MIN_FEATURE_MAP_SIZE))
            kernel_size = max(min(3, max_kernel_size), max_kernel_size * stride // max_stride)
            self.layers.append(Conv(rng, input_channels, output_channels, kernel_size, stride))
            height = math.ceil(height / stride)
            width = math.ceil(width / stride)
            input_channels = output_channels
        self.dense = Dense(rng, height * width * input_channels, settings.hidden_size, gain=math.sqrt(2))

    def __call__(self, frames: tf.Tensor) -> tf.Tensor:
        """Maps `frames` [batch, height, width, channels] to [batch, hidden_size]."""
        hidden = tf.cast(frames, tf.float32) * (1 / 255)
        for layer in self.layers:
            hidden = tf.nn.relu(layer(hidden))
        return tf.nn.relu(self.dense(tf.reshape(hidden, [hidden.shape[0], -1])))
