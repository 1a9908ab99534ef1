"""The encoder for multi-agent envs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import multi_agent, spaces
from worldmodel_rl.models.vector_encoder import VectorEncoder
from worldmodel_rl.replay.buffer import ReplayBuffer


class MultiAgentEncoder(VectorEncoder):
    """Shares PCA bases and normalization statistics between agents that share a policy.

    Such agents then get equal features from equal observations.

    Args:
        policies: The policy name of each agent.
        *args: The arguments of `VectorEncoder`.
    """

    def __init__(self, policies: Mapping[str, str], *args: Any) -> None:
        super().__init__(*args)
        joint_space: Any = self._space
        self._view_paths = {
            agent: list(
                spaces.get_leaves(
                    joint_space[multi_agent.VIEWS][agent], spaces.join_path(f"/{multi_agent.VIEWS}", agent)
                )
            )
            for agent in policies
        }
        self._agent_groups = [
            [agent for agent in policies if policies[agent] == policy_name]
            for policy_name in dict.fromkeys(policies.values())
        ]
        for first_agent, *other_agents in self._agent_groups:
            shared_paths = self._view_paths[first_agent]
            for agent in other_agents:
                for path, shared_path in zip(self._view_paths[agent], shared_paths, strict=True):
                    if path in self.image_pcas:
                        self.image_pcas[path] = self.image_pcas[shared_path]

    def get_view_columns(self, agent: str) -> list[int]:
        """Returns the indices of the features of `agent`'s observation, with the continuous ones first."""
        coding_paths = [f"/{list(self._leaves).index(path)}" for path in self._view_paths[agent]]
        return sorted(int(column) for path in coding_paths for column in self.coding.get_leaf_columns(path))

    def fit(self, replay: ReplayBuffer) -> bool:
        states_are_stale = super().fit(replay)
        mean = self.normalizer.mean.numpy()
        std = self.normalizer.std.numpy()
        for agents in self._agent_groups:
            view_columns = [self.get_view_columns(agent) for agent in agents]
            columns = np.array([[index for index in view if index < len(mean)] for view in view_columns], int)
            std[columns] = np.sqrt(np.mean(std[columns] ** 2, axis=0) + np.var(mean[columns], axis=0))
            mean[columns] = np.mean(mean[columns], axis=0)
        self.normalizer.mean.assign(tf.constant(mean))
        self.normalizer.std.assign(tf.constant(std))
        return states_are_stale
