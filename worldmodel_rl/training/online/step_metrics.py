"""The metrics that `StepStatistics` computes as steps are taken, for steps that another process took."""

from pathlib import Path

from worldmodel_rl.core import spaces
from worldmodel_rl.core.constraints import INTERVENTIONS_KEY, VIOLATIONS_KEY
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.metrics import Metrics
from worldmodel_rl.stats.value_summary import ValueSummary
from worldmodel_rl.training.online.interventions import count_interventions


def compute_stored_step_metrics(
    replay: ReplayBuffer, start_index: int, run_spec: RunSpec, data_directory: Path
) -> Metrics:
    """Summarizes the actions, observations other than frames, and constraints from row `start_index` on."""
    step_indices = replay.get_step_indices(start_index, include_suspect=True)
    batches = {"action": (run_spec.action_space, replay.get_actions(step_indices))}
    metrics = Metrics()
    if not len(step_indices):
        return metrics
    if not run_spec.uses_frames:
        observations = replay.get_observations(step_indices)
        batches["observation"] = (run_spec.observation_space, observations)
        if run_spec.constraints:
            metrics[VIOLATIONS_KEY] = int(run_spec.constraints.find_violations(observations).any(1).sum())
            last_number = int((~replay["first"] & (replay["env"] >= 0)).sum())
            first_number = last_number - len(step_indices) + 1
            metrics[INTERVENTIONS_KEY] = count_interventions(data_directory, first_number, last_number)
    for name, (space, batch) in batches.items():
        summary = ValueSummary(space, name)
        summary.add(spaces.flatten_value(space, batch))
        metrics |= summary.pop_metrics()
    return metrics
