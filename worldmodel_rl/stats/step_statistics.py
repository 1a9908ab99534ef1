"""Statistics of real steps, accumulated incrementally on the host."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from worldmodel_rl.core import spaces
from worldmodel_rl.core.events import Event, get_events
from worldmodel_rl.stats.event_aggregator import EventAggregator
from worldmodel_rl.stats.metrics import Metrics
from worldmodel_rl.stats.value_summary import ValueSummary

UNWRAPPED_INFO_KEY = "worldmodel_rl/unwrapped"  # The info key of an `UnwrappedStep`.
CUT_EPISODES_KEY = "cut_episodes"  # Counts episodes that reach `max_episode_steps` before the env ends them.


class UnwrappedStep(NamedTuple):
    """The output of the env before the user's wrappers are applied."""

    observation: Any
    episode_return: float  # The sum of the episode's rewards so far.
    space: Space[Any] | None  # The observation space, set on each reset.


class EventIndex(NamedTuple):
    """The env, episode and step at which an event occurred. Step 0 is the reset."""

    env: int
    episode: int
    step: int


class StepRecord(NamedTuple):
    """The result of one step of one env, without its observation."""

    env: int
    reward: float
    done: bool
    info: Mapping[str, Any]


@dataclasses.dataclass(slots=True)
class _Episode:
    index: int
    length: int = 0
    episode_return: float = 0.0
    clipped_return: float = 0.0
    policy_events: list[Event] = dataclasses.field(default_factory=list)


class StepStatistics:
    """Accumulates the metrics of one phase, such as training or evaluation. It is thread-safe.

    Args:
        observation_space: The env's observation space, before preprocessing.
        action_space: The env's action space.
        max_episode_steps: The length at which an episode counts as complete even if the env does not end it.
        clips_rewards: Whether the learner receives the sign of each reward.
        processed_summary: The summary of preprocessed observations, if they differ from the env's.
        on_event: Called with each event and its index.

    Attributes:
        started_episode_count: The number of episodes started, which is the index of the next episode.
        remaining_episodes: If set, the number of further episodes to count for each env.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        max_episode_steps: int | None = None,
        clips_rewards: bool = False,
        processed_summary: ValueSummary | None = None,
        on_event: Callable[[EventIndex, Event], None] = lambda index, event: None,
    ) -> None:
        self.max_episode_steps = max_episode_steps
        self.started_episode_count = 0
        self.remaining_episodes: list[int] | None = None
        self._clips_rewards = clips_rewards
        self._on_event = on_event
        self._action_summary = ValueSummary(action_space, "action")
        self._observation_summaries = [ValueSummary(observation_space, "observation")]
        if processed_summary is not None:
            self._observation_summaries.append(processed_summary)
        self._unwrapped_summary: ValueSummary | None = None
        self._event_aggregator = EventAggregator()
        self._lock = threading.Lock()
        self._active_episodes: dict[int, _Episode] = {}
        self._episode_metric_sums: dict[str, float] = collections.defaultdict(float)
        self._counts: collections.Counter[str] = collections.Counter()
        self._step_count = 0
        self._episode_count = 0
        self._cut_episode_count = 0

    def start_episode(self, env_index: int, info: Mapping[str, Any]) -> None:
        """Records a reset of the env `env_index` that returned `info`, discarding any incomplete episode."""
        with self._lock:
            self._event_aggregator.discard_episode(env_index)
            self._active_episodes.pop(env_index, None)
            if self.remaining_episodes is not None and not self.remaining_episodes[env_index]:
                return
            episode = _Episode(self.started_episode_count)
            self._active_episodes[env_index] = episode
            self.started_episode_count += 1
            self._record_events(env_index, episode, get_events(info))
            unwrapped_space = getattr(info.get(UNWRAPPED_INFO_KEY), "space", None)
            if self._unwrapped_summary is None and unwrapped_space is not None:
                self._unwrapped_summary = ValueSummary(unwrapped_space, "unwrapped/observation")

    def add_policy_event(self, env_index: int, event: Event) -> None:
        """Attaches `event`, emitted by the policy, to the next step of the env `env_index`."""
        if episode := self._active_episodes.get(env_index):
            episode.policy_events.append(event)

    def add_counts(self, counts: Mapping[str, int]) -> None:
        """Adds `counts` to the metrics of the same names, which are sums over steps."""
        with self._lock:
            self._counts.update(counts)

    def add_steps(
        self, actions: Sequence[np.ndarray], observations: Sequence[np.ndarray], records: Sequence[StepRecord]
    ) -> None:
        """Records one step of each env in `records`.

        `actions` and `observations` hold one array [len(records), ...] per leaf. They are not copied, so the
        caller must not modify them afterward.
        """
        with self._lock:
            self._step_count += len(records)
            self._action_summary.add(actions)
            for summary in self._observation_summaries:
                summary.add(observations)
            for record in records:
                if episode := self._active_episodes.get(record.env):
                    self._update_episode(episode, record)

    def pop_metrics(self) -> Metrics:
        """Returns the metrics since the last call. Episode metrics are means over completed episodes."""
        with self._lock:
            metrics: Metrics = {"steps": self._step_count, "episodes": self._episode_count}
            metrics |= {
                name: total / self._episode_count for name, total in self._episode_metric_sums.items()
            }
            if self._cut_episode_count:
                metrics[CUT_EPISODES_KEY] = self._cut_episode_count
            metrics |= self._counts
            self._counts.clear()
            metrics |= self._event_aggregator.pop_metrics()
            for summary in (self._action_summary, *self._observation_summaries, self._unwrapped_summary):
                if summary is not None:
                    metrics |= summary.pop_metrics()
            self._episode_metric_sums.clear()
            self._step_count = 0
            self._episode_count = 0
            self._cut_episode_count = 0
        return metrics

    def _update_episode(self, episode: _Episode, record: StepRecord) -> None:
        episode.length += 1
        episode.episode_return += record.reward
        episode.clipped_return += (record.reward > 0) - (record.reward < 0)
        if record.info or episode.policy_events:
            self._record_events(record.env, episode, episode.policy_events + get_events(record.info))
            episode.policy_events.clear()
        unwrapped = record.info.get(UNWRAPPED_INFO_KEY)
        if self._unwrapped_summary and unwrapped:
            leaf_values = spaces.flatten_value(self._unwrapped_summary.space, unwrapped.observation)
            self._unwrapped_summary.add([np.array(leaf_value)[None] for leaf_value in leaf_values])
        if record.done or episode.length == self.max_episode_steps:
            self._cut_episode_count += not record.done
            episode_metrics = {"return": episode.episode_return, "length": episode.length}
            if self._clips_rewards:
                episode_metrics["processed/return"] = episode.clipped_return
            if unwrapped:
                episode_metrics["unwrapped/return"] = unwrapped.episode_return
            self._end_episode(record.env, episode_metrics)

    def _end_episode(self, env_index: int, episode_metrics: Metrics) -> None:
        for name, value in episode_metrics.items():
            self._episode_metric_sums[name] += value
        self._episode_count += 1
        self._event_aggregator.end_episode(env_index)
        del self._active_episodes[env_index]
        if self.remaining_episodes is not None:
            self.remaining_episodes[env_index] -= 1

    def _record_events(self, env_index: int, episode: _Episode, events: list[Event]) -> None:
        if events:
            self._event_aggregator.add_step(env_index, events)
        for event in events:
            self._on_event(EventIndex(env_index, episode.index, episode.length), event)
