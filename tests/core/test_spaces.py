import json

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl import UserError
from worldmodel_rl.core import nests, spaces
from worldmodel_rl.core.coding import ActionCoding, Coding, Flat
from worldmodel_rl.replay.buffer import ReplayBuffer

LEAVES = st.sampled_from(
    [
        Discrete(3, start=-1),
        MultiBinary([2, 2]),
        MultiBinary(3),
        MultiDiscrete([[2, 3], [3, 4]], start=[[0, 5], [-2, 1]]),
        Box(-2, 3, (2,)),
        Box(0, 9, (), np.int16),
    ]
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from(["z", "a", "a/0", "é"]), inner, min_size=1).map(
            lambda children: Dict(list(children.items()))
        )
    ),
    max_leaves=5,
)


ARM_SPACE = Dict(arm=Tuple([Discrete(2), MultiDiscrete([2, 2])]))


def assert_nests_equal(actual, expected):
    tf.nest.map_structure(np.testing.assert_array_equal, actual, expected)


def sample_batch(space):
    space.seed(0)
    return nests.stack([spaces.validate_value(space, space.sample(), "value") for _ in range(3)])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(SPACES)
def test_nested_space_round_trips_through_json(space):
    assert spaces.space_from_json(json.loads(json.dumps(spaces.space_to_json(space)))) == space


@settings(max_examples=30, deadline=None, derandomize=True)
@given(SPACES)
def test_nested_values_round_trip_through_coding(space):
    batch = sample_batch(space)
    coding = Coding(space)
    assert_nests_equal(nests.to_numpy(coding.unflatten(coding.flatten(batch))), batch)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(SPACES)
def test_nested_values_round_trip_through_replay_buffer(space):
    batch = sample_batch(space)
    replay = ReplayBuffer(None, space, space)
    replay.append(replay.make_rows(3, {"first": True, "observation": batch, "action": batch}))
    assert_nests_equal(replay.get_observations(np.arange(3)), batch)
    assert_nests_equal(replay.get_actions(np.arange(3)), batch)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(SPACES)
def test_to_action_returns_action_inside_nested_space(space):
    coding = ActionCoding(space)
    choices = coding.sample_choices(tf.constant(1, tf.uint64), tf.zeros([2, coding.num_logits]))
    actions = coding.to_action(Flat(tf.constant([[99.0], [-0.3]]) * tf.ones([coding.num_reals]), choices))
    assert all(tf.nest.map_structure(np.asarray, action) in space for action in nests.unstack(actions))


def test_log_prob_is_joint_over_discrete_columns():
    coding = Coding(Tuple([MultiBinary(2), Discrete(3)]))
    logits = tf.math.log([[0.5, 0.5, 0.1, 0.9, 0.2, 0.3, 0.5]])
    log_prob = coding.compute_log_prob(logits, tf.constant([[0, 1, 1]]))
    assert np.exp(log_prob) == pytest.approx([0.5 * 0.9 * 0.3])


def test_leaf_columns_index_one_hot_vector():
    assert Coding(Tuple([MultiBinary(2), Discrete(3)])).get_leaf_columns("/1").tolist() == [4, 5, 6]


def test_validate_space_reports_path_of_unsupported_leaf():
    with pytest.raises(UserError, match="observation/arm/1 is Text"):
        spaces.validate_space(Dict(arm=Tuple([Discrete(2), Text(3)])), "observation")


def test_validate_value_reports_path_of_invalid_leaf():
    with pytest.raises(UserError, match=r"action/arm/1 is \[0, 2\], which is outside"):
        spaces.validate_value(ARM_SPACE, {"arm": (1, [0, 2])}, "action")


def test_validate_value_reports_mismatched_keys():
    with pytest.raises(UserError, match=r"keys \['arm'\], got \['leg'\]"):
        spaces.validate_value(ARM_SPACE, {"leg": 1}, "action")
