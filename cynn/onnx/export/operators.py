"""Rules for the operations without parameters. They keep their input's axis order if they can."""

import math
from typing import Any

import numpy as np

from cynn.graph.ir import Node, Tensor
from cynn.onnx.export.activations import compute_derivatives
from cynn.onnx.export.builder import Binding, Builder, Expression, Order, permute
from cynn.operators.selection import Selection

_BINARY_OPERATORS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow",
    "maximum": "Max", "minimum": "Min",
}  # fmt: skip


def export_identity(builder: Builder, operation: Any, node: Node) -> None:
    order = builder.get_order(node.inputs[0])
    builder.write(node.outputs[0], builder.read(node.inputs[0], order), order)


def export_activation(builder: Builder, activation: Any, node: Node) -> None:
    order = builder.get_order(node.inputs[0])
    derivatives = compute_derivatives(activation, builder.read(node.inputs[0], order))
    builder.write(node.outputs[0], derivatives[0], order)


def export_activation_derivatives(builder: Builder, operation: Any, node: Node) -> None:
    order = builder.get_order(node.inputs[0])
    derivatives = compute_derivatives(operation.activation, builder.read(node.inputs[0], order))
    for output, index in zip(node.outputs, operation.orders, strict=True):
        builder.write(output, derivatives[index], order)


def export_softmax(builder: Builder, layer: Any, node: Node) -> None:
    order = builder.get_order(node.inputs[0])
    axis = order.index(len(order) - 1) - len(order)
    x = builder.read(node.inputs[0], order)
    builder.write(node.outputs[0], x.apply(type(layer).__name__, axis=axis), order)


def export_fill(builder: Builder, fill: Any, node: Node) -> None:
    first_input = next(iter(builder.bindings.values())).expression
    shape = first_input.apply("Shape", end=1)
    if node.outputs[0].shape:
        shape = shape.apply("Concat", list(node.outputs[0].shape), axis=0)
    builder.write(node.outputs[0], builder.add_node("Expand", fill.value, shape))


def arrange_constant(constant: Any, order: Order) -> Any:
    """Return an array that broadcasts against a batch whose sample axes are in `order`."""
    array = np.asarray(constant)
    if array.ndim == 0 or order == tuple(sorted(order)):
        return array
    array = array.reshape((1,) * (1 + len(order) - array.ndim) + array.shape)
    return array.transpose(0, *(1 + axis for axis in order))


def _read_operands(builder: Builder, node: Node) -> tuple[list[Any], Order]:
    """Skip a preceding Expand where ONNX's own broadcasting gives the same shape."""
    sources = [builder.broadcast_sources.get(x, x) for x in node.inputs]
    if np.broadcast_shapes(*(x.shape for x in sources)) != node.outputs[0].shape:
        sources = list(node.inputs)
    order = builder.get_order(*sources)
    return [builder.read(x, order) for x in sources], order


def export_add(builder: Builder, operation: Any, node: Node) -> None:
    (a, b), order = _read_operands(builder, node)
    builder.write(node.outputs[0], a + b, order)


def export_binary(builder: Builder, binary: Any, node: Node) -> None:
    operands, order = _read_operands(builder, node)
    if binary.constant is not None:
        constant = builder.add_constant(arrange_constant(binary.constant, order))
        operands.insert(0 if binary.constant_first else 1, constant)
    a, b = operands
    if binary.function == "step":
        result = (a > b).select(1, a.apply("Equal", b).select(0.5, 0))
    else:
        result = a.apply(_BINARY_OPERATORS[binary.function], b)
    builder.write(node.outputs[0], result, order)


def export_concatenation(builder: Builder, layer: Any, node: Node) -> None:
    order = builder.get_order(*node.inputs)
    parts = [builder.read(x, order) for x in node.inputs]
    result = builder.add_node("Concat", *parts, axis=1 + order.index(layer.axis - 1))
    builder.write(node.outputs[0], result, order)


