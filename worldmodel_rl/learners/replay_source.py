"""Real or simulated past steps, for DQN and the auxiliary losses."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.learners.returns import compute_gae
from worldmodel_rl.models.encoder import Encoder, FrameStack
from worldmodel_rl.models.experience import Experience, StackedExperience
from worldmodel_rl.replay.buffer import NO_INDEX, ReplayBuffer
from worldmodel_rl.replay.samplers import UniformSampler
from worldmodel_rl.rollout.buffer import Rollout

_MAX_SIMULATED_REPLAY_BYTES = 2**29

type SamplerFactory = Callable[[ReplayBuffer], UniformSampler]


class SequenceBatch(NamedTuple):
    """Sequences of states, each with the step that produced it. Each field is [1 + steps, batch, ...]."""

    state: Nest
    action: Nest
    reward: tf.Tensor
    terminated: tf.Tensor
    valid: tf.Tensor  # False past the last stored row of an episode.

    def compute_returns(self, reward: tf.Tensor, value: tf.Tensor, gamma: float) -> tf.Tensor:
        """Returns n-step returns [steps, batch, ...] that bootstrap from the last valid state.

        `reward` is [steps, batch, ...], `value` is [1 + steps, batch, ...], and `gamma` is the discount.
        """
        expand_dims = (..., *[None] * (len(value.shape) - 2))
        truncated = ~tf.concat([self.valid[2:], tf.zeros_like(self.valid[:1])], axis=0)
        terminated = self.terminated[1:][expand_dims]
        return value[:-1] + compute_gae(
            reward, value[:-1], value[1:], terminated, truncated[expand_dims], gamma, 1.0
        )


class ReplaySource(abc.ABC):
    """A replay buffer with the mapping from its rows to the policy's features."""

    replay: ReplayBuffer

    def __init__(self) -> None:
        self._samplers: dict[SamplerFactory, UniformSampler] = {}

    @abc.abstractmethod
    def refresh(self) -> None:
        """Makes the steps of the last rollout available."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Discards the data that an earlier world model or encoder produced."""

    @abc.abstractmethod
    def get_states(self, indices: np.ndarray) -> Nest:
        """Returns the input of `compute_features` for row `indices` of any shape."""

    @abc.abstractmethod
    def compute_features(self, states: Nest) -> tf.Tensor:
        """Returns the policy's features for `states` [batch, ...]. It may be called inside a graph."""

    def get_rewards(self, indices: np.ndarray) -> np.ndarray:
        """Returns the training rewards at `indices`."""
        return self.replay["reward"][indices]

    def get_sampler(self, factory: SamplerFactory) -> UniformSampler:
        """Returns `factory(self.replay)`, which is cached until the replay buffer is replaced."""
        if factory not in self._samplers or self._samplers[factory].replay is not self.replay:
            self._samplers[factory] = factory(self.replay)
        return self._samplers[factory]

    def get_sequences(self, indices: np.ndarray) -> SequenceBatch:
        """Returns the rows at `indices` [1 + steps, ...]. An entry of `NO_INDEX` is marked invalid."""
        valid = indices != NO_INDEX
        indices = np.where(valid, indices, indices[0])
        return SequenceBatch(
            state=self.get_states(indices),
            action=self.replay.get_actions(indices),
            reward=self.get_rewards(indices),
            terminated=self.replay["terminated"][indices],
            valid=valid,
        )


class RealReplaySource(ReplaySource):
    """The run's replay buffer of real steps. With `clip_rewards`, each reward is replaced by its sign."""

    def __init__(self, replay: ReplayBuffer, encoder: Encoder, *, clip_rewards: bool) -> None:
        super().__init__()
        self.replay = replay
        self._encoder = encoder
        self._clip_rewards = clip_rewards
        self._experience = (
            StackedExperience(replay, encoder)
            if isinstance(encoder, FrameStack)
            else Experience(replay, encoder)
        )

    def refresh(self) -> None:
        self._experience.refresh()

    def reset(self) -> None:
        self._experience.refresh(from_scratch=True)

    def get_states(self, indices: np.ndarray) -> Nest:
        return self._experience.get_states(indices)

    def compute_features(self, states: Nest) -> tf.Tensor:
        return self._encoder.features(states)

    def get_rewards(self, indices: np.ndarray) -> np.ndarray:
        rewards = super().get_rewards(indices)
        return np.sign(rewards) if self._clip_rewards else rewards


class SimulatedReplaySource(ReplaySource):
    """An in-memory buffer of the features of simulated rollouts. It is emptied at its size limit."""

    def __init__(self, read_rollout: Callable[[], Rollout], encoder: Encoder) -> None:
        super().__init__()
        spec = encoder.feature_spec
        self._feature_space = Box(0, 1, tuple(spec.shape), spec.dtype.as_numpy_dtype)
        self._action_space = encoder.actions.space
        self._read_rollout = nests.make_tf_function(
            lambda: (read_rollout(), read_rollout().restarts), xla=False
        )
        self.reset()

    def refresh(self) -> None:
        if len(self.replay) * self.replay.dtype.itemsize > _MAX_SIMULATED_REPLAY_BYTES:
            self.reset()
        rollout, restarts = nests.to_numpy(self._read_rollout())
        result = rollout.step_result
        shape = rollout.valid.shape
        env_indices = np.broadcast_to(np.arange(shape[1]), shape)
        reset_rows = self.replay.make_rows(
            shape, {"env": env_indices, "first": True, "observation": rollout.observation}
        )
        step_rows = self.replay.make_rows(
            shape,
            {
                "env": env_indices,
                "action": rollout.policy_step.action,
                "reward": result.reward,
                "terminated": result.terminated,
                "observation": np.roll(rollout.observation, -1, axis=0),
            },
        )
        # A rollout lacks the observation after a truncation, so that step is dropped. Terminations stay.
        is_complete = result.terminated | ~result.truncated
        mask = np.stack([restarts & rollout.valid, is_complete & rollout.valid], axis=1)
        self.replay.append(np.stack([reset_rows, step_rows], axis=1)[mask])

    def reset(self) -> None:
        self.replay = ReplayBuffer(None, self._feature_space, self._action_space)

    def get_states(self, indices: np.ndarray) -> Nest:
        return self.replay.get_observations(indices)

    def compute_features(self, states: Nest) -> tf.Tensor:
        return states
