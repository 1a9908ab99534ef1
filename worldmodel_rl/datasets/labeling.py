"""Labels logged steps with a known reward."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.core import spaces
from worldmodel_rl.datasets.dataset import Columns, Dataset


def label_rewards(dataset: Dataset, reward_function: RewardFunction) -> Dataset:
    """Returns `dataset` with the rewards of `reward_function`, which replace any logged ones."""

    def get_nest(rows: np.ndarray, prefix: str) -> Any:
        space = getattr(dataset, f"{prefix}_space")
        return spaces.unflatten_value(space, [rows[name].copy() for name in spaces.get_leaves(space, prefix)])

    def read_shards() -> Iterator[Columns]:
        last_rows = np.zeros(
            0, dataset.dtype
        )  # Of each env, since an episode may continue in the next shard.
        for shard in dataset.iterate_shards():
            rows = np.concatenate([last_rows, shard])
            order = np.argsort(rows["env"], kind="stable")
            is_step = ~rows["first"][order[1:]] & (order[1:] >= len(last_rows))
            steps = order[1:][is_step]
            if len(steps):
                rows["reward"][steps] = reward_function.compute_rewards(
                    get_nest(rows[order[:-1][is_step]], "observation"),
                    get_nest(rows[steps], "action"),
                    get_nest(rows[steps], "observation"),
                    len(steps),
                )
            yield {name: rows[name][len(last_rows) :] for name in dataset.dtype.names or ()}
            last_rows = rows[order[np.append(np.diff(rows["env"][order]) != 0, True)[: len(rows)]]]

    notes = (*dataset.notes, "reward_function supplies the rewards.")
    return dataclasses.replace(dataset, read_shards=read_shards, has_rewards=True, notes=notes)
