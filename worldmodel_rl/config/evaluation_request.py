"""The options of an evaluation, validated without importing TensorFlow."""

import dataclasses
from pathlib import Path
from typing import Any

from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.core.files import PathLike

AGENTS = ("policy", "random", "planner")
MODES = ("agent_real", "agent_simulated", "model")


@dataclasses.dataclass(frozen=True)
class EvaluationRequest:
    """The flags of `worldmodel-rl evaluate` that are not settings."""

    output_dir: PathLike | None = None
    policy_dir: PathLike | None = None
    model_dir: PathLike | None = None
    agent: Any = "policy"  # One of `AGENTS`, or a user's controller or its `module:name`.
    mode: str = "agent_real"
    policy: str = "last"
    all_epochs: bool = False
    eval_metrics_dir: PathLike | None = None
    debug_video_path: PathLike | None = None
    num_debug_videos: int = 1

    def __post_init__(self) -> None:
        is_bare_name = isinstance(self.agent, str) and not {":", "."} & set(self.agent)
        if is_bare_name and self.agent not in AGENTS:
            raise make_unknown_name_error("agent", self.agent, AGENTS)
        if self.mode not in MODES:
            raise make_unknown_name_error("mode", str(self.mode), MODES)
        if not isinstance(self.num_debug_videos, int) or self.num_debug_videos < 0:
            raise UserError(
                f"num_debug_videos must be a non-negative integer, got {self.num_debug_videos!r}."
            )
        for name in ("eval_metrics_dir", "debug_video_path"):
            validate_directory_path(name, getattr(self, name))

    @property
    def agent_name(self) -> str:
        """One of `AGENTS`, or "controller" for a user's own."""
        return str(self.agent) if self.agent in AGENTS else "controller"

    @property
    def uses_policy(self) -> bool:
        """Whether the actions depend on the run's trained policy."""
        return self.agent in ("policy", "planner")

    @property
    def has_run(self) -> bool:
        """Whether a run or policy directory is specified."""
        return bool(self.output_dir or self.policy_dir)

    @property
    def uses_simulator(self) -> bool:
        """Whether the evaluation runs simulated rollouts."""
        return self.agent == "planner" or self.mode == "agent_simulated"

    @property
    def needs_model(self) -> bool:
        """Whether a world model must be loaded."""
        return self.uses_simulator or self.mode == "model"

    @property
    def num_videos(self) -> int:
        """The number of videos per evaluation."""
        return self.num_debug_videos if self.debug_video_path else 0

    @property
    def needs_recording(self) -> bool:
        """Whether the steps must be stored, for videos or for the model evaluation."""
        return self.num_videos > 0 or self.mode == "model"

    def get_source_directory(self, flag: str) -> PathLike:
        """Returns the value of `flag`, "policy_dir" or "model_dir", falling back to `output_dir`."""
        directory: PathLike | None = getattr(self, flag) or self.output_dir
        if not directory:
            raise UserError(f"The flag --output_dir or --{flag} is required.")
        return directory


def validate_directory_path(flag: str, directory: PathLike | None) -> None:
    """Raises `UserError` if `directory`, the value of `flag`, or one of its parents is a file.

    This reports the error early for a directory that is written only after an expensive computation.
    """
    path = Path(directory or "").expanduser()
    if file := next((candidate for candidate in (path, *path.parents) if candidate.is_file()), None):
        raise UserError(f"{flag} must be a directory, but {file} is a file.")
