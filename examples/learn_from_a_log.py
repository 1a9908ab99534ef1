"""Collects random steps, trains offline on them, and then continues training in the env.

python examples/learn_from_a_log.py runs/from-a-log
"""

import statistics
import sys
from pathlib import Path
from typing import Any

import worldmodel_rl


def main(directory: str, env: str = "Pendulum-v1", steps: int = 5000, **settings: Any) -> worldmodel_rl.Run:
    """Returns the final run. `settings` are passed to `worldmodel_rl.train`."""
    dataset = worldmodel_rl.collect(env, Path(directory) / "log", num_real_env_frames=steps)
    run = worldmodel_rl.train(None, Path(directory) / "run", data=dataset, **settings)
    print("In the simulator:", run.rollout(simulated=True).rewards.sum())
    print("In the real env:", statistics.fmean(run.evaluate(env).returns))
    return run.train(steps // 10, env)


if __name__ == "__main__":
    main(sys.argv[1])
