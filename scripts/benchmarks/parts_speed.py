"""Measures the speedup from env subprocesses on a slow env, and the latency of the prioritized sampler.

python scripts/benchmarks/parts_speed.py
"""

import tempfile
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from timing import measure_calls_per_second

import worldmodel_rl
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.samplers import PrioritizedSampler

STEPS_PER_ENV = 400
STORED_STEPS = 1_000_000


class SlowEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sleeps for 5 ms in each step."""

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)


def measure_collection_speed(num_envs: int) -> float:
    """Returns the real steps per second in the last of three epochs, including storage and updates."""
    epochs: list[dict[str, float]] = []

    class ListWriter:
        write = staticmethod(epochs.append)

    settings: dict[str, Any] = {
        "real_batch_size": num_envs,
        "real_env_processes": num_envs > 1,
        "real_ppo_epoch_length": STEPS_PER_ENV,
    }
    settings |= {"num_real_env_frames": 3 * num_envs * STEPS_PER_ENV, "epochs": 3, "eval_batch_size": 0}
    with tempfile.TemporaryDirectory() as directory:
        worldmodel_rl.train(
            "CartPole-v1", directory, "rlmf_tiny", wrappers=SlowEnv, writers=ListWriter, **settings
        )
    return num_envs * STEPS_PER_ENV / epochs[-1]["seconds/real_env"]


def measure_sampler_latency() -> float:
    """Returns the milliseconds to sample 256 steps with their importance weights."""
    replay = ReplayBuffer(None, Discrete(1), Discrete(1))
    rng = np.random.default_rng(0)
    replay.append(replay.make_rows(STORED_STEPS + 1, {"first": np.arange(STORED_STEPS + 1) == 0}))
    sampler = PrioritizedSampler(replay, 0.6, 0.5)
    sampler.sample(rng, 1)
    sampler.update_priorities(replay.get_step_indices(), rng.exponential(size=STORED_STEPS))
    return 1000 / measure_calls_per_second(lambda: sampler.sample(rng, 256))


if __name__ == "__main__":
    serial = measure_collection_speed(1)
    parallel = measure_collection_speed(8)
    print(f"One env: {serial:.0f} steps/s. Eight processes: {parallel:.0f} ({parallel / serial:.1f} times).")
    print(f"256 prioritized samples from a million: {measure_sampler_latency():.2f} ms.")
