import numpy as np
import pytest

import worldmodel_rl
from support import read_all_files
from toy_envs import Corridor, Counter, Workshop
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.datasets.sources import load_dataset


class CounterWithInfo(Counter):
    def step(self, action):
        *step_result, _ = super().step(action)
        info = {"half": self.step_index / 2, "note": "text"} if self.step_index > 1 else {}
        return *step_result, info


def read_column(directory, name):
    return np.concatenate([np.load(path)[name] for path in sorted(directory.glob("part-*.npz"))]).tolist()


def run_collect_command(directory, step_count):
    overrides = f"rl_env_name=Corridor-v0,num_real_env_frames={step_count}"
    main(["collect", f"--output_dir={directory}", f"--loop_hparams={overrides}"])


@pytest.fixture
def counter_dataset(tmp_path):
    return worldmodel_rl.collect(
        lambda: CounterWithInfo(truncates=True),
        tmp_path,
        lambda observation: int(observation[0]) % 2,
        num_real_env_frames=4,
    )


def test_collect_writes_columns_readable_with_numpy(counter_dataset):
    assert read_column(counter_dataset, "first") == [1, 0, 0, 0, 1, 0]
    assert read_column(counter_dataset, "action") == [0, 0, 1, 0, 0, 0]
    assert read_column(counter_dataset, "reward") == [0, 1, 2, 3, 0, 1]
    assert read_column(counter_dataset, "truncated") == [0, 0, 0, 1, 0, 0]


def test_collect_stores_numeric_info_values(counter_dataset):
    last_shard = np.load(max(counter_dataset.glob("*.npz")))
    np.testing.assert_equal(last_shard["info/half"], [1, 1.5, np.nan, np.nan])


def test_collect_defaults_to_random_actions(tmp_path):
    run_collect_command(tmp_path, 30)
    assert set(read_column(tmp_path, "action")) == {-1, 0, 1}


def test_collect_command_records_only_missing_steps(tmp_path):
    run_collect_command(tmp_path, 30)
    first_actions = read_column(tmp_path, "action")
    run_collect_command(tmp_path, 50)
    assert load_dataset(tmp_path).num_steps == 50
    assert read_column(tmp_path, "action")[: len(first_actions)] == first_actions


def test_collect_rejects_dataset_from_different_source(tmp_path):
    run_collect_command(tmp_path, 30)
    files = read_all_files(tmp_path)
    with pytest.raises(UserError, match="dataset with seed=0, but this recording has seed=1"):
        worldmodel_rl.collect("Corridor-v0", tmp_path, seed=1)
    assert read_all_files(tmp_path) == files


def test_collect_uses_trained_policy(corridor_run, tmp_path):
    worldmodel_rl.collect(
        Corridor, tmp_path, policy_dir=corridor_run.directory, deterministic=True, num_real_env_frames=10
    )
    assert sum(read_column(tmp_path, "reward")) == 12


def test_collect_random_policy_obeys_action_mask(tmp_path):
    # The env asserts that a masked tool is never selected.
    worldmodel_rl.collect(Workshop, tmp_path, num_real_env_frames=40)
    assert np.unique(read_column(tmp_path, "action/tool")).tolist() == [0, 5, 6, 7]


def test_run_directory_loads_as_dataset(corridor_run):
    assert load_dataset(corridor_run.directory).num_steps == 400
