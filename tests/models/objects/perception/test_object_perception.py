import functools

import numpy as np
import pytest
import synthetic_clips as games
import tensorflow as tf
from synthetic_clips import compute_hit_rates, fit_perception, make_clips, track_clips

from worldmodel_rl.models.objects.perception.object_perception import ObjectPerception
from worldmodel_rl.models.objects.perception.palette import estimate_noise_std
from worldmodel_rl.models.objects.perception.scene import Scene
from worldmodel_rl.models.objects.perception.tracker import INFEASIBLE_COST, solve_greedy_assignment

FRAME_SHAPE = (games.FRAME_SIZE, games.FRAME_SIZE, 3)
NUM_SLOTS = 10


@functools.cache
def get_cached_perception(frame_shape):
    """Returns one instance per `frame_shape` and its initial values. Compiling is slower than fitting."""
    perception = ObjectPerception(frame_shape, NUM_SLOTS)
    return perception, [variable.numpy() for variable in perception.variables]


def assign_variables(perception, values):
    for variable, value in zip(perception.variables, values, strict=True):
        variable.assign(value)


def get_unfitted_perception(frame_shape=FRAME_SHAPE):
    perception, initial_values = get_cached_perception(frame_shape)
    assign_variables(perception, initial_values)
    return perception


def get_fitted_perception(make_clip, **options):
    clips = make_clips(make_clip, 16, seed=0, **options)
    return fit_perception(get_unfitted_perception(clips[0].frames.shape[1:]), clips)


def make_test_clips(make_clip, **options):
    return make_clips(make_clip, 8, seed=1, **options)


def get_scene(scenes, step):
    return Scene(*(tf.constant(field[step]) for field in scenes))


@pytest.mark.parametrize(
    ("make_clip", "options", "tolerance", "min_hit_rate"),
    [
        (games.make_camera_clip, {"noise": 10}, 1.5, 0.95),
        (games.make_camera_clip, {"noise": 0}, 1.5, 0.93),
        (games.make_camera_clip, {"noise": 10, "grayscale": True}, 1.5, 0.85),
        (games.make_scrolling_clip, {}, 0.01, 0.99),
        (games.make_traffic_clip, {}, 1.0, 0.99),
        (games.make_recolored_clip, {}, 1.0, 0.98),
        (games.make_grid_clip, {}, 0.01, 0.98),
    ],
)
def test_each_object_keeps_one_slot_in_unseen_episodes(make_clip, options, tolerance, min_hit_rate):
    clips = make_test_clips(make_clip, **options)
    scenes = track_clips(get_fitted_perception(make_clip, **options), clips)

    hit_rates = compute_hit_rates(scenes, clips, tolerance).mean(axis=0)
    assert hit_rates[0].argmax() == 0
    assert hit_rates.max(axis=1).min() >= min_hit_rate
    assert scenes.present.sum(axis=2).mean() == pytest.approx(len(hit_rates), abs=0.2)


def test_objects_of_one_color_share_one_class():
    perception = get_fitted_perception(games.make_traffic_clip)
    assert perception.slot_class.numpy().tolist() == [0, 1, 1, 1, 1, 1, 1, -1, -1, -1]


def test_tracked_sizes_and_velocities_are_exact():
    clips = make_test_clips(games.make_traffic_clip)
    scenes = track_clips(get_fitted_perception(games.make_traffic_clip), clips)

    np.testing.assert_allclose(scenes.size[5, 0, :7], [[5, 5]] + [[3, 3]] * 6, atol=1e-4)
    expected_velocity = np.diff(clips[0].true_positions[:20], axis=0)
    np.testing.assert_allclose(scenes.velocity[1:20, 0, :7], expected_velocity, atol=1e-4)
    assert not scenes.velocity[0].any()


def test_unseen_color_is_classified_by_shape():
    clips = make_test_clips(games.make_recolored_clip, color=(200, 60, 230))
    scenes = track_clips(get_fitted_perception(games.make_recolored_clip), clips)
    assert compute_hit_rates(scenes, clips, 1.0)[:, 1, 1].mean() > 0.95


