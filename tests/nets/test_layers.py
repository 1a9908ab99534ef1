import numpy as np
import tensorflow as tf

from worldmodel_rl.nets.convolutions import UpConv
from worldmodel_rl.nets.layers import Dense, get_hidden_kernels, initialize_hidden_kernels


class TwoLayerNetwork(tf.Module):
    """Its gains are the opposite of the usual ones, so only `is_output` identifies the output layer."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.hidden = Dense(rng, 4, 4, gain=0.01)
        self.output = Dense(rng, 4, 2, gain=1.0, is_output=True)


def test_get_hidden_kernels_excludes_biases_and_output_layers():
    network = TwoLayerNetwork()
    [kernel] = get_hidden_kernels(network)
    assert kernel is network.hidden.kernel


def test_initializer_applies_only_to_hidden_kernels():
    network = TwoLayerNetwork()
    output_kernel = network.output.kernel.numpy()
    initialize_hidden_kernels(network, "orthogonal", np.random.default_rng(0))
    hidden_kernel = network.hidden.kernel.numpy()
    assert np.allclose(hidden_kernel.T @ hidden_kernel, np.eye(4), atol=1e-5)
    assert np.array_equal(network.output.kernel, output_kernel)


def test_up_conv_equals_transposed_convolution():
    rng = np.random.default_rng(0)
    layer = UpConv(rng, 3, 5)
    inputs = tf.constant(rng.normal(size=(2, 3, 4, 3)), tf.float32)
    phases = layer.phases.patch.kernel.numpy().reshape(2, 2, 3, 2, 2, 5)
    kernel = phases[::-1, ::-1].transpose(0, 3, 1, 4, 5, 2).reshape(4, 4, 5, 3)
    expected = tf.nn.conv2d_transpose(inputs, kernel, [2, 6, 8, 5], 2)
    assert np.allclose(layer(inputs, (5, 8)), expected[:, :5], atol=1e-5)
