"""Utilities that run the examples and commands, and read their outputs."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
_PROCESS_TIMEOUT_SECONDS = 300


class ListWriter(list):
    """A writer that appends each epoch's metrics to itself."""

    write = list.append


def load_example_main(name):
    """Returns the `main` function of `examples/<name>.py`."""
    return runpy.run_path(str(REPOSITORY_ROOT / "examples" / f"{name}.py"))["main"]


def start_python(*arguments, **environment_variables):
    """Starts a Python subprocess in `tests/`, where it can import `toy_envs`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    environment |= {"PYTHONPATH": str(REPOSITORY_ROOT), **environment_variables}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=REPOSITORY_ROOT / "tests",
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_process(process):
    """Returns the `CompletedProcess` of `process`, or kills it and raises after a timeout."""
    with process:
        try:
            stdout, stderr = process.communicate(timeout=_PROCESS_TIMEOUT_SECONDS)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_python(*arguments, **environment_variables):
    """Runs a Python subprocess to completion, and returns its `CompletedProcess`."""
    return wait_for_process(start_python(*arguments, **environment_variables))


def read_metrics(directory):
    """Returns the metrics of each epoch of the run in `directory`."""
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def read_all_files(directory):
    """Returns the content of each file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
