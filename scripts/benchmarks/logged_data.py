"""Trains offline on a dataset of random steps, and then evaluates the policy in the real env.

python scripts/benchmarks/logged_data.py Pendulum-v1 --steps=5000
"""

import statistics

from jobs import make_parser, print_table

import worldmodel_rl

EVAL_EPISODES = 30


def main() -> None:
    """Runs the benchmark specified by the command-line arguments."""
    parser = make_parser(__doc__, seeds="1,2,3")
    parser.add_argument("env")
    parser.add_argument("--steps", type=int, default=5000, help="default: %(default)s")
    args = parser.parse_args()
    rows = []
    for seed in args.seeds:
        directory = args.output_dir / f"logged-{args.env}-{args.steps}-{seed}"
        dataset = worldmodel_rl.collect(
            args.env, directory / "log", num_real_env_frames=args.steps, seed=seed
        )
        run = worldmodel_rl.train(None, directory / "run", data=dataset, seed=seed)
        mean_return = statistics.fmean(run.evaluate(args.env, eval_batch_size=EVAL_EPISODES).returns)
        rows.append([seed, f"{mean_return:,.1f}", f"{run.results['wall_seconds']:.0f}"])
    print_table(["Seed", "Real return", "Seconds"], rows)


if __name__ == "__main__":
    main()
