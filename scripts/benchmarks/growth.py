"""Measures CPU time, memory and disk use as functions of the real step budget.

python scripts/benchmarks/growth.py rl_env_name=Pendulum-v1 --budgets=5000,50000
"""

import resource

from jobs import Job, make_parser, parse_integers, print_table


def main() -> None:
    """Runs the benchmark specified by the command-line arguments. The output directory must be new."""
    parser = make_parser(__doc__, seeds="1")
    parser.add_argument("settings")
    parser.add_argument("--budgets", type=parse_integers, required=True)
    args = parser.parse_args()
    rows = []
    for budget in sorted(args.budgets):
        settings = f"{args.settings},num_real_env_frames={budget},seed={args.seeds[0]}"
        job = Job(args.output_dir / f"growth-{settings}", settings)
        job.train()
        peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        disk_bytes = sum(path.stat().st_size for path in job.directory.rglob("*"))
        metrics = (
            budget,
            job.results["epochs"],
            job.results["cpu_seconds"],
            peak_bytes / 1e6,
            disk_bytes / 1e6,
            job.mean_return,
        )
        rows.append([f"{value:,.0f}" for value in metrics])
    print_table(["Real steps", "Epochs", "CPU seconds", "MB of memory", "MB on disk", "Return"], rows)


if __name__ == "__main__":
    main()
