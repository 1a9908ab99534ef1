"""The batched wrapper stack of real envs, shared by training, test episodes and evaluation."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.nests import Nest
from worldmodel_rl.envs.batched.batch_env import BatchEnv
from worldmodel_rl.envs.batched.real import RealBatchEnv, reset_env
from worldmodel_rl.envs.batched.recording import HostStepRecorder, RecordToReplay
from worldmodel_rl.envs.batched.wrappers import ClipReward, EncodeObservation, TimeLimit, TransformObservation
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.evaluation.constraint_enforcement import EnforceConstraints
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.stats.step_statistics import StepStatistics


class RealEnvStack(NamedTuple):
    """A batch of real envs, wrapped for a `Collector`."""

    env: BatchEnv  # The outermost wrapper.
    base_env: RealBatchEnv  # The innermost batch env.
    emit_policy_events: Callable[[tf.Tensor, PolicyStep], list[tf.Tensor]]  # The collector's `before_step`.


def build_real_env_stack(
    envs: Sequence[Env],
    policy_bundle: PolicyBundle,
    statistics: StepStatistics,
    *,
    max_episode_steps: int | None,
    first_env_index: int = 0,
    callback_shapes: Mapping[str, tuple[int, ...]] | None = None,
    reset_function: Callable[[Env, int | None], tuple[Any, dict[str, Any]]] = reset_env,
    replay: ReplayBuffer | None = None,
    append_rows: Callable[[np.ndarray], None] | None = None,
    clip_rewards: bool = False,
    observe_states: bool = False,
    get_baseline_actions: Callable[[], Nest] | None = None,
) -> RealEnvStack:
    """Batches `envs`, and applies the time limit, preprocessing, recording, reward clipping and encoding.

    In this order, the replay buffer stores truncations, preprocessed observations and unclipped rewards.
    Constraints are enforced outside all of these, so it also stores the executed actions.

    Args:
        envs: Gymnasium envs that have the run's spaces.
        policy_bundle: Supplies the preprocessor, the encoder, and the policy whose events are emitted.
        statistics: Receives each reset and step, before any wrapper is applied.
        max_episode_steps: The length at which episodes are truncated. None or a value below 1 disables it.
        first_env_index: The index of `envs[0]` in `statistics` and `replay`.
        callback_shapes: The shape of each callback result to record.
        reset_function: Resets one env, given a seed or None.
        replay: Receives each reset and step, unless it is None.
        append_rows: Replaces `replay.append`.
        clip_rewards: Whether to replace each reward with its sign.
        observe_states: Whether observations are encoder states, as a planner needs, instead of features.
        get_baseline_actions: See `EnforceConstraints`.
    """
    base_env = RealBatchEnv(envs, callback_shapes, reset_function, statistics, first_env_index)
    env: BatchEnv = base_env
    if max_episode_steps is not None and max_episode_steps > 0:
        env = TimeLimit(env, max_episode_steps)
    env = TransformObservation(env, policy_bundle.run_spec.preprocessor)
    if replay is not None:
        run_spec = policy_bundle.run_spec
        # An emulator's batch completes at once, and its frames are preprocessed faster in the graph.
        record_in_graph = len(envs) == 1 or bool(run_spec.hparams.game)
        if not record_in_graph:
            base_env.step_recorder = HostStepRecorder(
                replay, append_rows, run_spec.preprocessor, max_episode_steps or 0, first_env_index
            )
        env = RecordToReplay(
            env, replay, append_rows, first_env_index=first_env_index, record_steps=record_in_graph
        )
    if clip_rewards:
        env = ClipReward(env)
    env = EncodeObservation(env, policy_bundle.encoder, observe_states=observe_states)
    if policy_bundle.run_spec.constraints:
        env = EnforceConstraints(env, policy_bundle, operator.itemgetter(1), statistics, get_baseline_actions)
    return RealEnvStack(env, base_env, functools.partial(base_env.emit_policy_events, policy_bundle.policy))
