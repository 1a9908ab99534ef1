"""Trains one env under several settings, and prints a table of the final returns.

    python scripts/benchmarks/compare.py CartPole-v1 rlmf_base:base_algo=dqn rlmb_vector:base_algo=dqn

Each variant has the form HPARAMS_SET:OVERRIDES. Either part may be empty.
"""

import re
import statistics

from jobs import Job, make_parser, print_table, train_jobs


def main() -> None:
    """Runs the benchmark specified by the command-line arguments."""
    parser = make_parser(__doc__, seeds="1,2,3")
    parser.add_argument("env_id", help="a Gymnasium id, or module:id")
    parser.add_argument("variants", nargs="+")
    parser.add_argument(
        "--shared", default="eval_batch_size=30", help="overrides for all variants; default: %(default)s"
    )
    args = parser.parse_args()
    jobs = {}
    for variant in args.variants:
        hparams_set, _, overrides = variant.partition(":")
        name = re.sub(r"[^\w.]+", "-", f"{args.env_id} {args.shared} {variant}")
        settings = f"rl_env_name={args.env_id},{args.shared},{overrides}"
        jobs[variant] = [
            Job(args.output_dir / f"{name}-{seed}", f"{settings},seed={seed}", hparams_set)
            for seed in args.seeds
        ]
    train_jobs([job for runs in jobs.values() for job in runs], args.side_by_side)
    rows = [
        [
            variant,
            f"{max(job.results['real_steps'] for job in runs):,}",
            f"{statistics.median(job.mean_return for job in runs):.2f}",
            "; ".join(f"{job.mean_return:.2f}" for job in runs),
            f"{max(job.results['cpu_seconds'] for job in runs):.0f}",
        ]
        for variant, runs in jobs.items()
    ]
    print_table(["Variant", "Real steps", "Median return", "By seed", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
