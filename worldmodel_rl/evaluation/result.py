"""The result of an evaluation."""

import dataclasses
import math
import statistics
from typing import Any

from worldmodel_rl.core.constraints import INTERVENTIONS_KEY, VIOLATIONS_KEY
from worldmodel_rl.core.formatting import format_count
from worldmodel_rl.stats.metrics import Metrics, filter_finite


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The episodes of one policy at one sampling temperature.

    Attributes:
        temperature: The sampling temperature. At 0 the policy takes its most probable actions.
        returns: The undiscounted return of each episode, in the env's reward units.
        steps: The number of env steps, including those of envs that had completed their episode quota.
        seconds: The wall time, which includes compilation in an evaluator's first evaluation.
        simulated: Whether the episodes ran in the world model.
        epoch: The epoch of the policy, or 0 if it is not specified.
        model: With `mode="model"`, the world model's prediction metrics on these episodes.
        statistics: For real episodes, their lengths, events, and action and observation distributions.
        step_limit: The length at which the evaluation cuts an episode, or None if it never does.
        cut_episodes: The number of real episodes that reached `step_limit` before the env ended them.
    """

    temperature: float
    returns: list[float]
    steps: int
    seconds: float = dataclasses.field(compare=False)
    simulated: bool = False
    epoch: int = 0
    model: dict[str, float] = dataclasses.field(default_factory=dict)
    statistics: dict[str, float] = dataclasses.field(default_factory=dict)
    step_limit: int | None = None
    cut_episodes: int = 0

    @property
    def steps_per_second(self) -> float:
        """The throughput over all envs."""
        return self.steps / self.seconds

    @property
    def mean_return(self) -> float:
        """The mean of `returns`, or NaN if no episode ended."""
        return statistics.fmean(self.returns or [math.nan])

    def get_metrics(self) -> Metrics:
        """Returns `statistics`, `mean_return`, `steps` and `model` in one dict, without non-finite values."""
        return filter_finite(
            {**self.statistics, "mean_return": self.mean_return, "steps": self.steps, **self.model}
        )

    def get_epoch_metrics(self) -> Metrics:
        """Returns the metrics that a training epoch logs under `eval/`."""
        return self.statistics | {"return": self.mean_return, "steps": self.steps}

    def to_json(self) -> dict[str, Any]:
        """Returns the fields as a JSON-serializable dict, without non-finite metrics."""
        finite_fields = {"model": filter_finite(self.model), "statistics": filter_finite(self.statistics)}
        return dataclasses.asdict(self) | finite_fields

    def __str__(self) -> str:
        if not self.returns:
            return f"No episode ended in {self.steps:,} steps ({self.steps_per_second:,.0f} per second)."
        lines = [
            f"Evaluation at temperature {self.temperature:g}: "
            f"mean return {self.mean_return:.5g} "
            f"(from {min(self.returns):.5g} to {max(self.returns):.5g}) "
            f"over {format_count(len(self.returns), 'episode')} "
            f"and {self.steps:,} {'simulated' if self.simulated else 'real'} steps, "
            f"{1000 * self.seconds / self.steps:,.2f} ms per step."
        ]
        if self.cut_episodes:
            lines.append(
                f"{format_count(self.cut_episodes, 'episode')} did not end within {self.step_limit:,} steps, "
                "and only these steps are scored. To change the limit, set eval_rl_env_max_episode_steps."
            )
        elif self.simulated and self.step_limit:
            lines.append(f"Simulated episodes are cut at {self.step_limit:,} steps.")
        if VIOLATIONS_KEY in self.statistics:
            lines.append(
                f"Constraints: {format_count(int(self.statistics[VIOLATIONS_KEY]), 'violation')} and "
                f"{format_count(int(self.statistics[INTERVENTIONS_KEY]), 'intervention')}."
            )
        for horizon in (name.removeprefix("error_") for name in self.model if name.startswith("error_")):
            accuracy = self.model[f"reward_accuracy_{horizon}"]
            error = self.model[f"error_{horizon}"]
            if math.isfinite(accuracy):
                lines.append(
                    f"Horizon {horizon}: reward accuracy {accuracy:.0%}, "
                    f"error {error:.0%} of the no-change baseline."
                )
        return "\n".join(lines)
