"""Reduction of events by step, then by episode, then by epoch."""

import collections
from collections.abc import Iterable
from typing import Any

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.events import Event, Reducer, Statistic
from worldmodel_rl.stats.metrics import Metrics

_ValuesByKey = collections.defaultdict[str, list[Any]]


class EventAggregator:
    """Buffers event values until they are reduced. An episode belongs to the epoch in which it ends."""

    def __init__(self) -> None:
        self._statistics: dict[str, Statistic] = {}
        self._episode_values: dict[int, _ValuesByKey] = collections.defaultdict(lambda: _ValuesByKey(list))
        self._epoch_values = _ValuesByKey(list)
        self._episode_count = 0

    def add_step(self, env_index: int, events: Iterable[Event]) -> None:
        """Adds all `events` of one step or reset of the env `env_index`."""
        step_values = _ValuesByKey(list)
        for event in events:
            fields = event.values()
            for name, statistic in event.statistics.items():
                key = f"events/{type(event).__name__}/{name}"
                self._statistics[key] = statistic
                step_values[key].append(fields[statistic.field] if statistic.field else 1)
        for key, values in step_values.items():
            statistic = self._statistics[key]
            pending_values = self._episode_values[env_index] if statistic.episode else self._epoch_values
            pending_values[key] += _apply_reducer(statistic.step, values)

    def end_episode(self, env_index: int) -> None:
        """Reduces the current episode of the env `env_index` and adds the results to the epoch."""
        self._episode_count += 1
        for key, values in self._episode_values.pop(env_index, {}).items():
            self._epoch_values[key] += _apply_reducer(self._statistics[key].episode, values)

    def discard_episode(self, env_index: int) -> None:
        """Discards the values of the incomplete episode of the env `env_index`."""
        self._episode_values.pop(env_index, None)

    def pop_metrics(self) -> Metrics:
        """Returns the metrics of the current epoch and starts the next epoch."""
        metrics = {}
        for key, statistic in self._statistics.items():
            values = self._epoch_values.pop(key, [])
            if statistic.episode in (sum, len):
                values += [0] * (self._episode_count - len(values))
            if values:
                metrics[key] = _to_float(key, statistic.epoch(values))
        self._episode_count = 0
        return metrics


def _apply_reducer(reducer: Reducer | None, values: list[Any]) -> list[Any]:
    return [reducer(values)] if reducer else values


def _to_float(key: str, value: Any) -> float:
    try:
        return float(value)
    except TypeError, ValueError:
        raise UserError(f"The epoch reducer of {key} must return one number, got {value!r}.") from None
