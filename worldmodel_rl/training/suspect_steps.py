"""Suspect readings during a run: their summary, and their removal from on-policy rollouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.rollout.buffer import Rollout

_MAX_LISTED_COLUMNS = 8
_MAX_LISTED_READINGS = 100


def summarize_suspect_steps(replay: ReplayBuffer, column_names: Sequence[str]) -> dict[str, Any]:
    """Returns the entry `suspect_steps` of `results.json`.

    `count` is the number of steps with a suspect reading, among `total`. `columns` lists the first readings
    of the most affected columns. Steps are numbered from 1, and a reset counts with the next step.
    """
    repairs = sorted(replay.repairs, key=lambda repair: -len(repair.rows))
    step_numbers = np.cumsum(~replay["first"]) + replay["first"]
    rows = np.concatenate([np.zeros(0, int), *(repair.rows for repair in repairs)])
    return {
        "count": len(np.unique(step_numbers[rows])),
        "total": replay.num_steps,
        "columns": [
            {
                "name": None if repair.column is None else column_names[repair.column],
                "count": len(repair.rows),
                "steps": step_numbers[repair.rows[:_MAX_LISTED_READINGS]].tolist(),
                "values": repair.recorded[:_MAX_LISTED_READINGS].tolist(),
            }
            for repair in repairs[:_MAX_LISTED_COLUMNS]
        ],
    }


class RolloutRewardFilter:
    """Applies a replay buffer's reward repairs to rollouts, which hold their own copy of the rewards."""

    def __init__(self) -> None:
        # The minimum and maximum of the suspect rewards below the replacement, and of those above it.
        self._intervals = tf.Variable([[np.inf, -np.inf]] * 2, dtype=tf.float32, trainable=False)
        self._replacement = tf.Variable(0.0, trainable=False)
        self._revision_count = 0

    def update_intervals(self, replay: ReplayBuffer) -> None:
        """Reads the current repairs of `replay`."""
        if self._revision_count == len(replay.revised_rows):
            return
        self._revision_count = len(replay.revised_rows)
        repair = next((repair for repair in replay.repairs if repair.column is None), None)
        recorded = repair.recorded if repair else np.zeros(0)
        replacement = float(repair.replacements[0]) if repair else 0.0
        sides = (recorded[recorded < replacement], recorded[recorded > replacement])
        intervals = [(side.min(initial=np.inf), side.max(initial=-np.inf)) for side in sides]
        self._intervals.assign(np.array(intervals, np.float32))
        self._replacement.assign(replacement)

    def replace_rewards(self, rollout: Rollout) -> Rollout:
        """Returns `rollout` without suspect rewards. It may be called inside a graph."""
        reward = rollout.step_result.reward
        is_inside = (reward[..., None] >= self._intervals[:, 0]) & (
            reward[..., None] <= self._intervals[:, 1]
        )
        reward = tf.where(tf.reduce_any(is_inside, axis=-1), self._replacement, reward)
        return rollout._replace(step_result=rollout.step_result._replace(reward=reward))
