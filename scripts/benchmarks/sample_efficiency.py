"""Measures the real steps that the default settings need to reach a target return.

    python scripts/benchmarks/sample_efficiency.py CartPole-v1 --target=475 --budgets=2000
    python scripts/benchmarks/sample_efficiency.py Acrobot-v1 --target=-100

Each budget is a new run for each seed, evaluated on 30 episodes. The benchmark stops at the first budget
whose median over the seeds reaches the target. `sb3_peer.py` measures the same for Stable-Baselines3.
"""

import statistics

from jobs import Job, make_parser, parse_integers, print_table, train_jobs

EVAL_EPISODES = 30


def main() -> None:
    """Runs the benchmark specified by the command-line arguments."""
    parser = make_parser(__doc__, seeds="1,2,3")
    parser.add_argument("env_id", help="a Gymnasium id, or module:id")
    parser.add_argument("--target", type=float, required=True, help="the median return at which to stop")
    parser.add_argument(
        "--budgets", type=parse_integers, default="1000,2000,4000,8000,16000", help="default: %(default)s"
    )
    args = parser.parse_args()

    rows = []
    for budget in sorted(args.budgets):
        name = f"{args.env_id.rpartition(':')[2]}-{budget}"
        settings = f"rl_env_name={args.env_id},num_real_env_frames={budget},eval_batch_size={EVAL_EPISODES}"
        jobs = [Job(args.output_dir / f"{name}-{seed}", f"{settings},seed={seed}") for seed in args.seeds]
        train_jobs(jobs, args.side_by_side)
        median = statistics.median(job.mean_return for job in jobs)
        seconds = max(job.results["wall_seconds"] for job in jobs)
        speed = statistics.median(
            epoch["imagined/steps_per_second"] for job in jobs for epoch in job.epoch_metrics
        )
        by_seed = "; ".join(f"{job.mean_return:.1f}" for job in jobs)
        rows.append([args.env_id, f"{budget:,}", f"{median:.1f}", by_seed, f"{seconds:.0f}", f"{speed:,.0f}"])
        if median >= args.target:
            break
    print_table(
        ["Env", "Real steps", "Median return", "By seed", "Seconds", "Simulated steps per second"], rows
    )


if __name__ == "__main__":
    main()
