"""A function of named tensors as a float32 graph without variables, the source of TFLite and ONNX models."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from worldmodel_rl.core import nests

_FLOAT64_ENUM = tf.float64.as_datatype_enum
_FLOAT32_ENUM = tf.float32.as_datatype_enum


class FrozenGraph(NamedTuple):
    """A graph, with the specs of its inputs and the graph's tensor names, each by public name."""

    graph_def: tf.compat.v1.GraphDef
    input_specs: dict[str, tf.TensorSpec]
    input_tensor_names: dict[str, str]
    output_tensor_names: dict[str, str]


def freeze_function(
    function: Callable[[dict[str, tf.Tensor]], dict[str, tf.Tensor]], input_specs: Mapping[str, tf.TensorSpec]
) -> FrozenGraph:
    """Traces `function`. Its float64 tensors become float32, since TFLite and many ONNX runtimes lack it."""
    traced = nests.make_tf_function(function, xla=False).get_concrete_function(dict(input_specs))
    frozen = convert_variables_to_constants_v2(traced)
    float32_specs = {
        name: tf.TensorSpec(spec.shape, tf.float32 if spec.dtype == tf.float64 else spec.dtype, name)
        for name, spec in input_specs.items()
    }
    # A function flattens its dicts in key order.
    input_names, output_names = (
        {name: tensor.name for name, tensor in zip(sorted(names), tensors, strict=True)}
        for names, tensors in ((input_specs, frozen.inputs), (traced.structured_outputs, frozen.outputs))
    )
    graph_def = _cast_graph_to_float32(_fold_empty_tensors(frozen.graph))
    for node in graph_def.node:
        # A custom gradient, such as SiLU's, refers to the old graph, and would cost TFLite its signature.
        node.attr.pop("_gradient_op_type", None)
    return FrozenGraph(graph_def, float32_specs, input_names, output_names)


def _fold_empty_tensors(graph: tf.Graph) -> tf.compat.v1.GraphDef:
    """Returns `graph` with a constant for each op whose output is empty. ONNX's `Reshape` misreads a 0."""
    graph_def = graph.as_graph_def()
    for node in graph_def.node:
        outputs = graph.get_operation_by_name(node.name).outputs
        if len(outputs) == 1 and outputs[0].shape.num_elements() == 0 and node.op != "Placeholder":
            dtype = outputs[0].dtype
            value = tf.make_tensor_proto(np.zeros(outputs[0].shape, dtype.as_numpy_dtype))
            node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="Const"))
            node.attr["dtype"].type = dtype.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(value)
    return graph_def


def _cast_graph_to_float32(graph_def: tf.compat.v1.GraphDef) -> tf.compat.v1.GraphDef:
    """Replaces the float64 types and constants of `graph_def` in place, and returns it."""
    max_value = np.finfo(np.float32).max
    for node in graph_def.node:
        for attribute in node.attr.values():
            if attribute.type == _FLOAT64_ENUM:
                attribute.type = _FLOAT32_ENUM
            elif attribute.HasField("tensor") and attribute.tensor.dtype == _FLOAT64_ENUM:
                values = np.clip(tf.make_ndarray(attribute.tensor), -max_value, max_value)
                attribute.tensor.CopyFrom(tf.make_tensor_proto(np.float32(values)))
    return graph_def
