"""Kills training at random times, and checks that each kill loses at most the real step in progress.

python scripts/benchmarks/kills.py --kills=50
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium

from worldmodel_rl.datasets.sources import load_dataset

BUDGET = 20_000
EPOCHS = 100
COMMAND = [sys.executable, "-m", "worldmodel_rl", "train", "--loop_hparams_set=rlmb_tiny"]
SETTINGS = (
    f"rl_env_name=kills:make_counted_env,num_real_env_frames={BUDGET},epochs={EPOCHS},checkpoint_seconds=0"
)


class StepCounter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Appends one byte per step to the file `$STEP_COUNT_FILE`."""

    def step(self, action: Any) -> Any:
        with Path(os.environ["STEP_COUNT_FILE"]).open("ab") as counter_file:
            counter_file.write(b".")
        return self.env.step(action)


def make_counted_env() -> StepCounter:
    """Creates the env that `SETTINGS` names."""
    return StepCounter(gymnasium.make("CartPole-v1"))


def train_until_killed(run: Path, timeout: float | None) -> tuple[int, int]:
    """Trains for `timeout` seconds after the first output. Returns the exit code and total lost steps."""
    command = [*COMMAND, f"--output_dir={run}", f"--loop_hparams={SETTINGS},eval_batch_size=0"]
    counter_file = run.with_suffix(".steps")
    counter_file.touch()
    environment = os.environ | {"STEP_COUNT_FILE": str(counter_file)}
    with subprocess.Popen(
        command, cwd=Path(__file__).parent, env=environment, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.kill()
    dataset = load_dataset(run)
    stored_steps = sum(int((~shard["first"]).sum()) for shard in dataset.read_shards()) if dataset else 0
    return process.returncode, counter_file.stat().st_size - stored_steps


def main() -> None:
    """Runs the check specified by the command-line arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument(
        "--longest", type=float, default=12, help="maximum seconds before a kill; default: %(default)s"
    )
    args = parser.parse_args()
    rng = random.Random(0)
    kill_count = 0
    run_count = 0
    total_lost_steps = 0
    while kill_count < args.kills:
        with tempfile.TemporaryDirectory() as directory:
            run = Path(directory) / "run"
            exit_code = None
            lost_steps = 0
            while exit_code != 0:
                previous_lost_steps = lost_steps
                exit_code, lost_steps = train_until_killed(
                    run, rng.uniform(0, args.longest) if kill_count < args.kills else None
                )
                kill_count += exit_code == -signal.SIGKILL
                assert exit_code in (0, -signal.SIGKILL), exit_code
                assert 0 <= lost_steps - previous_lost_steps <= (exit_code != 0), (
                    f"{lost_steps - previous_lost_steps} steps were lost."
                )
            epochs = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            assert [metrics["epoch"] for metrics in epochs] == [*range(1, EPOCHS + 1)]
            assert epochs[-1]["real_steps"] == BUDGET
            assert (run / "report.html").exists()
            run_count += 1
            total_lost_steps += lost_steps
    print(
        f"{kill_count} kills in {run_count} runs lost {total_lost_steps} steps in progress. "
        "Each run ended at its exact budget."
    )


if __name__ == "__main__":
    main()
