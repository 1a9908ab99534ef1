"""Measures the CPU time and the peak memory of reading a long log as CSV and as Parquet.

python scripts/benchmarks/table_reading.py [ROW_COUNT]

Each file is read, validated and hashed in a new process, whose start and imports are included.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from worldmodel_rl.datasets.sources import load_dataset

COLUMNS = {"observation": ["level", "flow", "mode"], "exogenous": ["weather", "price"], "action": "valve"}


def write_logs(directory: Path, row_count: int) -> None:
    """Writes a newest-first log with timestamps, gaps, missing cells and a text column."""
    rng = np.random.default_rng(0)
    seconds = np.cumsum(np.where(rng.random(row_count) < 1e-4, 600, 10))
    columns: dict[str, Any] = {"timestamp": np.datetime64("2026-01-01", "ms") + 1000 * seconds}
    for name in ("level", "flow", "weather", "price", "valve", "reward"):
        columns[name] = rng.normal(20, 5, row_count).round(4)
    columns["level"][rng.random(row_count) < 0.005] = np.nan
    columns["mode"] = pl.Series(["heat", "cool", "idle"]).gather(rng.integers(3, size=row_count))
    frame = pl.DataFrame(columns, nan_to_null=True).reverse()
    frame.write_csv(directory / "log.csv", datetime_format="%Y-%m-%d %H:%M:%S")
    frame.write_parquet(directory / "log.parquet")


def measure_reading(path: Path) -> None:
    """Prints the cost of this process after it has read `path`."""
    dataset = load_dataset(path, COLUMNS)
    assert dataset
    step_count = dataset.num_steps
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{path.name}: {step_count:,} steps, {time.process_time():.1f} CPU-seconds, {peak_megabytes:.0f} MB"
    )


def run_in_process(function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function` in a new process, and raises if it fails."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(function, arguments)
        pool.close()
        pool.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_in_process(write_logs, Path(temporary_directory), int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
        for log_path in sorted(Path(temporary_directory).iterdir()):
            run_in_process(measure_reading, log_path)
