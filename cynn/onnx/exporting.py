"""From a network to an ONNX model."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

import cynn
from cynn.graph.ir import Graph, Tensor
from cynn.graph.passes import simplify
from cynn.graph.tracer import trace_network
from cynn.onnx.export.builder import Builder, Expression
from cynn.onnx.export.rules import find_rule
from cynn.storage.atomic import write_atomically
from cynn.structure import Structure

_OPSET, _IR_VERSION = 17, 8  # what runtimes have read since 2022


def _name_leaves(structure: Structure, prefix: str) -> list[str]:
    if structure.length is None:
        return [prefix]
    return list(structure.keys or (f"{prefix}_{index}" for index in range(structure.length)))


def _name_inputs(network: cynn.Layer) -> list[str]:
    while isinstance(network, cynn.Sequential) and len(network):
        network = network[0]
    structure = network._input_structure
    names = _name_leaves(structure, "input")
    if isinstance(network, cynn.Model) and structure.keys is None:
        declared = network._program.input_names
        return [name or default for name, default in zip(declared, names, strict=True)]
    return names


def _describe_tensors(names: Sequence[str], tensors: Sequence[Tensor]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *tensor.shape])
        for name, tensor in zip(names, tensors, strict=True)
    ]


def _export_graph(network: cynn.Layer, graph: Graph) -> onnx.GraphProto:
    input_names = _name_inputs(network)
    output_names = _name_leaves(network._output_structure, "output")
    names = input_names + output_names
    if len(set(names)) < len(names) or not all(names):
        raise ValueError(
            f"ONNX needs distinct, non-empty names; got the inputs {input_names} and the outputs "
            f"{output_names}"
        )
    parameters = network._get_named_parameters()
    builder = Builder(names, {parameter: name for name, parameter in parameters.items()})
    for name, tensor in zip(input_names, graph.inputs, strict=True):
        builder.write(tensor, Expression(builder, name))
    for node in graph.nodes:
        if (rule := find_rule(type(node.operation))) is None:
            location = f' (layer "{node.path}")' if node.path else ""
            raise ValueError(f"ONNX has no operator for {type(node.operation).__name__}{location}")
        rule(builder, node.operation, node)
    for name, tensor in zip(output_names, graph.outputs, strict=True):
        result = builder.read(tensor)
        builder.nodes.append(helper.make_node("Identity", [result.name], [name]))
    builder.remove_unused(output_names)
    inputs = _describe_tensors(input_names, graph.inputs)
    outputs = _describe_tensors(output_names, graph.outputs)
    return helper.make_graph(builder.nodes, "cynn", inputs, outputs, builder.initializers)


def to_onnx(
    network: cynn.Layer, sample_shape: Any = None, path: str | os.PathLike[str] | None = None
) -> onnx.ModelProto:
    """Export a float32 network in evaluation mode, for any batch size.

    Inputs and outputs are named by their dict keys, or else by their `Input`'s name. The default
    is "input" and "output" or, in a list, "input_0", "input_1" and so on. All are float32.

    Parameters
    ----------
    network : cynn.Layer
    sample_shape : tuple of int, optional
        The shape of one input, without the batch axis; a list or dict of shapes for several
        inputs. A `Model` defaults to its inputs' shapes.
    path : path, optional
        Also write the model there.

    Returns
    -------
    onnx.ModelProto
    """
    if not isinstance(network, cynn.Layer) or network.dtype != np.float32:
        raise ValueError("expected a float32 network: runtimes lack most float64 operators")
    if sample_shape is None and any(None in shape for shape in network._declared_shapes or ()):
        raise ValueError("sample_shape must give the size of each Input axis that is None")
    graph = simplify(trace_network(network, network._read_sample_shapes(sample_shape)))
    model = helper.make_model(
        _export_graph(network, graph),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="cynn",
    )
    if path is not None:
        write_atomically(path, lambda file: file.write(model.SerializeToString()))
    return model
