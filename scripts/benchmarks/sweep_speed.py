"""Measures the speedup of a sweep on two single-core workers over one. Requires two idle cores.

python scripts/benchmarks/sweep_speed.py
"""

import tempfile
import time

import psutil

import worldmodel_rl


def time_sweep(workers: int, cores: list[int]) -> float:
    """Returns the seconds for a sweep of two CartPole runs on `workers` of `cores`, including the report."""
    psutil.Process().cpu_affinity(cores[:workers])
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        worldmodel_rl.sweep(
            directory, {"seed": [1, 2]}, workers=workers, rl_env_name="CartPole-v1", num_real_env_frames=1000
        )
        return time.perf_counter() - start_time


if __name__ == "__main__":
    available_cores = psutil.Process().cpu_affinity()
    serial = time_sweep(1, available_cores)
    parallel = time_sweep(2, available_cores)
    print(f"One worker: {serial:.0f} s. Two: {parallel:.0f} s ({serial / parallel:.2f} times as fast).")
