import json

import h5py
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from minari.data_collector import EpisodeBuffer

from worldmodel_rl import UserError
from worldmodel_rl.datasets.sources import load_dataset

D4RL_ARRAYS = {
    "observations": np.float32([[0], [1], [10], [11]]),
    "next_observations": np.float32([[1], [2], [11], [12]]),
    "actions": np.float32([[0.1], [0.2], [0.3], [0.4]]),
    "rewards": np.float32([1, 2, 3, 4]),
    "terminals": np.array([False, True, False, False]),
    "timeouts": np.array([False, False, False, True]),
    "infos/qpos": np.zeros([4, 3]),
}


def assert_two_episodes(dataset, observation_name):
    rows = np.concatenate([*dataset.iterate_shards()])
    assert rows[observation_name].ravel().tolist() == [0, 1, 2, 10, 11, 12]
    assert rows["reward"].tolist() == [0, 1, 2, 0, 3, 4]
    flag_indices = [np.flatnonzero(rows[name]).tolist() for name in ("first", "terminated", "truncated")]
    assert flag_indices == [[0, 3], [2], [5]]


def test_d4rl_arrays_are_read():
    assert_two_episodes(load_dataset(D4RL_ARRAYS), "observation")


def test_d4rl_hdf5_file_is_read(tmp_path):
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(D4RL_ARRAYS | {"metadata/algorithm": "SAC"})
    assert_two_episodes(load_dataset(tmp_path / "log.hdf5"), "observation")


def test_hdf5_link_to_another_file_is_rejected(tmp_path):
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file["observations"] = h5py.ExternalLink(str(tmp_path / "other.hdf5"), "observations")
    with pytest.raises(UserError, match="is a link"):
        load_dataset(tmp_path / "log.hdf5")


@pytest.fixture
def minari_directory(tmp_path):
    """A Minari dataset of the same two episodes as `D4RL_ARRAYS`."""
    observation_space = Dict({"level": Box(0, 20, (1,))})
    storage = minari.dataset.minari_storage.MinariStorage.new(
        tmp_path / "data", observation_space, Discrete(2)
    )
    storage.update_metadata({"dataset_id": "tank-v0", "minari_version": minari.__version__})
    storage.update_episodes(
        EpisodeBuffer(
            observations={"level": np.float32([[0], [1], [2]]) + 10 * index},
            actions=np.array([0, 1]),
            rewards=[1 + 2 * index, 2 + 2 * index],
            terminations=[False, index == 0],
            truncations=[False, index == 1],
        )
        for index in range(2)
    )
    return tmp_path


def test_minari_directory_is_read(minari_directory):
    assert_two_episodes(load_dataset(minari_directory), "observation/level")


def test_minari_dataset_object_is_read(minari_directory):
    assert_two_episodes(load_dataset(minari.MinariDataset(minari_directory / "data")), "observation/level")


def test_minari_directory_without_spaces_does_not_create_env(minari_directory):
    path = minari_directory / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="has no observation_space or action_space"):
        load_dataset(minari_directory)
