"""Exports the agent and the simulator in formats that run without this package."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike, check_directory_is_unused, make_writable_directory, write_json
from worldmodel_rl.deploy.frozen_graph import FrozenGraph, freeze_function
from worldmodel_rl.deploy.onnx_model import convert_to_onnx
from worldmodel_rl.deploy.saved_model import find_latest_version, write_saved_model
from worldmodel_rl.deploy.signatures import AgentFunction, make_simulator_signatures
from worldmodel_rl.deploy.simulator import MAX_BATCH_SIZE
from worldmodel_rl.deploy.tflite import convert_to_tflite
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.run_spec import validate_component_keywords
from worldmodel_rl.stats.run_files import RUN_SPEC_FILENAME

_METADATA_FILENAME = "export.json"
_ARTIFACT_NAMES = ("agent", "agent.tflite", "simulator", "agent.onnx")

_logger = logging.getLogger(__name__)


def export(
    output_dir: PathLike,
    export_dir: PathLike,
    *,
    policy: str = "last",
    batch_size: int = 1,
    **components: Any,
) -> list[Path]:
    """Exports a run's policy and world model for use without this package.

    It also writes `export.json`, with the spaces, the episode limit, the temperature of the signature `act`
    and the statistics of the env's wrappers.

    Args:
        output_dir: A run directory, or its `policy/` directory.
        export_dir: A new or empty directory, or a previous export, which is replaced.
        policy: Which epoch's policy to export: "last" or "best".
        batch_size: The fixed batch size of the exported simulator. The agent accepts any batch size.
        **components: The custom `network`, `actor_critic` or `world_model` that the run was trained with.

    Returns:
        The paths of the artifacts, in this order: the SavedModel `agent/`, `agent.tflite` if the run uses a
        vector encoder, the SavedModel `simulator/` if the run has a world model, and `agent.onnx` if there is
        an `agent.tflite`.

    Raises:
        FileNotFoundError: If `output_dir` contains no trained policy. The error is also a `UserError`.
        UserError: If `batch_size` is not an integer from 1 to 65,536, `export_dir` contains other files,
            `policy` or a keyword is invalid, a required custom component is missing, or the weights are
            corrupt.
    """
    if not isinstance(batch_size, int | np.integer) or not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise UserError(f"batch_size must be an integer from 1 to {MAX_BATCH_SIZE:,}, got {batch_size!r}.")
    export_path = Path(export_dir).expanduser()
    if not (export_path / _METADATA_FILENAME).exists():
        check_directory_is_unused(export_path, "model export")
    policy_bundle = PolicyBundle.load(output_dir, validate_component_keywords(components), policy)
    run_spec = policy_bundle.run_spec
    if run_spec.constraints:
        _logger.warning("The exported agent does not enforce the run's constraints. Only load_agent does.")
    output_path = Path(output_dir).expanduser()
    # A model-based run whose model is missing is an error, but its policy alone can be exported.
    is_model_based_run = (output_path / RUN_SPEC_FILENAME).exists() and not run_spec.hparams.model_free
    has_model = is_model_based_run or (output_path / "world_model").is_dir()
    model_bundle = ModelBundle.load(output_dir, components) if has_model else None
    agent_function = AgentFunction(policy_bundle)
    metadata = {
        "observation_space": spaces.space_to_json(run_spec.observation_space),
        "action_space": spaces.space_to_json(run_spec.action_space),
        "observation_names": run_spec.observation_column_names if run_spec.observation_names else None,
        "action_names": run_spec.action_column_names if run_spec.action_names else None,
        "categories": run_spec.table_schema["categories"] if run_spec.table_schema else {},
        "episode_limit": run_spec.episode_limit,
        "temperature": policy_bundle.deployed_temperature,
        "wrapper_state": {name: value.tolist() for name, value in policy_bundle.wrapper_state.items()},
    }
    make_writable_directory(export_path)
    # A running TensorFlow Serving loads a model again only if it has a higher version.
    version = find_latest_version(export_path / "agent") + 1
    # All artifacts are staged first, so that a failed conversion leaves a previous export intact.
    with tempfile.TemporaryDirectory(prefix=".", dir=export_path) as staging_directory:
        staging_path = Path(staging_directory)
        write_saved_model(agent_function.make_signatures(), staging_path / "agent", version)
        if policy_bundle.encoder.supports_tflite:
            graph = freeze_function(agent_function.compute_outputs, agent_function.get_input_specs(1))
            (staging_path / "agent.tflite").write_bytes(convert_to_tflite(graph))
            _write_onnx_model(graph, staging_path / "agent.onnx")
        if model_bundle:
            signatures = make_simulator_signatures(model_bundle, int(batch_size))
            write_saved_model(signatures, staging_path / "simulator", version)
        write_json(export_path / _METADATA_FILENAME, metadata)
        for name in _ARTIFACT_NAMES:
            if (export_path / name).exists():
                shutil.move(export_path / name, staging_path / f"old-{name}")
        staged_names = [name for name in _ARTIFACT_NAMES if (staging_path / name).exists()]
        return [(staging_path / name).rename(export_path / name) for name in staged_names]


def _write_onnx_model(graph: FrozenGraph, path: Path) -> None:
    """Writes `graph` to `path`. A custom network's unsupported op does not prevent the other artifacts."""
    try:
        path.write_bytes(convert_to_onnx(graph))
    except onnx.checker.ValidationError as error:
        _logger.warning("%s was not written, because ONNX cannot represent the policy: %s", path.name, error)
