"""Records the trajectories and statistics of a deployed agent."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from worldmodel_rl.core import nests, spaces
from worldmodel_rl.core.constraints import INTERVENTIONS_KEY, VIOLATIONS_KEY
from worldmodel_rl.core.events import Event
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.datasets.recorder import Recorder
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.statistics import make_statistics
from worldmodel_rl.stats.step_statistics import StepRecord


class AgentMonitor:
    """Forwards an agent's steps to a dataset recorder, to step statistics, or to both.

    Attributes:
        statistics: The step statistics, or None if `collect_statistics` is false.
        last_action: The action of the step in progress. The agent sets it before `record_step`.
        intervened: Whether the constraints replaced that action.
    """

    def __init__(
        self, run_spec: RunSpec, dataset_directory: PathLike | None, collect_statistics: bool
    ) -> None:
        self._observation_space = run_spec.observation_space
        self._action_space = run_spec.action_space
        self.statistics = make_statistics(run_spec, "deployed") if collect_statistics else None
        self._recorder: Recorder | None = None
        if dataset_directory:
            self._recorder = Recorder(
                dataset_directory, self._observation_space, self._action_space, None, {"policy": "deployed"}
            )
        self._constraints = run_spec.constraints
        self.last_action: Any = None
        self.intervened = False

    @property
    def is_active(self) -> bool:
        """Whether steps are still recorded or counted."""
        return bool(self._recorder or self.statistics)

    def record_reset(self, observation: Any, info: Mapping[str, Any]) -> None:
        """Records the first `observation` of an episode."""
        if self._recorder:
            self._recorder.record_reset(observation, info)
        if self.statistics:
            self.statistics.start_episode(0, info)

    def record_step(
        self, observation: Any, reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]
    ) -> None:
        """Records the env's response to `last_action`."""
        if self._recorder:
            self._recorder.record_step(self.last_action, observation, reward, terminated, truncated, info)
        if self.statistics:
            observations = _make_leaf_batches(self._observation_space, observation)
            actions = _make_leaf_batches(self._action_space, self.last_action)
            self.statistics.add_steps(
                actions, observations, [StepRecord(0, reward, terminated or truncated, info)]
            )
            if self._constraints:
                is_violation = self._constraints.find_violations(nests.index(observation, None)).any()
                self.statistics.add_counts(
                    {VIOLATIONS_KEY: int(is_violation), INTERVENTIONS_KEY: int(self.intervened)}
                )

    def record_policy_events(self, events: Iterable[tuple[int, Event]]) -> None:
        """Records the policy's `(env_index, event)` pairs for the next step."""
        for env_index, event in events:
            if self.statistics:
                self.statistics.add_policy_event(env_index, event)

    def close(self) -> None:
        """Closes the recorder. Statistics are still collected afterward."""
        if recorder := self._recorder:
            self._recorder = None
            recorder.close()


def _make_leaf_batches(space: Space[Any], value: Any) -> list[np.ndarray]:
    """Copies each leaf of `value` into a batch of size 1."""
    return [leaf[None].copy() for leaf in spaces.flatten_value(space, value)]
