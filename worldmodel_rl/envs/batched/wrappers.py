"""In-graph wrappers for both real and simulated batch envs."""

from collections.abc import Callable

import tensorflow as tf

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import Seed
from worldmodel_rl.envs.batched.batch_env import BatchEnv, StepResult, Wrapper
from worldmodel_rl.models.encoder import Encoder


class TransformObservation(Wrapper):
    """Applies `transform`, such as a `Preprocessor`, to each batch of observations."""

    def __init__(self, env: BatchEnv, transform: Callable[[Nest], Nest]) -> None:
        super().__init__(env)
        self._transform = transform

    def observe(self, state: Nest) -> Nest:
        return self._transform(self.env.observe(state))


class ClipReward(Wrapper):
    """Replaces each reward by its sign."""

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        state, result = self.env.step(state, action, seed)
        return state, result._replace(reward=tf.sign(result.reward))


class EndOnLifeLoss(Wrapper):
    """Terminates an episode when a life is lost, and subtracts `cost` from that step's reward."""

    def __init__(self, env: BatchEnv, cost: float = 0.0) -> None:
        super().__init__(env)
        self._cost = cost

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        state, result = self.env.step(state, action, seed)
        life_lost = result.extras["life_lost"]
        reward = result.reward - self._cost * tf.cast(life_lost, tf.float32)
        return state, result._replace(reward=reward, terminated=result.terminated | life_lost)


class RewardBonus(Wrapper):
    """Adds `compute_bonus(next_state)` to each reward."""

    def __init__(self, env: BatchEnv, compute_bonus: Callable[[Nest], tf.Tensor]) -> None:
        super().__init__(env)
        self._compute_bonus = compute_bonus

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        next_state, result = self.env.step(state, action, seed)
        return next_state, result._replace(reward=result.reward + self._compute_bonus(next_state))


class RewardPenalty(Wrapper):
    """Subtracts `compute_penalty(state, action)` from each reward, where `state` precedes the step."""

    def __init__(self, env: BatchEnv, compute_penalty: Callable[[Nest, Nest], tf.Tensor]) -> None:
        super().__init__(env)
        self._compute_penalty = compute_penalty

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        next_state, result = self.env.step(state, action, seed)
        return next_state, result._replace(reward=result.reward - self._compute_penalty(state, action))


class TimeLimit(Wrapper):
    """Truncates an episode after `max_episode_steps`. Its state is (the env's state, the step counts)."""

    def __init__(self, env: BatchEnv, max_episode_steps: int) -> None:
        super().__init__(env)
        self._max_episode_steps = max_episode_steps

    def initial_state(self) -> Nest:
        return self.env.initial_state(), tf.zeros([self.batch_size], tf.int32)

    def reset(self, state: Nest, mask: tf.Tensor, seed: Seed) -> Nest:
        env_state, step_counts = state
        return self.env.reset(env_state, mask, seed), tf.where(mask, 0, step_counts)

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        env_state, step_counts = state
        env_state, result = self.env.step(env_state, action, seed)
        step_counts = step_counts + 1
        truncated = result.truncated | (step_counts >= self._max_episode_steps)
        return (env_state, step_counts), result._replace(truncated=truncated)

    def observe(self, state: Nest) -> Nest:
        env_state, _ = state
        return self.env.observe(env_state)

    def observe_unwrapped(self, state: Nest) -> Nest:
        env_state, _ = state
        return self.env.observe_unwrapped(env_state)


class EncodeObservation(Wrapper):
    """Tracks `encoder`'s state and observes its features, which gives a real env the simulator's interface.

    With a `FrameStack` as `encoder`, this is the frame-stack wrapper. With `observe_states`, the observation
    is the encoder state itself, as a planner requires. Its state is (the env's state, the encoder state).
    """

    def __init__(self, env: BatchEnv, encoder: Encoder, *, observe_states: bool = False) -> None:
        super().__init__(env)
        self._encoder = encoder
        self._observe_states = observe_states
        self._get_features = nests.make_tf_function(encoder.features) if encoder.use_xla else encoder.features

    def initial_state(self) -> Nest:
        return self.env.initial_state(), self._encoder.initial_state(self.batch_size)

    def reset(self, state: Nest, mask: tf.Tensor, seed: Seed) -> Nest:
        env_state, encoder_state = state
        env_state = self.env.reset(env_state, mask, seed)
        initial_state = self._encoder.encode_initial_state(self.env.observe(env_state))
        return env_state, nests.where(mask, initial_state, encoder_state)

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        env_state, encoder_state = state
        env_state, result = self.env.step(env_state, action, seed)
        encoder_state = self._encoder.observe(encoder_state, action, self.env.observe(env_state))
        if self._observe_states:
            life_lost = result.extras["life_lost"]
            encoder_state = self._encoder.record_outcome(encoder_state, result.reward, life_lost)
        return (env_state, encoder_state), result

    def observe(self, state: Nest) -> Nest:
        _, encoder_state = state
        return encoder_state if self._observe_states else self._get_features(encoder_state)

    def observe_unwrapped(self, state: Nest) -> Nest:
        env_state, _ = state
        return self.env.observe_unwrapped(env_state)


def wrap_for_training(simulator: BatchEnv, hparams: HParams) -> BatchEnv:
    """Applies `clip_rewards` and `end_on_life_loss`, which define the returns that the policy estimates."""
    env = ClipReward(simulator) if hparams.clip_rewards else simulator
    return EndOnLifeLoss(env, hparams.life_loss_cost) if hparams.end_on_life_loss else env
