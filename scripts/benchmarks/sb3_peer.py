"""Measures the real steps that Stable-Baselines3's PPO needs to reach a target return.

The model-free baseline of the sample-efficiency benchmarks. It imports nothing from `worldmodel_rl`.

    pip install ".[sb3]" "gymnasium[mujoco,box2d]"
    python scripts/benchmarks/sb3_peer.py Acrobot-v1 --target=-100

Each seed is one run on one thread, paused at each budget to evaluate its deterministic policy. One JSON line
is printed for each budget, up to the first whose median over the seeds reaches the target. PPO collects
whole rollouts, so `real_steps` can exceed `budget`; a budget that an earlier rollout covered is skipped.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

EVAL_EPISODES = 30
EVAL_SEED_OFFSET = 10_000
DEFAULT_BUDGETS = [1000 * 2**exponent for exponent in range(10)]


@dataclasses.dataclass(frozen=True)
class LinearDecay:
    """A value that decays linearly from `start` to zero over `steps` real steps."""

    start: float
    steps: int


@dataclasses.dataclass(frozen=True)
class Settings:
    """The number of parallel envs, whether to normalize observations and rewards, and PPO's arguments."""

    n_envs: int = 1
    normalize: bool = False
    ppo: dict[str, Any] = dataclasses.field(default_factory=dict)


# The values of RL Baselines3 Zoo (MIT license), which lists the last two envs as InvertedPendulum-v3 and
# LunarLander-v2:
# https://github.com/DLR-RM/rl-baselines3-zoo/blob/00128b5d46d497b772f3bd891ae9f520919e8971/hyperparams/ppo.yml
ZOO_SETTINGS = {
    "CartPole-v1": Settings(
        n_envs=8,
        ppo={
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": LinearDecay(1e-3, steps=100_000),
            "clip_range": LinearDecay(0.2, steps=100_000),
        },
    ),
    "Pendulum-v1": Settings(
        n_envs=4,
        ppo={"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4},
    ),
    "Acrobot-v1": Settings(
        n_envs=16,
        normalize=True,
        ppo={"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94},
    ),
    "InvertedPendulum-v5": Settings(
        normalize=True,
        ppo={
            "n_steps": 32,
            "batch_size": 64,
            "n_epochs": 5,
            "gamma": 0.999,
            "gae_lambda": 0.9,
            "learning_rate": 0.000222425,
            "clip_range": 0.4,
            "ent_coef": 1.37976e-07,
            "vf_coef": 0.19816,
            "max_grad_norm": 0.3,
        },
    ),
    "LunarLander-v3": Settings(
        n_envs=16,
        ppo={"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
}


def make_envs(env_id: str, count: int, seed: int) -> VecEnv:
    """Makes envs that cannot render: the library's default render mode slows LunarLander severalfold."""
    return make_vec_env(env_id, count, seed=seed, env_kwargs={"render_mode": None})


class Run:
    """One seed's training, which can be paused and evaluated."""

    def __init__(self, env_id: str, seed: int) -> None:
        self._env_id = env_id
        self._seed = seed
        self._settings = ZOO_SETTINGS.get(env_id, Settings())
        self._env = make_envs(env_id, self._settings.n_envs, seed)
        if self._settings.normalize:
            self._env = VecNormalize(self._env, gamma=self._settings.ppo.get("gamma", 0.99))
        self.real_steps = 0
        self.training_seconds = 0.0
        arguments = {
            name: self._make_schedule(value) if isinstance(value, LinearDecay) else value
            for name, value in self._settings.ppo.items()
        }
        self._model = PPO("MlpPolicy", self._env, seed=seed, device="cpu", **arguments)
        self._random_state = np.random.get_state(), torch.get_rng_state()  # noqa: NPY002

    def train_until(self, budget: int) -> None:
        """Trains on whole rollouts until at least `budget` real steps have been taken in all."""
        start = time.perf_counter()
        with self._random_state_scope():
            while self.real_steps < budget:
                self.real_steps += self._model.n_steps * self._settings.n_envs
                self._model.learn(total_timesteps=1, reset_num_timesteps=False)  # Exactly one rollout.
        self.training_seconds += time.perf_counter() - start

    def evaluate_policy(self) -> float:
        """Returns the deterministic policy's mean return, on envs that training never sees."""
        env = make_envs(self._env_id, EVAL_EPISODES, seed=EVAL_SEED_OFFSET * (self._seed + 1))
        if self._settings.normalize:
            env = VecNormalize(env, training=False, norm_reward=False)
            sync_envs_normalization(self._env, env)
        with contextlib.closing(env):
            returns, _ = evaluate_policy(self._model, env, EVAL_EPISODES, return_episode_rewards=True)
        return float(np.mean(returns))

    def _make_schedule(self, decay: LinearDecay) -> Callable[[float], float]:
        """Returns a schedule over the run's total steps, since the library resets its progress on resume."""
        return lambda _progress: decay.start * max(0.0, 1.0 - self.real_steps / decay.steps)

    @contextlib.contextmanager
    def _random_state_scope(self) -> Iterator[None]:
        """Keeps the seeds independent, though the library samples from the global generators."""
        numpy_state, torch_state = self._random_state
        np.random.set_state(numpy_state)  # noqa: NPY002
        torch.set_rng_state(torch_state)
        yield
        self._random_state = np.random.get_state(), torch.get_rng_state()  # noqa: NPY002


def evaluate_budgets(
    env_id: str, target: float, budgets: Sequence[int], seeds: Sequence[int]
) -> Iterator[dict[str, Any]]:
    """Yields the result at each budget, up to the first whose median return reaches `target`."""
    runs = [Run(env_id, seed) for seed in seeds]
    for budget in sorted(budgets):
        if budget <= runs[0].real_steps:
            continue
        for run in runs:
            run.train_until(budget)
        returns = [run.evaluate_policy() for run in runs]
        median = statistics.median(returns)
        yield {
            "env": env_id,
            "budget": budget,
            "real_steps": runs[0].real_steps,
            "returns": {seed: round(value, 1) for seed, value in zip(seeds, returns, strict=True)},
            "median": round(median, 1),
            "reached_target": median >= target,
            "training_seconds": round(statistics.median(run.training_seconds for run in runs), 1),
        }
        if median >= target:
            return


def parse_integers(text: str) -> list[int]:
    """Parses a comma-separated list."""
    return [int(item) for item in text.split(",")]


def main() -> None:
    """Runs the benchmark specified by the command-line arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("env_id", help="a Gymnasium id")
    parser.add_argument("--target", type=float, required=True, help="the median return at which to stop")
    parser.add_argument(
        "--budgets", type=parse_integers, default=DEFAULT_BUDGETS, help="default: 1000,2000,...,512000"
    )
    parser.add_argument("--seeds", type=parse_integers, default=[1, 2, 3], help="default: 1,2,3")
    args = parser.parse_args()

    torch.set_num_threads(1)
    for result in evaluate_budgets(args.env_id, args.target, args.budgets, args.seeds):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
