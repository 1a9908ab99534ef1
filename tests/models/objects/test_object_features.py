import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl.core import nests
from worldmodel_rl.models.objects.encoder import ObjectEncoder

PLAYER_POSITION = [10, 10]
OBJECT_POSITIONS = [[12, 10], [30, 14], [5, 45]]


@pytest.fixture(scope="module")
def encoder():
    """An encoder with a player slot and three slots of one class."""
    encoder = ObjectEncoder((50, 50, 3), Discrete(2), max_slots=4)
    encoder.perception.slot_class.assign([0, 1, 1, 1])
    return encoder


@pytest.fixture(scope="module")
def state_after_move(encoder):
    """The NumPy state after the player moves in step 1, and slot 3 disappears in step 2."""
    state = make_state(encoder, [PLAYER_POSITION] * 3)
    velocity = tf.constant([[[0.0, -4], [0, 0], [0, 0], [0, 0]]])
    moved = state.make_next_state(state.scene._replace(velocity=velocity), state.action)
    present = tf.constant([[1.0, 1, 1, 0]])
    stopped = moved.make_next_state(state.scene._replace(present=present), state.action)
    return nests.index(nests.to_numpy(stopped), 0)


def make_state(encoder, object_positions):
    position = tf.constant([[PLAYER_POSITION, *object_positions]], tf.float32)
    return encoder.initial_state(1)._replace(present=tf.ones([1, 4]), position=position)


def compute_features(encoder, object_positions):
    return encoder.features(make_state(encoder, object_positions)).numpy()


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.permutations(OBJECT_POSITIONS))
def test_features_are_invariant_to_slot_order_within_class(encoder, permuted_positions):
    expected = compute_features(encoder, OBJECT_POSITIONS)
    assert compute_features(encoder, permuted_positions) == pytest.approx(expected, abs=1e-6)


def test_features_resolve_one_pixel_displacement(encoder):
    displaced = compute_features(encoder, [[12, 11], *OBJECT_POSITIONS[1:]])
    assert np.abs(displaced - compute_features(encoder, OBJECT_POSITIONS)).max() > 0.1


def test_features_saturate_for_large_step_counts(encoder):
    state = make_state(encoder, [PLAYER_POSITION] * 3)

    def compute_features_after(step_count):
        later = state._replace(age=state.age + step_count, idle_steps=state.idle_steps + step_count)
        return encoder.features(later).numpy().tolist()

    assert compute_features_after(0) != compute_features_after(20) == compute_features_after(2000)


def test_next_state_counts_idle_steps_and_age(state_after_move):
    assert state_after_move.idle_steps.tolist() == [1, 2, 2, 0]
    assert state_after_move.age.tolist() == [2, 2, 2, 0]


def test_next_state_keeps_motion_history(state_after_move):
    assert state_after_move.last_velocity[0].tolist() == [0, -4]
    assert state_after_move.mean_velocity[0].tolist() == [0, -0.75]
    assert state_after_move.heading[0].tolist() == [0, -1]
