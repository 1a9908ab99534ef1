"""Scans the replay buffer for the range of each observation column, and for violations of `constraints`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from worldmodel_rl.core.constraints import INTERVENTIONS_KEY, VIOLATIONS_KEY
from worldmodel_rl.core.observation_ranges import ObservationRanges, extend_ranges
from worldmodel_rl.evaluation.result import Evaluation
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.metrics import Metrics

_CHUNK_BYTES = 2**24


class RangeTracker:
    """Maintains the ranges of the observations in `replay`, except images.

    Attributes:
        ranges: The ranges as of the last `update_ranges`.
    """

    def __init__(self, replay: ReplayBuffer, run_spec: RunSpec) -> None:
        self.ranges: ObservationRanges = {}
        self._replay = replay
        self._run_spec = run_spec
        self._row_count = 0

    def update_ranges(self) -> None:
        """Includes the rows that were added since the last call."""
        run_spec = self._run_spec
        if run_spec.uses_frames:
            return
        image_paths = run_spec.image_encodings or ()
        for observations in _iterate_observations(
            self._replay, np.arange(self._row_count, len(self._replay))
        ):
            self.ranges = extend_ranges(self.ranges, run_spec.observation_space, observations, image_paths)
        self._row_count = len(self._replay)


def summarize_constraints(
    replay: ReplayBuffer, run_spec: RunSpec, epochs: Sequence[Metrics], evaluations: Sequence[Evaluation]
) -> dict[str, Any] | None:
    """Returns the entry `constraints` of `results.json`, or None if the run has none.

    Args:
        replay: The run's steps, in which violations are counted.
        run_spec: The run's settings.
        epochs: The metrics of each epoch.
        evaluations: The final evaluations.
    """
    constraints = run_spec.constraints
    if not constraints:
        return None

    def count_violations(indices: np.ndarray) -> dict[str, int]:
        chunks = map(constraints.find_violations, _iterate_observations(replay, indices))
        return {"steps": len(indices), "violations": sum(int(chunk.any(axis=1).sum()) for chunk in chunks)}

    def sum_epochs(key: str, *prefixes: str) -> int:
        return int(sum(epoch.get(f"{prefix}/{key}", 0) for epoch in epochs for prefix in prefixes))

    steps = replay.get_step_indices()
    is_logged = replay["env"][steps] < 0
    keys = {"steps": "steps", "violations": VIOLATIONS_KEY, "interventions": INTERVENTIONS_KEY}
    return {
        "limits": constraints.to_json(),
        "logged": count_violations(steps[is_logged]),
        "training": count_violations(steps[~is_logged])
        | {"interventions": sum_epochs(INTERVENTIONS_KEY, "real")},
        "evaluation": {
            name: sum_epochs(key, "test", "eval")
            + sum(int(evaluation.statistics.get(key, 0)) for evaluation in evaluations)
            for name, key in keys.items()
        },
    }


def _iterate_observations(replay: ReplayBuffer, indices: np.ndarray) -> Iterator[Any]:
    chunk_size = max(1, _CHUNK_BYTES // replay.dtype.itemsize)
    for start in range(0, len(indices), chunk_size):
        yield replay.get_observations(indices[start : start + chunk_size])