def _transpose(builder: Builder, node: Node, axes: list[int]) -> None:
    """Add no node: the output's axis i is the input's ``axes[i]``, wherever that is."""
    order = builder.get_order(node.inputs[0])
    x = builder.read(node.inputs[0], order)
    builder.write(node.outputs[0], x, tuple(axes.index(axis) for axis in order))


def export_rotation(builder: Builder, rotation: Any, node: Node) -> None:
    shape = node.inputs[0].shape
    count = rotation._count_moved_axes(shape)
    _transpose(builder, node, [*range(count, len(shape)), *range(count)])


def _get_ranges(selection: Selection) -> list[range] | None:
    """For each source axis, the indices that a basic index takes. None for any other selection."""
    key = [entry for entry in selection.argument if entry is not None]
    if selection.kind != "index" or any(isinstance(entry, np.ndarray) for entry in key):
        return None
    position = key.index(...) if ... in key else len(key)
    key = [entry for entry in key if entry is not ...]
    key[position:position] = [slice(None)] * (1 + len(selection.source_shape) - len(key))
    return [
        range(size)[entry if isinstance(entry, slice) else slice(entry, entry + 1 or None)]
        for entry, size in zip(key[1:], selection.source_shape, strict=True)
    ]


def _export_slice(builder: Builder, node: Node, ranges: list[range]) -> None:
    (x,), order = node.inputs, builder.get_order(node.inputs[0])
    result = builder.read(x, order)
    slices = [  # a stop of -1 would count from the end
        (indices.start, indices.stop if indices.stop >= 0 else -size - 1, axis, indices.step)
        for axis, (indices, size) in enumerate([(ranges[i], x.shape[i]) for i in order], 1)
        if indices != range(size)
    ]
    if slices:
        result = result.apply("Slice", *map(list, zip(*slices, strict=True)))
    builder.bindings[node.outputs[0].value] = Binding(result, tuple(map(len, ranges)), order)


def _read_flattened(builder: Builder, x: Tensor) -> Expression:
    return builder.read(Tensor(x.value, (x.value.width,)))


def _export_scatter_sum(builder: Builder, node: Node, selection: Selection) -> None:
    """Gather the copies of each source element, padded with a zero to one count, and add them."""
    indices = selection.compute_indices().ravel()
    counts = np.bincount(indices, minlength=math.prod(selection.source_shape))
    table = np.full((len(counts), counts.max()), len(indices))
    table[np.arange(counts.max()) < counts[:, None]] = np.argsort(indices, kind="stable")
    padded = _read_flattened(builder, node.inputs[0]).apply("Pad", [0, 0, 0, 1])
    copies = padded.apply("Gather", table.reshape(*selection.source_shape, -1).tolist(), axis=1)
    builder.write(node.outputs[0], copies.apply("ReduceSum", [-1], keepdims=0))


def _export_broadcast(builder: Builder, node: Node, is_adjoint: bool) -> None:
    (x,), (out,), order = node.inputs, node.outputs, builder.get_order(node.inputs[0])
    result = builder.read(x, order)
    if is_adjoint:
        axes = [1 + i for i, axis in enumerate(order) if x.shape[axis] != out.shape[axis]]
        result = result.apply("ReduceSum", axes)
    else:
        builder.broadcast_sources[out] = x
        result = result.apply("Expand", [1, *permute(out.shape, order)])
    builder.write(out, result, order)


def export_gather(builder: Builder, gather: Any, node: Node) -> None:
    selection = gather.selection
    if selection.kind == "transpose":
        axes = np.array(selection.argument[1:]) - 1
        _transpose(builder, node, (axes.argsort() if gather.is_adjoint else axes).tolist())
    elif selection.kind == "broadcast":
        _export_broadcast(builder, node, gather.is_adjoint)
    elif gather.is_adjoint:
        _export_scatter_sum(builder, node, selection)
    elif (ranges := _get_ranges(selection)) is not None:
        _export_slice(builder, node, ranges)
    else:
        (out,) = node.outputs
        indices = selection.compute_indices().reshape(out.shape or 1)
        result = _read_flattened(builder, node.inputs[0]).apply("Gather", indices.tolist(), axis=1)
        builder.write(Tensor(out.value, indices.shape), result)
