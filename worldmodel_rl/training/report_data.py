"""The network outputs that the report shows. They are stored as JSON, so the report loads no networks."""

import base64
import contextlib
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import tensorflow as tf

from worldmodel_rl.config.evaluation_request import EvaluationRequest
from worldmodel_rl.core import nests, spaces
from worldmodel_rl.core.coding import ActionCoding
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.deploy.rendering import render_observation
from worldmodel_rl.deploy.rollout_sampler import has_scalar_columns
from worldmodel_rl.evaluation.evaluator import Evaluator
from worldmodel_rl.learners.model_evaluator import HORIZONS, OpenLoopRollout
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.training.trainer import Trainer

_MAX_SERIES_COUNT = 8
_MAX_EPISODE_ROWS = 256
_NUM_SIMULATED_EPISODES = 32


def build_report_data(trainer: Trainer) -> dict[str, Any]:
    """Returns the content of `exhibits.json`.

    It holds the policy's outputs over one episode and, for a world model, its open-loop predictions and the
    policy's simulated returns.
    """
    policy_bundle = trainer.policy_bundle
    model_bundle = trainer.make_model_bundle()
    phase = trainer.model_based_phase
    replay = trainer.replay
    is_model_only = policy_bundle.run_spec.is_model_only
    report_data: dict[str, Any] = {"has_only_images": not has_scalar_columns(policy_bundle.run_spec)}
    if not is_model_only:
        report_data["episode"] = _compute_policy_outputs(
            policy_bundle, replay, phase.experience if phase else None
        )
    if phase and model_bundle and policy_bundle.run_spec.hparams.eval_world_model:
        report_data["forecasts"] = [
            _compare_rollout(rollout, model_bundle, replay)
            for rollout in phase.model_evaluator.sample_rollouts
        ]
        report_data["imagined_returns"] = (
            []
            if is_model_only or phase.model.is_compute_heavy
            else _compute_simulated_returns(policy_bundle, model_bundle)
        )
    return report_data


def _compute_simulated_returns(policy_bundle: PolicyBundle, model_bundle: ModelBundle) -> list[float]:
    # The action filter would multiply the cost of each simulated step by several hundred.
    hparams = policy_bundle.run_spec.hparams.replace(
        {"eval_batch_size": _NUM_SIMULATED_EPISODES, "constraints": None}
    )
    request = EvaluationRequest(mode="agent_simulated")
    rng = make_host_generator(hparams.seed, "imagined returns")
    evaluator = Evaluator(policy_bundle.with_hparams(hparams), None, request, model_bundle)
    with contextlib.closing(evaluator):
        return evaluator.run_episodes(hparams.eval_sampling_temps[0], rng).returns


def _compare_rollout(
    rollout: OpenLoopRollout, model_bundle: ModelBundle, replay: ReplayBuffer
) -> dict[str, Any]:
    """Returns series and frames as (real, predicted) pairs, for the same start state and actions."""
    run_spec = model_bundle.run_spec
    space = run_spec.preprocessor.space
    real = replay.get_observations(rollout.indices)
    predicted = nests.to_numpy(model_bundle.model.decode(rollout.states))
    real_rewards = replay["reward"][rollout.indices[1:]]
    series = {"reward so far": (np.append(0, real_rewards.cumsum()), np.append(0, rollout.rewards.cumsum()))}
    real_columns = _split_columns(space, real, "observation")
    predicted_columns = _split_columns(space, predicted, "observation")
    for name in list(real_columns)[:_MAX_SERIES_COUNT]:
        series[name] = (real_columns[name], predicted_columns[name])
    frames = {}
    if any(map(spaces.is_image, spaces.get_leaves(space).values())):
        frames = {
            step: [_encode_png(nests.index(sequence, step), run_spec) for sequence in (real, predicted)]
            for step in (0, *HORIZONS)
            if step < len(rollout.indices)
        }
    return {
        "series": {name: [_to_json_list(values) for values in pair] for name, pair in series.items()},
        "frames": frames,
    }


