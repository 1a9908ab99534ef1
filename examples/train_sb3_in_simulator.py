"""Trains Stable-Baselines3's PPO inside a learned simulator, and evaluates it in the real env.

pip install ".[sb3]"
python examples/train_sb3_in_simulator.py
"""

from typing import Any

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import worldmodel_rl


def train_policy(simulator: gymnasium.Env[Any, Any], steps: int) -> PPO:
    """Trains PPO for `steps` steps in `simulator`, which is a standard Gymnasium env."""
    return PPO("MlpPolicy", simulator, n_steps=512, learning_rate=1e-3, seed=0, device="cpu").learn(steps)


def compute_mean_return(policy: PPO, env: gymnasium.Env[Any, Any]) -> float:
    """Returns the mean return of `policy` over 10 episodes of `env`."""
    return float(np.mean(evaluate_policy(policy, Monitor(env), n_eval_episodes=10)[0]))


if __name__ == "__main__":
    run = worldmodel_rl.train("CartPole-v1", "runs/cartpole", num_real_env_frames=2000)
    simulator = gymnasium.make("worldmodel_rl:WorldModel-v0", model_dir=run.directory)
    print(
        "Real return after training only in the simulator:",
        compute_mean_return(train_policy(simulator, 30_000), gymnasium.make("CartPole-v1")),
    )
