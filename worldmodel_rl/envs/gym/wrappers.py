"""Gymnasium wrappers for the settings that modify a real env. They run in the env's own process."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from worldmodel_rl.core import spaces, text
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.events import get_events, with_events
from worldmodel_rl.envs.gym.types import Env, Wrapper
from worldmodel_rl.stats.step_statistics import UNWRAPPED_INFO_KEY, UnwrappedStep

type Callback = Callable[[Env, Any, dict[str, Any]], Any]


def get_max_episode_steps(env: Env) -> int | None:
    """Returns the episode time limit that `env` declares, or None."""
    has_limit = env.has_wrapper_attr("_max_episode_steps")
    return int(env.get_wrapper_attr("_max_episode_steps")) if has_limit else None


class ActionRepeat(Wrapper):
    """Applies each action `repeat_count` times and then `noop_count` no-ops, and sums the rewards.

    The no-op is the env's attribute `noop_action` if it has one, and otherwise the action nearest to zero.
    """

    def __init__(self, env: Env, repeat_count: int, noop_count: int) -> None:
        super().__init__(env)
        if env.has_wrapper_attr("noop_action"):
            noop_action = env.get_wrapper_attr("noop_action")
        else:
            noop_action = spaces.make_zero_value(env.action_space)
        self._repeat_count = repeat_count
        self._noop_actions = [noop_action] * noop_count
        if max_episode_steps := get_max_episode_steps(env):
            self._max_episode_steps = math.ceil(max_episode_steps / (repeat_count + noop_count))

    def step(self, action: Any) -> Any:
        total_reward: Any = 0.0
        events = []
        for inner_action in [action] * self._repeat_count + self._noop_actions:
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(inner_action))
            total_reward += reward
            events += get_events(info)
            if terminated or truncated:
                break
        return observation, total_reward, terminated, truncated, with_events(info, events) if events else info


class RecordUnwrapped(Wrapper):
    """Adds the observation and episode return to `info` for the statistics, before wrappers alter them."""

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        self._episode_return = 0.0
        unwrapped_step = UnwrappedStep(observation, 0.0, self._get_supported_space())
        return observation, {**info, UNWRAPPED_INFO_KEY: unwrapped_step}

    def step(self, action: Any) -> Any:
        observation, reward, *done_flags, info = self.env.step(action)
        self._episode_return += float(np.asarray(reward).sum())
        unwrapped_step = UnwrappedStep(copy.deepcopy(observation), self._episode_return, None)
        return observation, reward, *done_flags, {**info, UNWRAPPED_INFO_KEY: unwrapped_step}

    def _get_supported_space(self) -> gymnasium.Space[Any] | None:
        """Returns the observation space, or None if it is unsupported without wrappers, such as `Text`."""
        try:
            spaces.validate_space(self.observation_space, "observation")
        except UserError:
            return None
        return self.observation_space


class CastToSpaces(Wrapper):
    """Adapts `env` to spaces that were inferred from logged data, which has neither bounds nor dtypes."""

    def __init__(self, env: Env, observation_space: Space[Any], action_space: Space[Any]) -> None:
        super().__init__(env)
        self.observation_space = observation_space
        self.action_space = action_space

    @staticmethod
    def can_adapt(env: Env, observation_space: Space[Any], action_space: Space[Any]) -> bool:
        """Returns whether the spaces have the sizes of `env`'s, and `env` accepts each discrete action."""
        if not (
            spaces.is_same_size(env.observation_space, observation_space)
            and spaces.is_same_size(env.action_space, action_space)
        ):
            return False
        env_starts, env_sizes = spaces.get_discrete_ranges(env.action_space)
        starts, sizes = spaces.get_discrete_ranges(action_space)
        if not len(env_sizes):
            return True
        return bool(
            len(sizes) and (starts >= env_starts).all() and (starts + sizes <= env_starts + env_sizes).all()
        )

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return spaces.cast_value(self.observation_space, observation), info

    def step(self, action: Any) -> Any:
        space = self.env.action_space
        action = spaces.cast_value(space, action)
        if isinstance(space, Box):
            action = np.clip(action, space.low, space.high)
        observation, *other_results = self.env.step(action)
        return spaces.cast_value(self.observation_space, observation), *other_results


class ResetOptions(Wrapper):
    """Passes `options` to every reset. The options of an individual `reset` call take precedence."""

    def __init__(self, env: Env, options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self._options = dict(options)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options) | (options or {}))


class StepCallbacks(Wrapper):
    """After each step, stores each `callback(user_env, observation, info)` by name in `info["callbacks"]`."""

    def __init__(self, env: Env, callbacks: Mapping[str, Callback], user_env: Env) -> None:
        super().__init__(env)
        self._user_env = user_env
        self._callbacks = callbacks

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        results = {
            name: np.array(callback(self._user_env, observation, info))
            for name, callback in self._callbacks.items()
        }
        for name, result in results.items():
            if result.dtype.kind not in "biuf" or result.shape != get_callback_shape(self._callbacks[name]):
                raise UserError(
                    f"Callback {name!r} returned {result!r}. It must return a scalar, or a numeric array of "
                    "the shape that its attribute `shape` declares."
                )
        return observation, reward, terminated, truncated, {**info, "callbacks": results}


def get_callback_shape(callback: Callback) -> tuple[int, ...]:
    """Returns the shape of `callback`'s result: its attribute `shape`, or () if it has none."""
    return tuple(getattr(callback, "shape", ()))


class EncodeText(Wrapper):
    """Replaces each text leaf of the observation, such as an instruction, with `text.encode_text` of it."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.observation_space = _replace_text_spaces(env.observation_space)

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return self._encode_leaves(observation), info

    def step(self, action: Any) -> Any:
        observation, *other_results = self.env.step(action)
        return self._encode_leaves(observation), *other_results

    def _encode_leaves(self, observation: Any) -> Any:
        space = self.env.observation_space
        values = spaces.flatten_value(space, observation, "The env's observation")
        encoded_values = (
            text.encode_text(value) if text.is_text_space(leaf) and isinstance(value, str) else value
            for leaf, value in zip(spaces.get_leaves(space).values(), values, strict=True)
        )
        return spaces.unflatten_value(space, encoded_values)


def _replace_text_spaces(space: Space[Any]) -> Space[Any]:
    if isinstance(space, Dict):
        return Dict([(key, _replace_text_spaces(child)) for key, child in space.items()])
    if isinstance(space, Tuple):
        return Tuple(map(_replace_text_spaces, space))
    return text.make_encoded_space() if text.is_text_space(space) else space
