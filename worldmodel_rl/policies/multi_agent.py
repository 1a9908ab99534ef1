"""The policies of several agents, combined into one actor-critic."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.network_settings import PolicySettings
from worldmodel_rl.core.coding import ActionCoding
from worldmodel_rl.nets.layers import MLP, get_activation
from worldmodel_rl.policies.action_head import ActionDistribution, ActionHead, mask_logits
from worldmodel_rl.policies.actor_critic import ActorCritic, PolicySpec


class MultiAgentPolicy(ActorCritic):
    """Decentralized policies with a centralized critic, as in MAPPO (Yu et al. 2022).

    Args:
        rng: The generator for the initial weights.
        task: The joint inputs and outputs. The action space has one entry per agent.
        settings: The `policy_*` settings, which apply to each policy and to the critic.
        policies: The name of each agent's policy, in the order of the action space. Agents with the same
            policy name share weights.
        views: The indices of the features that each agent observes.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        task: PolicySpec,
        settings: PolicySettings,
        policies: Mapping[str, str],
        views: Mapping[str, Sequence[int]],
    ) -> None:
        def make_torso(input_size: int) -> MLP:
            activation_function = get_activation(settings.activation)
            return MLP(
                rng, input_size, settings.hidden_size, settings.num_layers, activation=activation_function
            )

        super().__init__(rng, task, settings, network=make_torso(task.feature_spec.shape[0]))
        joint_action_space: Any = task.actions.space
        policy_names = list(dict.fromkeys(policies.values()))
        # For each agent, the index of its policy and the indices of its features.
        self._agents = [
            (policy_names.index(name), np.array(views[agent])) for agent, name in policies.items()
        ]
        first_agents = [next(agent for agent in policies if policies[agent] == name) for name in policy_names]
        self.agent_torsos = [make_torso(len(views[agent])) for agent in first_agents]
        self.heads = [
            ActionHead(rng, settings.hidden_size, ActionCoding(joint_action_space[agent]), task.logit_scale)
            for agent in first_agents
        ]
        del self.action_head

    def _apply_heads(
        self, features: tf.Tensor, hidden: list[tf.Tensor]
    ) -> tuple[ActionDistribution, tf.Tensor]:
        distributions = [
            self.heads[index](self.agent_torsos[index](tf.gather(features, feature_indices, axis=-1)))
            for index, feature_indices in self._agents
        ]
        mean = tf.concat([distribution.mean for distribution in distributions], -1)
        log_std = tf.concat([distribution.log_std for distribution in distributions], -1)
        logits = tf.concat([distribution.logits for distribution in distributions], -1)
        logits = mask_logits(logits, self.get_action_mask(features))
        return ActionDistribution(self.task.actions, mean, log_std, logits), self.value_head(hidden[-1])
