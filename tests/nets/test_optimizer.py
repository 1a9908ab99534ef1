import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl.core import nests
from worldmodel_rl.nets.layers import Dense
from worldmodel_rl.nets.optimizer import MuonAdamOptimizer, orthogonalize


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(3, 9), st.integers(3, 9), st.sampled_from([1e-8, 1.0, 1e6]))
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(rows, columns, scale):
    rng = np.random.default_rng(rows * columns)
    left, right = (np.linalg.qr(rng.normal(size=(size, 3)))[0] for size in (rows, columns))
    matrix = left @ np.diag([1, 0.2, 0.02]) @ right.T
    singular_values = left.T @ orthogonalize(tf.constant(scale * matrix, tf.float32)).numpy() @ right
    assert singular_values == pytest.approx(np.diag(singular_values.diagonal()), abs=1e-3)
    assert singular_values.diagonal() == pytest.approx([1, 1, 1], abs=0.35)


def test_muon_fits_each_ensemble_member_to_ill_conditioned_inputs():
    rng = np.random.default_rng(0)
    layer = Dense(rng, 32, 32, members=2)
    expected = np.float32(rng.normal(0, 0.2, (2, 32, 32)))
    inputs = np.float32(rng.normal(size=(2, 256, 32)) * np.logspace(-1, 0, 32))
    optimizer = MuonAdamOptimizer({"layer": layer}, max_norm=1.0)

    def compute_loss():
        return tf.reduce_mean(tf.square(layer(inputs) - inputs @ expected)), ()

    step = nests.make_tf_function(lambda learning_rate: optimizer.step(compute_loss, learning_rate)[0])
    for index in range(200):
        step(tf.constant(0.05 * math.cos(math.pi * index / 400) ** 2))
    assert list(optimizer.muon_momenta) == ["layer/kernel"]
    assert np.abs(layer.kernel.numpy() - expected).max() < 0.02


def test_muon_group_is_wide_hidden_kernels_regardless_of_gain():
    rng = np.random.default_rng(0)
    layers = {
        "hidden": Dense(rng, 32, 32, gain=0.01),
        "narrow": Dense(rng, 32, 31),
        "output": Dense(rng, 32, 32, is_output=True),
    }
    assert list(MuonAdamOptimizer(layers, max_norm=0).muon_momenta) == ["hidden/kernel"]


def test_adam_moments_are_keyed_by_variable_name():
    layer = Dense(np.random.default_rng(0), 1, 1)
    optimizer = MuonAdamOptimizer({"layer": layer}, max_norm=0)
    optimizer.step(lambda: (tf.reduce_sum(2 * layer.kernel + 3 * layer.bias), ()), tf.constant(0.1))
    for name, gradient in {"layer/kernel": 2, "layer/bias": 3}.items():
        assert optimizer.adam_first_moments[name].numpy().item() == pytest.approx(0.1 * gradient, rel=1e-5)
        assert optimizer.adam_second_moments[name].numpy().item() == pytest.approx(
            0.01 * gradient**2, rel=1e-5
        )


def test_excluded_variable_is_not_updated():
    layer = Dense(np.random.default_rng(0), 1, 1)
    optimizer = MuonAdamOptimizer({"layer": layer}, max_norm=0, exclude=[layer.bias])
    optimizer.step(lambda: (tf.reduce_sum(layer.kernel + layer.bias), ()), tf.constant(0.1))
    assert layer.bias.numpy() == 0
