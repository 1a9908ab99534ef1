"""Samples the frames to which the palette and the background model are fitted."""

from typing import NamedTuple

import numpy as np

MAX_SAMPLE_FRAMES = 384
# Background changes persist for longer than a delay in this range. The delay is random, so that it cannot
# coincide with the period of a blinking object.
DISTANT_DELAY_RANGE = (8, 24)


class FrameSample(NamedTuple):
    """Sampled frames, each with two more frames of the same clip. All are uint8 [N, H, W, C]."""

    frames: np.ndarray
    adjacent_frames: np.ndarray
    """One step away from `frames`."""
    distant_frames: np.ndarray
    """Several steps away from `frames`."""
    is_distant_later: np.ndarray
    """bool [N] Whether the distant frame is the later one. Near the end of a clip it is the earlier one."""


def sample_frames(clips: list[np.ndarray]) -> FrameSample:
    """Samples up to `MAX_SAMPLE_FRAMES` frames from `clips`, each [T, H, W, C], with a fixed seed."""
    rng = np.random.default_rng(0)
    candidates = [(clip, step) for clip in clips for step in range(len(clip))]
    rows = []
    for index in np.sort(rng.permutation(len(candidates))[:MAX_SAMPLE_FRAMES]):
        clip, step = candidates[index]
        delay = min(int(rng.integers(*DISTANT_DELAY_RANGE)), len(clip) // 2)
        adjacent_step = step + 1 if step + 1 < len(clip) else step - 1
        distant_step = step + delay if step + delay < len(clip) else step - delay
        rows.append((clip[step], clip[adjacent_step], clip[distant_step], distant_step > step))
    return FrameSample(*(np.stack(column) for column in zip(*rows, strict=True)))
