"""Writes SavedModels that load in TensorFlow and in a stock TensorFlow Serving."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

_XLA_ATTRIBUTE = "_XlaMustCompile"


def write_saved_model(signatures: Mapping[str, Any], path: Path, version: int) -> None:
    """Writes `signatures` to `path`, and a copy to its subdirectory `version`, which Serving loads."""
    variables = {
        id(variable): variable for function in signatures.values() for variable in function.variables
    }
    root = tf.Module()
    root.weights = list(variables.values())
    version_path = path / str(version)
    tf.saved_model.save(root, str(version_path), dict(signatures))
    _remove_xla_requirement(version_path)
    shutil.copytree(version_path, path, dirs_exist_ok=True)


def find_latest_version(path: Path) -> int:
    """Returns the highest version that `write_saved_model` has written to `path`, or 0 if there is none."""
    return max((int(child.name) for child in path.glob("*") if child.name.isdecimal()), default=0)


def _remove_xla_requirement(path: Path) -> None:
    """Makes the compiled functions of the SavedModel at `path`, including a user's, run as plain graphs."""
    graph_path = path / "saved_model.pb"
    saved_model = SavedModel.FromString(graph_path.read_bytes())
    graph_def = saved_model.meta_graphs[0].graph_def
    functions = graph_def.library.function
    nodes = [node for function in functions for node in function.node_def]
    for message in (*graph_def.node, *functions, *nodes):
        if _XLA_ATTRIBUTE in message.attr:
            del message.attr[_XLA_ATTRIBUTE]
    graph_path.write_bytes(saved_model.SerializeToString(deterministic=True))
    (path / "fingerprint.pb").unlink(missing_ok=True)  # An optional checksum of the unmodified graph.
