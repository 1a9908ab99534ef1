import os
import subprocess
import sys

import pytest

from toy_envs import Rain
from worldmodel_rl import UserError
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.runs.env_factory import make_envs

SCRIPT_WITHOUT_MAIN_GUARD = """
import os, sys, gymnasium
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.runs.env_factory import make_envs

class LocalEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        print("output of the env")
        return 1, {"pid": os.getpid(), "has_tensorflow": "tensorflow" in sys.modules}

gymnasium.register("Local-v0", "__main__:LocalEnv", max_episode_steps=7)
with make_envs(HParams(rl_env_name="Local-v0", real_env_processes=True), None, 1)[0] as env:
    info = env.reset()[1]
    print(info["pid"] != os.getpid(), info["has_tensorflow"], env._max_episode_steps)
"""


def make_subprocess_envs(env_count):
    """Returns envs that raise at step 2, and whose process exits with code 9 on action 2."""

    # A local class is pickled by value, so the subprocess does not import this module.
    class ExitingEnv(Rain):
        def step(self, action):
            return os._exit(9) if action == 2 else super().step(action)

    return make_envs(HParams(real_env_processes=True), lambda: ExitingEnv(failure_step=2), env_count)


def test_env_from_unguarded_script_runs_in_subprocess_without_tensorflow():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT_WITHOUT_MAIN_GUARD], text=True)
    assert output == "True False 7\n"


def test_concurrent_steps_return_each_envs_own_result():
    first_env, second_env = make_subprocess_envs(2)
    with first_env, second_env:
        first_env.reset(seed=0)
        second_env.reset(seed=0)
        first_env.step_async(0)
        second_env.step_async(1)
        assert first_env.receive()[0][29].argmax() == 16
        assert second_env.receive()[0][29].argmax() == 18


def test_exception_is_reraised_with_subprocess_traceback():
    [env] = make_subprocess_envs(1)
    with env:
        env.reset(seed=0)
        env.step(0)
        with pytest.raises(ConnectionError, match=r"(?s)disconnected.*toy_envs.py.*in step"):
            env.step(0)


def test_subprocess_exit_raises_error_with_exit_code():
    [env] = make_subprocess_envs(1)
    with env:
        env.reset(seed=0)
        with pytest.raises(UserError, match="exited with code 9"):
            env.step(2)
