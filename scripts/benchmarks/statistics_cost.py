"""Measures the fraction of a run's time that is spent on statistics and logs, and on the report.

python scripts/benchmarks/statistics_cost.py CartPole-v1 --steps=2000
"""

import argparse
import collections
import functools
import tempfile
import time
from typing import Any

import worldmodel_rl

elapsed_seconds: dict[str, float] = collections.defaultdict(float)


def instrument_functions(group: str, owner: Any, *names: str) -> None:
    """Patches the functions `names` of `owner` to add their run time to `elapsed_seconds[group]`."""

    def add_timer(function: Any) -> Any:
        @functools.wraps(function)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            start_time = time.perf_counter()
            result = function(*arguments, **keywords)
            elapsed_seconds[group] += time.perf_counter() - start_time
            return result

        return wrapper

    for name in names:
        setattr(owner, name, add_timer(getattr(owner, name)))


def main() -> None:
    """Trains the run specified by the command-line arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("env", help="a Gymnasium id, or with --game a game")
    parser.add_argument("--game", action="store_true")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--set")
    args = parser.parse_args()
    train = worldmodel_rl.train  # Imports TensorFlow lazily, before the internal modules below.
    from worldmodel_rl.stats import metrics_file, step_statistics, writers
    from worldmodel_rl.training import finalize

    instrument_functions(
        "Statistics", step_statistics.StepStatistics, "start_episode", "add_steps", "pop_metrics"
    )
    instrument_functions("Statistics", metrics_file.MetricsFile, "write")
    instrument_functions("Statistics", writers.TensorBoard, "write")
    instrument_functions("Report", finalize, "build_report_data", "write_report")
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        env = {"game" if args.game else "rl_env_name": args.env}
        train(None, directory, args.set, num_real_env_frames=args.steps, **env)
        total_seconds = time.perf_counter() - start_time
    for group, seconds in elapsed_seconds.items():
        print(f"{group}: {seconds:.2f} of {total_seconds:.0f} s ({seconds / total_seconds:.1%}).")


if __name__ == "__main__":
    main()
