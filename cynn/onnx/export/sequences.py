"""Rules for the layers on ``(batch, steps, features)``, which may take each row's length."""

from typing import Any

import numpy as np
from onnx import TensorProto

import cynn
from cynn.graph.ir import Node, Tensor
from cynn.onnx.export.builder import Builder, Expression

# For each of ONNX's gates, its index among cynn's
_LSTM_GATES, _GRU_GATES = [0, 3, 1, 2], [1, 0, 2]


def _add_recurrent_parameter(builder: Builder, layer: Any, *names: str) -> Expression:
    """ONNX stacks the directions, and joins a direction's two biases."""
    gates = _LSTM_GATES if isinstance(layer, cynn.LSTM) else _GRU_GATES
    units = np.arange(len(gates) * layer.hidden_size).reshape(len(gates), -1)[gates].ravel()
    directions = [
        np.concatenate([getattr(layer, name + suffix)[units] for name in names])
        for suffix in ("", "_reverse")[: 1 + layer.bidirectional]
    ]
    return builder.add_parameter(layer._get_named_parameters()[names[0]], directions)


def export_recurrent(builder: Builder, layer: Any, node: Node) -> None:
    x, *lengths = node.inputs
    is_lstm = isinstance(layer, cynn.LSTM)
    sequence, final_state = builder.add_node_with_outputs(
        "LSTM" if is_lstm else "GRU",
        2,
        builder.read(x).apply("Transpose", perm=[1, 0, 2]),
        _add_recurrent_parameter(builder, layer, "weight_ih"),
        _add_recurrent_parameter(builder, layer, "weight_hh"),
        _add_recurrent_parameter(builder, layer, "bias_ih", "bias_hh"),
        *(builder.read(Tensor(y.value, ())).apply("Cast", to=TensorProto.INT32) for y in lengths),
        hidden_size=layer.hidden_size,
        direction="bidirectional" if layer.bidirectional else "forward",
        **({} if is_lstm else {"linear_before_reset": 1}),
    )
    if layer.return_sequences:  # from (steps, directions, batch, hidden)
        result = sequence.apply("Transpose", perm=[2, 0, 1, 3])
    else:
        result = final_state.apply("Transpose", perm=[1, 0, 2])
    builder.write(node.outputs[0], result.reshape(node.outputs[0].shape))


def _read_step_mask(builder: Builder, x: Tensor, lengths: Tensor) -> Expression:
    """``(batch, steps)``: whether each step of `x` is within its row's length."""
    return builder.read(Tensor(lengths.value, (1,))) > np.arange(x.shape[0])


def _zero_padding(builder: Builder, node: Node) -> Expression:
    x, lengths = node.inputs
    return _read_step_mask(builder, x, lengths).apply("Unsqueeze", [2]).select(builder.read(x), 0)


def export_zero_padding(builder: Builder, operation: Any, node: Node) -> None:
    builder.write(node.outputs[0], _zero_padding(builder, node))


def export_masked_mean(builder: Builder, operation: Any, node: Node) -> None:
    total = _zero_padding(builder, node).apply("ReduceSum", [1], keepdims=0)
    builder.write(node.outputs[0], total / builder.read(Tensor(node.inputs[1].value, (1,))))


def export_attention(builder: Builder, attention: Any, node: Node) -> None:
    (x, *lengths), (out,) = node.inputs, node.outputs
    steps, head_size = out.shape[0], out.shape[1] // attention.num_heads
    queries, keys, values = (
        part.reshape((steps, attention.num_heads, head_size))
        for part in builder.add_node_with_outputs("Split", 3, builder.read(x), axis=2)
    )
    queries, values = (part.apply("Transpose", perm=[0, 2, 1, 3]) for part in (queries, values))
    scores = queries.apply("MatMul", keys.apply("Transpose", perm=[0, 2, 3, 1])) * head_size**-0.5
    if attention.causal:
        scores = scores + np.triu(np.full((steps, steps), -np.inf), 1)
    if lengths:
        is_valid = _read_step_mask(builder, x, *lengths).apply("Unsqueeze", [1, 2])
        scores = is_valid.select(scores, -np.inf)
    heads = scores.apply("Softmax", axis=-1).apply("MatMul", values)
    builder.write(out, heads.apply("Transpose", perm=[0, 2, 1, 3]).reshape(out.shape))


def export_embedding(builder: Builder, layer: Any, node: Node) -> None:
    indices = builder.read(node.inputs[0]).apply("Cast", to=TensorProto.INT64)
    weight = builder.add_parameter(*layer._get_parameters())
    builder.write(node.outputs[0], weight.apply("Gather", indices))


def export_positional_embedding(builder: Builder, layer: Any, node: Node) -> None:
    (x,), weight = node.inputs, builder.add_parameter(*layer._get_parameters())
    builder.write(node.outputs[0], builder.read(x) + weight.apply("Slice", [0], [x.shape[0]], [0]))
