"""Env ids, `env_kwargs` and text observations."""

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Dict, Discrete, Text
from hypothesis import given
from hypothesis import strategies as st

import worldmodel_rl
from toy_envs import Counter
from worldmodel_rl import UserError
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.overrides import format_override, parse_overrides
from worldmodel_rl.core import multi_agent, spaces, text
from worldmodel_rl.runs.env_factory import make_env, make_envs


class InstructionEnv(gymnasium.Env):
    observation_space = Dict(mission=Text(40), room=Discrete(2))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"mission": "get the red ball", "room": 0}, {}

    def step(self, action):
        return {"mission": "get the blue ball", "room": 1}, 0.0, False, False, {}


class TeamEnv(pettingzoo.ParallelEnv):
    possible_agents = ("left", "right")

    def __init__(self, action_count=2):
        self.action_count = action_count

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Discrete(self.action_count)


def test_unversioned_id_of_this_process_works_in_subprocess(monkeypatch):
    for version in (0, 1):
        spec = gymnasium.envs.registration.EnvSpec(
            f"ParentOnly-v{version}",
            "gymnasium.envs.classic_control:CartPoleEnv",
            max_episode_steps=version + 5,
        )
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with make_envs(HParams(rl_env_name="ParentOnly", real_env_processes=True), None, 1)[0] as env:
        assert env._max_episode_steps == 6


@pytest.mark.parametrize("env_id", ["test/team-v1", "test/team_v1", "test/team"])
def test_petting_zoo_id_creates_env_with_env_kwargs(monkeypatch, env_id):
    monkeypatch.setitem(
        pettingzoo.parallel_registry, "test/team-v1", pettingzoo.EnvSpec("test/team-v1", TeamEnv)
    )
    env = make_env(HParams(rl_env_name=env_id, env_kwargs={"action_count": 5}))
    assert multi_agent.is_multi_agent(env.observation_space)
    assert env.action_space["left"] == Discrete(5)


def test_command_line_env_kwargs_reach_registered_env():
    overrides = parse_overrides(["env_kwargs={g: 1.5, max_episode_steps: 3},rl_env_name=Pendulum-v1"])
    env = make_env(HParams().replace(overrides))
    assert (env.unwrapped.g, env.spec.max_episode_steps) == (1.5, 3)


@pytest.mark.parametrize(("env_name", "factory"), [("", Counter), ("toy_envs:Counter", None)])
def test_env_kwargs_reach_class(env_name, factory):
    env = make_env(HParams(rl_env_name=env_name, env_kwargs={"lengths": [7]}), factory)
    assert env.unwrapped.lengths == [7]


def test_env_kwargs_survive_command_line_round_trip():
    env_kwargs = {"zone": {"ids": [1, 2]}, "name": "a, b=c", "rate": 1e-7, "country": "NO"}
    overrides = parse_overrides([f"{format_override('env_kwargs', env_kwargs)},seed=1"])
    assert HParams().replace(overrides).env_kwargs == env_kwargs


def test_unknown_env_keyword_is_named_without_values():
    with pytest.raises(UserError, match="unexpected keyword argument 'token'") as error:
        make_env(HParams(rl_env_name="Pendulum-v1", env_kwargs={"token": "confidential"}))
    assert "confidential" not in str(error.value)


def test_env_kwargs_with_env_instance_raises(tmp_path):
    with pytest.raises(UserError, match="not an env instance"):
        worldmodel_rl.train(Counter(), tmp_path, env_kwargs={"lengths": [7]})


def test_text_leaf_is_encoded_as_agent_encodes_it():
    env = make_env(HParams(), InstructionEnv)
    observation, _ = env.reset()
    expected = spaces.validate_value(env.observation_space, InstructionEnv().reset()[0], "The observation")
    assert observation in env.observation_space
    np.testing.assert_array_equal(observation["mission"], expected["mission"])
    assert not np.array_equal(observation["mission"], env.step(0)[0]["mission"])


def test_text_encoding_depends_on_word_order():
    assert not np.array_equal(
        text.encode_text("put key next to box"), text.encode_text("put box next to key")
    )


@given(st.text())
def test_encoded_text_is_inside_its_space(value):
    assert text.encode_text(value) in text.make_encoded_space()
