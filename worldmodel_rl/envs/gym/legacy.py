"""Adapters for the envs and spaces of the legacy `gym` package, which this module never imports."""

import inspect
import sys
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Tuple

from worldmodel_rl.core.errors import UserError


def is_legacy_env(env: object) -> bool:
    """Returns whether `env` is a `gym.Env`."""
    return "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env)


def convert_space(space: Any, spaces: ModuleType) -> Any:
    """Returns the equivalent of `space` in the module `spaces`: `gym.spaces` or `gymnasium.spaces`."""
    class_names = {base.__name__ for base in type(space).__mro__}
    if "Discrete" in class_names:
        start = int(getattr(space, "start", 0))
        return spaces.Discrete(int(space.n), start=start) if start else spaces.Discrete(int(space.n))
    if "Box" in class_names:
        return spaces.Box(space.low, space.high, dtype=space.dtype)
    if "MultiBinary" in class_names:
        return spaces.MultiBinary(space.n)
    if "MultiDiscrete" in class_names and not np.any(getattr(space, "start", 0)):
        return spaces.MultiDiscrete(space.nvec)
    if "Dict" in class_names:
        return spaces.Dict({key: convert_space(child, spaces) for key, child in space.spaces.items()})
    if "Tuple" in class_names:
        return spaces.Tuple([convert_space(child, spaces) for child in space.spaces])
    raise UserError(f"The space {space} is not supported with the legacy gym package.")


class FromLegacy(gymnasium.Env[Any, Any]):
    """Adapts a `gym.Env` whose `step` returns either four values (up to gym 0.25) or five."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.observation_space = convert_space(env.observation_space, gymnasium.spaces)
        self.action_space = convert_space(env.action_space, gymnasium.spaces)
        if limit := getattr(env, "_max_episode_steps", None) or getattr(env.spec, "max_episode_steps", None):
            self._max_episode_steps = limit

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if "seed" in inspect.signature(self._env.unwrapped.reset).parameters:
            result = self._env.reset(seed=seed, **({"options": options} if options else {}))
        else:
            if seed is not None and hasattr(self._env, "seed"):
                self._env.seed(seed)
            result = self._env.reset(**(options or {}))
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        has_info = has_info and not (
            isinstance(self.observation_space, Tuple) and result in self.observation_space
        )
        observation, info = result if has_info else (result, {})
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, *done_flags, info = self._env.step(action)
        info = info or {}
        if len(done_flags) == 1:
            truncated = bool(info.get("TimeLimit.truncated"))
            done_flags = [done_flags[0] and not truncated, truncated]
        return observation, reward, bool(done_flags[0]), bool(done_flags[1]), info

    def close(self) -> None:
        self._env.close()
