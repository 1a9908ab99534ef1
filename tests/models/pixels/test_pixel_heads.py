import numpy as np
import pytest
import tensorflow as tf

from worldmodel_rl.models.pixels.heads import L2PixelHead, SoftmaxPixelHead

FEATURE_MAP_SHAPE = [1, 1, 2, 4]


@pytest.fixture
def softmax_head():
    """A head with the levels 0, 90 and 200, whose logit for 200 is 10 above the others."""
    head = SoftmaxPixelHead(np.random.default_rng(0), 4, 1, cutoff=0.03)
    head.fit(np.isin(np.arange(256), [0, 90, 200])[None])
    head.output.bias.assign(np.float32(np.arange(256) == 200)[None] * 10)
    return head


def test_softmax_head_predicts_most_likely_level(softmax_head):
    assert softmax_head.predict_frame(tf.zeros(FEATURE_MAP_SHAPE)).numpy().ravel().tolist() == [200, 200]


def test_softmax_loss_is_zero_below_cutoff(softmax_head):
    # The cross-entropy is below the cutoff for the first pixel, and 10 nats for the second.
    target = tf.constant([[[[200], [90]]]], tf.uint8)
    loss = softmax_head.compute_loss(tf.zeros(FEATURE_MAP_SHAPE), target)
    assert float(loss[0]) == pytest.approx(10 - 0.03, abs=1e-3)


def test_l2_loss_is_zero_below_cutoff():
    head = L2PixelHead(np.random.default_rng(0), 4, 1, cutoff=10)
    head.uncertainty_output.bias.assign([[-50.0]])
    # The prediction is 64, so the errors are 3 and 16.
    target = tf.constant([[[[67], [80]]]], tf.uint8)
    loss = head.compute_loss(tf.zeros(FEATURE_MAP_SHAPE), target)
    assert float(loss[0]) == pytest.approx((16**2 - 10) / 32**2)
