"""A custom network's variables are trained and saved, wherever the network holds them."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from toy_envs import Corridor
from worldmodel_rl.models.vector_model import VectorModel
from worldmodel_rl.nets.optimizer import MuonAdamOptimizer
from worldmodel_rl.nets.variables import get_named_variables
from worldmodel_rl.runs.builders import make_encoder, make_model, make_policy
from worldmodel_rl.runs.resolve import resolve_new_run
from worldmodel_rl.runs.weights import load_weights, save_weights


def make_kernel(feature_spec):
    return tf.Variable(tf.random.normal([feature_spec.shape[0], 4]))


class PrivateKernel(tf.Module):
    def __init__(self, feature_spec):
        self._kernel = make_kernel(feature_spec)
        self._owner = self

    def __call__(self, features):
        return features @ self._kernel


class KerasSublayer(tf.Module):
    def __init__(self):
        self._dense = keras.layers.Dense(4, use_bias=False)

    def __call__(self, features):
        return self._dense(features)


class KernelInPlainObject(tf.Module):
    def __init__(self, feature_spec):
        self.weights = types.SimpleNamespace(kernel=make_kernel(feature_spec))

    def __call__(self, features):
        return features @ self.weights.kernel


class RawKernelInKerasLayer(keras.Layer):
    def __init__(self, feature_spec):
        super().__init__()
        self._kernel = make_kernel(feature_spec)

    def call(self, features):
        return features @ self._kernel


class FrozenKerasSublayer(KerasSublayer):
    def __init__(self, feature_spec):
        super().__init__()
        self._dense.build((None, *feature_spec.shape))
        self._dense.trainable = False


class ModelWithKerasSublayer(VectorModel):
    def __init__(self, rng, encoder, settings):
        super().__init__(rng, encoder, settings)
        self._reward_layer = keras.layers.Dense(1)

    def predict(self, state, action, seed):
        reward = self._reward_layer(self.encoder.features(state))[:, 0]
        return super().predict(state, action, seed)._replace(reward=reward)


TRAINABLE_NETWORKS = [PrivateKernel, KerasSublayer, KernelInPlainObject, RawKernelInKerasLayer]


def make_custom_policy(network):
    run_spec, _ = resolve_new_run("rlmf_tiny", {"network": network}, Corridor)
    return make_policy(run_spec, make_encoder(run_spec))


def run_torso(policy):
    return policy.torsos[0](tf.ones([1, *policy.task.feature_spec.shape]))


@pytest.mark.parametrize("network", [*TRAINABLE_NETWORKS, FrozenKerasSublayer])
def test_loaded_network_has_saved_outputs(tmp_path, network):
    saved = make_custom_policy(network)
    loaded = make_custom_policy(network)
    assert not np.allclose(run_torso(loaded), run_torso(saved))
    save_weights(tmp_path / "weights.npz", {"policy": saved})
    load_weights(tmp_path / "weights.npz", {"policy": loaded})
    np.testing.assert_array_equal(run_torso(loaded), run_torso(saved))


@pytest.mark.parametrize("network", [*TRAINABLE_NETWORKS, FrozenKerasSublayer])
def test_kernel_is_trainable_unless_frozen(network):
    policy = make_custom_policy(network)
    with tf.GradientTape() as tape:
        output = run_torso(policy)
    gradients = tape.gradient(output, policy.trainable_variables)
    assert sum(gradient is not None for gradient in gradients) == (network in TRAINABLE_NETWORKS)


def test_loaded_model_has_saved_keras_sublayer(tmp_path):
    run_spec, _ = resolve_new_run("rlmb_tiny", {"world_model": ModelWithKerasSublayer}, Corridor)
    saved, loaded = (make_model(run_spec, make_encoder(run_spec)) for _ in range(2))
    save_weights(tmp_path / "weights.npz", {"model": saved})
    load_weights(tmp_path / "weights.npz", {"model": loaded})
    np.testing.assert_array_equal(loaded._reward_layer.kernel.numpy(), saved._reward_layer.kernel.numpy())


def test_private_reference_to_public_variable_adds_no_name():
    module = tf.Module()
    module.kernel = module._alias = tf.Variable(0.0)
    assert list(get_named_variables(module)) == ["kernel"]


def test_format_1_file_without_private_variable_loads_with_warning(tmp_path, caplog):
    """Format 1 stored the optimizer state of `_offset`, which sorts before `scale`, but not its value."""
    model = tf.Module()
    model._offset = tf.Variable(7.0)
    model.scale = tf.Variable(0.0)
    optimizer = MuonAdamOptimizer({"model": model}, max_norm=0)
    arrays = {f"optimizer/moments/{index}": np.float32(index) for index in range(6)}
    np.savez(tmp_path / "weights.npz", **arrays, **{"model/scale": np.float32(3)})
    load_weights(tmp_path / "weights.npz", {"model": model, "optimizer": optimizer})
    assert (model._offset.numpy(), model.scale.numpy()) == (7, 3)
    assert optimizer.adam_first_moments["model/scale"].numpy() == 4
    assert "model/_offset" in caplog.text
