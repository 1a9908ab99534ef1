"""Logged steps, independent of their source."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.config.hparams import MAX_REAL_STEPS
from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.replay.rows import make_row_dtype

type Columns = Mapping[str, np.ndarray]


class TableSchema(TypedDict):
    """How a table was read. A run stores it, to read later logs in the same way.

    Attributes:
        columns: The roles and the parsing options of the `columns` argument.
        categories: The labels of each text column by name, in the order of their codes.
        period_seconds: The sampling period, if the table has timestamps.
    """

    columns: dict[str, Any]
    categories: dict[str, list[str]]
    period_seconds: float | None


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Rows in the replay buffer's layout, read one shard at a time.

    Attributes:
        observation_space: The space of the logged observations.
        action_space: The space of the logged actions.
        read_shards: Yields the columns of each shard, keyed by the field names of `dtype`.
        episode_limit: The number of steps at which episodes were truncated, if known.
        inferred_spaces: Whether the spaces were inferred from the values.
        has_rewards: Whether rewards were logged. Otherwise they are zero.
        observation_names: The header of each observation column, if the data has headers.
        action_names: The header of each action column, if the data has headers.
        exogenous_columns: The indices of the observation columns that have the role `exogenous`.
        notes: Sentences that tell the user how the data was interpreted and changed.
        table_schema: How the data was read, if it is a table.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    read_shards: Callable[[], Iterator[Columns]]
    episode_limit: int | None = None
    inferred_spaces: bool = False
    has_rewards: bool = True
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    exogenous_columns: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    table_schema: TableSchema | None = None

    @property
    def dtype(self) -> np.dtype:
        """The structured dtype of one row."""
        return make_row_dtype(self.observation_space, self.action_space)

    @property
    def num_steps(self) -> int:
        """The number of rows, excluding resets."""
        return self._step_count_and_digest[0]

    @property
    def digest(self) -> str:
        """A checksum of all rows."""
        return self._step_count_and_digest[1]

    def iterate_shards(self) -> Iterator[np.ndarray]:
        """Yields each shard as an array of `dtype`, after validating its values against the spaces."""
        leaves = spaces.get_leaves(self.observation_space, "observation")
        leaves = leaves | spaces.get_leaves(self.action_space, "action")
        for columns in self.read_shards():
            rows = np.zeros(len(columns["first"]), self.dtype)
            for name in self.dtype.names or ():
                values = columns[name].reshape(rows[name].shape)
                # A reset row has no action.
                selector = ~columns["first"] if name.startswith("action") else slice(None)
                _validate_column(name, values[selector], leaves.get(name))
                rows[name][selector] = values[selector]
            yield rows

    def with_spaces(self, observation_spaces: list[Space[Any]], action_space: Space[Any]) -> Dataset:
        """Returns this dataset in `action_space` and in the best match among `observation_spaces`."""
        if self.observation_space in observation_spaces and self.action_space == action_space:
            return self
        compatible = [
            space for space in observation_spaces if spaces.is_same_size(space, self.observation_space)
        ]
        if not (compatible and spaces.is_same_size(action_space, self.action_space)):
            raise UserError(
                f"The data has observation space {self.observation_space} and action space "
                f"{self.action_space}, but the env has {observation_spaces[0]} and {action_space}."
            )
        best_match = next((space for space in compatible if space == self.observation_space), compatible[0])
        return dataclasses.replace(self, observation_space=best_match, action_space=action_space)

    @functools.cached_property
    def _step_count_and_digest(self) -> tuple[int, str]:
        step_count = 0
        digest = hashlib.sha256()
        seen_env_ids = set[int]()
        for rows in self.iterate_shards():
            step_count += int(np.sum(~rows["first"]))
            digest.update(rows.data)
            if step_count > MAX_REAL_STEPS:
                raise UserError(f"The data exceeds the limit of {MAX_REAL_STEPS:,} steps.")
            env_ids, first_indices = np.unique(rows["env"], return_index=True)
            if set(env_ids[~rows["first"][first_indices]].tolist()) - seen_env_ids:
                raise UserError("The data has a step before the reset row of its episode.")
            seen_env_ids.update(env_ids.tolist())
        if not step_count:
            raise UserError("The data contains no steps: no action is followed by an observation.")
        return step_count, digest.hexdigest()[:16]


def _validate_column(name: str, values: np.ndarray, leaf: Space[Any] | None) -> None:
    if values.dtype.kind == "f" and not (np.abs(values) < 1e38).all():
        raise UserError(f"The data's {name} contains a value that is not finite or exceeds 1e38.")
    if leaf is None or np.dtype(leaf.dtype).kind == "f" or not values.size:
        return
    low, sizes = spaces.get_discrete_ranges(leaf)
    high = low + sizes - 1
    if isinstance(leaf, Box):
        if values.dtype == leaf.dtype:
            return
        low = leaf.low.ravel()
        high = leaf.high.ravel()
    table = values.reshape(len(values), -1)
    is_invalid = (table < low) | (table > high) | (table % 1 != 0)
    if is_invalid.any():
        raise UserError(f"The data's {name} has the value {table[is_invalid][0]:g}, which is outside {leaf}.")
