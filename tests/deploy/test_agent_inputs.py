"""An agent acts at the temperature of its score, and never substitutes 0 for a reward that it reads."""

import shutil

import numpy as np
import pytest
from untrained_agents import make_untrained_agent

import worldmodel_rl
from support import REPOSITORY_ROOT
from toy_envs import Corridor, Cue
from worldmodel_rl import UserError
from worldmodel_rl.deploy.agent import Agent
from worldmodel_rl.runs.bundles import PolicyBundle


@pytest.fixture(scope="module")
def sampling_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sampling")
    make_untrained_agent(directory, Corridor, "rlmf_tiny", eval_sampling_temps=[0.5, 0])
    return directory


@pytest.fixture(scope="module")
def sampling_agent(sampling_directory):
    """An agent with the logits 0, 1 and -1, and a scored temperature of 0.5."""
    bundle = PolicyBundle.load(sampling_directory)
    output_layer = bundle.policy.action_head.output
    output_layer.kernel.assign(0 * output_layer.kernel)
    output_layer.bias.assign([[0, 1, -1]])
    return Agent(bundle)


@pytest.fixture(scope="module")
def recurrent_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recurrent")
    shutil.unpack_archive(REPOSITORY_ROOT / "tests/runs/formats/1-vector_memory_a2c.zip", directory)
    return directory / "run"


@pytest.fixture(scope="module")
def recurrent_agent(recurrent_directory):
    return worldmodel_rl.load_agent(recurrent_directory)


@pytest.fixture(scope="module")
def recurrent_simulator(recurrent_directory):
    return worldmodel_rl.SimulatedGymEnv(recurrent_directory)


@pytest.mark.parametrize(
    ("options", "temperature"),
    [({}, 0.5), ({"temperature": 4}, 4), ({"deterministic": False}, 1), ({"deterministic": True}, 1e-3)],
)
def test_action_frequencies_follow_temperature(sampling_agent, options, temperature):
    actions = [sampling_agent.act(12, **options) for _ in range(1000)]
    weights = np.exp(np.array([-1, 0, -2]) / temperature)
    assert [actions.count(action) / 1000 for action in (-1, 0, 1)] == pytest.approx(
        weights / weights.sum(), abs=0.05
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"temperature": "1"},
        {"temperature": 1, "deterministic": True},
    ],
)
def test_invalid_temperature_is_rejected(sampling_agent, options):
    with pytest.raises(UserError, match="temperature"):
        sampling_agent.act(12, **options)


def test_format_1_image_agent_stays_greedy(tmp_path):
    shutil.unpack_archive(REPOSITORY_ROOT / "tests/runs/formats/1-object_slots.zip", tmp_path)
    bundle = PolicyBundle.load(tmp_path / "run")
    assert (bundle.run_spec.hparams.eval_sampling_temps[0], bundle.deployed_temperature) == (0.5, 0)


@pytest.mark.parametrize("option", ["record", "statistics"])
def test_recording_requires_reward(sampling_directory, tmp_path, option):
    with worldmodel_rl.load_agent(
        sampling_directory, **{option: tmp_path if option == "record" else True}
    ) as agent:
        agent.act(12)
        with pytest.raises(UserError, match=r"act\(observation, reward\)"):
            agent.act(13)


def test_recurrent_policy_requires_reward_after_first_step(recurrent_agent):
    observation, _ = Cue(2).reset(seed=0)
    recurrent_agent.reset()
    recurrent_agent.act(observation)
    with pytest.raises(UserError, match="recurrent policy cannot continue without the env's reward"):
        recurrent_agent.act(observation)


def test_recurrent_policy_outputs_require_rewards_in_history(recurrent_simulator):
    observation, _ = Cue(2).reset(seed=0)
    recurrent_simulator.reset(options={"observations": [observation] * 2, "actions": [1]})
    with pytest.raises(UserError, match='Add "rewards"'):
        recurrent_simulator.policy_outputs()


def test_policy_outputs_after_history_match_agent(recurrent_agent, recurrent_simulator):
    observation, _ = Cue(2).reset(seed=0)
    probabilities = {}
    for reward in (0.0, 5.0):
        recurrent_agent.reset()
        recurrent_agent.act(observation)
        recurrent_agent.act(observation, reward, last_action=1)
        recurrent_simulator.reset(
            options={"observations": [observation] * 2, "actions": [1], "rewards": [reward]}
        )
        probabilities[reward] = recurrent_simulator.policy_outputs()["action_probabilities"].max()
        assert probabilities[reward] == pytest.approx(recurrent_agent.candidates(1)[0][1], abs=1e-6)
    assert abs(probabilities[0] - probabilities[5]) > 1e-5
