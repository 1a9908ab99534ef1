"""Compares the speed of a pixel-model hparams set with tensor2tensor's set of the same name.

    python scripts/benchmarks/pixel_speed.py rlmb_base --peer=path/to/python3.7

Both use the same frame, layer and batch sizes. Each workload runs in a separate process.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import print_table
from timing import PIXEL_ROLLOUT_LENGTH, measure_calls_per_second

from worldmodel_rl.core.tf_import import import_tensorflow

WORKLOADS = ("simulator_steps", "model_training", "ppo_in_simulator")
REAL_STEPS = 1000


def measure_speed(hparams_set: str, workload: str, directory: Path) -> float:
    """Returns the steps or predicted frames per second of `workload`, after random steps on Pong."""
    import_tensorflow()
    import numpy as np

    from worldmodel_rl import SimulatedBatchGymEnv
    from worldmodel_rl.replay.buffer import ReplayBuffer
    from worldmodel_rl.runs.builders import make_encoder, make_policy
    from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
    from worldmodel_rl.runs.resolve import resolve_new_run
    from worldmodel_rl.stats.event_log import EventLog
    from worldmodel_rl.training.model_based_phase import ModelBasedPhase
    from worldmodel_rl.training.real_env_phase import RealEnvPhase

    settings = {"ppo_epoch_length": PIXEL_ROLLOUT_LENGTH, "ppo_epochs_num": 1, "learn_from_real_steps": False}
    run_spec, env = resolve_new_run(hparams_set, settings, None)
    hparams = run_spec.hparams
    encoder = make_encoder(run_spec)
    rng = np.random.default_rng(0)
    policy_bundle = PolicyBundle(run_spec, encoder, make_policy(run_spec, encoder))
    replay = ReplayBuffer(directory, run_spec.preprocessor.space, run_spec.action_space)
    assert env
    real_env_phase = RealEnvPhase(policy_bundle, [env], replay, EventLog(directory), lambda: None)
    real_env_phase.collect_steps(REAL_STEPS, rng, lambda: None, warm_up=True)
    phase = ModelBasedPhase(policy_bundle, replay)
    phase.experience.refresh()
    phase.model.fit(phase.experience)
    if workload == "model_training":
        frames = hparams.model.batch_size * hparams.model.sequence_length
        return frames * measure_calls_per_second(
            lambda: phase.model_trainer.run_dry_updates(phase.experience)
        )
    if workload == "ppo_in_simulator":
        steps = hparams.simulated_batch_size * PIXEL_ROLLOUT_LENGTH
        return steps * measure_calls_per_second(lambda: phase.train_policy(0.0, rng, lambda: None))
    ModelBundle(run_spec, phase.model, phase.sample_start_states(rng)).save(directory)
    simulator = SimulatedBatchGymEnv(directory, hparams.simulated_batch_size)
    simulator.reset(seed=0)
    actions = simulator.action_space.sample()
    return hparams.simulated_batch_size * measure_calls_per_second(lambda: simulator.step(actions))


def main() -> None:
    """Runs the benchmark specified by the command-line arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("hparams_set")
    parser.add_argument("--peer", help="a Python that has tensor2tensor 1.15.7 and TensorFlow 1.15")
    parser.add_argument(
        "--only", choices=WORKLOADS, help="time only this workload, and print the peak memory"
    )
    args = parser.parse_args()
    if args.only:
        with tempfile.TemporaryDirectory() as directory:
            speed = measure_speed(args.hparams_set, args.only, Path(directory))
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(json.dumps({"speed": speed, "peak_gigabytes": peak_gigabytes}))
        return
    if not args.peer:
        parser.error("either --peer or --only is required")

    rows = []
    peer_script = Path(__file__).with_name("tensor2tensor_peer.py")
    for workload in WORKLOADS:
        result = json.loads(
            subprocess.check_output([sys.executable, __file__, args.hparams_set, "--only", workload])
        )
        baseline_speed = json.loads(
            subprocess.check_output([args.peer, peer_script, args.hparams_set, workload])
        )
        rows.append(
            [
                workload,
                f"{result['speed']:.1f}",
                f"{baseline_speed:.1f}",
                f"{result['speed'] / baseline_speed:.1f}",
            ]
        )
    print_table(["Steps per second", "worldmodel_rl", "tensor2tensor", "Ratio"], rows)


if __name__ == "__main__":
    main()
