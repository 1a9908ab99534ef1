"""Tests of the simulator's Gymnasium adapters."""

import runpy
import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import check_env

import worldmodel_rl
from support import REPOSITORY_ROOT
from toy_envs import Corridor
from worldmodel_rl import SimulatedBatchGymEnv, UserError

LEFT = -1
STAY = 0
RIGHT = 1


@pytest.fixture(scope="module")
def batch_env(corridor_run):
    return SimulatedBatchGymEnv(corridor_run.directory, 2, render_mode="rgb_array")


@pytest.fixture(scope="module")
def registered_env(corridor_run):
    return gymnasium.make(
        "worldmodel_rl:WorldModel-v0", model_dir=corridor_run.directory, render_mode="rgb_array"
    )


@pytest.fixture
def model_copy(corridor_run, tmp_path):
    return shutil.copytree(corridor_run.directory / "world_model", tmp_path / "my model")


def convert_to_lists(arrays):
    return [array.tolist() for array in arrays]


def test_registered_env_passes_env_checker(registered_env):
    check_env(registered_env.unwrapped)


def test_registered_env_has_real_spaces(registered_env):
    assert registered_env.observation_space == Corridor.observation_space
    assert registered_env.action_space == Corridor.action_space


def test_registered_env_matches_real_dynamics(registered_env):
    assert registered_env.reset(seed=0)[0] == 10
    steps = [registered_env.step(RIGHT)[:4] for _ in range(5)]
    assert steps == [*[(cell, -1, False, False) for cell in range(11, 15)], (15, 10, True, False)]


def test_registered_env_truncates_at_real_episode_limit(registered_env):
    registered_env.reset(seed=0)
    assert [registered_env.step(STAY)[3] for _ in range(20)] == [False] * 19 + [True]


def test_reset_mask_resets_only_selected_envs(batch_env):
    batch_env.reset(seed=0)
    batch_env.step([RIGHT, RIGHT])
    assert batch_env.reset(options={"reset_mask": np.array([False, True])})[0].tolist() == [11, 10]


def test_reset_broadcasts_unbatched_history(batch_env):
    observations, _ = batch_env.reset(seed=0, options={"observations": [12, 13], "actions": [RIGHT]})
    assert observations.tolist() == [13, 13]


def test_reset_accepts_batched_history(batch_env):
    assert batch_env.reset(options={"observations": [[14, 12]]})[0].tolist() == [14, 12]


def test_default_autoreset_happens_on_next_step(batch_env):
    batch_env.reset(seed=0, options={"observations": [[14, 12]]})
    assert convert_to_lists(batch_env.step([RIGHT, LEFT])[:3]) == [[15, 11], [10, -1], [True, False]]
    assert convert_to_lists(batch_env.step([RIGHT, RIGHT])[:3]) == [[10, 12], [0, -1], [False, False]]


def test_same_step_autoreset_reports_final_observation(corridor_run):
    options = {"model_dir": corridor_run.directory, "autoreset_mode": "SameStep", "max_episode_steps": 2}
    envs = gymnasium.make_vec("worldmodel_rl:WorldModel-v0", num_envs=3, **options)
    envs.reset(seed=0)
    envs.step([RIGHT, RIGHT, STAY])
    observations, _, _, truncated, info = envs.step([RIGHT, STAY, STAY])
    assert truncated.all()
    assert observations.tolist() == [10, 10, 10]
    assert info["final_obs"].tolist() == [12, 11, 10]


def test_seed_determines_random_starts(corridor_run):
    envs = SimulatedBatchGymEnv(corridor_run.directory, 32, random_starts=True)
    first, same_seed, other_seed = (envs.reset(seed=seed)[0].tolist() for seed in (1, np.int64(1), 2))
    assert first == same_seed != other_seed
    assert 15 not in first  # The terminal state.


def test_policy_outputs_match_optimal_policy(batch_env):
    batch_env.reset(options={"observations": [[14, 13]]})
    outputs = batch_env.policy_outputs()
    assert outputs["action"].tolist() == [RIGHT, RIGHT]
    assert outputs["action_probabilities"][:, 2].min() > 0.9
    assert outputs["value"] == pytest.approx([10, -1 + 0.99 * 10], abs=0.3)


def test_render_returns_rgb_frame_of_each_state(batch_env):
    batch_env.reset(options={"observations": [[10, 14]]})
    first, second = batch_env.render()
    assert first.dtype == np.uint8
    assert first.shape[2] == 3
    assert (first != second).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observations": [10, 11]}, "n - 1 actions"),
        ({"observations": [3]}, "outside"),
        ({"reset_masc": []}, "reset_mask"),
        ({"reset_mask": [0, 1, 1]}, "2 bools"),
    ],
)
def test_reset_rejects_invalid_options(batch_env, options, message):
    with pytest.raises(UserError, match=message):
        batch_env.reset(options=options)


def test_model_and_policy_load_independently_from_copies(corridor_run, model_copy, tmp_path):
    policy_copy = shutil.copytree(corridor_run.directory / "policy", tmp_path / "my policy")
    agent = worldmodel_rl.load_agent(policy_copy)
    env = worldmodel_rl.SimulatedGymEnv(model_copy)
    assert env.step(agent.act(env.reset()[0]))[0] == 11
    with pytest.raises(FileNotFoundError, match="No trained policy"):
        env.policy_outputs()


def test_corrupt_weights_raise_user_error(model_copy):
    weights_path = model_copy / "weights.npz"
    weights_path.write_bytes(weights_path.read_bytes()[:1000])
    with pytest.raises(UserError, match="corrupt"):
        SimulatedBatchGymEnv(model_copy)


def test_missing_weights_raise_file_not_found(model_copy):
    (model_copy / "weights.npz").unlink()
    with pytest.raises(FileNotFoundError, match="No trained world model"):
        SimulatedBatchGymEnv(model_copy)


@pytest.mark.slow
def test_stable_baselines3_example_learns_in_simulator(corridor_run):
    pytest.importorskip("stable_baselines3")
    example = runpy.run_path(str(REPOSITORY_ROOT / "examples" / "train_sb3_in_simulator.py"))

    def shift_spaces_to_zero(env):
        """Stable-Baselines3 supports only discrete spaces that start at zero."""
        env = gymnasium.wrappers.TransformAction(env, lambda action: action - 1, Discrete(3))
        return gymnasium.wrappers.TransformObservation(env, lambda cell: cell - 10, Discrete(6))

    simulator = shift_spaces_to_zero(worldmodel_rl.SimulatedGymEnv(corridor_run.directory))
    model = example["train_policy"](simulator, 2048)
    assert example["compute_mean_return"](model, shift_spaces_to_zero(Corridor())) == 6
