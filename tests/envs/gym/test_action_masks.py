"""Action masks in `info`, with default settings."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from hypothesis import given
from hypothesis import strategies as st

import worldmodel_rl
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.datasets.sources import load_dataset
from worldmodel_rl.envs.gym.action_masks import compute_executed_probabilities, replace_masked_action
from worldmodel_rl.runs.env_factory import make_env

NESTED_SPACE = Dict(force=Box(-1, 1, (1,)), gear=Discrete(3, start=-1), tools=MultiDiscrete([2, 2]))


class RotatingMask(gymnasium.Env):
    """The action that equals the observation is masked, and raises."""

    observation_space = action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {"action_mask": np.int8([0, 1, 1])}

    def step(self, action):
        if action == self.step_count % 3:
            raise ValueError("The action is masked.")
        self.step_count += 1
        observation = self.step_count % 3
        return observation, 1.0, False, self.step_count == 8, {"action_mask": np.arange(3) != observation}


@pytest.fixture(scope="module")
def masked_run(tmp_path_factory):
    settings = {"num_real_env_frames": 32, "real_batch_size": 1, "epochs": 1, "eval_batch_size": 1}
    return worldmodel_rl.train(RotatingMask, tmp_path_factory.mktemp("masked"), "rlmf_tiny", **settings)


@given(st.lists(st.booleans(), min_size=7, max_size=7), st.integers(0, 99))
def test_replacement_changes_only_masked_values(flags, seed):
    NESTED_SPACE.seed(seed)
    action = NESTED_SPACE.sample()
    result = replace_masked_action(NESTED_SPACE, action, np.int8(flags), np.random.default_rng(seed))
    assert result in NESTED_SPACE
    assert result["force"] == action["force"]
    old_indices, new_indices = ([value["gear"] + 1, *value["tools"]] for value in (action, result))
    for mask, old, new in zip((flags[:3], flags[3:5], flags[5:]), old_indices, new_indices, strict=True):
        assert new == old if mask[old] or not any(mask) else mask[new]


def test_masked_probability_is_divided_evenly():
    probabilities = compute_executed_probabilities(np.array([0.6, 0.3, 0.1]), np.int8([0, 1, 1]))
    assert probabilities == pytest.approx([0, 0.6, 0.4])


def test_training_and_evaluation_take_no_masked_action(masked_run):
    assert masked_run.results["eval_returns"] == [8]


def test_agent_takes_env_observation_without_info(masked_run):
    assert masked_run.agent().act(0) in RotatingMask.action_space


def test_agent_obeys_mask_in_info(masked_run):
    agent = masked_run.agent()
    assert [agent.act(0, info={"action_mask": mask}) for mask in np.eye(3)] == [0, 1, 2]
    assert agent.candidates() == [(2, pytest.approx(1))]


def test_repeated_action_is_never_masked():
    env = make_env(HParams(action_repeat=8), RotatingMask)
    env.reset(seed=0)
    assert env.step(1)[1] == 8


def test_action_masks_false_ignores_mask():
    env = make_env(HParams(action_masks=False), RotatingMask)
    env.reset()
    with pytest.raises(ValueError, match="masked"):
        env.step(0)


def test_collect_records_executed_actions(tmp_path):
    worldmodel_rl.collect(RotatingMask, tmp_path, lambda observation: observation, num_real_env_frames=8)
    rows = np.concatenate(list(load_dataset(tmp_path).iterate_shards()))
    assert (rows["action"][1:] != rows["observation"][:-1]).all()
