"""Atari 100k: trains with the default settings, and compares the scores with published results.

    python scripts/benchmarks/atari.py pong,boxing --seeds=1,2,3

Rerunning the command resumes it. A game's score is the median over seeds of the mean return of 20 episodes.
`atari100k.csv` has the published scores, from the tables of Kaiser et al. 2020 (PPO, SimPLe), Micheli et al.
2023 (IRIS), Alonso et al. 2024 (DIAMOND), Cohen et al. 2025 (Simulus) and Ye et al. 2021 (EfficientZero), and
from the training curves in DreamerV3's repository.
"""

import csv
import os
import resource
import statistics
from pathlib import Path

from jobs import Job, make_parser, print_table

import worldmodel_rl

BASELINES = ("SimPLe", "IRIS", "DreamerV3")
EVAL_EPISODES = 20
COSTS = {"Minutes": ("wall_seconds", 60), "CPU minutes": ("cpu_seconds", 60)}


def read_published_scores() -> dict[str, dict[str, float]]:
    """Returns the scores by game and then by agent, including the agents "random" and "human"."""
    with Path(__file__).with_name("atari100k.csv").open(encoding="utf-8") as file:
        return {
            row.pop("game"): {name: float(value) for name, value in row.items()}
            for row in csv.DictReader(file)
        }


def normalize_score(scores: dict[str, float], agent: str) -> float:
    """Returns the score of `agent`, scaled so that a random policy has 0 and a human has 1."""
    return (scores[agent] - scores["random"]) / (scores["human"] - scores["random"])


def main() -> None:
    """Runs the benchmark specified by the command-line arguments."""
    published = read_published_scores()
    parser = make_parser(__doc__, seeds="1")
    parser.add_argument("games", help="comma-separated, or 'all' for the benchmark's 26")
    args = parser.parse_args()
    games = list(published) if args.games == "all" else list(dict.fromkeys(args.games.split(",")))
    if unknown := set(games) - set(published):
        parser.error(f"{min(unknown)} is not one of {', '.join(published)}")
    workers = len(os.sched_getaffinity(0)) if args.side_by_side else 1
    grid = {"game": games, "seed": args.seeds}
    run_directories = iter(
        worldmodel_rl.sweep(args.output_dir / "atari", grid, workers=workers, eval_batch_size=EVAL_EPISODES)
    )
    jobs = {game: [Job(next(run_directories), "") for _ in args.seeds] for game in games}

    agents = ("worldmodel_rl", *BASELINES)
    rows = []
    for game, runs in jobs.items():
        scores = published[game]
        scores["worldmodel_rl"] = statistics.median(job.mean_return for job in runs)
        costs = (f"{max(job.results[name] for job in runs) / unit:.1f}" for name, unit in COSTS.values())
        by_seed = "; ".join(f"{job.mean_return:,.1f}" for job in runs)
        rows.append([game, *(f"{scores[agent]:,.1f}" for agent in agents), by_seed, *costs])
    for aggregate in (statistics.mean, statistics.median):
        normalized_scores = (
            aggregate(normalize_score(published[game], agent) for game in games) for agent in agents
        )
        rows.append(
            [
                f"{aggregate.__name__}, human-normalized",
                *(f"{value:.2f}" for value in normalized_scores),
                "",
                *[""] * len(COSTS),
            ]
        )
    print_table(["Game", *agents, "By seed", *COSTS], rows)
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"\nPeak memory of the runs trained by this command: {peak_bytes / 1e9:.1f} GB.")


if __name__ == "__main__":
    main()
