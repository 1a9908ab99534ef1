"""Joint spaces that represent a multi-agent env as a single-agent env.

The joint observation holds which agents act, each agent's observation (its view) and its last action. The
joint action has one entry per agent. An inactive agent's entry is ignored, and the mask fixes its discrete
values.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiBinary

from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.core.spaces import ACTION_MASK

ACTING = "acting_actors"
VIEWS = "views"
LAST_ACTIONS = "last_actions"


def is_multi_agent(observation_space: Space[Any]) -> bool:
    """Returns whether `observation_space` is a joint space from `make_joint_spaces`."""
    return isinstance(observation_space, Dict) and {ACTING, VIEWS} <= observation_space.keys()


def make_joint_spaces(
    views: Mapping[str, Space[Any]], actions: Mapping[str, Space[Any]], *, turn_based: bool
) -> tuple[Dict, Dict]:
    """Returns the joint observation and action spaces for the per-agent spaces `views` and `actions`.

    If `turn_based`, an action may take effect only after all agents have acted, so the observation also
    includes the last actions.
    """
    action_space = Dict(dict(actions))
    subspaces: dict[str, Space[Any]] = {ACTING: MultiBinary(len(views)), VIEWS: Dict(dict(views))}
    if turn_based:
        subspaces[LAST_ACTIONS] = action_space
    if logit_count := spaces.count_logits(action_space):
        subspaces[ACTION_MASK] = MultiBinary(logit_count)
    return Dict(subspaces), action_space


def make_joint_observation(
    space: Any,
    action_space: Any,
    acting: Collection[str],
    views: Mapping[str, Any],
    infos: Mapping[str, Mapping[str, Any]],
    last_actions: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns a value of the joint observation `space` in which the agents in `acting` are active.

    An agent that is missing from `views` or `last_actions` gets the value closest to zero there.
    """
    agents = sorted(action_space.keys())
    observation = {
        ACTING: np.array([agent in acting for agent in agents], np.int8),
        VIEWS: _fill_missing_agents(space[VIEWS], views),
    }
    if LAST_ACTIONS in space.spaces:
        observation[LAST_ACTIONS] = _fill_missing_agents(action_space, last_actions)
    if ACTION_MASK in space.spaces:
        masks = [
            _get_action_mask(agent, action_space[agent], views.get(agent), infos.get(agent, {}))
            if agent in acting
            else _make_inactive_mask(action_space[agent])
            for agent in agents
        ]
        observation[ACTION_MASK] = np.concatenate(masks).astype(np.int8)
    return observation


def make_single_agent_observation(
    agent: str, view: Any, info: Mapping[str, Any], space: Space[Any], action_space: Any
) -> dict[str, Any]:
    """Returns a joint observation with only the `view` of `agent`, which is all that its policy reads."""
    if not is_multi_agent(space):
        raise UserError("The actor argument requires a run that was trained on a PettingZoo env.")
    agent = str(agent)
    if agent not in action_space.spaces:
        raise make_unknown_name_error("actor", agent, action_space.spaces)
    return make_joint_observation(space, action_space, [agent], {agent: view}, {agent: info}, {})


def get_policy_names(policies: Any, space: Any, action_space: Any) -> dict[str, str]:
    """Returns the name of each agent's policy, given the value of the setting `policies`."""
    agents = sorted(action_space.keys())
    agent_spaces = {agent: (space[VIEWS][agent], action_space[agent]) for agent in agents}
    if policies in (None, "separate"):
        return {agent: agent for agent in agents}
    if policies == "shared":
        return {
            agent: next(other for other in agents if agent_spaces[other] == agent_spaces[agent])
            for agent in agents
        }
    if not isinstance(policies, Mapping):
        raise UserError(
            f"policies must be 'separate', 'shared' or a dict from agent to policy name, got {policies!r}."
        )
    if unknown_agents := policies.keys() - agent_spaces.keys():
        raise make_unknown_name_error("actor", min(map(str, unknown_agents)), agents)
    policy_names = {agent: str(policies.get(agent, agent)) for agent in agents}
    for agent, policy in policy_names.items():
        first_agent = next(other for other in agents if policy_names[other] == policy)
        if agent_spaces[agent] != agent_spaces[first_agent]:
            raise UserError(
                f"{first_agent} and {agent} cannot share the policy {policy}: their spaces differ."
            )
    return policy_names


def _fill_missing_agents(agent_spaces: Dict, values: Mapping[str, Any]) -> Any:
    return {
        agent: values[agent] if agent in values else spaces.make_zero_value(space)
        for agent, space in agent_spaces.items()
    }


def _make_inactive_mask(action_space: Space[Any]) -> np.ndarray:
    """Returns a mask that allows only the first value of each discrete column of `action_space`."""
    leaves = (leaf for leaf in spaces.get_leaves(action_space).values() if not isinstance(leaf, Box))
    sizes = (size for leaf in leaves for size in spaces.get_discrete_ranges(leaf)[1])
    return np.concatenate([[], *(np.arange(size) == 0 for size in sizes)])


def _get_action_mask(agent: str, action_space: Space[Any], view: Any, info: Mapping[str, Any]) -> np.ndarray:
    """Returns the flat mask of an active `agent`, which PettingZoo stores in its `view` or its `info`."""
    source = view if isinstance(view, Mapping) and ACTION_MASK in view else info
    logit_count = spaces.count_logits(action_space)
    mask = spaces.flatten_mask(source[ACTION_MASK]) if ACTION_MASK in source else np.ones(logit_count)
    if len(mask) != logit_count:
        raise UserError(f"The action mask of {agent} has length {len(mask)}, expected {logit_count}.")
    return mask
