"""Converts a frozen graph to a TFLite model."""

import contextlib
import io

import tensorflow as tf

from worldmodel_rl.core import nests, tf_import
from worldmodel_rl.deploy.frozen_graph import FrozenGraph


def convert_to_tflite(graph: FrozenGraph) -> bytes:
    """Returns a TFLite flatbuffer whose signature has the public input and output names of `graph`."""

    def run_graph(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        input_map = {graph.input_tensor_names[name]: tensor for name, tensor in inputs.items()}
        tensor_names = list(graph.output_tensor_names.values())
        outputs = tf.graph_util.import_graph_def(graph.graph_def, input_map, tensor_names)
        return dict(zip(graph.output_tensor_names, outputs, strict=True))

    root = tf.Module()
    root.run = nests.make_tf_function(run_graph, xla=False)
    with tf_import.suppress_stderr(), contextlib.redirect_stdout(io.StringIO()):
        functions = [root.run.get_concrete_function(**graph.input_specs)]
        return bytes(tf.lite.TFLiteConverter.from_concrete_functions(functions, root).convert())
