"""Runs training jobs through the command line, one subprocess each. Finished runs are not retrained."""

import argparse
import dataclasses
import json
import os
import queue
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Job:
    """One `worldmodel-rl train` command. Its output is appended to `log_path`."""

    directory: Path
    settings: str
    hparams_set: str = ""

    @property
    def results(self) -> dict[str, Any]:
        """The run's `results.json`."""
        return dict(json.loads((self.directory / "results.json").read_text()))

    @property
    def mean_return(self) -> float:
        """The mean return of the final evaluation."""
        return statistics.fmean(self.results["eval_returns"])

    @property
    def epoch_metrics(self) -> list[dict[str, float]]:
        """The run's `metrics.jsonl`."""
        return [json.loads(line) for line in (self.directory / "metrics.jsonl").read_text().splitlines()]

    @property
    def log_path(self) -> Path:
        """The file that holds the command's stdout and stderr."""
        return Path(f"{self.directory}.log")

    def train(self, core: int | None = None) -> None:
        """Trains or resumes the run, pinned to `core` unless it is None."""
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        command = [
            sys.executable,
            "-m",
            "worldmodel_rl",
            "train",
            f"--output_dir={self.directory.absolute()}",
        ]
        command += [f"--loop_hparams={self.settings}", f"--loop_hparams_set={self.hparams_set}"]
        affinity_prefix = [] if core is None else ["taskset", "--cpu-list", str(core)]
        with self.log_path.open("a") as log:
            # This working directory makes the benchmarks' env modules importable.
            exit_code = subprocess.call(
                [*affinity_prefix, *command], stdout=log, stderr=log, cwd=Path(__file__).parent
            )
        if exit_code:
            sys.exit(f"{self.directory} failed: {self.log_path.read_text().splitlines()[-1]}")


def train_jobs(jobs: Sequence[Job], parallel: bool) -> None:
    """Trains `jobs` sequentially on all cores, or if `parallel` concurrently on one core each."""
    free_cores: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    for core in sorted(os.sched_getaffinity(0)) if parallel else [None]:
        free_cores.put(core)

    def train_job(job: Job) -> None:
        core = free_cores.get()
        try:
            job.train(core)
        finally:
            free_cores.put(core)
        print(f"{job.directory.name}: {job.results['wall_seconds']:.0f} s", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        list(pool.map(train_job, jobs))


def make_parser(description: str | None, seeds: str) -> argparse.ArgumentParser:
    """Returns a parser for the benchmarks' shared arguments. `seeds` is the default of --seeds."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--output_dir", type=Path, default=Path("runs/benchmarks"), help="default: %(default)s"
    )
    parser.add_argument("--seeds", type=parse_integers, default=seeds, help="default: %(default)s")
    parser.add_argument("--side_by_side", action="store_true", help="train in parallel, one run per core")
    return parser


def parse_integers(text: str) -> list[int]:
    """Parses a comma-separated list."""
    return [int(item) for item in text.split(",")]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints `header` and `rows` as a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
