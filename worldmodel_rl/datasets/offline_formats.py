"""Reads the formats of offline RL benchmarks: Minari datasets and D4RL's HDF5 files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.datasets.arrays import is_auxiliary_key
from worldmodel_rl.datasets.dataset import Columns, Dataset
from worldmodel_rl.datasets.extras import import_extra

_MINARI_METADATA_FILENAME = "metadata.json"


def read_hdf5(path: Path) -> dict[str, Any]:
    """Returns the arrays in the HDF5 file `path`, without D4RL's `infos` and `metadata`."""
    import h5py

    def read_group(group: Any, names: list[str]) -> dict[str, Any]:
        arrays = {}
        for name in names:
            is_link = not isinstance(group.get(name, getlink=True), h5py.HardLink)
            if not is_link and isinstance(group[name], h5py.Group):
                arrays[name] = read_group(group[name], list(group[name]))
            elif is_link or group[name].external or group[name].is_virtual:
                raise UserError(f"{name!r} in {path} is a link. The file must contain its own data.")
            else:
                arrays[name] = group[name][()]
        return arrays

    try:
        with h5py.File(path, "r") as file:
            if "episode_0" in file:
                raise UserError(f"{path} is part of a Minari dataset. Pass its directory, {path.parent}.")
            return read_group(file, [name for name in file if not is_auxiliary_key(name)])
    except OSError as error:
        raise UserError(f"{path} is not a readable HDF5 file: {error}") from None


def find_minari_directory(directory: Path) -> Path | None:
    """Returns `directory` or its `data/`, whichever holds a Minari dataset, or None."""
    candidates = (directory / "data", directory)
    return next((path for path in candidates if (path / _MINARI_METADATA_FILENAME).is_file()), None)


def open_minari_directory(directory: Path) -> Dataset:
    """Opens the Minari dataset in `directory`, a result of `find_minari_directory`."""
    minari = import_extra("minari", "minari", f"Reading the Minari dataset {directory}")
    try:
        metadata = json.loads((directory / _MINARI_METADATA_FILENAME).read_bytes())
        # Without stored spaces, Minari would import and call the env's entry point, which the file names.
        if not {"observation_space", "action_space"} <= set(metadata):
            raise UserError(
                f"{_MINARI_METADATA_FILENAME} has no observation_space or action_space. If you trust the "
                "dataset, pass the result of minari.load_dataset as data."
            )
        return convert_minari(minari.MinariDataset(directory))
    except (ImportError, KeyError, OSError, ValueError) as error:
        raise UserError(f"Cannot read the Minari dataset {directory}: {error}") from None


def convert_minari(source: Any) -> Dataset:
    """Converts the `minari.MinariDataset` `source`. Its episodes are read one at a time."""
    role_spaces = {"observation": source.observation_space, "action": source.action_space}
    for role, space in role_spaces.items():
        spaces.validate_space(space, role)

    def read_shards() -> Iterator[Columns]:
        try:
            for episode in source.iterate_episodes():
                yield convert_episode(episode)
        except (KeyError, OSError) as error:
            raise UserError(f"Cannot read the Minari dataset {source.id}: {error}") from None

    def convert_episode(episode: Any) -> Columns:
        row_count = len(episode.rewards) + 1
        columns = {
            "reward": episode.rewards,
            "terminated": episode.terminations,
            "truncated": episode.truncations,
        }
        for role, values in (("action", episode.actions), ("observation", episode.observations)):
            leaf_values = spaces.flatten_value(role_spaces[role], values, f"The data's {role}")
            columns |= zip(spaces.get_leaves(role_spaces[role], role), leaf_values, strict=True)
        for name, values in columns.items():
            if not name.startswith("observation"):
                columns[name] = np.insert(values, 0, 0, axis=0)  # The reset row.
            if len(columns[name]) != row_count:
                raise UserError(
                    f"Episode {episode.id} has {row_count - 1} rewards and {len(values)} values of {name}."
                )
        zeros = np.zeros(row_count, int)
        return columns | {"first": np.arange(row_count) == 0, "env": zeros, "life_lost": zeros}

    episode_limit = source.env_spec.max_episode_steps if source.env_spec else None
    return Dataset(source.observation_space, source.action_space, read_shards, episode_limit)
