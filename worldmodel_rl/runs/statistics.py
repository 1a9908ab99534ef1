"""Builds the step statistics of one phase of a run."""

import functools

import numpy as np
import tensorflow as tf

from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.event_log import EventLog
from worldmodel_rl.stats.step_statistics import StepStatistics
from worldmodel_rl.stats.value_summary import ValueSummary


def make_statistics(
    run_spec: RunSpec, phase: str, limit: int | None = None, events: EventLog | None = None
) -> StepStatistics:
    """Creates statistics for episodes truncated at `limit` steps, logging to `events` under `phase`."""
    preprocessor = run_spec.preprocessor

    def preprocess_frames(frames: np.ndarray) -> tf.Tensor:
        return preprocessor(tf.constant(frames))

    processed_summary = None
    if preprocessor.space != run_spec.observation_space:
        processed_summary = ValueSummary(preprocessor.space, "processed/observation", preprocess_frames)
    return StepStatistics(
        run_spec.observation_space,
        run_spec.action_space,
        max_episode_steps=limit,
        clips_rewards=bool(run_spec.hparams.clip_rewards),
        processed_summary=processed_summary,
        on_event=functools.partial(events.write, phase) if events else lambda index, event: None,
    )
