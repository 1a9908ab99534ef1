"""Measures the open-loop prediction error of a run's simulator.

    python scripts/benchmarks/forecast.py runs/pendulum

New real episodes with random actions are split into sequences. The simulator receives the first observation
and the actions of each sequence. The error is the distance from the real observation, relative to that of a
no-change baseline, with each column divided by its standard deviation.
"""

import argparse

import numpy as np
from jobs import print_table

import worldmodel_rl

HORIZON = 10
SEQUENCE_COUNT = 1000


def collect_sequences(directory: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns real observations [HORIZON + 1, SEQUENCE_COUNT, ...] and the actions between them."""
    env = worldmodel_rl.load_agent(directory).make_env()
    env.action_space.seed(0)
    observations = [np.array(env.reset(seed=10_000)[0])]
    actions = []
    sequences: list[tuple[list[np.ndarray], list[np.ndarray]]] = []
    while len(sequences) < SEQUENCE_COUNT:
        actions.append(env.action_space.sample())
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        observations.append(np.array(observation))
        if len(actions) == HORIZON:
            sequences.append((observations, actions))
            observations = observations[-1:]
            actions = []
        if terminated or truncated:
            observations = [np.array(env.reset()[0])]
            actions = []
    observation_sequences, action_sequences = zip(*sequences, strict=True)
    return np.stack(observation_sequences, axis=1), np.stack(action_sequences, axis=1)


def compute_relative_errors(directory: str) -> list[float]:
    """Returns the relative error after each of 1 to `HORIZON` steps."""
    real, actions = collect_sequences(directory)
    simulator = worldmodel_rl.SimulatedBatchGymEnv(directory, SEQUENCE_COUNT, autoreset_mode="Disabled")
    simulator.reset(seed=0, options={"observations": real[:1]})
    predicted = np.stack([simulator.step(batch)[0] for batch in actions])
    std = real.std(axis=(0, 1))
    model_error = np.linalg.norm((predicted - real[1:]) / std, axis=-1).mean(axis=1)
    baseline_error = np.linalg.norm((real[0] - real[1:]) / std, axis=-1).mean(axis=1)
    return list(model_error / baseline_error)


def main() -> None:
    """Measures the runs specified by the command-line arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", help="directories of runs with vector observations and an env id")
    rows = [
        [run, *(f"{error:.1%}" for error in compute_relative_errors(run))] for run in parser.parse_args().runs
    ]
    print_table(["Run", *(f"Horizon {steps}" for steps in range(1, HORIZON + 1))], rows)


if __name__ == "__main__":
    main()
