import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from toy_envs import Corridor, Counter
from worldmodel_rl import UserError
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.spaces import make_zero_value
from worldmodel_rl.envs.gym.wrappers import get_max_episode_steps
from worldmodel_rl.runs.env_factory import make_env

RESET_OPTIONS = {"low": 0.01, "high": 0.01}


class EnvWithActionMask(Counter):
    def action_masks(self):
        return [True, self.step_index > 0]


def make_cart_pole(**settings):
    return make_env(HParams(rl_env_name="CartPole-v1", **settings))


def test_action_repeat_sums_rewards_and_stops_at_termination():
    env = make_env(HParams(action_repeat=2, skipped_steps=1), Corridor)
    env.reset()
    assert [env.step(1)[:3] for _ in range(3)] == [(12, -3, False), (14, -3, False), (15, 10, True)]


def test_action_repeat_divides_time_limit():
    assert get_max_episode_steps(make_cart_pole(action_repeat=3)) == 167


def test_default_noop_is_action_nearest_to_zero():
    assert make_zero_value(Box(np.float32([1, -1]), np.float32([2, 1]))).tolist() == [1, 0]


def test_wrappers_setting_accepts_specs_and_callables():
    env = make_cart_pole(
        wrappers=[
            {"type": "TimeLimit", "max_episode_steps": 1},
            lambda env: gymnasium.wrappers.ClipReward(env, 0, 0.5),
        ]
    )
    env.reset()
    assert env.step(0)[1:4] == (0.5, False, True)


def test_reset_options_are_passed_to_env():
    observation, _ = make_cart_pole(reset_options=RESET_OPTIONS).reset()
    assert observation == pytest.approx([0.01] * 4)


def test_callback_result_is_stored_in_info():
    callbacks = {"position": lambda env, observation, info: observation[0]}
    env = make_cart_pole(reset_options=RESET_OPTIONS, callbacks=callbacks)
    env.reset()
    *_, info = env.step(0)
    assert info["callbacks"] == {"position": pytest.approx(0.0102)}


def test_callback_with_undeclared_shape_raises():
    env = make_cart_pole(callbacks={"all": lambda env, observation, info: observation})
    env.reset()
    with pytest.raises(UserError, match="Callback 'all' returned"):
        env.step(0)


def test_action_mask_is_added_to_observation():
    env = make_env(HParams(action_masks=True), EnvWithActionMask)
    observations = [env.reset()[0], env.step(0)[0]]
    assert [observation["action_mask"].tolist() for observation in observations] == [[1, 0], [1, 1]]
    assert all(observation in env.observation_space for observation in observations)
