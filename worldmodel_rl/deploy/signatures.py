"""The serving signatures of the exported agent and simulator. Their names and tensor names are public."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from gymnasium import Space

from worldmodel_rl.core import nests, spaces
from worldmodel_rl.core.coding import make_space_spec
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.deploy.agent_state import AgentState
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle

type Tensors = dict[str, tf.Tensor]
type TensorSpecs = dict[str, tf.TensorSpec]

_SEED_SPEC = {"seed": tf.TensorSpec([], tf.uint64)}


class _SignatureCodec:
    """Converts between a value of `space` and one tensor per leaf, with valid signature names."""

    def __init__(self, space: Space[Any], prefix: str) -> None:
        self._space = space
        self._names = [re.sub(r"\W", "_", path, flags=re.ASCII) for path in spaces.get_leaves(space, prefix)]
        if len({name.lower() for name in self._names}) < len(self._names):
            self._names = [f"{name}_{i}" for i, name in enumerate(self._names)]

    def get_specs(self, batch_size: int | None) -> TensorSpecs:
        return self.encode(nests.make_batch_spec(make_space_spec(self._space), batch_size))

    def encode(self, value: Nest) -> Tensors:
        return dict(zip(self._names, spaces.flatten_value(self._space, value), strict=True))

    def decode(self, tensors: Tensors) -> Nest:
        return spaces.unflatten_value(self._space, (tensors[name] for name in self._names))


class _StateCodec:
    """Converts losslessly between a nest of batches and the float64 tensor `state`, [batch, size]."""

    def __init__(self, example: Nest) -> None:
        self._spec = nests.get_element_spec(example)
        self._sizes = [spec.shape.num_elements() for spec in tf.nest.flatten(self._spec)]

    def get_specs(self, batch_size: int | None) -> TensorSpecs:
        return {"state": tf.TensorSpec([batch_size, sum(self._sizes)], tf.float64)}

    def encode(self, state: Nest) -> Tensors:
        leaves = tf.nest.flatten(state)
        batch_size = tf.shape(leaves[0])[0]
        columns = [
            tf.reshape(tf.cast(leaf, tf.float64), [batch_size, size])
            for leaf, size in zip(leaves, self._sizes, strict=True)
            if size
        ]
        return {"state": tf.concat(columns, 1)}

    def decode(self, tensors: Tensors) -> Nest:
        state = tensors["state"]
        leaves = [
            tf.reshape(tf.cast(columns, spec.dtype), [state.shape[0], *spec.shape])
            for columns, spec in zip(
                tf.split(state, self._sizes, 1), tf.nest.flatten(self._spec), strict=True
            )
        ]
        return tf.nest.pack_sequence_as(self._spec, leaves)


class AgentFunction:
    """A policy as a pure function of named tensors.

    A stateful policy also takes `reward` and `state`, and returns the next `state`. A `state` of zeros starts
    an episode.
    """

    def __init__(self, policy_bundle: PolicyBundle) -> None:
        self._policy_bundle = policy_bundle
        self._observation_codec = _SignatureCodec(policy_bundle.run_spec.observation_space, "observation")
        self._action_codec = _SignatureCodec(policy_bundle.run_spec.action_space, "action")
        # The leading flag is true once the episode has started.
        self._state_codec = _StateCodec((tf.zeros([1], tf.bool), AgentState.make_initial(policy_bundle)))
        self._is_stateful = policy_bundle.policy.is_recurrent or policy_bundle.encoder.has_memory

    def make_signatures(self) -> dict[str, Any]:
        """Traces the signatures for any batch size.

        `serving_default` takes the most likely action, `sample` samples at temperature 1, and `act` at the
        default temperature of `Agent.act`.
        """
        specs = self.get_input_specs(None)
        seed_spec = {"seed": tf.TensorSpec([None], tf.uint64)}
        variants = {
            "serving_default": (0.0, specs),
            "sample": (1.0, specs | seed_spec),
            "act": (self._policy_bundle.deployed_temperature, specs | seed_spec),
        }
        return {
            name: _trace_signature(functools.partial(self._compute_batch_outputs, temperature), input_specs)
            for name, (temperature, input_specs) in variants.items()
        }

    def get_input_specs(self, batch_size: int | None) -> TensorSpecs:
        """Returns the input specs of `serving_default` for `batch_size`."""
        specs = self._observation_codec.get_specs(batch_size)
        if self._is_stateful:
            specs |= self._state_codec.get_specs(batch_size)
            specs["reward"] = tf.TensorSpec([batch_size], tf.float32)
        return specs

    def compute_outputs(self, inputs: Tensors, temperature: float = 0.0) -> Tensors:
        """Runs one policy step on `inputs` of batch size 1. Sampling requires a `seed` among them."""
        bundle = self._policy_bundle
        coding = bundle.encoder.actions
        observation = bundle.run_spec.preprocessor(self._observation_codec.decode(inputs))
        observation_features = bundle.encoder.encode_observation(observation)
        state = AgentState.make_initial(bundle)._replace(encoder_state=observation_features)
        if self._is_stateful:
            has_started, state = self._state_codec.decode(inputs)
            state = state.apply_step(bundle, observation_features, inputs["reward"], ~has_started)
        features = bundle.encoder.features(state.encoder_state)
        distribution, value, recurrent_state = bundle.policy(features, state.recurrent_state)
        if temperature or type(bundle.policy).act is not ActorCritic.act:
            seed = inputs["seed"][0] if "seed" in inputs else tf.constant(0, tf.uint64)
            recurrent_state, policy_step = bundle.policy.act(
                state.recurrent_state, features, tf.constant(temperature, tf.float32), seed
            )
            action = policy_step.action
        else:
            action = coding.to_action(distribution.mode())
        outputs = self._action_codec.encode(action) | {"value": value}
        if coding.num_logits:
            outputs["probabilities"] = coding.compute_probabilities(distribution.logits)
        if self._is_stateful:
            next_state = AgentState(state.encoder_state, recurrent_state, action)
            outputs |= self._state_codec.encode((tf.ones([1], tf.bool), next_state))
        return outputs

    def _compute_batch_outputs(self, temperature: float, inputs: Tensors) -> Tensors:
        def compute_row_outputs(row: Tensors) -> Tensors:
            return dict(nests.index(self.compute_outputs(nests.index(row, None), temperature), 0))

        spec = nests.infer_output_spec(
            lambda: self.compute_outputs(nests.zeros(nests.get_element_spec(inputs), 1))
        )
        return dict(tf.map_fn(compute_row_outputs, inputs, fn_output_signature=spec))


def make_simulator_signatures(model_bundle: ModelBundle, batch_size: int) -> dict[str, Any]:
    """Traces the simulator's `reset`, `start_from` and `step` (also `serving_default`) for `batch_size`."""
    model = model_bundle.model
    env = model_bundle.make_simulator(batch_size)
    state_codec = _StateCodec(env.initial_state())
    action_codec = _SignatureCodec(model_bundle.run_spec.action_space, "action")
    observation_codec = _SignatureCodec(model_bundle.run_spec.preprocessor.space, "observation")

    def encode_outputs(state: Nest) -> Tensors:
        return state_codec.encode(state) | observation_codec.encode(model.decode(state))

    def reset(inputs: Tensors) -> Tensors:
        return encode_outputs(env.reset(env.initial_state(), tf.ones([batch_size], tf.bool), inputs["seed"]))

    def start_from(inputs: Tensors) -> Tensors:
        return encode_outputs(model.encoder.encode_initial_state(observation_codec.decode(inputs)))

    def step(inputs: Tensors) -> Tensors:
        coding = model.encoder.actions
        action = coding.unflatten(coding.flatten(action_codec.decode(inputs)))
        next_state, result = env.step(state_codec.decode(inputs), action, inputs["seed"])
        return encode_outputs(next_state) | {"reward": result.reward, "terminated": result.terminated}

    step_specs = state_codec.get_specs(batch_size) | action_codec.get_specs(batch_size) | _SEED_SPEC
    step_signature = _trace_signature(step, step_specs)
    return {
        "serving_default": step_signature,
        "step": step_signature,
        "reset": _trace_signature(reset, _SEED_SPEC),
        "start_from": _trace_signature(start_from, observation_codec.get_specs(batch_size)),
    }


def _trace_signature(function: Callable[[Tensors], Tensors], specs: Mapping[str, tf.TensorSpec]) -> Any:
    named_specs = {name: tf.TensorSpec.from_spec(spec, name) for name, spec in specs.items()}
    return nests.make_tf_function(lambda **inputs: function(inputs), xla=False).get_concrete_function(
        **named_specs
    )
