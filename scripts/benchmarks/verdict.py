"""Compares `model_verdict` with the truth, on small runs from logs that are good or flawed in different ways.

    python scripts/benchmarks/verdict.py --seed=0

The truth is measured on fresh data from the plant, under random actions over their whole range. A model is
truly good if the RMSE of its forecasts over 1 to 32 steps is at most half that of predicting no change, and
at most twice that of least squares on a step test, and if its 90% intervals cover at least 70% of the values.
"""

import argparse
import collections
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import plants
from jobs import print_table

import worldmodel_rl

HORIZON = 32
HISTORY_LENGTH = 32
TEST_STEP_COUNT = 1000
LINEAR_LAG_COUNT = 12
MAX_NO_CHANGE_RATIO = 0.5
MAX_LINEAR_RATIO = 2.0
MIN_COVERAGE = 0.7
# Small networks without XLA, whose compilation would take longer than this training.
SETTINGS: dict[str, Any] = {
    "model_xla": False,
    "model_train_steps": 50,
    "model_hidden_size": 32,
    "model_batch_size": 64,
}

type Log = dict[str, np.ndarray]


class Lag(plants.Plant):
    """A first-order lag with dead time and an unmeasured load. `gains` apply to each half of an episode."""

    observation_space = plants.Neutralization.observation_space
    action_space = plants.Neutralization.action_space

    def __init__(
        self, episode_length: int, delay: int = 2, disturbance: float = 0, gains: tuple[float, float] = (1, 1)
    ) -> None:
        super().__init__(episode_length)
        self.delay = delay
        self.disturbance = disturbance
        self.gains = gains

    def _initialize(self, rng: np.random.Generator) -> None:
        self.level = 0.5
        self.load = 0.0
        self.pipe = collections.deque([0.5] * self.delay)

    def _advance(self, action: np.ndarray, rng: np.random.Generator) -> float:
        self.pipe.append(action[0])
        gain = self.gains[2 * self.step_index > self.episode_length]
        self.load = 0.99 * self.load + self.disturbance * rng.normal()
        self.level += 0.15 * (0.5 + gain * (self.pipe.popleft() - 0.5) + self.load - self.level)
        return 0.0

    def _measure(self, rng: np.random.Generator) -> np.ndarray:
        return np.array([self.level + rng.normal(0, 0.01)])


@dataclasses.dataclass(frozen=True)
class Case:
    """A log to train on, and the plant on which the model is then tested."""

    name: str
    plant: plants.Plant
    log: Log
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


