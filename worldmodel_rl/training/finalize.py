"""The end of a run: the final evaluation, `results.json` and the report."""

import contextlib
import dataclasses
from typing import Any

from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.evaluation.evaluator import Evaluator, count_final_episodes
from worldmodel_rl.evaluation.result import Evaluation
from worldmodel_rl.evaluation.validation.validator import validate_model
from worldmodel_rl.report.baseline_diagnostics import diagnose_comparison
from worldmodel_rl.report.env_diagnostics import diagnose_bounds, diagnose_constraints, diagnose_suspect_steps
from worldmodel_rl.report.page import write_report
from worldmodel_rl.report.stored_run import StoredRun
from worldmodel_rl.report.verdict import Verdict, judge_model
from worldmodel_rl.runs.bundles import ModelBundle
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.env_factory import EnvFactory
from worldmodel_rl.runs.spread_factors import save_spread_factors
from worldmodel_rl.stats.console import Console
from worldmodel_rl.stats.metrics_file import read_epochs
from worldmodel_rl.training.observation_limits import summarize_constraints
from worldmodel_rl.training.out_of_bounds import count_out_of_bounds
from worldmodel_rl.training.report_data import build_report_data
from worldmodel_rl.training.suspect_steps import summarize_suspect_steps
from worldmodel_rl.training.trainer import Trainer


def finalize_run(
    trainer: Trainer, directory: RunDirectory, env_factory: EnvFactory | None, console: Console
) -> None:
    """Evaluates the model and the last policy, marks the run as finished, and writes the report."""
    policy_bundle = trainer.policy_bundle
    hparams = policy_bundle.run_spec.hparams
    state = trainer.state
    report_data = build_report_data(trainer) | {
        "validation": _validate_and_calibrate_model(trainer, directory)
    }
    directory.write_report_data(report_data)
    evaluations: list[Evaluation] = []
    if trainer.can_evaluate and not policy_bundle.run_spec.is_model_only:
        rng = make_host_generator(hparams.seed, "evaluation")
        evaluator = Evaluator(policy_bundle, env_factory, event_log=directory.events)
        with contextlib.closing(evaluator):
            for temperature in hparams.eval_sampling_temps:
                evaluation = evaluator.run_episodes(
                    temperature, rng, count_final_episodes(policy_bundle.run_spec)
                )
                evaluations.append(dataclasses.replace(evaluation, epoch=int(state.epochs)))
                console.print_line(str(evaluation))
    out_of_bounds = count_out_of_bounds(trainer.replay, policy_bundle.run_spec)
    if diagnostic := diagnose_bounds({"out_of_bounds": out_of_bounds}):
        console.print_line(f"{diagnostic.headline} {diagnostic.detail}")
    suspect_steps = summarize_suspect_steps(trainer.replay, policy_bundle.run_spec.observation_column_names)
    if diagnostic := diagnose_suspect_steps({"suspect_steps": suspect_steps}):
        console.print_line(f"{diagnostic.headline} {diagnostic.detail}")
    wall_seconds, cpu_seconds = trainer.elapsed_seconds
    simulated_steps = int(state.simulated_steps)
    results: dict[str, Any] = {
        "real_steps": trainer.real_steps,
        "logged_steps": policy_bundle.run_spec.logged_steps,
        "simulated_steps": simulated_steps,
        "eval_returns": evaluations[0].returns if evaluations else [],
        "eval_steps": int(state.eval_steps) + sum(evaluation.steps for evaluation in evaluations),
        "evaluations": [evaluation.to_json() for evaluation in evaluations],
        "out_of_bounds": out_of_bounds,
        "suspect_steps": suspect_steps,
        "budget": hparams.num_real_env_frames,
        "epochs": int(state.epochs),
        "wall_seconds": wall_seconds,
        "cpu_seconds": cpu_seconds,
    }
    description = policy_bundle.run_spec.to_json()
    epochs = read_epochs(directory.path)
    if summary := summarize_constraints(trainer.replay, policy_bundle.run_spec, epochs, evaluations):
        results["constraints"] = summary
    verdict = judge_model(StoredRun("", description, epochs, results, report_data))
    results["model_verdict"] = verdict.label if verdict else None
    results["policy_comparison"] = _compare_policies(trainer, verdict)
    directory.write_results(results)
    for finding in (verdict and verdict.summary, diagnose_comparison(results), diagnose_constraints(results)):
        if finding:
            console.print_line(f"{finding.headline} {finding.detail}")
    console.print_line(f"Finished in {wall_seconds:.0f} s, after {simulated_steps:,} simulated steps.")
    console.print_line(f"Wrote the report to {write_report([directory.path])}.")


def _compare_policies(trainer: Trainer, verdict: Verdict | None) -> dict[str, Any] | None:
    """Returns `policy_comparison`, or None without a baseline."""
    phase = trainer.model_based_phase
    if not (phase and phase.baseline_phase and verdict):
        return None
    phase.experience.refresh()
    rng = make_host_generator(trainer.policy_bundle.run_spec.hparams.seed, "comparison")
    comparison = phase.baseline_phase.compare_policies(rng)
    # The members of an ensemble share the errors that their data cannot reveal, so the interval omits those.
    if comparison.verdict == "better" and verdict.status != "good":
        comparison = dataclasses.replace(comparison, verdict="inconclusive")
    return dataclasses.asdict(comparison)


def _validate_and_calibrate_model(trainer: Trainer, directory: RunDirectory) -> dict[str, Any] | None:
    """Returns the model's held-out measurements, and stores its spread factors unless it is frozen."""
    run_spec = trainer.policy_bundle.run_spec
    phase = trainer.model_based_phase
    if not (phase and run_spec.hparams.eval_world_model):
        return None
    phase.experience.refresh()
    validation, spread_factors = validate_model(run_spec, phase.model, phase.experience)
    if spread_factors is not None and run_spec.hparams.model.train_steps:
        save_spread_factors(ModelBundle.locate(directory.path)[1], spread_factors)
    return validation
