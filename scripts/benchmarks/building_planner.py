"""Scores a building run's policy and planner on the same episodes, and times `act`.

python scripts/benchmarks/building_planner.py RUN --plants=DIRECTORY

RUN is a building case of plant_control.py, and `--plants` holds building.py.
"""

import argparse
import importlib
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import worldmodel_rl

AGENT_OPTIONS: dict[str, dict[str, Any]] = {
    "unfiltered": {"enforce_constraints": False},
    "policy": {},
    "planner": {"planner": True},
    "planner_with_exogenous": {"planner": True},
}
KNOWN_STEP_COUNT = 48


def score_agent(agent: Any, episode_count: int, *, knows_exogenous: bool) -> dict[str, Any]:
    """Returns the returns, counts and CPU time per call of `agent` on the first evaluation episodes."""
    building = importlib.import_module("building")
    env = building.Building()
    returns = []
    seconds = []
    violation_count = 0
    intervention_count = 0
    for seed in building.EVALUATION_SEEDS[:episode_count]:
        observation, _ = env.reset(seed=seed)
        agent.reset()
        returns.append(0.0)
        for step in range(building.EPISODE_LENGTH):
            exogenous = env.exogenous[step + 1 :][:KNOWN_STEP_COUNT] if knows_exogenous else None
            start_time = time.process_time()
            action = agent.act(observation, exogenous=exogenous)
            seconds.append(time.process_time() - start_time)
            observation, reward, _, _, info = env.step(action)
            returns[-1] += reward
            violation_count += int(info["violation"])
            intervention_count += agent.intervened
    return {
        "return": round(float(np.mean(returns)), 2),
        "returns": np.round(returns, 1).tolist(),
        "violations": violation_count,
        "interventions": intervention_count,
        "first_call_cpu_seconds": round(seconds[0], 1),
        "cpu_ms_median_and_p99": (1000 * np.quantile(seconds[1:], [0.5, 0.99])).round(1).tolist(),
    }


def main() -> None:
    """Prints each agent's scores."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--plants", type=Path, required=True)
    parser.add_argument("--agents", default=",".join(AGENT_OPTIONS))
    parser.add_argument("--episodes", type=int, default=5)
    arguments = parser.parse_args()
    sys.path.append(str(arguments.plants))
    for name in arguments.agents.split(","):
        agent = worldmodel_rl.load_agent(arguments.run, **AGENT_OPTIONS[name])
        scores = score_agent(agent, arguments.episodes, knows_exogenous=name.endswith("exogenous"))
        print(f"{name}: {scores}", flush=True)


if __name__ == "__main__":
    main()
