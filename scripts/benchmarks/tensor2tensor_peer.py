"""Times tensor2tensor 1.15.7 on a Pong-sized problem, for `pixel_speed.py`. It runs on Python 3.7.

Weights are untrained and frames are in memory, so neither its input pipeline nor its graph building counts.
"""

from __future__ import annotations

import json
import sys
import tempfile
from typing import Any

import gym
import numpy as np
import tensorflow as tf
from tensor2tensor.models.research import rl
from tensor2tensor.rl import ppo_learner, trainer_model_based_params  # noqa: F401 - It registers the sets.
from tensor2tensor.rl.envs.simulated_batch_env import DummyWorldModelProblem
from tensor2tensor.utils import registry, trainer_lib
from timing import PIXEL_ROLLOUT_LENGTH, measure_calls_per_second

FRAME_SHAPE = (105, 80, 3)
ACTION_SPACE = gym.spaces.Discrete(6)
REWARD_RANGE = (-1, 1)


def make_simulator_factory(loop_hparams: Any) -> Any:
    """Returns a function that creates the simulated env, in-graph or as a Gym env."""
    model = registry.hparams(loop_hparams.generative_model_params)
    return rl.make_simulated_env_fn(
        reward_range=REWARD_RANGE,
        observation_space=gym.spaces.Box(0, 255, FRAME_SHAPE, np.uint8),
        action_space=ACTION_SPACE,
        frame_stack_size=loop_hparams.frame_stack_size,
        frame_height=FRAME_SHAPE[0],
        frame_width=FRAME_SHAPE[1],
        initial_frame_chooser=lambda size: np.zeros(
            [size, loop_hparams.frame_stack_size, *FRAME_SHAPE], np.uint8
        ),
        batch_size=loop_hparams.simulated_batch_size,
        model_name=loop_hparams.generative_model,
        model_hparams=model,
        model_dir=tempfile.mkdtemp(),
    )


def measure_simulator_steps(loop_hparams: Any) -> float:
    """Returns the steps per second through the Gym adapter."""
    env = make_simulator_factory(loop_hparams)(in_graph=False)
    env.reset()
    actions = np.zeros(loop_hparams.simulated_batch_size, np.int32)
    return float(loop_hparams.simulated_batch_size * measure_calls_per_second(lambda: env.step(actions)))


def measure_model_training(loop_hparams: Any) -> float:
    """Returns the predicted frames per second in training."""
    hparams = registry.hparams(loop_hparams.generative_model_params)
    trainer_lib.add_problem_hparams(
        hparams, DummyWorldModelProblem(ACTION_SPACE, REWARD_RANGE, *FRAME_SHAPE[:2])
    )
    features = {}
    for frames, prefix in (("inputs", "input"), ("targets", "target")):
        shape = [hparams.batch_size, getattr(hparams, f"video_num_{prefix}_frames")]
        features[frames] = tf.Variable(
            np.random.default_rng(0).integers(256, size=[*shape, *FRAME_SHAPE]), False
        )
        features[frames] = tf.cast(features[frames], tf.int32)
        for name in ("action", "reward"):
            features[f"{prefix}_{name}"] = tf.ones([*shape, 1], tf.int32)
    tf.train.get_or_create_global_step()
    model = registry.model(loop_hparams.generative_model)(hparams, tf.estimator.ModeKeys.TRAIN)
    update = model.optimize(sum(model(features)[1].values()))
    weight_count = sum(np.prod(variable.shape.as_list()) for variable in tf.trainable_variables())
    print(f"{weight_count:,} weights", file=sys.stderr)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        speed = measure_calls_per_second(lambda: session.run(update))
    return float(hparams.batch_size * hparams.video_num_target_frames * speed)


def measure_ppo_in_simulator(loop_hparams: Any) -> float:
    """Returns the simulated steps per second, including PPO updates."""
    hparams = registry.hparams(loop_hparams.base_algo_params)
    hparams.epoch_length = PIXEL_ROLLOUT_LENGTH
    hparams.eval_every_epochs = 0
    tf.train.get_or_create_global_step()
    with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE):
        iteration, _, initializers = ppo_learner._define_train(
            make_simulator_factory(loop_hparams)(in_graph=True),
            hparams,
            frame_stack_size=loop_hparams.frame_stack_size,
            force_beginning_resets=True,
        )
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for initialize in initializers:
            initialize(session)
        speed = measure_calls_per_second(lambda: session.run(iteration))
    return float(loop_hparams.simulated_batch_size * PIXEL_ROLLOUT_LENGTH * speed)


# The keys are `pixel_speed.WORKLOADS`.
WORKLOADS = {
    "simulator_steps": measure_simulator_steps,
    "model_training": measure_model_training,
    "ppo_in_simulator": measure_ppo_in_simulator,
}


if __name__ == "__main__":
    trainer_lib.restore_checkpoint = lambda *_, **__: 0
    hparams_set, workload = sys.argv[1:]
    print(json.dumps(WORKLOADS[workload](registry.hparams(hparams_set))))
