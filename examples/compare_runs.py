"""Sweeps two learning rates over two seeds, and compares the runs in one report.

python examples/compare_runs.py runs/sweep
"""

import sys
from pathlib import Path

import worldmodel_rl


def main(directory: str, seeds: tuple[int, ...] = (1, 2)) -> Path:
    """Returns the path of a report on the first seed's runs. The sweep also writes a report on all runs."""
    grid = {"real_ppo_learning_rate_constant": [1e-4, 1e-2], "seed": seeds}
    runs = worldmodel_rl.sweep(directory, grid, "rlmf_tiny", workers=2, rl_env_name="CartPole-v1")
    return worldmodel_rl.write_report(runs[:: len(seeds)], Path(directory) / "first_seed.html")


if __name__ == "__main__":
    print(main(sys.argv[1]))
