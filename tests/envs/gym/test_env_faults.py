"""Invalid results, observations outside their bounds, and timeouts."""

import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from worldmodel_rl import UserError
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import spaces
from worldmodel_rl.envs.batched.real import validate_step_result
from worldmodel_rl.runs.env_factory import make_env, make_envs

VECTOR_SPACE = Box(-1, 1, (2,))
IMAGE_SPACE = Box(0, 1, (16, 16, 3))


class ConstantEnv(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, observation=(0, 0), info=None, space=VECTOR_SPACE):
        self.observation_space = space
        self.observation = observation
        self.info = info

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        return self.observation, 0.0, False, False, self.info


class BlockingEnv(ConstantEnv):
    """Action 1 blocks until `release` is set. Every call records its thread."""

    def __init__(self):
        super().__init__()
        self.release = threading.Event()
        self.closed = threading.Event()
        self.threads = {threading.current_thread()}

    def step(self, action):
        self.threads.add(threading.current_thread())
        if action:
            self.release.wait(60)
        return super().step(action)

    def close(self):
        self.closed.set()


def call_on_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    "settings", [{}, {"action_repeat": 2}, {"wrappers": "RecordEpisodeStatistics"}], ids=str
)
def test_info_of_none_becomes_dict(settings):
    with make_env(HParams(**settings), ConstantEnv) as env:
        assert isinstance(env.reset()[1], dict)
        assert isinstance(env.step(0)[4], dict)


def test_info_of_other_type_raises():
    with make_env(HParams(), lambda: ConstantEnv(info=[1])) as env, pytest.raises(UserError, match="info"):
        env.reset()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return"),
        ((0, "high", False, False, {}), "reward 'high'"),
        ((0, [1, [2]], False, False, {}), "reward"),
        ((0, 0.0, np.array([True, False]), False, {}), "terminated="),
    ],
)
def test_invalid_step_result_raises(result, message):
    with pytest.raises(UserError, match=message):
        validate_step_result(result)


def test_ragged_observation_raises_in_bounds_check():
    with (
        make_env(HParams(), lambda: ConstantEnv([0, [1, 2]])) as env,
        pytest.raises(UserError, match="ragged"),
    ):
        env.reset()


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (VECTOR_SPACE, [0, [1, 2]], "ragged"),
        (Box(0, 255, (1,), np.uint8), [300], "uint8 cannot hold"),
        (Box(0, 255, (1,), np.uint8), [-1], "uint8 cannot hold"),
        (VECTOR_SPACE, [0, 1e300], "float32 cannot hold"),
    ],
)
def test_value_that_space_cannot_represent_raises(space, value, message):
    with pytest.raises(UserError, match=message):
        spaces.validate_value(space, value, "The value")


def test_observation_outside_bounds_is_kept_and_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("worldmodel_rl"), "handlers", [caplog.handler])
    with make_env(HParams(), lambda: ConstantEnv([0, 7])) as env:
        assert env.reset()[0] == env.step(0)[0] == [0, 7]
    [message] = caplog.messages
    assert "element 1 is 7" in message


def test_image_that_would_saturate_raises():
    image = np.full(IMAGE_SPACE.shape, 200.0)
    env = make_env(HParams(), lambda: ConstantEnv(image, space=IMAGE_SPACE))
    with env, pytest.raises(UserError, match="Frames are scaled by these bounds"):
        env.reset()


@pytest.mark.parametrize("is_created_on_main_thread", [True, False])
def test_timeout_on_other_thread_raises_while_env_is_blocked(is_created_on_main_thread):
    def create_env():
        return make_env(HParams(env_timeout=0.1), BlockingEnv)

    env = create_env() if is_created_on_main_thread else call_on_thread(create_env)
    with pytest.raises(UserError, match=r"env_timeout=0\.1"):
        call_on_thread(lambda: env.step(1))
    env.close()
    assert not env.unwrapped.closed.is_set()
    env.unwrapped.release.set()
    assert env.unwrapped.closed.wait(10)


@pytest.mark.parametrize(("env_timeout", "uses_calling_thread"), [(None, True), (60, False)])
def test_env_is_created_and_stepped_on_one_thread(env_timeout, uses_calling_thread):
    def step_env():
        with make_env(HParams(env_timeout=env_timeout), BlockingEnv) as env:
            env.step(0)
        return env.unwrapped.threads, threading.current_thread()

    [env_thread], calling_thread = call_on_thread(step_env)
    assert (env_thread is calling_thread) == uses_calling_thread


def test_child_of_env_subprocess_reads_empty_standard_input():
    class ChildProcessEnv(gymnasium.Env):
        observation_space = action_space = Discrete(2)

        def reset(self, seed=None):
            command = [sys.executable, "-Sc", "import sys; print(len(sys.stdin.read()))"]
            return int(subprocess.check_output(command, timeout=20)), {}

    with make_envs(HParams(real_env_processes=True), ChildProcessEnv, 1)[0] as env:
        assert env.reset()[0] == 0
