"""Measures the latency of `OnlineLearner.act` while it trains, with the default settings.

python scripts/benchmarks/online_latency.py [--constraints] [--steps=6000] [--period=0.01]

The plant's action takes effect after a delay, so the run replaces its encoder with one that has a history.
"""

import argparse
import collections
import tempfile
import time

import numpy as np
from gymnasium.spaces import Box

import worldmodel_rl

_DELAY_STEPS = 3


def measure_latencies(learner: worldmodel_rl.OnlineLearner, step_count: int, period: float) -> np.ndarray:
    """Calls `act` every `period` seconds, and returns the duration of each call in milliseconds."""
    rng = np.random.default_rng(0)
    level = np.zeros(1)
    pending_actions = collections.deque([np.zeros(1)] * _DELAY_STEPS)
    latencies = np.empty(step_count)
    for step in range(step_count):
        start_time = time.perf_counter()
        action = learner.act(level, -abs(level[0] - 1))
        latencies[step] = 1000 * (time.perf_counter() - start_time)
        pending_actions.append(action)
        level = 0.9 * level + 0.3 * pending_actions.popleft() + rng.normal(0, 0.01)
        time.sleep(period)
    return latencies


def main() -> None:
    """Prints the run's log and the percentiles of the latency."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--constraints", action="store_true", help="Limit the level to just above its target."
    )
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--period", type=float, default=0.01, help="Seconds between calls.")
    arguments = parser.parse_args()
    spaces = (Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,)))
    constraints = {0: (-1.2, 1.2)} if arguments.constraints else None
    with (
        tempfile.TemporaryDirectory() as directory,
        worldmodel_rl.OnlineLearner(directory, *spaces, constraints=constraints) as learner,
    ):
        latencies = measure_latencies(learner, arguments.steps, arguments.period)
        epoch_count = len(list(learner.directory.glob("policy/epoch-*.npz")))
        median, p99, p999 = np.percentile(latencies, [50, 99, 99.9])
        print(
            f"{len(latencies):,} calls during {epoch_count} epochs: median {median:.2f} ms, 99th percentile "
            f"{p99:.2f} ms, 99.9th {p999:.2f} ms, maximum {latencies.max():.1f} ms"
        )


if __name__ == "__main__":
    main()
