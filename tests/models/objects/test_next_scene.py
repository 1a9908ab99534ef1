"""Tests `NextSceneDistribution` on hand-written network outputs."""

import numpy as np
import pytest
import tensorflow as tf

from worldmodel_rl.core import nests, random
from worldmodel_rl.models.objects.features import ObjectFeatureExtractor, transpose_state
from worldmodel_rl.models.objects.next_scene import NextSceneDistribution, get_slot_output_size
from worldmodel_rl.models.objects.perception.object_perception import ObjectPerception
from worldmodel_rl.models.objects.state import ObjectState

# The slots are the player, one object and one unused slot. The modes are one motion mode and the two jumps.
POSITION = np.float32([[10, 10], [20, 30], [5, 5]])
VELOCITY = np.float32([[1, 0], [0, -2], [0, 0]])
CONSTANT_VELOCITY_MODE = 0
JUMP_TO_PLAYER_MODE = 2
# Indices into a slot's outputs.
PRESENT_LOGIT = 0
FIRST_MODE_LOGIT = 1
FIRST_SHIFT = 7
PATCH_CENTER_LOGIT = -5
CERTAIN = 40.0
# The initial scale of 0.5 pixels, plus the soft lower bound on the scale.
MOTION_SCALE = 0.5 + np.exp(-1.2)
SEED = random.sample_seed(np.random.default_rng(0))


@pytest.fixture(scope="module")
def extractor():
    """A 40 by 40 frame, with 2 by 2 terrain cells and a length scale of 1 pixel."""
    perception = ObjectPerception((40, 40, 1), num_slots=3)
    perception.slot_class.assign([0, 1, -1])
    perception.tracker.max_speed.assign(tf.fill([3, 2], 3.0))
    return ObjectFeatureExtractor(perception)


def make_state(extractor, position=POSITION, batch_size=1):
    """Returns a batch-first state in which the two used slots are present."""
    scene = extractor.perception.make_empty_scene(batch_size)
    scene = scene._replace(
        present=scene.present + np.float32([1, 1, 0]),
        position=scene.position + position,
        velocity=scene.velocity + VELOCITY,
    )
    return ObjectState.from_scene(scene, tf.zeros([batch_size, 1]))


def make_outputs(mode=CONSTANT_VELOCITY_MODE, batch_size=1):
    """Returns slot outputs [n, K, N] with which every slot is present and takes `mode`."""
    outputs = np.zeros([get_slot_output_size(1), 3, batch_size], np.float32)
    outputs[PRESENT_LOGIT] = CERTAIN
    outputs[FIRST_MODE_LOGIT + mode] = CERTAIN
    return outputs


def make_distribution(extractor, outputs, state=None, cell_logit=0.0):
    batch_size = outputs.shape[-1]
    if state is None:
        state = make_state(extractor, batch_size=batch_size)
    cell_logits = tf.fill([batch_size, 400], cell_logit)
    return NextSceneDistribution(extractor, transpose_state(state), tf.constant(outputs), cell_logits)


def sample_scene(distribution):
    return nests.to_numpy(distribution.sample(SEED))


def compute_log_likelihood(extractor, position):
    next_state = transpose_state(make_state(extractor, position))
    return make_distribution(extractor, make_outputs()).compute_log_likelihood(next_state).numpy().item()


def test_constant_velocity_mode_ignores_shift_and_adds_no_noise(extractor):
    outputs = make_outputs()
    outputs[FIRST_SHIFT : FIRST_SHIFT + 2] = 3.0
    scene = sample_scene(make_distribution(extractor, outputs))
    np.testing.assert_array_equal(scene.position[0], POSITION + VELOCITY)
    np.testing.assert_array_equal(scene.velocity[0], VELOCITY)


def test_sample_never_fills_unused_slot(extractor):
    assert sample_scene(make_distribution(extractor, make_outputs())).present.tolist() == [[1, 1, 0]]


def test_disappearing_object_keeps_position_and_has_zero_velocity(extractor):
    outputs = make_outputs()
    outputs[PRESENT_LOGIT, 1] = -CERTAIN
    scene = sample_scene(make_distribution(extractor, outputs))
    assert scene.present[0, 1] == 0
    assert scene.position[0, 1].tolist() == [20, 30]
    assert scene.velocity[0, 1].tolist() == [0, 0]


def test_sample_clips_position_to_frame(extractor):
    state = make_state(extractor, np.float32([[39, 10], [20, 1], [5, 5]]))
    scene = sample_scene(make_distribution(extractor, make_outputs(), state))
    assert scene.position[0, :2].tolist() == [[39, 10], [20, 0]]


def test_jump_mode_samples_noisy_positions_around_player(extractor):
    scene = sample_scene(make_distribution(extractor, make_outputs(JUMP_TO_PLAYER_MODE, batch_size=256)))
    assert np.median(scene.position[:, 1], axis=0) == pytest.approx([10, 10], abs=1)
    assert scene.position[:, 1].std(axis=0).min() > 2


def test_jump_beyond_max_speed_has_zero_velocity(extractor):
    scene = sample_scene(make_distribution(extractor, make_outputs(JUMP_TO_PLAYER_MODE, batch_size=16)))
    assert scene.present[:, 1].all()
    assert not scene.velocity[:, 1].any()


@pytest.mark.parametrize(("cell_logit", "expected"), [(0.0, 0), (15.0, 1)])
def test_terrain_flips_only_with_large_cell_logit(extractor, cell_logit, expected):
    scene = sample_scene(make_distribution(extractor, make_outputs(), cell_logit=cell_logit))
    assert (scene.terrain == expected).all()


def test_patch_logit_flips_cell_at_next_position(extractor):
    outputs = make_outputs()
    outputs[PATCH_CENTER_LOGIT, 1] = CERTAIN
    scene = sample_scene(make_distribution(extractor, outputs))
    assert np.argwhere(scene.terrain[0]).tolist() == [[10, 14]]  # The cell of pixel (20, 28).


def test_log_likelihood_at_mean_is_weighted_laplace_density(extractor):
    # Two axes each for the player (weight 2) and the object, and 400 unchanged cells (weight 0.25).
    expected = -6 * np.log(2 * MOTION_SCALE) - 0.25 * 400 * np.log1p(np.exp(-10))
    assert compute_log_likelihood(extractor, POSITION + VELOCITY) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("slot", "weight"), [(0, 2), (1, 1), (2, 0)], ids=["player", "object", "unused"])
def test_log_likelihood_weights_position_error_by_slot(extractor, slot, weight):
    position = POSITION + VELOCITY
    baseline = compute_log_likelihood(extractor, position)
    position[slot, 0] += 1
    decrease = baseline - compute_log_likelihood(extractor, position)
    assert decrease == pytest.approx(weight / MOTION_SCALE, abs=1e-3)


@pytest.mark.parametrize("disagreement", [0, 4])
def test_position_deviation_adds_member_disagreement_to_scale(extractor, disagreement):
    position = np.stack([POSITION, POSITION])
    position[1, 1, 0] += disagreement
    state = make_state(extractor, position, batch_size=2)
    distribution = make_distribution(extractor, make_outputs(batch_size=2), state)
    expected = 4 * MOTION_SCALE + disagreement / 2  # Two present objects with two axes each.
    assert distribution.compute_position_deviation(members=2).numpy() == pytest.approx([expected], abs=1e-3)
