"""Renders the steps in a replay buffer as videos."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from worldmodel_rl.config.evaluation_request import EvaluationRequest
from worldmodel_rl.core import nests
from worldmodel_rl.core.random import sample_seed
from worldmodel_rl.deploy.rendering import render_observation
from worldmodel_rl.learners.model_evaluator import ModelEvaluator
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer
from worldmodel_rl.runs.bundles import ModelBundle
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.video import VideoWriter, make_comparison_frame

type FrameIterator = Iterator[np.ndarray]

_NUM_CANDIDATE_SEQUENCES = 8


def render_episodes(run_spec: RunSpec, replay: ReplayBuffer, start_index: int) -> Iterator[FrameIterator]:
    """Returns the frames of each episode that starts at or after row `start_index`, in order of start."""
    first_indices = start_index + np.flatnonzero(replay["first"][start_index:])
    return (_render_episode(run_spec, replay, index) for index in first_indices.tolist())


def render_last_episode(run_spec: RunSpec, replay: ReplayBuffer) -> FrameIterator:
    """Returns the frames of the last completed episode, or of the current one if none has ended."""
    return _render_episode(run_spec, replay, replay.find_last_episode_start())


def render_open_loop_rollouts(
    model_bundle: ModelBundle,
    model_evaluator: ModelEvaluator,
    experience: Experience,
    start_index: int,
    rng: np.random.Generator,
) -> Iterator[FrameIterator]:
    """Yields an unlimited number of videos, each from a random step at or after row `start_index`.

    A frame shows the real observation, the model's prediction for the same actions, and their difference.
    """
    replay = experience.replay
    model = model_bundle.model
    run_spec = model_bundle.run_spec
    predict_open_loop = nests.make_tf_function(model_evaluator.predict_open_loop, xla=model.use_xla)
    length = max(run_spec.hparams.simulated_rollout_length, model_evaluator.horizons[-1])
    while True:
        # The end of an episode truncates a sequence, so use the longest of several candidates.
        step_indices = rng.choice(replay.get_step_indices(start_index), _NUM_CANDIDATE_SEQUENCES)
        candidates = replay.get_sequence_indices(replay["previous"][step_indices], length + 1)
        indices = candidates[:, [np.argmax(np.sum(candidates != NO_INDEX, axis=0))]]  # [length + 1, 1]
        states, _ = predict_open_loop(
            experience.get_states(indices[0]), replay.get_actions(indices[1:]), sample_seed(rng)
        )
        predicted = nests.unstack(model.decode(nests.reshape_leading(states, 2, [length])))
        real = nests.unstack(replay.get_observations(indices[indices != NO_INDEX][1:]))
        yield (
            make_comparison_frame(*(render_observation(observation, run_spec) for observation in pair))
            for pair in zip(real, predicted, strict=False)
        )


def write_videos(videos: Iterator[FrameIterator], request: EvaluationRequest, name: str) -> Iterator[Path]:
    """Saves the first `request.num_videos` of `videos` in `request.debug_video_path`, yielding each path."""
    for frames in itertools.islice(videos, request.num_videos):
        yield save_video(frames, Path(request.debug_video_path or "").expanduser(), name)


def save_video(frames: FrameIterator, directory: Path, name: str) -> Path:
    """Writes `frames` to a new MP4 file in `directory` that is named after `name`, and returns its path."""
    with contextlib.closing(VideoWriter(directory, name)) as video:
        for frame in frames:
            video.add_frame(frame)
    return video.path


def _render_episode(run_spec: RunSpec, replay: ReplayBuffer, index: int) -> FrameIterator:
    while index != NO_INDEX:
        yield render_observation(nests.index(replay.get_observations(np.array([index])), 0), run_spec)
        index = replay["next"][index]
