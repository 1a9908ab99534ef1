import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.envs.batched.preprocessing import FramePreprocessor


@pytest.mark.parametrize(
    ("space", "settings", "expected_shape"),
    [
        (Box(0, 255, (20, 30), np.uint8), {}, (20, 30, 1)),
        (Box(0, 255, (3, 20, 30), np.uint8), {"resize_height_factor": 2}, (10, 30, 3)),
        (Box(-1, 1, (480, 640, 3)), {"grayscale": True}, (160, 213, 1)),
        (Box(0, 1, (10, 10, 6), bool), {}, (10, 10, 3)),
    ],
)
def test_image_space_maps_to_full_uint8_range(space, settings, expected_shape):
    preprocessor = FramePreprocessor(space, HParams().replace(settings))
    frames = preprocessor(tf.constant(np.stack([space.low, space.high]))).numpy()
    assert preprocessor.space.shape == frames.shape[1:] == expected_shape
    assert (frames[0].max(), frames[1].min()) == (0, 255)


def test_grayscale_downsampling_averages_luma():
    images = np.zeros([1, 16, 16, 3], np.uint8)
    images[0, 0, 0] = (0, 200, 0)
    hparams = HParams(grayscale=True, resize_height_factor=2, resize_width_factor=2)
    frames = FramePreprocessor(Box(0, 255, (16, 16, 3), np.uint8), hparams)(tf.constant(images)).numpy()
    assert frames[0, 0, 0, 0] == frames.sum() == round(200 * 0.587 / 4)


@pytest.mark.parametrize("shape", [(4, 8, 10, 3), (4, 3, 8, 10)])
def test_stacked_images_are_tiled(shape):
    images = np.broadcast_to(np.uint8([10, 20, 30, 40]).reshape(4, 1, 1, 1), (1, *shape))
    frames = FramePreprocessor(Box(0, 255, shape, np.uint8), HParams())(tf.constant(images)).numpy()
    np.testing.assert_array_equal(frames[0], np.kron([[[10], [20]], [[30], [40]]], np.ones([8, 10, 3])))
