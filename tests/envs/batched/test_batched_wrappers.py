import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

from toy_envs import Catch, Counter
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.envs.batched.preprocessing import FramePreprocessor
from worldmodel_rl.envs.batched.real import RealBatchEnv
from worldmodel_rl.envs.batched.recording import RecordToReplay
from worldmodel_rl.envs.batched.wrappers import (
    ClipReward,
    EncodeObservation,
    EndOnLifeLoss,
    TimeLimit,
    TransformObservation,
)
from worldmodel_rl.envs.gym.wrappers import StepCallbacks
from worldmodel_rl.models.encoder import FrameStack
from worldmodel_rl.replay.buffer import ReplayBuffer

SEED = tf.constant(0, tf.uint64)


class EnvWithLives(Counter):
    """Loses a life at step 3."""

    def step(self, action):
        return *super().step(action)[:4], {"lives": 3 if self.step_index < 3 else 2}


def run_steps(env, step_count):
    """Resets `env`, takes action 1 `step_count` times, and returns the final state and the step results."""
    state = env.reset(env.initial_state(), tf.fill([env.batch_size], True), SEED)
    results = []
    for _ in range(step_count):
        state, result = env.step(state, tf.ones([env.batch_size], tf.int64), SEED)
        results.append(result)
    return state, results


def test_masked_reset_affects_only_selected_env_and_its_time_limit():
    env = TimeLimit(RealBatchEnv([Counter((9,)), Counter((9,))]), 3)
    state, _ = run_steps(env, 2)
    state = env.reset(state, tf.constant([True, False]), SEED)
    assert env.observe(state).numpy().tolist() == [[0], [2]]
    _, result = env.step(state, tf.ones([2], tf.int64), SEED)
    assert result.truncated.numpy().tolist() == [False, True]
    assert not result.terminated.numpy().any()


def test_real_env_returns_each_extra_under_its_own_name():
    callbacks = {"second": lambda *_: 2.0, "first": lambda *_: 1.0}
    envs = [StepCallbacks(env, callbacks, env) for env in (Counter((9,)), Counter((9,)))]
    env = RealBatchEnv(envs, dict.fromkeys(callbacks, ()))
    env.num_active = 1
    _, [result] = run_steps(env, 1)
    assert {name: values.numpy().tolist() for name, values in result.extras.items()} == {
        "life_lost": [False, False],
        "is_valid": [True, False],
        "callbacks/first": [1, 0],
        "callbacks/second": [2, 0],
    }


def test_replay_stores_rewards_before_clipping(tmp_path):
    replay = ReplayBuffer(tmp_path, Counter.observation_space, Counter.action_space)
    _, results = run_steps(ClipReward(RecordToReplay(RealBatchEnv([Counter((3,))]), replay)), 3)
    assert [float(result.reward[0]) for result in results] == [1, 1, 1]
    assert replay["reward"].tolist() == replay["observation"].ravel().tolist() == [0, 1, 2, 3]
    assert replay["terminated"].tolist() == [0, 0, 0, 1]


def test_end_on_life_loss_terminates_and_subtracts_cost():
    _, results = run_steps(EndOnLifeLoss(RealBatchEnv([EnvWithLives((9,))]), cost=0.5), 4)
    assert [float(result.reward[0]) for result in results] == [1, 2, 2.5, 4]
    assert [bool(result.terminated[0]) for result in results] == [False, False, True, False]


@pytest.fixture
def frame_stack_env():
    preprocessor = FramePreprocessor(Catch.observation_space, HParams(grayscale=True))
    encoder = FrameStack(preprocessor.space.shape, Discrete(3), 3)
    return EncodeObservation(TransformObservation(RealBatchEnv([Catch()]), preprocessor), encoder)


def test_frame_stack_is_ordered_from_oldest_to_newest(frame_stack_env):
    state, _ = run_steps(frame_stack_env, 3)
    ball_rows = frame_stack_env.observe(state).numpy()[0, :21].max(axis=1).argmax(axis=0)
    assert ball_rows.tolist() == [3, 5, 7]


def test_reset_clears_frame_stack(frame_stack_env):
    state, _ = run_steps(frame_stack_env, 3)
    state = frame_stack_env.reset(state, tf.constant([True]), SEED)
    assert not frame_stack_env.observe(state).numpy()[..., :2].any()
