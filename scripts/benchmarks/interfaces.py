"""Measures the throughput of a finished run's agent and simulator.

python scripts/benchmarks/interfaces.py runs/pong runs/cartpole
"""

import argparse
import subprocess
import sys

import psutil
from jobs import print_table
from timing import measure_calls_per_second

import worldmodel_rl

BATCH_SIZES = (1, 16, 256)


def measure_simulator_speed(directory: str, batch_size: int) -> float:
    """Returns the decoded observations per second at `batch_size`."""
    simulator = worldmodel_rl.SimulatedBatchGymEnv(directory, batch_size)
    simulator.reset(seed=0)
    actions = simulator.action_space.sample()
    return batch_size * measure_calls_per_second(lambda: simulator.step(actions))


def measure_agent_speed(directory: str) -> float:
    """Returns the calls of `Agent.act` per second."""
    agent = worldmodel_rl.load_agent(directory)
    observation, _ = agent.make_env().reset(seed=0)
    return measure_calls_per_second(lambda: agent.act(observation, 0.0))


def measure_memory_growth(directory: str, calls: int) -> float:
    """Returns the memory growth in MB over `calls` actions, after 1,000 warm-up actions."""
    agent = worldmodel_rl.load_agent(directory)
    observation, _ = agent.make_env().reset(seed=0)
    rss_bytes = []
    for count in (1000, calls):
        for _ in range(count):
            agent.act(observation, 0.0)
        rss_bytes.append(psutil.Process().memory_info().rss)
    return float(rss_bytes[1] - rss_bytes[0]) / 1e6


def main() -> None:
    """Measures the runs specified by the command-line arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", help="directories of runs with an env id")
    parser.add_argument("--calls", type=int, help="measure only the memory growth over this many actions")
    args = parser.parse_args()
    rows = []
    if args.calls:
        return print_table(
            ["Run", "MB"], [[run, f"{measure_memory_growth(run, args.calls):.1f}"] for run in args.runs]
        )
    for run in args.runs:
        speeds = [measure_agent_speed(run), *(measure_simulator_speed(run, size) for size in BATCH_SIZES)]
        rows.append([run, *(f"{speed:,.0f}" for speed in speeds)])
    print_table(["Steps per second", "Agent", *(f"Simulator, batch {size}" for size in BATCH_SIZES)], rows)
    command = [sys.executable, "-m", "worldmodel_rl", "--help"]
    return print(
        f"\n--help takes {1 / measure_calls_per_second(lambda: subprocess.check_output(command)):.2f} s."
    )


if __name__ == "__main__":
    main()