def test_disappeared_object_is_absent_and_keeps_position():
    clips = make_test_clips(games.make_traffic_clip)
    clips[0].frames[10:, :10] = games.NAVY
    scenes = track_clips(get_fitted_perception(games.make_traffic_clip), clips)

    assert scenes.present[8:13, 0, 1].tolist() == [1, 1, 0, 0, 0]
    np.testing.assert_allclose(scenes.position[12, 0, 1], clips[0].true_positions[9, 1])


def test_flickering_object_stays_present():
    clips = make_clips(games.make_recolored_clip, 16, seed=0, color=games.RED)
    for clip in clips:
        clip.frames[2::3][(clip.frames[2::3] == games.RED).all(axis=-1)] = games.NAVY
    scenes = track_clips(fit_perception(get_unfitted_perception(), clips), clips[:8])

    assert scenes.present[:, :, 1].mean() > 0.98
    assert scenes.missed_frames[2::3, :, 1].mean() > 0.95


def test_terrain_marks_exactly_the_removed_pellets():
    perception = get_fitted_perception(games.make_pellet_clip)
    clips = make_test_clips(games.make_pellet_clip)
    terrain = track_clips(perception, clips).terrain

    assert perception.cell_size == (4, 4)
    assert np.diff(terrain, axis=0).min() == 0
    final_colors = np.stack([clip.frames[-1, 1::8, 1::8] for clip in clips])
    assert terrain[-1, :, ::2, ::2][(final_colors == games.NAVY).all(axis=-1)].all()
    assert not terrain[-1, :, ::2, ::2][(final_colors == games.GREEN).all(axis=-1)].any()
    assert not terrain[:, :, 1::2].any()


# The camera's noise, with a standard deviation of 10, alone causes a mean absolute error of 8.
@pytest.mark.parametrize(
    ("make_clip", "max_error"), [(games.make_pellet_clip, 0.1), (games.make_camera_clip, 9.0)]
)
def test_rendered_scene_matches_frame(make_clip, max_error):
    perception = get_fitted_perception(make_clip)
    clips = make_test_clips(make_clip)
    rendered = perception.render_scene(get_scene(track_clips(perception, clips), 30)).numpy()
    assert np.abs(rendered.astype(int) - [clip.frames[30] for clip in clips]).mean() < max_error


def test_renderer_clips_sprites_to_frame():
    perception = get_fitted_perception(games.make_recolored_clip)
    scene = perception.make_empty_scene(4)
    positions = tf.constant([[0.0, 0.0], [-500.0, 30.0], [1e12, 1e12], [np.nan, 5.0]])
    scene = scene._replace(
        present=scene.present + tf.one_hot(0, NUM_SLOTS),
        position=0 * scene.position + positions[:, None],
        size=-scene.size,
    )
    is_player_pixel = (perception.render_scene(scene).numpy() == games.YELLOW).all(axis=-1)
    assert is_player_pixel.sum(axis=(1, 2)).tolist() == [9, 0, 0, 0]


def test_refit_keeps_slot_order_without_retracing():
    perception = get_fitted_perception(games.make_traffic_clip)
    perception.tracker.reorder_slots(np.array([0, 9, 8, 7, 6, 5, 4, 3, 2, 1]))
    perception.slot_class.assign([0, -1, -1, -1, 4, 4, 4, 4, 4, 4])

    @tf.function(autograph=False)
    def track_first_frames(frames):
        return perception.track_objects(perception.make_empty_scene(8), perception.detect_objects(frames))

    frames = tf.constant(np.stack([clip.frames[0] for clip in make_test_clips(games.make_traffic_clip)]))
    expected = track_first_frames(frames)

    fit_perception(perception, make_clips(games.make_traffic_clip, 16, seed=2))

    assert perception.slot_class.numpy().tolist() == [0, -1, -1, -1, 4, 4, 4, 4, 4, 4]
    np.testing.assert_array_equal(track_first_frames(frames).position[:, 4:], expected.position[:, 4:])
    assert track_first_frames.experimental_get_tracing_count() == 1


