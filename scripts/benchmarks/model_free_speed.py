"""Compares model-free PPO's speed with Stable-Baselines3's at equal settings. Requires `make install-extras`.

    python scripts/benchmarks/model_free_speed.py cartpole

Each library runs in a separate process. The metric is real steps per second after warm-up, including updates.
Only `worldmodel_rl` also writes every step to disk.
"""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
import time
from typing import Any

from jobs import print_table

from worldmodel_rl.envs.gym.atari import AtariEnv

NUM_ENVS = 8


@dataclasses.dataclass(frozen=True)
class Workload:
    """PPO's batch sizes and iteration counts. `rollout_count` rollouts are timed, after a warm-up."""

    rollout_length: int
    optimization_epochs: int
    minibatch_size: int
    rollout_count: int


# The sizes of RL Baselines3 Zoo, and Stable-Baselines3's own default networks.
WORKLOADS = {"cartpole": Workload(32, 20, 256, 60), "pong": Workload(128, 4, 256, 2)}
NATURE_CNN = {
    "policy_conv_channels": [32, 64, 64],
    "policy_conv_sides": [8, 4, 3],
    "policy_conv_strides": [4, 2, 1],
    "policy_hidden_size": 512,
}


def make_env(task: str) -> Any:
    """Creates the env of `task` for either library. Pong has grayscale frames of 84 by 84 pixels."""
    import gymnasium
    import numpy as np
    from PIL import Image

    if task == "cartpole":
        return gymnasium.make("CartPole-v1", disable_env_checker=True)
    return gymnasium.wrappers.TransformObservation(
        AtariEnv("pong", 30, False),
        lambda frame: np.asarray(Image.fromarray(frame).convert("L").resize((84, 84), Image.Resampling.BOX))[
            ..., None
        ],
        gymnasium.spaces.Box(0, 255, (84, 84, 1), np.uint8),
    )


def time_worldmodel_rl(task: str, workload: Workload, steps: int) -> float:
    """Returns the seconds for epoch 3. Epoch 1 has no updates, and epoch 2 compiles them."""
    import worldmodel_rl

    epoch_end_times: list[float] = []

    class TimestampWriter:
        def write(self, _: object) -> None:
            epoch_end_times.append(time.perf_counter())

    settings: dict[str, Any] = {
        "real_batch_size": NUM_ENVS,
        "real_ppo_epoch_length": workload.rollout_length,
        "real_ppo_optimization_epochs": workload.optimization_epochs,
        "real_ppo_optimization_batch_size": workload.minibatch_size // NUM_ENVS,
        **(NATURE_CNN if task == "pong" else {}),
    }
    with tempfile.TemporaryDirectory() as directory:
        settings |= {"num_real_env_frames": 3 * steps, "epochs": 3, "eval_batch_size": 0}
        worldmodel_rl.train(
            lambda: make_env(task), directory, "rlmf_base", writers=TimestampWriter, **settings
        )
    return epoch_end_times[2] - epoch_end_times[1]


def time_stable_baselines3(task: str, workload: Workload, steps: int) -> float:
    """Returns the seconds for `steps` steps, after one warm-up rollout and its update."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

    envs = DummyVecEnv([lambda: make_env(task)] * NUM_ENVS)
    model = PPO(
        "CnnPolicy" if task == "pong" else "MlpPolicy",
        VecFrameStack(envs, 4) if task == "pong" else envs,
        n_steps=workload.rollout_length,
        n_epochs=workload.optimization_epochs,
        batch_size=workload.minibatch_size,
        device="cpu",
    )
    model.learn(1)
    start_time = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return time.perf_counter() - start_time


def main() -> None:
    """Runs the benchmark specified by the command-line arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=WORKLOADS)
    parser.add_argument("--only", choices=("own", "peer"))
    args = parser.parse_args()
    workload = WORKLOADS[args.task]
    steps = NUM_ENVS * workload.rollout_length * workload.rollout_count
    if args.only:
        time_training = time_worldmodel_rl if args.only == "own" else time_stable_baselines3
        print(steps / time_training(args.task, workload, steps))
        return
    outputs = (
        subprocess.check_output([sys.executable, __file__, args.task, "--only", library])
        for library in ("own", "peer")
    )
    speed, baseline_speed = (float(output.split()[-1]) for output in outputs)
    print_table(
        ["Steps per second", "worldmodel_rl", "Stable-Baselines3", "Ratio"],
        [[args.task, f"{speed:,.0f}", f"{baseline_speed:,.0f}", f"{speed / baseline_speed:.1f}"]],
    )


if __name__ == "__main__":
    main()
