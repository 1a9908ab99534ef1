"""Tests of `Agent`, and of the exported agent and simulator against the originals."""

import numpy as np
import pytest
import tensorflow as tf
from untrained_agents import make_untrained_agent

from support import load_example_main
from toy_envs import Corridor
from worldmodel_rl import UserError
from worldmodel_rl.cli.main import main
from worldmodel_rl.datasets.sources import load_dataset
from worldmodel_rl.deploy.agent_state import AgentState
from worldmodel_rl.deploy.simulator import Simulator


@pytest.fixture(scope="module")
def agent(corridor_run):
    return corridor_run.agent()


@pytest.fixture(scope="module")
def export_directory(corridor_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "output"
    main(["export", f"--output_dir={corridor_run.directory}", f"--export_dir={directory}"])
    return directory


@pytest.fixture(scope="module")
def serving_outputs(export_directory):
    """The exported agent's outputs for the observations 12 and 14."""
    saved_model = tf.saved_model.load(export_directory / "agent")
    return saved_model.signatures["serving_default"](observation=tf.constant([12, 14], tf.int64))


def test_act_returns_optimal_action(agent):
    assert [agent.act(cell) for cell in range(10, 15)] == [1] * 5


def test_sampled_action_is_in_action_space(agent):
    assert agent.act(np.int32(12), reward=-1.0, deterministic=False) in Corridor.action_space


def test_act_applies_action_mask_from_info(tmp_path):
    class MaskedCorridor(Corridor):
        def action_masks(self):
            return [True] * 3

    agent = make_untrained_agent(tmp_path, MaskedCorridor, "rlmf_tiny", action_masks=True)
    assert [agent.act(10, info={"action_mask": np.arange(3) == i}) for i in range(3)] == [-1, 0, 1]
    assert agent.candidates() == [(1, 1.0)]


def test_make_env_raises_if_settings_specify_no_env(agent):
    with pytest.raises(UserError, match="No env is specified"):
        agent.make_env()


def test_candidates_raises_before_act(corridor_run):
    with pytest.raises(UserError, match=r"Call act\(\) before"):
        corridor_run.agent().candidates()


def test_candidates_are_sorted_by_probability(agent):
    agent.act(11)
    actions, probabilities = zip(*agent.candidates(5), strict=True)
    assert actions[0] == 1
    assert sorted(actions) == [-1, 0, 1]
    assert sum(probabilities) == pytest.approx(1)
    assert list(probabilities) == sorted(probabilities, reverse=True)


def test_deploy_example_records_dataset_and_statistics(corridor_run, tmp_path):
    metrics = load_example_main("deploy_and_record")(corridor_run.directory, "Corridor-v0", tmp_path)
    assert [metrics[key] for key in ("episodes", "return", "steps", "action/share_of_1")] == [3, 6, 15, 1]
    [shard] = load_dataset(tmp_path).iterate_shards()
    assert shard["observation"].tolist() == [10, 11, 12, 13, 14, 15] * 3
    assert shard["terminated"].tolist() == ([False] * 5 + [True]) * 3


def test_last_action_overrides_recorded_action(corridor_run, tmp_path):
    with corridor_run.agent(record=tmp_path) as agent:
        agent.act(12)
        agent.act(11, -1, last_action=-1)
    assert next(load_dataset(tmp_path).iterate_shards())["action"].tolist() == [0, -1]


def test_export_rejects_nonempty_directory(corridor_run, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match=r"contains 'notes\.txt'"):
        corridor_run.export(tmp_path)


def test_export_example_reaches_optimal_return(export_directory):
    assert load_example_main("play_an_export")(export_directory) == 6


def test_exported_agent_matches_agent(agent, serving_outputs):
    assert agent.act(14) == serving_outputs["action"][1]
    [(_, probability)] = agent.candidates(1)
    assert probability == pytest.approx(float(serving_outputs["probabilities"][1, 2]), abs=1e-5)


def test_tflite_agent_matches_saved_model(export_directory, serving_outputs):
    runner = tf.lite.Interpreter(str(export_directory / "agent.tflite")).get_signature_runner()
    outputs = runner(observation=np.int64([14]))
    assert outputs["value"][0] == pytest.approx(float(serving_outputs["value"][1]), rel=1e-4)


def test_exported_simulator_matches_simulator(corridor_run, export_directory):
    signatures = tf.saved_model.load(export_directory / "simulator").signatures
    assert set(signatures) == {"serving_default", "step", "reset", "start_from"}
    simulator = Simulator(corridor_run.directory, corridor_run.directory, 1, {}, random_starts=False)
    simulator.reset_to_history(np.array([True]), [13], [])
    outputs = signatures["start_from"](observation=tf.constant([13], tf.int64))
    for seed, action in enumerate([-1, 0, 1, 1, 1]):
        outputs = signatures["step"](state=outputs["state"], action=np.int64([action]), seed=np.uint64(seed))
        expected = simulator.step([action], np.uint64(seed))
        assert outputs["reward"] == expected.reward
        assert outputs["observation"] == simulator.get_observations()


def test_agent_state_fields_keep_exported_order():
    assert AgentState._fields == ("encoder_state", "recurrent_state", "last_action")
