import math

import numpy as np
import pytest
import tensorflow as tf

from worldmodel_rl.nets import distributions


def test_softplus_and_its_gradient_are_exact_at_zero_and_at_extremes():
    inputs = tf.constant([-200.0, 0.0, 1.0, 200.0])
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = distributions.softplus(inputs)
    assert outputs.numpy() == pytest.approx([0, math.log(2), math.log(1 + math.e), 200])
    assert tape.gradient(outputs, inputs).numpy() == pytest.approx([0, 0.5, 1 / (1 + 1 / math.e), 1])


@pytest.mark.parametrize("log_prob", [distributions.logistic_log_prob, distributions.laplace_log_prob])
def test_density_integrates_to_one(log_prob):
    values = tf.range(-20, 20, 0.005)
    assert np.exp(log_prob(values, 1.0, tf.math.log(0.5))).sum() * 0.005 == pytest.approx(1, abs=2e-3)


def test_mixture_log_prob_weights_components_along_given_axis():
    logits = tf.math.log([[1.0], [3.0]])
    component_log_probs = tf.math.log([[0.2], [0.6]])
    assert np.exp(distributions.mixture_log_prob(logits, component_log_probs, axis=0)) == pytest.approx([0.5])
