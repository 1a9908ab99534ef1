"""`OnlineLearner` with its training subprocess."""

import inspect
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Discrete

import worldmodel_rl
from support import REPOSITORY_ROOT, load_example_main
from toy_envs import Corridor
from worldmodel_rl import OnlineLearner, UserError
from worldmodel_rl.deploy.agent import Agent
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.stats.metrics_file import read_epochs

SPACES = (Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,)))
TINY_SETTINGS = {"hparams_set": "rlmb_tiny", "eval_world_model": False}


def take_steps(learner, step_count):
    """Runs one episode of a first-order plant that reuses its array. Returns the actions."""
    level = np.zeros(1, np.float32)
    actions = [learner.act(level)]
    for _ in range(step_count):
        level[:] = 0.9 * level + actions[-1]
        actions.append(learner.act(level, -abs(level[0])))
    return np.array(actions[:-1])


def read_replay(directory):
    replay = ReplayBuffer(directory / "data", *SPACES, writable=False)
    replay.close()
    return replay


def find_training_processes(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if child.status() != "zombie" and "-P" in child.cmdline()]


class FailingWriter:
    def write(self, metrics):
        raise ConnectionError("no database")


@pytest.fixture(scope="module")
def closed_run(tmp_path_factory):
    """The directory of a closed run of 70 + 3 steps, and the actions of its first episode."""
    directory = tmp_path_factory.mktemp("online")
    with OnlineLearner(directory, *SPACES, **TINY_SETTINGS) as learner:
        actions = take_steps(learner, 70)
        assert learner.wait_for_training()
        learner.reset()
        learner.act([5.0])
        learner.act([6.0], 1.0, last_action=[0.25])
        with pytest.raises(UserError, match="not finite"):
            learner.act([np.nan], 1.0)
        with pytest.raises(UserError, match="without its reward"):
            learner.act([7.0])
        learner.act([7.0], 2.0)
        learner.act([8.0], 3.0, terminated=True)
        learner.act([9.0])
    return learner, actions


def test_act_has_the_signature_of_agent_act():
    assert inspect.signature(OnlineLearner.act) == inspect.signature(Agent.act)


def test_every_step_is_stored_with_its_action(closed_run):
    learner, actions = closed_run
    replay = read_replay(learner.directory)
    levels = replay["observation"][:71]
    np.testing.assert_array_equal(replay["action"][1:71], actions)
    np.testing.assert_allclose(levels[1:], 0.9 * levels[:-1] + actions, atol=1e-5)
    np.testing.assert_array_equal(replay["reward"][1:71], -abs(levels[1:, 0]))


def test_episode_boundaries_and_executed_actions_are_stored(closed_run):
    rows = read_replay(closed_run[0].directory).get_rows(np.arange(71, 76))
    assert rows["observation"][:, 0].tolist() == [5, 6, 7, 8, 9]
    assert rows["first"].tolist() == [True, False, False, False, True]
    assert rows["terminated"].tolist() == [False, False, False, True, False]
    assert rows["action"][1] == 0.25


def test_closing_trains_on_all_steps_and_finalizes_without_real_steps(closed_run):
    directory = closed_run[0].directory
    results = worldmodel_rl.open_run(directory).results
    assert (results["real_steps"], results["eval_steps"], results["epochs"]) == (73, 0, 2)
    assert sum(epoch["real/steps"] for epoch in read_epochs(directory)) == 73
    assert (directory / "report.html").exists()


def test_directory_loads_as_an_agent(closed_run):
    assert worldmodel_rl.load_agent(closed_run[0].directory).act([0.5]) in SPACES[1]


def test_closed_learner_rejects_act(closed_run):
    with pytest.raises(UserError, match="is closed"):
        closed_run[0].act([0.0])


def test_resuming_with_other_settings_is_rejected(closed_run):
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        OnlineLearner(closed_run[0].directory, *SPACES, **TINY_SETTINGS, seed=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_real_env_frames", 5000),
        ("epochs", 3),
        ("epochs_scale", 0),
        ("real_batch_size", 2),
        ("eval_batch_size", 3),
        ("rl_env_name", "CartPole-v1"),
        ("wrappers", "NormalizeObservation"),
        ("model_free", True),
        ("writers", type("LockedWriter", (FailingWriter,), {"lock": threading.Lock()})()),
    ],
)
def test_unsupported_setting_is_rejected_by_name_before_any_file_is_written(tmp_path, name, value):
    with pytest.raises(UserError, match=f"OnlineLearner .*{name}"):
        OnlineLearner(tmp_path, *SPACES, **{name: value})
    assert not list(tmp_path.iterdir())


def test_model_free_set_is_rejected(tmp_path):
    with pytest.raises(UserError, match="a set that changes model_free"):
        OnlineLearner(tmp_path, *SPACES, "rlmf_tiny")


def test_invalid_space_is_rejected(tmp_path):
    with pytest.raises(UserError, match="observation_space must be a Gymnasium space"):
        OnlineLearner(tmp_path, (3,), Discrete(2))


@pytest.mark.slow
def test_killed_subprocess_is_reported_once_and_loses_no_step(tmp_path):
    with OnlineLearner(tmp_path, *SPACES, **TINY_SETTINGS) as learner:
        take_steps(learner, 5)
        with pytest.raises(UserError, match="Another process is training"):
            OnlineLearner(tmp_path, *SPACES, **TINY_SETTINGS)
        [process] = find_training_processes()
        process.kill()
        call_times = []

        def act_until_failure():
            while len(call_times) < 3000:
                call_times.append(time.monotonic())
                learner.act([0.0], 0.0)
                time.sleep(0.01)

        with pytest.raises(UserError, match=r"Background training failed.*killed by signal 9"):
            act_until_failure()
        take_steps(learner, 2)
    assert read_replay(tmp_path).num_steps == 5 + len(call_times) + 2