def test_variables_of_one_fit_reproduce_another_fit():
    clips = make_test_clips(games.make_pellet_clip)
    values = [variable.numpy() for variable in get_fitted_perception(games.make_pellet_clip).variables]
    perception = get_fitted_perception(games.make_pellet_clip)
    expected = track_clips(perception, clips)
    restored = ObjectPerception(FRAME_SHAPE, NUM_SLOTS)
    assign_variables(restored, values)

    np.testing.assert_equal(track_clips(restored, clips), expected)
    scene = get_scene(expected, 30)
    np.testing.assert_array_equal(restored.render_scene(scene), perception.render_scene(scene))


def test_tracking_compiles_under_xla():
    perception = get_fitted_perception(games.make_recolored_clip)
    clips = make_test_clips(games.make_recolored_clip)
    frames = np.stack([clip.frames for clip in clips], axis=1)
    detections = tf.nest.map_structure(
        lambda *steps: tf.stack(steps), *map(perception.detect_objects, frames)
    )
    track_sequence = tf.function(
        lambda detections: tf.scan(perception.track_objects, detections, perception.make_empty_scene(8)),
        jit_compile=True,
        autograph=False,
    )
    expected = track_clips(perception, clips).position
    np.testing.assert_allclose(track_sequence(detections).position, expected, atol=1e-4)


def test_saved_model_supports_dynamic_batch_size(tmp_path):
    perception = get_fitted_perception(games.make_recolored_clip)
    frames = make_clips(games.make_recolored_clip, 1, seed=1)[0].frames[:8]

    def reconstruct_frames(frames):
        scene = perception.make_empty_scene(tf.shape(frames)[0])
        return perception.render_scene(perception.track_objects(scene, perception.detect_objects(frames)))

    module = tf.Module()
    module.weights = list(perception.variables)
    module.reconstruct_frames = tf.function(
        reconstruct_frames, autograph=False, input_signature=[tf.TensorSpec([None, *FRAME_SHAPE], tf.uint8)]
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(loaded.reconstruct_frames(frames), module.reconstruct_frames(frames))


def test_unfitted_perception_detects_nothing():
    scenes = track_clips(get_unfitted_perception(), make_test_clips(games.make_recolored_clip, steps=2))
    assert not scenes.present.any()
    assert not scenes.terrain.any()


def test_static_frames_are_entirely_background():
    perception = get_unfitted_perception((10, 10, 3))
    frame = games.make_texture()[:10, :10].astype(np.uint8)
    perception.fit([np.stack([frame] * 2)] * 15, [np.zeros((1, 2), np.float32)] * 15)
    assert (perception.slot_class.numpy() == -1).all()
    np.testing.assert_array_equal(perception.render_scene(perception.make_empty_scene(1))[0], frame)


def test_fit_on_thirty_frames_tracks_moving_objects():
    clips = make_clips(games.make_recolored_clip, 1, seed=3, steps=30)
    scenes = track_clips(fit_perception(get_unfitted_perception(), clips), clips * 8)
    assert compute_hit_rates(scenes, clips * 8, 1.0).max(axis=2).min() > 0.9


@pytest.mark.parametrize(
    ("frames", "actions", "message"),
    [
        (np.zeros((5, *FRAME_SHAPE), np.float32), np.zeros((4, 2)), "uint8"),
        (np.zeros((5, 8, 8, 3), np.uint8), np.zeros((4, 2)), "64, 64, 3"),
        (np.zeros((5, *FRAME_SHAPE), np.uint8), np.zeros((5, 2)), "actions must have shape"),
    ],
)
def test_fit_rejects_invalid_clips(frames, actions, message):
    with pytest.raises(ValueError, match=message):
        get_unfitted_perception().fit([frames], [actions])


@pytest.mark.parametrize("noise_std", [0, 4, 10])
def test_noise_estimate_matches_true_std(noise_std):
    frames = make_clips(games.make_camera_clip, 1, seed=0, noise=noise_std)[0].frames
    assert estimate_noise_std(frames[:-1], frames[1:]) == pytest.approx(noise_std, abs=1.2)


def test_greedy_assignment_selects_lowest_costs_first():
    cost = tf.constant(
        [[[2.0, 3.0, INFEASIBLE_COST], [1.0, 1.5, INFEASIBLE_COST], [4.0, 5.0, INFEASIBLE_COST]]]
    )
    assert solve_greedy_assignment(cost).numpy()[0].tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
