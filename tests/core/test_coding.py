import json

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl import UserError
from worldmodel_rl.core import spaces
from worldmodel_rl.core.coding import ActionCoding, Coding, Flat

BOXES = [
    Box(-2, 2, (1,)),
    Box(0.1, 0.3, (2, 2), np.float64),
    Box(0, np.inf, (1,)),
    Box(-np.inf, -5, (1,)),
    Box(-np.inf, np.inf, ()),
    Box(np.float32([0, -np.inf, 7]), np.float32([1e-3, np.inf, 7])),
    Box(-3, 9, (2,), np.int64),
    Box(0, 255, (2,), np.uint8),
]
SPACES = [*BOXES, Discrete(3), Discrete(4, start=-7)]


def decode_action(space, raw_value):
    coding = ActionCoding(space)
    return coding.to_action(
        Flat(tf.fill([1, coding.num_reals], float(raw_value)), tf.zeros([1, 0], tf.int32))
    ).numpy()[0]


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.sampled_from(BOXES), st.floats(allow_nan=False, width=32))
def test_to_action_returns_finite_action_inside_box(space, raw_value):
    action = np.asarray(decode_action(space, raw_value))
    assert action in space
    assert np.isfinite(action).all()


def test_to_action_maps_bounded_range_linearly():
    assert [decode_action(Box(10, 20, ()), raw_value) for raw_value in (-1, 0, 0.5)] == [10, 15, 17.5]


def test_to_action_maps_unbounded_range_with_sinh():
    assert [decode_action(Box(5, np.inf, ()), raw_value) for raw_value in (-1, 0, 5)] == pytest.approx(
        [5, 6, 6 + np.sinh(5)]
    )


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_unflatten_inverts_flatten(space):
    space.seed(0)
    values = np.stack([space.sample() for _ in range(5)])
    coding = Coding(space)
    np.testing.assert_array_equal(coding.unflatten(coding.flatten(values)), values, strict=True)


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_leaf_space_round_trips_through_strict_json(space):
    assert (
        spaces.space_from_json(json.loads(json.dumps(spaces.space_to_json(space), allow_nan=False))) == space
    )


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((210, 160, 3), True),
        ((3, 64, 48), True),
        ((32, 32), True),
        ((10, 10, 7), True),
        ((128,), False),
        ((4, 4), False),
    ],
)
def test_is_image_classifies_by_shape(shape, expected):
    assert spaces.is_image(Box(0, 255, shape, np.uint8)) == expected


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Box(0, 1, (2,)), [0.5], "shape"),
        (Box(0, 1, (1,)), [np.nan], "not finite"),
        (Discrete(2), 2, "outside"),
        (Discrete(2), 0.5, "outside"),
        (Discrete(2), None, "must be numeric"),
    ],
)
def test_validate_value_rejects_invalid_value(space, value, message):
    with pytest.raises(UserError, match=message):
        spaces.validate_value(space, value, "observation")
