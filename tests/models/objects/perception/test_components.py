import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from worldmodel_rl.models.objects.perception.components import find_run_edges, find_runs, label_components


def make_component_image(labels, radius):
    """Returns an image of component indices from 1, with 0 for the background."""
    runs = find_runs(tf.constant(labels), find_run_edges(tf.constant(labels)))
    image = np.zeros(labels.shape, int)
    components = label_components(runs, labels.shape[1:], radius).numpy()
    for frame, _, row, start, length, component in zip(*np.array(runs), components, strict=True):
        image[frame, row, start : start + length] = component + 1
    return image


@pytest.mark.parametrize("radius", [1, 2])
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(arrays(np.uint8, (2, 9, 11), elements=st.sampled_from([0, 0, 0, 1, 1, 128]), fill=st.nothing()))
def test_components_match_scipy(radius, labels):
    expected = np.zeros(labels.shape, int)
    for frame, label in [(0, 1), (0, 128), (1, 1), (1, 128)]:
        mask = labels[frame] == label
        scipy_labels, _ = ndimage.label(
            ndimage.maximum_filter(mask, radius, mode="constant"), np.ones((3, 3))
        )
        expected[frame][mask] = scipy_labels[mask] + expected.max()

    actual = make_component_image(labels, radius)

    np.testing.assert_array_equal(
        actual.ravel()[:, None] == actual.ravel(), expected.ravel()[:, None] == expected.ravel()
    )


def test_serpentine_path_is_one_component():
    labels = np.zeros((1, 60, 61), np.uint8)
    labels[0, :, ::2] = labels[0, 0, 1::4] = labels[0, -1, 3::4] = 1
    np.testing.assert_array_equal(make_component_image(labels, radius=1), labels)


def test_empty_image_has_no_components():
    assert not make_component_image(np.zeros((2, 8, 8), np.uint8), radius=2).any()
