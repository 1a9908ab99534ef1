"""Trains controllers for the building and the reactor, and scores them beside their own PI or PID controller.

python scripts/benchmarks/plant_control.py export,export_no_dither,export_3_days --plants=DIRECTORY
python scripts/benchmarks/plant_control.py building_from_pi,building_from_random,reactor --plants=DIRECTORY

`--plants` holds building.py, historian.py and reactor.py. Finished runs are not retrained.
"""

import argparse
import importlib
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

import worldmodel_rl

EXPORT_OPTIONS: dict[str, dict[str, float]] = {
    "export": {},
    "export_no_dither": {"dither": 0.0},
    "export_3_days": {"day_count": 3},
}
EXOGENOUS_NAMES = ["outdoor_temp", "solar", "price", "hour_sin", "hour_cos"]
DEVELOPMENT_SEEDS = range(5000, 5020)


def compute_building_rewards(
    observations: np.ndarray, actions: np.ndarray, next_observations: np.ndarray
) -> Any:
    """Returns the building's reward formula for a batch, with the measured room temperature."""
    hours = np.round(np.arctan2(next_observations[:, 4], next_observations[:, 5]) * 12 / np.pi, 3) % 24
    min_temperatures = np.where((hours >= 7) & (hours < 22), 20, 17.5)
    temperatures = next_observations[:, 0]
    discomfort = np.maximum(min_temperatures - temperatures, 0) + np.maximum(temperatures - 24, 0)
    return -(3 * observations[:, 3] * actions[:, 0] + 0.5 * discomfort)


def train_run(name: str, directory: Path, seed: int) -> worldmodel_rl.Run:
    """Trains the case `name` with the default settings."""
    if name == "reactor":
        reactor = importlib.import_module("reactor")
        return worldmodel_rl.train(
            reactor.Reactor,
            directory,
            baseline_policy=reactor.PidController(),
            exogenous=[2, 3],
            constraints={1: (None, reactor.TEMPERATURE_LIMIT)},
            num_real_env_frames=1000,
            seed=seed,
        )
    building = importlib.import_module("building")
    settings: dict[str, Any] = {"seed": seed}
    if name != "building_from_random":
        settings["constraints"] = {0: building.TEMPERATURE_LIMITS}
    if name in EXPORT_OPTIONS:
        frame = importlib.import_module("historian").generate_export(seed=seed, **EXPORT_OPTIONS[name])
        phase = (frame["timestamp"].dt.hour + frame["timestamp"].dt.minute / 60) * np.pi / 12
        frame = frame.assign(hour_sin=np.sin(phase), hour_cos=np.cos(phase))
        columns = {"observation": "room_temp", "exogenous": EXOGENOUS_NAMES, "action": "valve"}
        return worldmodel_rl.train(
            None, directory, data=frame, columns=columns, reward_function=compute_building_rewards, **settings
        )
    if name == "building_from_pi":
        settings["baseline_policy"] = building.PiController()
    return worldmodel_rl.train(
        building.Building, directory, exogenous=[1, 2, 3, 4, 5], num_real_env_frames=3000, **settings
    )


def score_run(name: str, run: worldmodel_rl.Run, *, is_development: bool) -> dict[str, Any]:
    """Scores the run's agent and the plant's controller on the same episodes."""
    plant = importlib.import_module("reactor" if name == "reactor" else "building")
    seeds = DEVELOPMENT_SEEDS if is_development else plant.EVALUATION_SEEDS
    baseline = plant.PidController() if name == "reactor" else plant.PiController()
    scores = plant.score_controller(run.agent(), seeds)
    scores["baseline_return"] = plant.score_controller(baseline, seeds)["return"]
    epochs = [json.loads(line) for line in (run.directory / "metrics.jsonl").read_text().splitlines()]
    if run.results["real_steps"]:
        total_reward = sum(epoch["real/reward_per_step"] * epoch["real/steps"] for epoch in epochs)
        scores["learning_return"] = round(total_reward / run.results["real_steps"] * plant.EPISODE_LENGTH, 2)
    reported = ("policy_comparison", "model_verdict", "constraints", "wall_seconds", "cpu_seconds")
    return dict(scores | {key: run.results[key] for key in reported if key in run.results})


def main() -> None:
    """Prints each seed's scores, and the median return."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases")
    parser.add_argument("--plants", type=Path, required=True)
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--development", action="store_true", help="score on other than the evaluation seeds")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks/plant_control"))
    arguments = parser.parse_args()
    sys.path.append(str(arguments.plants))
    for name in arguments.cases.split(","):
        returns = []
        for seed in map(int, arguments.seeds.split(",")):
            run = train_run(name, arguments.output_dir / f"{name}-{seed}", seed)
            scores = score_run(name, run, is_development=arguments.development)
            print(f"{name}, seed {seed}: {scores}", flush=True)
            returns.append(scores["return"])
        print(f"{name}, median return: {statistics.median(returns)}", flush=True)


if __name__ == "__main__":
    main()
