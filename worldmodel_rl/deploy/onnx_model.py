"""Converts a frozen graph to an ONNX model."""

import onnx
import tensorflow as tf
import tf2onnx

from worldmodel_rl.deploy.frozen_graph import FrozenGraph

_OPSET = 18
# ONNX does not allow an input and an output to have the same name.
_RENAMED_OUTPUTS = {"state": "next_state"}


def convert_to_onnx(graph: FrozenGraph) -> bytes:
    """Returns an ONNX model with the public input and output names of `graph`.

    Raises:
        onnx.checker.ValidationError: If `graph` has an op that has no ONNX equivalent.
    """
    input_names = {tensor: name for name, tensor in graph.input_tensor_names.items()}
    output_names = {
        tensor: _RENAMED_OUTPUTS.get(name, name) for name, tensor in graph.output_tensor_names.items()
    }
    model, _ = tf2onnx.convert.from_graph_def(
        _decompose_unsupported_ops(graph.graph_def),
        name="agent",
        input_names=list(input_names),
        output_names=list(output_names),
        opset=_OPSET,
        tensors_to_rename=input_names | output_names,
    )
    # The converter leaves an unsupported op in the model instead of raising.
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def _decompose_unsupported_ops(graph_def: tf.compat.v1.GraphDef) -> tf.compat.v1.GraphDef:
    """Returns a copy with `1 - Erf` for `Erfc` and `Exp - 1` for `Expm1`, which GELU and CELU use."""
    result = tf.compat.v1.GraphDef.FromString(graph_def.SerializeToString())
    for node in list(result.node):
        if node.op not in ("Erfc", "Expm1"):
            continue
        one = result.node.add(name=f"{node.name}/one", op="Const")
        one.attr["dtype"].type = tf.float32.as_datatype_enum
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1.0))
        is_erfc = node.op == "Erfc"
        base = result.node.add(
            name=f"{node.name}/base", op="Erf" if is_erfc else "Exp", input=node.input, attr=node.attr
        )
        node.op = "Sub"
        node.input[:] = [one.name, base.name] if is_erfc else [base.name, one.name]
    return result
