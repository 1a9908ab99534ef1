"""Builds a run's encoder, model and policy from its `RunSpec`, and adapts envs and datasets to its spaces."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from worldmodel_rl.config import specs
from worldmodel_rl.core import multi_agent, nests
from worldmodel_rl.core.coding import make_space_spec
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.datasets.dataset import Dataset
from worldmodel_rl.envs.gym.types import Env
from worldmodel_rl.envs.gym.wrappers import CastToSpaces
from worldmodel_rl.learners.registry import get_learner_class
from worldmodel_rl.models.encoder import Encoder, FrameStack
from worldmodel_rl.models.family import EncoderSpec
from worldmodel_rl.models.multi_agent_encoder import MultiAgentEncoder
from worldmodel_rl.models.registry import get_model_family
from worldmodel_rl.models.vector_family import make_vector_encoder
from worldmodel_rl.models.vector_model import VectorModel
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.nets.layers import KerasNetwork, initialize_hidden_kernels
from worldmodel_rl.nets.variables import track_captured_variables
from worldmodel_rl.policies.actor_critic import ActorCritic, PolicySpec
from worldmodel_rl.policies.baseline_network import BaselineNetwork
from worldmodel_rl.policies.multi_agent import MultiAgentPolicy
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.image_encodings import COMPONENTS
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.weights import read_array_length

# With wider noise around a baseline, the constraint penalty drives the policy's mean far away from the data
# before the noise has shrunk, to where the learned reward is flat.
_CONSTRAINED_INITIAL_STD = 0.135


def make_encoder(run_spec: RunSpec, weights_path: Path | None = None) -> Encoder:
    """Creates an unfitted encoder, sized to load the file `weights_path` if that is given."""
    hparams = run_spec.hparams
    if isinstance(hparams.world_model, WorldModel):
        return hparams.world_model.encoder
    spec = _make_encoder_spec(run_spec, weights_path)
    if not hparams.model_free:
        return get_model_family(hparams.generative_model).make_encoder(spec)
    if run_spec.uses_frames:
        assert spec.observation_space.shape
        return FrameStack(spec.observation_space.shape, spec.action_space, hparams.frame_stack_size)
    return make_vector_encoder(spec)


def make_larger_encoder(
    run_spec: RunSpec, encoder: Encoder, replay: ReplayBuffer, previous_replay_size: int
) -> Encoder | None:
    """Returns an unfitted replacement for `encoder` if the data needs a larger state, and otherwise None."""
    hparams = run_spec.hparams
    if hparams.model_free or isinstance(hparams.world_model, WorldModel):
        return None
    family = get_model_family(hparams.generative_model)
    return family.make_larger_encoder(_make_encoder_spec(run_spec), encoder, replay, previous_replay_size)


def make_model(run_spec: RunSpec, encoder: Encoder) -> WorldModel:
    """Creates an untrained world model on the states of `encoder`."""
    hparams = run_spec.hparams
    rng = make_host_generator(hparams.seed, "model")
    model: WorldModel
    if hparams.world_model is None:
        model = get_model_family(hparams.generative_model).make_model(rng, encoder, hparams)
    else:
        model = specs.build_component(
            "world_model", hparams.world_model, WorldModel, rng=rng, encoder=encoder, settings=hparams.model
        )
    initialize_hidden_kernels(model, hparams.model.initialiser, rng)
    if hparams.world_model is not None:
        state = model.encoder.initial_state(model.members)
        action = nests.zeros(make_space_spec(run_spec.action_space), model.members)
        track_captured_variables(model, lambda: model.predict(state, action, tf.constant(0, tf.uint64)))
    if (constraints := run_spec.constraints) and isinstance(model, VectorModel):
        columns = model.encoder.find_flat_columns(constraints.columns)
        model.extend_prediction_range(columns, constraints.low, constraints.high)
    model.allows_xla = hparams.model.xla
    return model


def make_policy(run_spec: RunSpec, encoder: Encoder) -> ActorCritic:
    """Creates an untrained policy on the features of `encoder`."""
    hparams = run_spec.hparams
    rng = make_host_generator(hparams.seed, "policy")
    policy_spec = PolicySpec(
        encoder.feature_spec,
        encoder.actions,
        encoder.mask_columns.tolist(),
        bool(hparams.clip_rewards),
        get_learner_class(hparams.base_algo).logit_scale,
    )
    # A custom policy receives these by parameter name, so the keys are public.
    keywords: dict[str, Any] = {
        "rng": rng,
        "task": policy_spec,
        "settings": hparams.policy,
        "network": _make_custom_network(hparams.network, encoder.feature_spec, rng),
    }
    policy_class: type[ActorCritic] = ActorCritic
    if isinstance(encoder, MultiAgentEncoder):
        policy_class = MultiAgentPolicy
        policy_names = multi_agent.get_policy_names(
            hparams.policies, run_spec.observation_space, run_spec.action_space
        )
        keywords["policies"] = policy_names
        keywords["views"] = {agent: encoder.get_view_columns(agent) for agent in policy_names}
    policy: ActorCritic = specs.build_component(
        "actor_critic", hparams.actor_critic or policy_class, ActorCritic, **keywords
    )
    initialize_hidden_kernels(policy, hparams.policy.initialiser, rng)
    if hparams.start_from_baseline:
        policy.baseline = BaselineNetwork(
            rng, encoder.get_action_feature_mask(), encoder.actions, hparams.max_action_deviation
        )
        if hparams.constraints and hparams.max_action_deviation is None:
            policy.action_head.set_std(_CONSTRAINED_INITIAL_STD)
    if hparams.network is not None or hparams.actor_critic is not None:
        features = nests.zeros(encoder.feature_spec, 1)
        track_captured_variables(policy, lambda: policy(features, policy.initial_state(1)))
    return policy


def adapt_env(run_spec: RunSpec, env: Env) -> Env:
    """Returns `env` in the run's spaces. If they are incompatible, closes it and raises `UserError`."""
    run_spaces = (run_spec.observation_space, run_spec.action_space)
    if (env.observation_space, env.action_space) == run_spaces:
        return env
    if run_spec.inferred_spaces and CastToSpaces.can_adapt(env, *run_spaces):
        return CastToSpaces(env, *run_spaces)
    env.close()
    raise UserError(
        f"The run has observation space {run_spec.observation_space} and action space "
        f"{run_spec.action_space}, but the env has {env.observation_space} and {env.action_space}."
    )


def adapt_dataset(run_spec: RunSpec, dataset: Dataset) -> Dataset:
    """Returns `dataset` in the run's spaces. Its frames may be raw or already preprocessed."""
    observation_spaces = [run_spec.observation_space, run_spec.preprocessor.space]
    return dataset.with_spaces(observation_spaces, run_spec.action_space)


def _make_encoder_spec(run_spec: RunSpec, weights_path: Path | None = None) -> EncoderSpec:
    return EncoderSpec(
        run_spec.hparams,
        run_spec.preprocessor.space,
        run_spec.action_space,
        lambda name_suffix: read_array_length(weights_path, name_suffix) if weights_path else None,
        run_spec.exogenous_columns,
        run_spec.get_image_paths(COMPONENTS),
    )


def _make_custom_network(
    network_spec: specs.Spec, feature_spec: tf.TensorSpec, rng: np.random.Generator
) -> tf.Module | None:
    if network_spec is None:
        return None
    network = specs.build_component(
        "network",
        network_spec,
        tf.Module | keras.Layer,
        default_module="keras.layers",
        rng=rng,
        feature_spec=feature_spec,
    )
    if isinstance(network, keras.Layer):
        return KerasNetwork(network, nests.zeros(feature_spec, 1))
    return network
