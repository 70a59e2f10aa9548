"""LSTM and GRU. ONNX's are time-major by default, which only changes a value's permutation."""

import numpy as np

import cynn
from cynn.onnx.converters.elementwise import Operand
from cynn.onnx.converters.indexing import concatenate_values, slice_axes, take_indices
from cynn.onnx.converters.registry import register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import Value, call_layer

# ONNX's index of each of cynn's gates: iofc to ifgo, and zrh to rzn.
_GATE_ORDERS = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}
_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}


def _create_layer(
    node: Node, weights: Array, recurrent_weights: Array, biases: Array | None, returns_steps: bool
) -> cynn.Layer:
    direction_count, gate_size, hidden_size = recurrent_weights.shape
    node.pop_choice("hidden_size", hidden_size)
    node.pop_choice("activations", _ACTIVATIONS[node.op_type] * direction_count)
    node.pop_attribute("output_sequence")  # before opset 7
    if node.op_type == "LSTM":
        node.pop_choice("input_forget", 0)
    elif not node.pop_attribute("linear_before_reset", 0):
        raise ValueError("the attribute linear_before_reset=0 is not supported")
    layer = (cynn.LSTM if node.op_type == "LSTM" else cynn.GRU)(
        weights.shape[2], hidden_size,
        return_sequences=returns_steps, bidirectional=direction_count == 2,
    )  # fmt: skip
    biases = np.zeros((direction_count, 2 * gate_size)) if biases is None else biases
    arrays = {"weight_ih": weights, "weight_hh": recurrent_weights}
    arrays["bias_ih"], arrays["bias_hh"] = np.split(biases, 2, axis=1)
    gate_order = _GATE_ORDERS[node.op_type]
    for name, array in arrays.items():
        for suffix, matrix in zip(["", "_reverse"][:direction_count], array, strict=True):
            gates = np.split(matrix, len(gate_order))
            setattr(layer, name + suffix, np.concatenate([gates[index] for index in gate_order]))
    return layer


@register_converter(
    "LSTM", "GRU", computed_inputs=(0, 4), integer_inputs=(4,), shape_inputs=(4, 5, 6)
)
def convert_recurrent(
    node: Node,
    x: Operand,
    weights: Array,
    recurrent_weights: Array,
    biases: Array | None = None,
    lengths: Operand | None = None,
    *states_and_peepholes: Array | None,
) -> list[Value]:
    """Return the output at each step, and the final hidden state."""
    if not isinstance(x, Value) or x.rank != 3:
        raise ValueError("its input 0 must be a computed tensor with 3 axes")
    for name in filter(None, node.inputs[5:]):
        constant = x.state.constants[name]
        if constant.array.any():
            raise ValueError("its initial states and peephole weights must be zero")
    is_batch_major = node.pop_choice("layout", 0, 1)
    directions = ["bidirectional"] if len(recurrent_weights) == 2 else ["forward", "reverse"]
    if (direction := node.pop_attribute("direction", "forward")) not in directions:
        raise ValueError(f"direction={direction!r} does not match its weights")
    x = x.move_batch_axis(0 if is_batch_major else 1)
    x = (x if is_batch_major else x.transpose([1, 0, 2])).to_onnx_layout()
    if lengths is not None and not isinstance(lengths, Value):
        if (lengths != x.shape[1]).any():
            raise ValueError("constant sequence_lens must equal the number of steps")
        x.state.depends_on_input_shapes, lengths = True, None
    returns_steps, returns_state = bool(node.outputs[0]), any(node.outputs[1:2])
    if lengths is not None and (direction == "reverse" or (returns_steps and returns_state)):
        raise ValueError("sequence_lens is not supported with both outputs, or in reverse")
    reversal = {1: slice(None, None, -1)} if direction == "reverse" else {}
    layer = _create_layer(node, weights, recurrent_weights, biases, returns_steps)
    inputs = [slice_axes(x, reversal), *([] if lengths is None else [lengths])]
    tensor = call_layer(layer, *(value.tensor for value in inputs))
    y = x.with_layout(tensor, 0, range(1, tensor.ndim))
    # (batch, steps, directions, hidden) or (batch, directions, hidden)
    y = state = y.reshape_axes(y.rank - 1, y.rank, [len(recurrent_weights), -1])
    if returns_steps:
        state = take_indices(y, 1, np.array(-1))
        if direction == "bidirectional":
            forward = slice_axes(y, {1: slice(-1, None), 2: slice(0, 1)})
            backward = slice_axes(y, {1: slice(0, 1), 2: slice(1, 2)})
            state = concatenate_values([forward, backward], 2).squeeze_axes([1])
        y = slice_axes(y, reversal)
        y = y if is_batch_major else y.transpose([1, 2, 0, 3])
    return [y, state if is_batch_major else state.transpose([1, 0, 2])]
