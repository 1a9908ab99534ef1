"""Goes from a historian's export of a heated room to a better controller, and checks it on the room.

python examples/improve_a_controller.py runs/room
"""

import csv
import datetime
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import worldmodel_rl

STEPS_PER_DAY = 96
COLUMNS = {"observation": "room_temp", "exogenous": ["outdoor_temp", "price"], "action": "valve"}


def operate_room(controller: Callable[[np.ndarray], Any], day_count: int, seed: int) -> Iterator[np.ndarray]:
    """Stands in for the plant. Yields the room and outdoor temperatures, the price and the valve opening."""
    rng = np.random.default_rng(seed)
    room = 20.0
    valves = [0.4, 0.4]  # The valve acts two steps late.
    for step in range(day_count * STEPS_PER_DAY):
        outdoor = 4 - 4 * np.cos(2 * np.pi * step / STEPS_PER_DAY) + 2 * np.sin(step / 150 + seed)
        observation = np.array([room + rng.normal(0, 0.05), outdoor, 0.4 if step % 48 >= 32 else 0.1])
        valves.append(float(np.clip(np.ravel(controller(observation))[0], 0, 1)))
        yield np.append(observation, valves[-1])
        room += 0.8 * valves.pop(0) - 0.02 * (room - outdoor)


def run_thermostat(observation: np.ndarray) -> float:
    """The existing controller, which ignores the price."""
    return float(0.42 + 0.15 * (21.5 - observation[0]))


def compute_rewards(observation: np.ndarray, action: np.ndarray, next_observation: np.ndarray) -> Any:
    """Returns minus the cost of energy and of a room below 20 degrees, for a batch of steps."""
    return -3 * observation[:, 2] * action[:, 0] - 0.5 * np.maximum(20 - next_observation[:, 0], 0)


def write_export(path: Path) -> None:
    """Writes three weeks of operation, with a small dither on the valve that reveals its effect."""
    rng = np.random.default_rng(100)  # Independent of the sensor noise.
    rows = operate_room(lambda observation: run_thermostat(observation) + rng.normal(0, 0.15), 21, seed=0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["timestamp", "room_temp", "outdoor_temp", "price", "valve"])
        for step, row in enumerate(rows):
            writer.writerow(
                [datetime.datetime(2026, 11, 1) + datetime.timedelta(minutes=15 * step), *row.round(3)]
            )


def measure_daily_reward(controller: Callable[[np.ndarray], Any]) -> float:
    """Returns the mean reward per day over four new days."""
    rows = np.array(list(operate_room(controller, 4, seed=1)))
    return float(STEPS_PER_DAY * compute_rewards(rows[:-1, :3], rows[:-1, 3:], rows[1:, :3]).mean())


def main(output_directory: str, **settings: Any) -> tuple[str, float, float]:
    """Returns the comparison's verdict, and the real daily reward of the thermostat and of the agent."""
    export_path = Path(output_directory) / "export.csv"
    write_export(export_path)
    run = worldmodel_rl.train(
        None,
        Path(output_directory) / "run",
        data=export_path,
        columns=COLUMNS,
        reward_function=compute_rewards,
        constraints={"room_temp": (16, 26)},
        **settings,
    )
    agent = worldmodel_rl.load_agent(run.directory)
    verdict = run.results["policy_comparison"]["verdict"]
    return verdict, measure_daily_reward(run_thermostat), measure_daily_reward(agent.act)


if __name__ == "__main__":
    print(*main(*sys.argv[1:]))
