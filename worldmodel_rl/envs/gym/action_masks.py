"""Action masks that an env provides in `info` or by a method, outside its observation."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, MultiBinary

from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.spaces import ACTION_MASK
from worldmodel_rl.envs.gym.types import Env, Wrapper

_logger = logging.getLogger(__name__)

EXECUTED_ACTION_KEY = "worldmodel_rl/executed_action"  # The info key of the replacement for a masked action.


def parse_action_mask(mask: Any, action_space: Space[Any]) -> np.ndarray | None:
    """Returns `mask` as one flag per discrete value of `action_space`, or None if it is not such a mask."""
    try:
        flags = spaces.flatten_mask(mask)
    except TypeError, ValueError:
        return None
    return flags if len(flags) == spaces.count_logits(action_space) else None


def replace_masked_action(
    action_space: Space[Any], action: Any, mask: np.ndarray, rng: np.random.Generator
) -> Any:
    """Returns `action` with each discrete value that the flat `mask` excludes drawn from the allowed values.

    A uniform draw is on average no better than the best allowed value. A policy therefore gains nothing from
    masked actions and learns to avoid them, which a deterministic replacement would not achieve.
    If nothing is replaced, the result is `action` itself.
    """
    leaves = spaces.get_leaves(action_space).values()
    leaf_values = spaces.flatten_value(action_space, action)
    offset = 0
    is_replaced = False
    for leaf_index, leaf in enumerate(leaves):
        for column, (start, size) in enumerate(zip(*spaces.get_discrete_ranges(leaf), strict=True)):
            allowed_values = start + np.flatnonzero(mask[offset : offset + size])
            offset += size
            values = np.array(leaf_values[leaf_index], leaf.dtype)
            if len(allowed_values) and values.flat[column] not in allowed_values:
                values.flat[column] = rng.choice(allowed_values)
                leaf_values[leaf_index] = values[()]
                is_replaced = True
    return spaces.unflatten_value(action_space, leaf_values) if is_replaced else action


def compute_executed_probabilities(probabilities: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns the distribution of one discrete value with `probabilities` after `replace_masked_action`."""
    is_allowed = mask != 0
    if not is_allowed.any():
        return probabilities
    return np.where(is_allowed, probabilities + probabilities[~is_allowed].sum() / is_allowed.sum(), 0.0)


class EnforceActionMask(Wrapper):
    """Applies `replace_masked_action` with `info["action_mask"]` or `env.action_masks()`, if there is one.

    The spaces do not change. The mask is returned in `info`, and so is any replacement action.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        has_method = env.has_wrapper_attr("action_masks") and callable(env.get_wrapper_attr("action_masks"))
        self._get_env_mask = env.get_wrapper_attr("action_masks") if has_method else None
        self._mask: np.ndarray | None = None
        self._has_warned = False
        self._rng = np.random.default_rng(0)

    def reset(self, **kwargs: Any) -> Any:
        if kwargs.get("seed") is not None:
            self._rng = np.random.default_rng(kwargs["seed"]).spawn(1)[0]
        observation, info = self.env.reset(**kwargs)
        return observation, self._update_mask(info)

    def step(self, action: Any) -> Any:
        executed_action = action
        if self._mask is not None:
            executed_action = replace_masked_action(self.action_space, action, self._mask, self._rng)
        extra_info = {} if executed_action is action else {EXECUTED_ACTION_KEY: executed_action}
        observation, reward, terminated, truncated, info = self.env.step(executed_action)
        if not (terminated or truncated):
            info = self._update_mask(info)
        if extra_info or EXECUTED_ACTION_KEY in info:
            # The entry of an inner instance describes only one of the steps of a repeated action.
            info = {key: value for key, value in info.items() if key != EXECUTED_ACTION_KEY} | extra_info
        return observation, reward, terminated, truncated, info

    def _update_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if self._get_env_mask and ACTION_MASK not in info:
            info = {**info, ACTION_MASK: self._get_env_mask()}
        mask = info.get(ACTION_MASK)
        self._mask = None if mask is None else parse_action_mask(mask, self.action_space)
        if mask is not None and self._mask is None and not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "The env's action mask is ignored, because it does not have one flag for each of the %d "
                "values of its discrete actions.",
                spaces.count_logits(self.action_space),
            )
        return info


class MaskInObservation(Wrapper):
    """Copies `info["action_mask"]` or `env.action_masks()` into the observation, so models can predict it."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        if not (logit_count := spaces.count_logits(env.action_space)):
            raise UserError(f"action_masks=true requires a discrete action space, got {env.action_space}.")
        self.observation_space = Dict(
            {"observation": env.observation_space, ACTION_MASK: MultiBinary(logit_count)}
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._add_mask(observation, info), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if (terminated or truncated) and ACTION_MASK not in info:
            info = {**info, ACTION_MASK: self._last_mask}
        return self._add_mask(observation, info), reward, terminated, truncated, info

    def _add_mask(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        if ACTION_MASK not in info and not self.env.has_wrapper_attr("action_masks"):
            raise UserError('action_masks=true requires info["action_mask"] or an env method action_masks().')
        mask = info[ACTION_MASK] if ACTION_MASK in info else self.env.get_wrapper_attr("action_masks")()
        self._last_mask = spaces.flatten_mask(mask)
        return {"observation": observation, ACTION_MASK: self._last_mask}


def add_action_mask(info: Mapping[str, Any], observation: Any, space: Space[Any]) -> Any:
    """Adds the mask in `info` to `observation` if `space` is from `MaskInObservation` and it is missing."""
    expects_mask = isinstance(space, Dict) and space.keys() == {"observation", ACTION_MASK}
    if not expects_mask or (isinstance(observation, Mapping) and ACTION_MASK in observation):
        return observation
    return {"observation": observation, ACTION_MASK: spaces.flatten_mask(info[ACTION_MASK])}
