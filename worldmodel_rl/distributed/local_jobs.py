"""Runs commands in subprocesses, so that a crash affects only one job. No socket is opened."""

import concurrent.futures
import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_POLL_INTERVAL_SECONDS = 0.2
_LOG_TAIL_BYTES = 4096
# The arguments arrive on standard input, because other users can read a command line. The subprocess exits
# when its standard input closes, so it does not outlive a parent that is killed.
_JOB_SCRIPT = """
import json, os, signal, sys, threading
from worldmodel_rl.cli.main import main
arguments = json.loads(sys.stdin.buffer.readline())
threading.Thread(target=lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM)), daemon=True).start()
main(arguments)
"""


class SweepJob(NamedTuple):
    """One `worldmodel-rl` command: its arguments, its output file and its working directory."""

    arguments: list[str]
    log_path: Path
    working_directory: Path


type JobResults = Generator[tuple[SweepJob, str | None]]


def run_jobs(jobs: Sequence[SweepJob], worker_count: int) -> JobResults:
    """Yields each job as it completes, with an error message if it failed. Closing terminates the jobs.

    `worker_count` jobs run concurrently, on disjoint sets of cores if there are enough.
    """
    cores = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else []
    free_core_sets: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for index in range(worker_count):
        free_core_sets.put(cores[index::worker_count] if worker_count <= len(cores) else [])
    stop_event = threading.Event()

    def run_on_free_cores(job: SweepJob) -> str | None:
        core_set = free_core_sets.get()
        try:
            return run_job(job, stop_event.is_set, core_set)
        finally:
            free_core_sets.put(core_set)

    executor = concurrent.futures.ThreadPoolExecutor(worker_count)
    try:
        futures = {executor.submit(run_on_free_cores, job): job for job in jobs}
        for future in concurrent.futures.as_completed(futures):
            error = future.exception()
            yield futures[future], repr(error) if error else future.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        stop_event.set()
        executor.shutdown()


def run_job(job: SweepJob, should_stop: Callable[[], bool], cores: Sequence[int] = ()) -> str | None:
    """Runs `job` on `cores`, or on any if that is empty, and terminates it once `should_stop()` is true.

    Returns None on success, and otherwise the job's last output line or signal.
    """
    command = [sys.executable, "-c", _JOB_SCRIPT]
    with job.log_path.open("a+b") as log:
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=job.working_directory
        ) as process:
            if cores:
                psutil.Process(process.pid).cpu_affinity(list(cores))
            assert process.stdin
            process.stdin.write(json.dumps(job.arguments).encode() + b"\n")
            process.stdin.flush()
            exit_code = _wait_for_exit(process, should_stop)
        if exit_code <= 0:
            return f"The process was terminated by signal {-exit_code}." if exit_code else None
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return log.read().decode(errors="replace").strip().rpartition("\n")[2]


def _wait_for_exit(process: subprocess.Popen[bytes], should_stop: Callable[[], bool]) -> int:
    while not should_stop():
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_POLL_INTERVAL_SECONDS)
    process.terminate()
    return process.wait()
