"""Training on PettingZoo envs."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import worldmodel_rl
from support import load_example_main
from worldmodel_rl import UserError
from worldmodel_rl.envs.gym.petting_zoo import FromPettingZoo
from worldmodel_rl.runs.resolve import resolve_new_run

pettingzoo = pytest.importorskip("pettingzoo")

ACTION_MASK_INFO = {"action_mask": [1, 1, 0]}


class SignEnv(pettingzoo.ParallelEnv):
    """Each of two agents is rewarded for the sign of its observation, which has magnitude 1 or 3.

    With `zero_sum`, the rewards are always 1 and -1.
    """

    possible_agents = ("a", "b/2")

    def __init__(self, zero_sum=False):
        self.zero_sum = zero_sum
        self.rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return Box(-9, 9, (1,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.observations = {
            agent: np.float32([magnitude * self.rng.choice([-1, 1])])
            for agent, magnitude in zip(self.agents, (1, 3), strict=True)
        }
        return self.observations, {agent: {"action_mask": np.int8([1, 1, 0])} for agent in self.agents}

    def step(self, actions):
        assert 2 not in actions.values()
        rewards = {agent: int(actions[agent] == (self.observations[agent][0] > 0)) for agent in self.agents}
        if self.zero_sum:
            rewards = {"a": 1, "b/2": -1}
        terminations = dict.fromkeys(self.agents, False)
        truncations = dict.fromkeys(self.agents, True)
        infos = {agent: {} for agent in self.agents}
        self.agents = []
        return self.observations, rewards, terminations, truncations, infos


def test_turn_based_example_trains_and_deploys_model_based_policy(tmp_path):
    example_main = load_example_main("several_actors")
    assert example_main(tmp_path, epochs=2, eval_batch_size=0, eval_world_model=False) > 0.8


@pytest.fixture(scope="module")
def shared_policy_run(tmp_path_factory):
    settings = {"num_real_env_frames": 1024, "real_ppo_epoch_length": 128, "policies": "shared"}
    return worldmodel_rl.train(SignEnv, tmp_path_factory.mktemp("signs"), "rlmf_base", **settings)


@pytest.mark.slow
def test_shared_policy_solves_parallel_env(shared_policy_run):
    assert shared_policy_run.results["eval_returns"] == [2] * 10


@pytest.mark.slow
def test_shared_policy_gives_agents_same_action_probabilities(shared_policy_run):
    agent = shared_policy_run.agent()
    candidates = []
    for agent_name in SignEnv.possible_agents:
        assert agent.act([2.0], actor=agent_name, info=ACTION_MASK_INFO) == 1
        candidates.append(agent.candidates(3))
    assert [action for action, _ in candidates[0]] == [1, 0]
    assert np.array(candidates[0]) == pytest.approx(np.array(candidates[1]))


@pytest.mark.slow
def test_act_suggests_close_match_for_unknown_actor(shared_policy_run):
    with pytest.raises(UserError, match="Did you mean 'b/2'"):
        shared_policy_run.agent().act([2.0], actor="b2")


def test_zero_sum_env_is_rejected_in_tenth_episode():
    env = FromPettingZoo(SignEnv(zero_sum=True))

    def run_episode():
        env.reset()
        return env.step({"a": 0, "b/2": 0})[1:4]

    assert [run_episode() for _ in range(9)] == [(0, False, True)] * 9
    with pytest.raises(UserError, match="always sum to zero"):
        run_episode()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policies": {"c": "x"}}, "Unknown actor 'c'"),
        ({"policy_memory_size": 4}, "does not work with policy_memory_size"),
    ],
)
def test_invalid_multi_agent_setting_is_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        resolve_new_run(None, settings, SignEnv)
