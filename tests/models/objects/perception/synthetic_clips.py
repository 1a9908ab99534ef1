"""Synthetic game clips with ground-truth object positions."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import ndimage

from worldmodel_rl.models.objects.perception.object_perception import ObjectPerception
from worldmodel_rl.models.objects.perception.scene import Scene

FRAME_SIZE = 64
MOVES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
YELLOW = (250, 240, 60)
RED = (240, 40, 40)
CYAN = (60, 230, 250)
GREEN = (40, 220, 60)
NAVY = (10, 10, 70)


class Clip(NamedTuple):
    frames: np.ndarray
    actions: np.ndarray
    true_positions: np.ndarray  # [T, objects, 2], the player first.


def sample_random_walk(rng, steps, low, high, speed, start=None):
    """Returns random one-hot actions, each repeated three times, and the resulting positions."""
    actions = rng.integers(len(MOVES), size=steps).repeat(3)[: steps - 1]
    path = [rng.integers(low, high, 2) if start is None else np.array(start)]
    for action in actions:
        path.append(np.clip(path[-1] + speed * MOVES[action], low, high))
    return np.eye(len(MOVES), dtype=np.float32)[actions], np.array(path)


def sample_bouncing_path(rng, steps, low, high, velocity):
    span = np.subtract(high, low)
    distance = rng.integers(0, 2 * span, 2) + np.arange(steps)[:, None] * velocity
    return low + np.abs(distance % (2 * span) - span)


def render_boxes(frames, path, color, radius):
    for frame, (y, x) in zip(frames, path, strict=True):
        frame[y - radius : y + radius + 1, x - radius : x + radius + 1] = color


def make_plain_frames(steps, frame_size=FRAME_SIZE):
    return np.full((steps, frame_size, frame_size, 3), NAVY, np.uint8)


def make_texture(width=FRAME_SIZE):
    field = ndimage.gaussian_filter(
        np.random.default_rng(7).normal(size=(FRAME_SIZE, width, 3)), (2, 2, 0), mode="wrap"
    )
    return np.clip(70 + 18 * field / field.std(), 0, 255)


def make_camera_clip(rng, steps=40, noise=10, grayscale=False):
    """Soft blobs on a noisy texture: a player, a ball, and a goal that moves between episodes."""
    actions, player = sample_random_walk(rng, steps, 5, 58, 2)
    true_positions = np.stack(
        [player, sample_bouncing_path(rng, steps, 5, 58, (2, 1)), [rng.integers(6, 58, 2)] * steps], axis=1
    )
    frames = np.stack([make_texture()] * steps)
    appearances = (
        [(255, 3.5), (190, 2.5), (150, 5.0)] if grayscale else [(YELLOW, 3.5), (RED, 3.0), (CYAN, 3.5)]
    )
    for index, (color, radius) in reversed(list(enumerate(appearances))):
        distance = np.linalg.norm(
            np.indices((FRAME_SIZE, FRAME_SIZE)) - true_positions[:, index, :, None, None], axis=1
        )
        frames += (np.array(color) - frames) / (1 + np.exp(2 * (distance[..., None] - radius)))
    frames = frames.mean(axis=-1, keepdims=True) if grayscale else frames
    return Clip(np.clip(rng.normal(frames, noise), 0, 255).astype(np.uint8), actions, true_positions)


def make_scrolling_clip(rng, steps=40):
    """A player on a horizontally scrolling texture."""
    actions, player = sample_random_walk(rng, steps, 5, 58, 2)
    offsets = rng.integers(4 * FRAME_SIZE) + 2 * np.arange(steps)
    background = make_texture(4 * FRAME_SIZE).astype(np.uint8)
    frames = np.stack([np.roll(background, offset, axis=1)[:, :FRAME_SIZE] for offset in offsets])
    render_boxes(frames, player, YELLOW, 2)
    return Clip(frames, actions, player[:, None])


def make_traffic_clip(rng, steps=40):
    """Six cars of one color, each in its lane, and a player that is initially idle at a fixed position."""
    actions, player = sample_random_walk(rng, steps, 3, 60, 2, start=(60, 30))
    idle_steps = 2 * steps // 3
    actions = np.concatenate([np.eye(len(MOVES), dtype=np.float32)[[0] * idle_steps], actions[:-idle_steps]])
    player = np.concatenate([[player[0]] * idle_steps, player[:-idle_steps]])
    cars = [
        sample_bouncing_path(rng, steps, 3, 60, (0, 1 + lane % 3)) * (0, 1) + (5 + 8 * lane, 0)
        for lane in range(6)
    ]
    frames = make_plain_frames(steps)
    for car in cars:
        render_boxes(frames, car, RED, 1)
    render_boxes(frames, player, YELLOW, 2)
    return Clip(frames, actions, np.stack([player, *cars], axis=1))


def make_recolored_clip(rng, steps=40, color=None):
    """A ball whose color varies between episodes."""
    actions, player = sample_random_walk(rng, steps, 5, 58, 2)
    ball = sample_bouncing_path(rng, steps, 5, 58, (2, 1))
    frames = make_plain_frames(steps)
    render_boxes(frames, ball, color or (RED, GREEN)[rng.integers(2)], 1)
    render_boxes(frames, player, YELLOW, 2)
    return Clip(frames, actions, np.stack([player, ball], axis=1))


def make_pellet_clip(rng, steps=60):
    """A player that eats the pellets it covers, and a ball that passes over them."""
    actions, player = sample_random_walk(rng, steps, 5, 58, 2)
    ball = sample_bouncing_path(rng, steps, 5, 58, (2, 1))
    frames = make_plain_frames(steps)
    frames[:, 1::8, 1::8] = GREEN
    for step, (y, x) in enumerate(player):
        frames[step:, y - 2 : y + 3, x - 2 : x + 3] = NAVY
    render_boxes(frames, ball, RED, 2)
    render_boxes(frames, player, YELLOW, 2)
    return Clip(frames, actions, np.stack([player, ball], axis=1))


def make_grid_clip(rng, steps=20):
    """One-pixel objects on 10 by 10 pixels: a player, a ball and a goal."""
    actions, player = sample_random_walk(rng, steps, 0, 9, 1)
    true_positions = np.stack(
        [player, sample_bouncing_path(rng, steps, 0, 9, (1, 1)), [rng.integers(0, 10, 2)] * steps], axis=1
    )
    frames = make_plain_frames(steps, frame_size=10)
    for index, color in [(2, CYAN), (1, RED), (0, YELLOW)]:
        render_boxes(frames, true_positions[:, index], color, 0)
    return Clip(frames, actions, true_positions)


def make_clips(make_clip, count, seed, **options):
    rng = np.random.default_rng(seed)
    return [make_clip(rng, **options) for _ in range(count)]


def fit_perception(perception: ObjectPerception, clips: list[Clip]) -> ObjectPerception:
    perception.fit([clip.frames for clip in clips], [clip.actions for clip in clips])
    return perception


def track_clips(perception: ObjectPerception, clips: list[Clip]) -> Scene:
    """Returns NumPy scenes [T, len(clips)]. All `clips` must have the same length."""
    scene = perception.make_empty_scene(len(clips))
    scenes = []
    for frames in np.stack([clip.frames for clip in clips], axis=1):
        scene = perception.track_objects(scene, perception.detect_objects(tf.constant(frames)))
        scenes.append(scene)
    return Scene(*(np.stack(field) for field in zip(*scenes, strict=True)))


def compute_hit_rates(scenes: Scene, clips: list[Clip], tolerance: float) -> np.ndarray:
    """Returns [clips, objects, slots]: the fraction of steps with a slot within `tolerance` of an object."""
    true_positions = np.stack([clip.true_positions for clip in clips], axis=1)
    error = np.abs(true_positions[:, :, :, None] - scenes.position[:, :, None]).max(axis=-1)
    return ((error <= tolerance) * scenes.present[:, :, None]).mean(axis=0)
