"""Compares the default simulator's forecasts with least squares, on records that neither was fitted to.

python scripts/benchmarks/identification.py cascaded_tanks,tclab_two_heaters --logs=DIRECTORY
python scripts/benchmarks/identification.py building --plants=DIRECTORY
python scripts/benchmarks/identification.py neutralization,heat_exchanger,flexible_drive

`--logs` holds the measured logs, and `--plants` holds building.py. Finished runs are not retrained.
"""

import argparse
import copy
import dataclasses
import importlib
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import plants

import worldmodel_rl

LAG_COUNT = 16
PLANT_LOG_LENGTH = 2000
STEPS_PER_DAY = 96


@dataclasses.dataclass(frozen=True)
class Record:
    """Observations [steps + 1, n] and the actions [steps, m] between them."""

    observations: np.ndarray
    actions: np.ndarray

    def __getitem__(self, steps: slice) -> Record:
        actions = self.actions[steps]
        start = steps.start or 0
        return Record(self.observations[start : start + len(actions) + 1], actions)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A training record, and forecasts of `horizon` steps from each of `starts` in the test record.

    The first `output_count` observation columns are scored, and the others are exogenous. With
    `is_relative`, the score is the error of the last step as a fraction of the error of predicting no
    change. Otherwise it is the root mean square error over all steps.
    """

    training: Record
    test: Record
    starts: Sequence[int]
    horizon: int
    output_count: int = 1
    is_relative: bool = False


type Forecaster = Callable[[Record, np.ndarray, np.ndarray], np.ndarray]


def load_problem(name: str, seed: int, arguments: argparse.Namespace) -> Problem:
    """Reads or simulates the records of the problem `name`."""
    if name == "cascaded_tanks":
        table = np.genfromtxt(arguments.logs / "cascaded_tanks.csv", delimiter=",", skip_header=1)
        training, test = (Record(table[:, [2 + index]], table[:-1, [index]]) for index in range(2))
        return Problem(training, test, [49], len(test.actions) - 49)
    if name.startswith("tclab"):
        [path] = arguments.logs.glob(f"{name}.*")
        table = np.loadtxt(path, delimiter=",", skiprows=int(name != "tclab_no_header"))
        record = Record(table[:, 3:5], table[:-1, 1:3])
        split = len(record.actions) * 7 // 10
        return Problem(record[:split], record, range(split, len(record.actions) - 9, 4), 10, 2, True)
    if name == "building":
        building = import_building(arguments)
        training, test = (
            record_plant(building.Building(days * STEPS_PER_DAY), building.PiController(0.05, key).act, key)
            for days, key in ((30, seed), (20, 1000 + seed))
        )
        return Problem(training, test, range(STEPS_PER_DAY, 19 * STEPS_PER_DAY, 40), STEPS_PER_DAY)
    plant = getattr(plants, name.title().replace("_", ""))(PLANT_LOG_LENGTH)
    training, test = (
        record_plant(plant, plants.make_step_test(plant, key), key) for key in (seed, 1000 + seed)
    )
    return Problem(training, test, range(100, PLANT_LOG_LENGTH - 99, 50), 100)


def import_building(arguments: argparse.Namespace) -> Any:
    """Imports building.py from the directory `--plants`."""
    sys.path.append(str(arguments.plants))
    return importlib.import_module("building")


def record_plant(env: Any, controller: plants.Controller, seed: int) -> Record:
    """Returns one episode of `env`."""
    episode = plants.record_episode(env, controller, seed)
    return Record(episode["observation"], episode["action"])


def fit_least_squares(record: Record, output_count: int) -> Forecaster:
    """Fits an ARX model with `LAG_COUNT` lags by ordinary least squares, independently of the package."""

    def get_regressors(observations: np.ndarray, actions: np.ndarray, t: int) -> np.ndarray:
        window = slice(t + 1 - LAG_COUNT, t + 1)
        return np.concatenate(
            [observations[window], actions[window], observations[t + 1, output_count:], [1]], None
        )

    steps = range(LAG_COUNT, len(record.actions))
    regressors = np.stack([get_regressors(record.observations, record.actions, t) for t in steps])
    weights = np.linalg.lstsq(regressors, record.observations[LAG_COUNT + 1 :, :output_count], rcond=1e-8)[0]

    def forecast(history: Record, actions: np.ndarray, exogenous: np.ndarray) -> np.ndarray:
        future = np.hstack([np.zeros([len(actions), output_count]), exogenous])
        observations = np.concatenate([history.observations, future])
        all_actions = np.concatenate([history.actions, actions])
        for t in range(len(history.actions), len(all_actions)):
            observations[t + 1, :output_count] = get_regressors(observations, all_actions, t) @ weights
        return observations[None, -len(actions) :, :output_count]

    return forecast


def make_run_forecaster(run: worldmodel_rl.Run, output_count: int) -> Forecaster:
    """Returns a function that gives the mean and the 5% and 95% quantiles, [3, horizon, outputs]."""

    def forecast(history: Record, actions: np.ndarray, exogenous: np.ndarray) -> np.ndarray:
        past = {"observations": history.observations, "actions": history.actions}
        known = exogenous if exogenous.size else None
        result = run.forecast(past, actions, exogenous=known, quantiles=(0.05, 0.95))
        return np.concatenate([result.mean[None], result.quantiles])[..., :output_count]

    return forecast


def score_forecaster(forecaster: Forecaster, problem: Problem) -> dict[str, float]:
    """Returns the error, and the coverage of the 90% interval if `forecaster` gives one."""
    count = problem.output_count
    futures = [problem.test[start : start + problem.horizon] for start in problem.starts]
    forecasts = np.stack(
        [
            forecaster(
                problem.test[max(0, start - 64) : start], future.actions, future.observations[1:, count:]
            )
            for start, future in zip(problem.starts, futures, strict=True)
        ],
        axis=1,
    )
    real = np.stack([future.observations[:, :count] for future in futures])
    errors = forecasts[0] - real[:, 1:]
    scores = {"error": np.sqrt(np.mean(errors**2))}
    if problem.is_relative:
        scores["error"] = np.sqrt(np.mean(errors[:, -1] ** 2) / np.mean((real[:, -1] - real[:, 0]) ** 2))
    if len(forecasts) > 1:
        scores["coverage"] = np.mean((forecasts[1] <= real[:, 1:]) & (real[:, 1:] <= forecasts[2]))
    return {name: float(value) for name, value in scores.items()}


def measure_valve_effect(forecaster: Forecaster, building: Any, seed: int) -> float:
    """Returns the forecast effect of opening the valve by 0.2 more for three hours, over the true effect."""
    env = building.Building(10 * STEPS_PER_DAY)
    controller = building.PiController()
    observations = [env.reset(seed=2000 + seed)[0]]
    actions: list[np.ndarray] = []
    effects = []
    for t in range(1, 9 * STEPS_PER_DAY):
        actions.append(controller.act(observations[-1]))
        observations.append(env.step(actions[-1])[0])
        if t % 70 == 0:
            history = Record(np.array(observations[-65:]), np.array(actions[-64:]))
            ends = []
            for valve in (0.25, 0.45):
                plan = np.full([12, 1], valve)
                branch = copy.deepcopy(env)
                real = np.array([branch.step(action)[0] for action in plan])
                ends.append([forecaster(history, plan, real[:, 1:])[0, -1, 0], real[-1, 0]])
            effects.append(np.subtract(ends[1], ends[0]))
    forecast_effect, true_effect = np.mean(effects, axis=0)
    return float(forecast_effect / true_effect)


def run_problem(name: str, seed: int, arguments: argparse.Namespace) -> dict[str, float]:
    """Trains a simulator with the default settings, and returns its scores and those of least squares."""
    problem = load_problem(name, seed, arguments)
    record = problem.training
    # A log has one action for each observation. The last one has no known result.
    data = {
        "observation": record.observations,
        "action": np.concatenate([record.actions, record.actions[-1:]]),
    }
    exogenous = list(range(problem.output_count, record.observations.shape[1])) or None
    run = worldmodel_rl.train(
        None, arguments.output_dir / f"{name}-{seed}", data=data, exogenous=exogenous, seed=seed
    )
    forecaster = make_run_forecaster(run, problem.output_count)
    scores = score_forecaster(forecaster, problem)
    scores["least_squares"] = score_forecaster(fit_least_squares(record, problem.output_count), problem)[
        "error"
    ]
    if name == "building":
        scores["valve_effect"] = measure_valve_effect(forecaster, import_building(arguments), seed)
    print(f"{name}, seed {seed}: {format_scores(scores)}, {run.results['model_verdict']}", flush=True)
    return scores | {"cpu_seconds": run.results["cpu_seconds"]}


def format_scores(scores: dict[str, float]) -> str:
    """Returns `scores` on one line."""
    return ", ".join(f"{name} {value:.3f}" for name, value in scores.items())


def main() -> None:
    """Prints each seed's scores, and their medians."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems")
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--logs", type=Path)
    parser.add_argument("--plants", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks/identification"))
    arguments = parser.parse_args()
    for name in arguments.problems.split(","):
        results = [run_problem(name, int(seed), arguments) for seed in arguments.seeds.split(",")]
        medians = {key: statistics.median(result[key] for result in results) for key in results[0]}
        print(f"{name}, median: {format_scores(medians)}", flush=True)


if __name__ == "__main__":
    main()
