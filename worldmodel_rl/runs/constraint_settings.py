"""Validates the setting `constraints` against the rest of a run."""

from worldmodel_rl.core import multi_agent
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.models.state_constraints import StateConstraints
from worldmodel_rl.runs.builders import make_encoder
from worldmodel_rl.runs.run_spec import RunSpec


def validate_constraints(run_spec: RunSpec) -> None:
    """Raises `UserError` if the run has constraints that it cannot learn or enforce."""
    if run_spec.hparams.constraints is None:
        return
    conflicts = {
        "a model-free set": run_spec.hparams.model_free,
        "image observations": run_spec.uses_frames,
        "a PettingZoo env": multi_agent.is_multi_agent(run_spec.observation_space),
    }
    for description, applies in conflicts.items():
        if applies:
            raise UserError(f"constraints does not work with {description}.")
    if constraints := run_spec.constraints:
        StateConstraints(constraints, make_encoder(run_spec))
        for column, name in zip(constraints.columns, constraints.names, strict=True):
            if column in run_spec.exogenous_columns:
                raise UserError(
                    f"constraints limits column {name!r}, which is exogenous: no action affects it."
                )