def make_cases(seed: int) -> Iterator[Case]:
    """Yields ten logs with varied actions, and then eleven with a flaw."""
    rng = np.random.default_rng(seed)
    room = plants.HeatedRoom
    drive = plants.FlexibleDrive

    def make_case(
        name: str, plant: plants.Plant, controller: plants.Controller | None = None, **settings: Any
    ) -> Case:
        log_seed = int(rng.integers(2**31))
        log = plants.record_episode(plant, controller or plants.make_step_test(plant, log_seed), log_seed)
        return Case(name, plant, log, settings)

    def make_feedback(setpoint: float, gain: float, dither: float) -> plants.Controller:
        return lambda observation: np.clip(
            [0.5 + gain * (setpoint - observation[0]) + rng.normal(0, dither)], 0, 1
        )

    def corrupt_case(case: Case, role: str, transform: Callable[[np.ndarray], np.ndarray]) -> Case:
        return dataclasses.replace(case, log=case.log | {role: transform(case.log[role])})

    yield make_case("Room, step test", room(1000))
    yield make_case("Room, long step test", room(2000))
    yield make_case("Room, controller with dither", room(1000), make_feedback(21, 0.2, 0.25))
    yield make_case("Lag, step test", Lag(1000))
    yield make_case("Lag, dead time of 10 steps", Lag(1000, delay=10))
    yield make_case("Lag, small disturbance", Lag(1000, disturbance=0.005))
    yield make_case("Lag, controller with dither", Lag(1000), make_feedback(0.5, 0.8, 0.3))
    yield make_case("Heat exchanger, step test", plants.HeatExchanger(1500))
    yield make_case("Flexible drive, step test", drive(1500))
    yield make_case("Neutralization, step test", plants.Neutralization(1500))

    yield make_case("Fixed controller", Lag(1000, disturbance=0.005), make_feedback(0.5, 0.8, 0))
    yield make_case("Constant action", room(1000), lambda _: np.array([0.4]))
    narrow_test = plants.make_step_test(drive(), seed)
    yield make_case(
        "Actions inside the friction band", drive(1000), lambda observation: 0.2 * narrow_test(observation)
    )
    yield make_case("Too few steps", plants.HeatExchanger(100))
    yield make_case("Large unlogged disturbance", Lag(1000, disturbance=0.15))
    yield make_case("Dead time beyond the history", Lag(1000, delay=45))
    yield make_case("No history, dead time of 10 steps", Lag(1000, delay=10), model_history_length=0)
    yield dataclasses.replace(
        make_case("Gain falls by 70% halfway", Lag(1000, gains=(1, 0.3))), plant=Lag(1000, gains=(0.3, 0.3))
    )
    yield corrupt_case(
        make_case("Action column of another unit", Lag(1000)), "action", lambda values: values[::-1]
    )
    yield corrupt_case(make_case("Rows out of order", room(1000)), "observation", rng.permutation)
    yield corrupt_case(
        make_case("Sensor frozen for the second half", Lag(1000)),
        "observation",
        lambda values: values[np.minimum(np.arange(len(values)), len(values) // 2)],
    )


def record_fresh_steps(plant: plants.Plant, seed: int) -> Log:
    """Returns a step test of `plant` with `TEST_STEP_COUNT` steps."""
    plant.episode_length = TEST_STEP_COUNT
    return plants.record_episode(plant, plants.make_step_test(plant, seed), seed)


def forecast_linearly(training: Log, test: Log, starts: np.ndarray) -> np.ndarray:
    """Returns least-squares forecasts [starts, HORIZON] of column 0. The other columns are inputs."""

    def make_regressors(log: Log, outputs: np.ndarray, step: int) -> np.ndarray:
        lags = slice(step + 1 - LINEAR_LAG_COUNT, step + 1)
        return np.concatenate(
            [[1], outputs[lags], log["action"][lags, 0], log["observation"][lags, 1:].ravel()]
        )

    outputs = training["observation"][:, 0]
    regressors = [
        make_regressors(training, outputs, step) for step in range(LINEAR_LAG_COUNT, len(outputs) - 1)
    ]
    weights = np.linalg.lstsq(regressors, outputs[LINEAR_LAG_COUNT + 1 :], rcond=1e-6)[0]
    forecasts = []
    for start in starts:
        outputs = test["observation"][:, 0].copy()
        for step in range(start, start + HORIZON):
            outputs[step + 1] = make_regressors(test, outputs, step) @ weights
        forecasts.append(outputs[start + 1 : start + HORIZON + 1])
    return np.array(forecasts)


def measure_truth(run: worldmodel_rl.Run, plant: plants.Plant, seed: int) -> tuple[float, float, float]:
    """Returns the error relative to no change and to least squares, and the coverage, for column 0."""
    test = record_fresh_steps(plant, seed + 1_000_000)
    observations = test["observation"]
    actions = test["action"]
    starts = np.arange(2 * HISTORY_LENGTH, TEST_STEP_COUNT - HORIZON, HORIZON)
    forecasts = [
        run.forecast(
            {
                "observations": observations[start - HISTORY_LENGTH : start + 1],
                "actions": actions[start - HISTORY_LENGTH : start],
            },
            actions[start : start + HORIZON],
            observations[start + 1 : start + HORIZON + 1, plant.exogenous] if plant.exogenous else None,
        )
        for start in starts
    ]
    real = observations[starts[:, None] + np.arange(1, HORIZON + 1), 0]
    mean, low, high = np.stack([[forecast.mean, *forecast.quantiles] for forecast in forecasts], axis=1)[
        ..., 0
    ]
    linear = forecast_linearly(record_fresh_steps(plant, seed + 2_000_000), test, starts)
    error, no_change_error, linear_error = (
        np.linalg.norm(real - each) for each in (mean, observations[starts, :1], linear)
    )
    return (
        float(error / no_change_error),
        float(error / linear_error),
        float(np.mean((low <= real) & (real <= high))),
    )


def main() -> None:
    """Trains and tests every case, and prints a table and the totals."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="seeds the logs and the training")
    parser.add_argument("--output_dir", help="where to keep the runs")
    arguments = parser.parse_args()
    logging.getLogger("worldmodel_rl").setLevel(logging.ERROR)
    rows = []
    verdicts: dict[str, list[str]] = {"good": [], "bad": []}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, case in enumerate(make_cases(arguments.seed)):
            run = worldmodel_rl.train(
                None,
                f"{arguments.output_dir or temporary_directory}/{index}",
                data=case.log
                | {"reward": np.zeros(len(case.log["action"])), "action_space": case.plant.action_space},
                exogenous=list(case.plant.exogenous) or None,
                ppo_epochs_num=0,
                seed=arguments.seed,
                **SETTINGS | case.settings,
            )
            no_change_ratio, linear_ratio, coverage = measure_truth(run, case.plant, arguments.seed)
            is_accurate = no_change_ratio <= MAX_NO_CHANGE_RATIO and linear_ratio <= MAX_LINEAR_RATIO
            truth = "good" if is_accurate and coverage >= MIN_COVERAGE else "bad"
            verdicts[truth].append(run.results["model_verdict"])
            figures = (f"{value:.0%}" for value in (no_change_ratio, linear_ratio, coverage))
            rows.append([case.name, *figures, truth, verdicts[truth][-1]])
    print_table(["Log", "Of no change", "Of least squares", "Coverage", "Truth", "Verdict"], rows)
    for truth, labels in verdicts.items():
        print(f"{labels.count('reliable')} of {len(labels)} {truth} runs are reliable.")


if __name__ == "__main__":
    main()
