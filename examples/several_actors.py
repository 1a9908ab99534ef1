"""A turn-based PettingZoo env with two agents: one selects a plank, and the other sets the cut position.

python examples/several_actors.py runs/sawmill
"""

import sys
from typing import Any

import numpy as np
import pettingzoo
from gymnasium.spaces import Box, Discrete, MultiBinary

import worldmodel_rl


class Sawmill(pettingzoo.AECEnv):
    """Selecting the intact plank of three gives reward 1. The cut's reward is its negative absolute error."""

    def __init__(self) -> None:
        self.possible_agents = ["picker", "sawyer"]

    def observation_space(self, agent: str) -> Any:
        return MultiBinary(3) if agent == "picker" else Box(-1, 1, (1,))

    def action_space(self, agent: str) -> Any:
        return Discrete(3) if agent == "picker" else Box(-1, 1, (1,))

    def observe(self, agent: str) -> np.ndarray:
        return (np.arange(3) == self.intact_plank).astype(np.int8) if agent == "picker" else self.target_cut

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.intact_plank = self.rng.integers(3)
        self.target_cut = self.rng.uniform(-1, 1, 1).astype(np.float32)
        self.agents = list(self.possible_agents)
        self.agent_selection = "picker"
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
        elif self.agent_selection == "picker":
            self.rewards = {"picker": float(action == self.intact_plank), "sawyer": 0}
            self.agent_selection = "sawyer"
        else:
            self.rewards = {"picker": 0, "sawyer": -abs(float(action[0] - self.target_cut[0]))}
            self.terminations = dict.fromkeys(self.agents, True)


def main(directory: str, hparams_set: str | None = None, **settings: Any) -> float:
    """Trains, and returns the mean return in PettingZoo's agent loop. The optimal return is 1."""
    run = worldmodel_rl.train(Sawmill, directory, hparams_set, **{"num_real_env_frames": 600, **settings})
    agent = run.agent()
    env = Sawmill()
    total_reward = 0.0
    for seed in range(20):
        env.reset(seed)
        for actor in env.agent_iter():
            observation, _, terminated, truncated, _ = env.last()
            env.step(None if terminated or truncated else agent.act(observation, actor=actor))
            total_reward += sum(env.rewards.values())
    return total_reward / 20


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
