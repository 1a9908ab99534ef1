"""Layers built on plain variables, so that `tf.Module` tracks every weight and XLA sees static shapes.

With `members`, a layer is that many independent ensemble members, and its input is [members, ..., features].
"""

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

type Activation = Callable[[tf.Tensor], tf.Tensor]


def silu(inputs: tf.Tensor) -> tf.Tensor:
    """Returns `inputs * sigmoid(inputs)`. `tf.nn.silu` has a custom gradient that is slow to trace."""
    return inputs * tf.sigmoid(inputs)


def get_activation(name: str) -> Activation:
    """Returns the activation function that Keras calls `name`."""
    return silu if name == "silu" else keras.activations.get(name)


def layer_norm(inputs: tf.Tensor) -> tf.Tensor:
    """Standardizes the last axis. There is no scale or bias, because the next layer has its own."""
    centered = inputs - tf.reduce_mean(inputs, axis=-1, keepdims=True)
    return centered * tf.math.rsqrt(tf.reduce_mean(tf.square(centered), axis=-1, keepdims=True) + 1e-5)


def lstm_step(gates: tf.Tensor, cell: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns an LSTM's next output and cell state [..., n] from the pre-activations `gates` [..., 4 * n]."""
    input_gate, forget_gate, output_gate, candidate = tf.split(gates, 4, axis=-1)
    cell = tf.sigmoid(forget_gate + 1) * cell + tf.sigmoid(input_gate) * tf.tanh(candidate)
    return tf.sigmoid(output_gate) * tf.tanh(cell), cell


class Dense(tf.Module):
    """An affine map of the last axis.

    Args:
        rng: The generator of the initial kernel.
        input_size: The size of the input's last axis.
        output_size: The size of the output's last axis.
        members: The ensemble size, or None for a single layer.
        gain: The standard deviation of the initial kernel, in units of 1 / sqrt(input_size).
        is_output: Declares an output layer. Its kernel is always trained by Adam and keeps its initial
            values. The kernel of a hidden layer is eligible for Muon and for `initialize_hidden_kernels`.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        input_size: int,
        output_size: int,
        *,
        members: int | None = None,
        gain: float = 1.0,
        is_output: bool = False,
    ) -> None:
        self.is_output = is_output
        self._ensemble_shape = [members] if members else []
        std = gain / math.sqrt(max(input_size, 1))
        kernel = rng.normal(0, std, [*self._ensemble_shape, input_size, output_size])
        self.kernel = tf.Variable(kernel.astype(np.float32))
        self.bias = tf.Variable(np.zeros([*self._ensemble_shape, 1, output_size], np.float32))

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps [..., input_size] to [..., output_size]."""
        rows = tf.reshape(inputs, [*self._ensemble_shape, -1, inputs.shape[-1]])
        return tf.reshape(rows @ self.kernel + self.bias, [*inputs.shape[:-1], self.bias.shape[-1]])


def get_hidden_kernels(module: tf.Module) -> list[tf.Variable]:
    """Returns the kernels of the hidden `Dense` layers in `module`, in the order of `trainable_variables`."""
    kernel_ids = {
        id(layer.kernel)
        for layer in (module, *module.submodules)
        if isinstance(layer, Dense) and not layer.is_output
    }
    return [variable for variable in module.trainable_variables if id(variable) in kernel_ids]


def initialize_hidden_kernels(module: tf.Module, initializer_name: str, rng: np.random.Generator) -> None:
    """Resamples the hidden kernels of `module` with a Keras initializer. "default" leaves them unchanged."""
    if initializer_name == "default":
        return
    for kernel in get_hidden_kernels(module):
        seeds = rng.integers(2**31, size=math.prod(kernel.shape[:-2])).tolist()
        initializers = [
            keras.initializers.get({"class_name": initializer_name, "config": {"seed": seed}})
            for seed in seeds
        ]
        matrices = [initializer(kernel.shape[-2:]) for initializer in initializers]
        kernel.assign(tf.reshape(matrices, kernel.shape))


class MLP(tf.Module):
    """`layer_count` hidden layers, each followed by `activation`. All but the first are residual."""

    def __init__(
        self,
        rng: np.random.Generator,
        input_size: int,
        hidden_size: int,
        layer_count: int,
        *,
        activation: Activation = silu,
        members: int | None = None,
    ) -> None:
        self.layers = [
            Dense(rng, hidden_size if index else input_size, hidden_size, members=members)
            for index in range(layer_count)
        ]
        self._activation = activation

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps [..., input_size] to [..., hidden_size]."""
        hidden = self._activation(self.layers[0](inputs))
        for layer in self.layers[1:]:
            hidden += self._activation(layer(hidden))
        return hidden


class KerasNetwork(tf.Module):
    """Wraps a Keras layer or model so that `tf.Module` tracks its weights. `example_input` builds it."""

    def __init__(self, layer: keras.Layer, example_input: tf.Tensor) -> None:
        self._layer = layer
        self(example_input)
        self.weights = [weight.value for weight in layer.weights]

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        """Casts `inputs` to float32 and applies the layer."""
        return self._layer(tf.cast(inputs, tf.float32))
