"""A saved world model as a stateful batch of envs on NumPy arrays, which the Gym adapters wrap."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.reward_function import RewardFunction
from worldmodel_rl.core import nests, random, spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.deploy.agent_state import REWARD_SPACE
from worldmodel_rl.deploy.simulator_policy import SimulatorPolicy
from worldmodel_rl.envs.batched.batch_env import StepResult
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle

MAX_BATCH_SIZE = 65536


class Simulator:
    """Holds the model state of `batch_size` envs. All returned arrays are copies that the caller owns."""

    def __init__(
        self,
        model_dir: PathLike,
        policy_dir: PathLike,
        batch_size: int,
        components: Mapping[str, Any],
        *,
        random_starts: bool,
        reward_function: RewardFunction | None = None,
    ) -> None:
        self._reward_function = reward_function
        self._model_bundle = ModelBundle.load(model_dir, components)
        self.run_spec = self._model_bundle.run_spec
        self.observation_space = self.run_spec.preprocessor.space
        self.action_space = self.run_spec.action_space
        self._model = self._model_bundle.model
        self._batch_size = batch_size
        self._env = self._model_bundle.make_simulator(batch_size, random_starts=random_starts)
        self._state = nests.make_variables(self._env.initial_state())
        self._compiled_reset = nests.make_tf_function(self._reset_state)
        self._compiled_step = nests.make_tf_function(self._step_state, xla=self._env.use_xla)
        self._compiled_decode = nests.make_tf_function(
            lambda: self._model.decode(self._read_state()), xla=False
        )
        self._compiled_uncertainty = nests.make_tf_function(
            lambda action: self._model.uncertainty(self._read_state(), action), xla=self._env.use_xla
        )
        self._policy_dir = policy_dir
        self._components = components
        self._policy: SimulatorPolicy | None = None
        # A recurrent policy must see every step, so it is loaded now. Other policies are loaded on first use.
        # A load error is deferred to `compute_policy_outputs`, since the simulator works without a policy.
        self._recurrent_policy: SimulatorPolicy | None = None
        with contextlib.suppress(UserError):
            hparams = PolicyBundle.locate(policy_dir)[0].hparams
            if (hparams.policy.memory_size or hparams.actor_critic) and self._load_policy().is_recurrent:
                self._recurrent_policy = self._load_policy()
        self._lacks_rewards = np.zeros(batch_size, bool)  # Where a history had actions but no rewards.

    def reset(self, mask: np.ndarray, seed: np.uint64) -> None:
        """Resets the envs where `mask` is true to sampled real states."""
        self._compiled_reset(tf.constant(mask), tf.constant(seed))
        self._lacks_rewards[mask] = False
        if self._recurrent_policy:
            self._recurrent_policy.reset(mask)

    def reset_to_history(
        self,
        mask: np.ndarray,
        observations: Sequence[Any],
        actions: Sequence[Any],
        rewards: Sequence[Any] | None = None,
    ) -> None:
        """Resets the envs where `mask` is true to the state at the end of a history.

        Each element of the history is one value for all envs, or a batch with one per env. Only a recurrent
        policy reads `rewards`.
        """
        if not len(observations) or len(actions) != len(observations) - 1:
            raise UserError(
                "A history must have n >= 1 observations and n - 1 actions, "
                f"got {len(observations)} observations and {len(actions)} actions."
            )
        if rewards is not None and len(rewards) != len(actions):
            raise UserError(
                f"A history with {len(actions)} actions must have as many rewards, got {len(rewards)}."
            )
        reward_batches = [
            self._make_batch(REWARD_SPACE, reward, "A reward")
            for reward in (() if rewards is None else rewards)
        ]
        encoder = self._model.encoder
        action_batches = [self._make_action_batch(action) for action in actions]
        states = [encoder.encode_initial_state(self._make_observation_batch(observations[0]))]
        for action, observation in zip(action_batches, observations[1:], strict=True):
            states.append(encoder.observe(states[-1], action, self._make_observation_batch(observation)))
        nests.assign_variables(self._state, nests.where(tf.constant(mask), states[-1], self._read_state()))
        self._lacks_rewards[mask] = len(reward_batches) < len(action_batches)
        if self._recurrent_policy:
            self._recurrent_policy.reset(mask)
            for state, action, reward in zip(states, action_batches, reward_batches, strict=False):
                self._recurrent_policy.record_transition(mask, state, action, reward)

    def step(self, actions: Any, seed: np.uint64) -> StepResult:
        """Simulates one step of every env with `actions`."""
        actions = self._make_action_batch(actions)
        previous_state = self._read_state() if self._recurrent_policy else None
        observations = self.get_observations() if self._reward_function else None
        result: StepResult = nests.to_numpy(self._compiled_step(actions, tf.constant(seed)))
        if self._reward_function:
            arguments = (observations, nests.to_numpy(actions), self.get_observations(), self._batch_size)
            result = result._replace(reward=self._reward_function.compute_rewards(*arguments))
        if self._recurrent_policy:
            mask = np.ones(self._batch_size, bool)
            self._recurrent_policy.record_transition(mask, previous_state, actions, result.reward)
        return result

    def get_observations(self) -> Nest:
        """Decodes the current state of each env into an observation."""
        return nests.to_numpy(self._compiled_decode())

    def compute_uncertainty(self, actions: Any) -> np.ndarray:
        """Returns the model's uncertainty about the result of `actions`, [batch]."""
        return np.array(self._compiled_uncertainty(self._make_action_batch(actions)))

    def compute_policy_outputs(self) -> dict[str, Nest]:
        """Returns the trained policy's outputs at the current state of each env."""
        if self._recurrent_policy and self._lacks_rewards.any():
            raise UserError(
                'The recurrent policy reads rewards. Add "rewards" to the history in the reset options.'
            )
        return dict(nests.to_numpy(self._load_policy().compute_outputs(self._read_state())))

    def _load_policy(self) -> SimulatorPolicy:
        """Loads the policy on the first call, and returns the cached one afterward."""
        if self._policy is None:
            policy_bundle = PolicyBundle.load(self._policy_dir, self._components)
            if not policy_bundle.is_compatible_with(self._model_bundle):
                raise UserError(
                    f"The policy in {str(self._policy_dir)!r} was not trained on this world model's states."
                )
            self._policy = SimulatorPolicy(policy_bundle, self._batch_size)
        return self._policy

    def _read_state(self) -> Nest:
        return nests.read_variables(self._state)

    def _reset_state(self, mask: tf.Tensor, seed: random.Seed) -> None:
        nests.assign_variables(self._state, self._env.reset(self._read_state(), mask, seed))

    def _step_state(self, actions: Nest, seed: random.Seed) -> StepResult:
        state, result = self._env.step(self._read_state(), actions, seed)
        nests.assign_variables(self._state, state)
        return result

    def _make_action_batch(self, actions: Any) -> Nest:
        def clip_leaf(leaf_space: Any, batch: np.ndarray) -> tf.Tensor:
            # Most real envs also clip, and the model has no training data outside the bounds.
            is_continuous = batch.dtype.kind == "f"
            return tf.constant(np.clip(batch, leaf_space.low, leaf_space.high) if is_continuous else batch)

        action_batch = self._make_batch(self.action_space, actions, "An action")
        return spaces.map_leaves(clip_leaf, self.action_space, action_batch)

    def _make_observation_batch(self, observations: Any) -> Nest:
        """Batches `observations`, and preprocesses them if they are raw frames of the real env."""
        raw_space = self.run_spec.observation_space
        space = self.observation_space
        if self.run_spec.uses_frames and raw_space.shape:
            frames = spaces.convert_to_array(observations, "An observation")
            has_raw_shape = frames.shape[-len(raw_space.shape) :] == raw_space.shape
            if has_raw_shape and not self.run_spec.preprocessor.is_output(frames):
                raw_batch = self._make_batch(raw_space, frames, "An observation")
                return self.run_spec.preprocessor(tf.constant(raw_batch))
        return tf.nest.map_structure(tf.constant, self._make_batch(space, observations, "An observation"))

    def _make_batch(self, space: Any, values: Any, label: str) -> Nest:
        """Validates `values` and broadcasts unbatched leaves. `label` names the values in error messages."""
        batches = []
        for (name, leaf_space), leaf in zip(
            spaces.get_leaves(space, label).items(), spaces.flatten_value(space, values, label), strict=True
        ):
            array = spaces.convert_to_array(leaf, name)
            is_batch = array.shape != leaf_space.shape and array.shape[:1] == (self._batch_size,)
            rows = array if is_batch else [array[()]] * self._batch_size
            batches.append(np.stack([spaces.validate_value(leaf_space, row, name) for row in rows]))
        return spaces.unflatten_value(space, batches)