def _compute_policy_outputs(
    policy_bundle: PolicyBundle, replay: ReplayBuffer, experience: Experience | None
) -> dict[str, Any]:
    """Returns the policy's outputs on the first `_MAX_EPISODE_ROWS` rows of the last completed episode."""
    encoder = policy_bundle.encoder
    policy = policy_bundle.policy
    coding = encoder.actions
    start_indices = np.array([replay.find_last_episode_start()])
    indices = replay.get_sequence_indices(start_indices, _MAX_EPISODE_ROWS)[:, 0]
    indices = indices[indices != NO_INDEX]
    states = experience.get_states(indices) if experience else _encode_episode(encoder, replay, indices)
    features = encoder.features(states)
    rewards = replay["reward"][indices]
    recurrent_state = policy.initial_state(1)
    if policy.memory_size:
        actions = replay.get_actions(indices)
        outputs = []
        for step in range(len(indices)):
            if step:
                action = nests.index(actions, [step])
                recurrent_state = policy.record_transition(recurrent_state, action, rewards[[step]])
            distribution, value, recurrent_state = policy(features[step : step + 1], recurrent_state)
            outputs.append((distribution.mode(), distribution.logits, value))
        mode, logits, values = _concatenate_nests(outputs)
    else:
        distribution, values, _ = policy(features, recurrent_state)
        mode = distribution.mode()
        logits = distribution.logits
    action_columns = _split_columns(coding.space, nests.to_numpy(coding.to_action(mode)), "action")
    action_names = list(action_columns)[:_MAX_SERIES_COUNT] if coding.num_reals else []
    return {
        "probabilities": _compute_top_probabilities(coding, logits),
        "actions": {name: _to_json_list(action_columns[name]) for name in action_names},
        "values": _to_json_list(values),
        "rewards": _to_json_list(rewards),
    }


def _encode_episode(encoder: Encoder, replay: ReplayBuffer, indices: np.ndarray) -> Nest:
    """Returns the encoder states [time, ...] of the consecutive rows `indices` of one episode."""
    observations = replay.get_observations(indices)
    observation_features = encoder.encode_observation(observations)
    states = [encoder.encode_initial_state(nests.index(observations, slice(1)))]
    action_features = encoder.actions.to_features(replay.get_actions(indices))
    for step in range(1, len(indices)):
        step_features = nests.index(observation_features, slice(step, step + 1))
        states.append(encoder.update_state(states[-1], action_features[step : step + 1], step_features))
    return _concatenate_nests(states)


def _concatenate_nests(batches: Sequence[Nest]) -> Nest:
    return tf.nest.map_structure(lambda *leaves: tf.concat(leaves, 0), *batches)


def _compute_top_probabilities(coding: ActionCoding, logits: tf.Tensor) -> dict[str, list[float | None]]:
    """Returns the probability series of the discrete actions with the highest mean probability."""
    probabilities = coding.compute_probabilities(logits).numpy()
    names = coding.get_logit_names()
    top_indices = np.sort(np.argsort(-probabilities.mean(axis=0), kind="stable")[:_MAX_SERIES_COUNT])
    return {names[index]: _to_json_list(probabilities[:, index]) for index in top_indices}


def _split_columns(space: Any, values: Nest, root_name: str) -> dict[str, np.ndarray]:
    """Splits `values` [time, ...] into one named series per scalar. Image leaves are omitted."""
    columns: dict[str, np.ndarray] = {}
    leaf_spaces = spaces.get_leaves(space, root_name)
    for (name, leaf_space), leaf in zip(
        leaf_spaces.items(), spaces.flatten_value(space, values), strict=True
    ):
        if not spaces.is_image(leaf_space):
            leaf_columns = leaf.reshape(len(leaf), -1).T
            for index, column in enumerate(leaf_columns):
                columns[f"{name}/{index}" if len(leaf_columns) > 1 else name] = column
    return columns


def _to_json_list(values: Any) -> list[float | None]:
    """Converts `values` to floats, with None for NaN and infinity."""
    return [value if math.isfinite(value) else None for value in np.asarray(values, np.float64).tolist()]


def _encode_png(observation: Nest, run_spec: RunSpec) -> str:
    """Renders `observation` as a base64-encoded PNG image."""
    buffer = io.BytesIO()
    PIL.Image.fromarray(render_observation(observation, run_spec)).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()