@pytest.mark.slow
def test_exception_in_the_final_epoch_is_raised_by_close(tmp_path):
    learner = OnlineLearner(tmp_path, *SPACES, **TINY_SETTINGS, writers=FailingWriter)
    take_steps(learner, 1)
    with pytest.raises(UserError, match=r"ConnectionError: no database\. All 1 real steps are stored"):
        learner.close()


@pytest.mark.slow
def test_run_resumes_with_every_step_after_sigkill(tmp_path):
    program = (
        "import sys; from test_online_learner import *;"
        "learner = OnlineLearner(sys.argv[1], *SPACES, **TINY_SETTINGS);"
        "take_steps(learner, 64); learner.wait_for_training(); learner.reset(); take_steps(learner, 80);"
        "print('ready', flush=True); sys.stdin.read()"
    )
    paths = [str(REPOSITORY_ROOT / name) for name in ("", "tests", "tests/api")]
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {paths}; {program}", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        assert "ready\n" in caller.stdout
        [trainer] = find_training_processes(caller.pid)
        caller.send_signal(signal.SIGKILL)
    with OnlineLearner(tmp_path, *SPACES, **TINY_SETTINGS) as learner:
        assert not trainer.is_running() or trainer.status() == "zombie"
        assert learner.real_steps == 144
        take_steps(learner, 6)
    assert worldmodel_rl.open_run(tmp_path).results["real_steps"] == 150
    assert sum(epoch["real/steps"] for epoch in read_epochs(tmp_path)) == 150


@pytest.mark.slow
def test_run_starts_from_a_log_and_continues_in_an_env(tmp_path):
    worldmodel_rl.collect(Corridor, tmp_path / "log", num_real_env_frames=100)
    env = Corridor()
    spaces = (env.observation_space, env.action_space)
    with OnlineLearner(tmp_path / "run", *spaces, data=tmp_path / "log", **TINY_SETTINGS) as learner:
        action = learner.act(env.reset()[0])
        for _ in range(4):
            observation, reward, *_ = env.step(action)
            action = learner.act(observation, reward, info={"action_mask": [1, 0, 0]})
            assert action == -1
    results = worldmodel_rl.open_run(tmp_path / "run", Corridor).train(20).results
    assert (results["logged_steps"], results["real_steps"]) == (100, 24)


@pytest.mark.slow
def test_constraints_replace_actions_and_are_counted(tmp_path):
    spaces = (Box(-np.inf, np.inf, (2,)), SPACES[1])
    settings = {"constraints": {0: (-1, 1)}, "exogenous": [1], "exploration_share": 0.5, "model_xla": True}
    observation = np.zeros(2)
    levels = []
    interventions = []
    with OnlineLearner(
        tmp_path, *spaces, **TINY_SETTINGS, **settings, baseline_policy=lambda observation: -observation[:1]
    ) as learner:
        for step in range(120):
            action = learner.act(observation, observation[0], exogenous=[[np.sin(step)]])
            interventions.append(learner.intervened)
            observation = np.array([0.9 * observation[0] + 0.5 * action[0], np.sin(step)])
            levels.append(observation[0])
            if step == 64:
                learner.wait_for_training()
    assert any(interventions[:64])
    assert any(interventions[65:])
    assert worldmodel_rl.open_run(tmp_path).results["constraints"]["training"] == {
        "steps": 119,
        "violations": np.sum(np.abs(levels[:-1]) > 1),
        "interventions": sum(interventions[:-1]),
    }


@pytest.mark.slow
def test_closed_run_adds_a_log_without_an_env_and_resumes_online(closed_run, tmp_path):
    directory = shutil.copytree(closed_run[0].directory, tmp_path / "run")
    run = worldmodel_rl.open_run(directory).train(0, data=closed_run[0].directory)
    with OnlineLearner(directory, *SPACES, **TINY_SETTINGS) as learner:
        take_steps(learner, 4)
    assert (run.results["logged_steps"], run.results["real_steps"]) == (73, 77)


@pytest.mark.slow
def test_reward_function_labels_the_log_and_steps_without_a_reward(closed_run, tmp_path):
    settings = {"data": closed_run[0].directory, "reward_function": lambda old, _, new: (new - old)[:, 0]}
    with OnlineLearner(tmp_path, *SPACES, **TINY_SETTINGS, **settings) as learner:
        for level in (1.0, 3.0, 7.0):
            learner.act([level])
    replay = read_replay(tmp_path)
    indices = replay.get_step_indices()
    assert len(indices) == 75
    np.testing.assert_allclose(replay["reward"][indices], np.diff(replay["observation"][:, 0])[indices - 1])


@pytest.mark.slow
def test_example_follows_its_baseline_and_yields_an_ordinary_run(tmp_path):
    run = load_example_main("learn_online")(
        tmp_path / "run", 150, hparams_set="rlmb_tiny", exploration_share=0
    )
    rows = ReplayBuffer(run.directory / "data", Box(0, 2, (1,)), Box(0, 1, (1,)), writable=False)
    rows.close()
    expected_actions = np.clip(1.3 - rows["observation"][:64], 0, 1)
    np.testing.assert_allclose(rows["action"][1:65], expected_actions, atol=1e-6)
    assert run.forecast({"observations": [[0.8]], "actions": []}, [[0.5]] * 3).mean.shape == (3, 1)
    assert all(path.exists() for path in run.export(tmp_path / "export"))
