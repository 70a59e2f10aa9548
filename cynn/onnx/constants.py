"""Constant folding, with a record of which elements were computed from a tensor's shape."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from cynn.onnx.nodes import Array, Node, read_tensor

# Dependency flags: an element may change with the batch size, or with a sample's sizes.
BATCH_SIZE, SAMPLE_SIZES = 1, 2
# Stands for an open batch size in shape arithmetic. A prime, so that no reshape splits it.
SYMBOLIC_BATCH_SIZE = 251

MIN_BUDGET = 1 << 24  # elements that folding may create, plus this many for each stored element:
BUDGET_PER_STORED_ELEMENT = 16

# These copy elements of their first input (Concat: of every input).
_REARRANGING = {
    "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split",
    "Gather", "Concat", "Expand", "Tile",
}  # fmt: skip
_ELEMENTWISE = {
    "Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Clip", "Neg", "Abs", "Sqrt",
    "Exp", "Log", "Sin", "Cos", "Tanh", "Sigmoid", "Softplus", "Relu", "Reciprocal", "Floor",
    "Ceil", "Round", "Sign", "Cast", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual",
    "Not", "And", "Or", "Where",
}  # fmt: skip
_REDUCING = {"ReduceProd", "ReduceSum", "ReduceMean", "ReduceMin", "ReduceMax", "ReduceL2"}
FOLDABLE_OPERATORS = _REARRANGING | _ELEMENTWISE | _REDUCING
FOLDABLE_OPERATORS |= {"Constant", "ConstantOfShape", "Range", "CastLike", "Shape", "Size"}


class Constant(NamedTuple):
    array: Array
    element_flags: Array | None = None  # dependency flags, shaped like `array`
    shape_flags: int = 0  # the dependency flags of its shape

    def get_element_flags(self, includes_shape: bool = True) -> Array:
        flags = np.zeros((), np.uint8) if self.element_flags is None else self.element_flags
        return np.broadcast_to(flags | self.shape_flags * includes_shape, self.array.shape)

    def find_batch_axis(self) -> int | None:
        """The axis, counted from the end, along which one sample is repeated for each row."""
        axes = [axis for axis, size in enumerate(self.array.shape) if size == SYMBOLIC_BATCH_SIZE]
        if len(axes) != 1 or (self.get_element_flags(False) & BATCH_SIZE).any():
            return None
        return axes[0] - self.array.ndim

    @property
    def flags(self) -> int:
        if self.element_flags is None:
            return self.shape_flags
        return self.shape_flags | int(np.bitwise_or.reduce(self.element_flags, axis=None))


def _bound_output_size(op_type: str, arrays: Sequence[Array], axis: int) -> float:
    """An upper bound on the element count of an operator's outputs, before it runs."""
    if op_type in _ELEMENTWISE:
        return math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    match op_type:
        case "Gather":
            return arrays[0].size // max(arrays[0].shape[axis], 1) * arrays[1].size
        case "ConstantOfShape":
            return math.prod(max(size, 1) for size in arrays[0].tolist())
        case "Expand":
            sizes = [max(size, 1) for size in arrays[1].tolist()]
            return math.prod(np.broadcast_shapes([max(n, 1) for n in arrays[0].shape], sizes))
        case "Tile":
            return math.prod(max(size, 1) for size in (*arrays[0].shape, *arrays[1].tolist()))
        case "Range":
            start, limit, delta = (float(array.item()) for array in arrays)
            return abs((limit - start) / delta) + 1
    return sum(array.size for array in arrays)


def _evaluate(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    assert node.proto is not None
    proto = type(node.proto)()
    proto.CopyFrom(node.proto)
    proto.domain = ""
    proto.input[:] = ["" if array is None else f"x{index}" for index, array in enumerate(arrays)]
    proto.output[:] = [f"y{index}" for index in range(len(node.outputs))]
    feeds = {name: array for name, array in zip(proto.input, arrays, strict=True) if name}
    declare = helper.make_empty_tensor_value_info
    graph = helper.make_graph([proto], "", [*map(declare, feeds)], [*map(declare, proto.output)])
    opset = max(node.opset, 9) if node.op_type == "ConstantOfShape" else node.opset
    evaluator: Any = ReferenceEvaluator(graph, {"": opset})
    return [np.asarray(result) for result in evaluator.run(None, feeds)]


def _combine_flags(constants: Sequence[Constant | None]) -> int:
    return int(np.bitwise_or.reduce([0, *(item.flags for item in constants if item)]))


class ConstantEvaluator:
    """Evaluates nodes whose inputs are all constant, within a budget of elements."""

    def __init__(self, stored_element_count: int) -> None:
        self._budget: float = MIN_BUDGET + BUDGET_PER_STORED_ELEMENT * stored_element_count

    def fold_node(self, node: Node, inputs: Sequence[Constant | None]) -> list[Constant]:
        if node.op_type not in FOLDABLE_OPERATORS:
            raise ValueError("the operator is not supported on constants")
        if "sparse_value" in node.attributes:
            raise ValueError("sparse constants are not supported")
        if isinstance(node.attributes.get("value"), TensorProto):
            value = read_tensor(node.attributes["value"])
            if node.op_type == "Constant":
                self._budget += BUDGET_PER_STORED_ELEMENT * value.size
                return [Constant(value)]
        arrays = [item.array for item in inputs if item]
        if any(array.dtype.kind in "OSU" for array in arrays):
            raise ValueError("string constants are not supported")
        size = _bound_output_size(node.op_type, arrays, node.attributes.get("axis", 0))
        # An empty array can have axes of any length, which a reduction would make non-empty.
        size += sum(math.prod(filter(None, array.shape)) for array in arrays if not array.size)
        if not size <= self._budget or node.attributes.get("num_outputs", 0) > len(node.outputs):
            raise ValueError(f"folding it exceeds the limit of {self._budget:.0f} more elements")
        results = _evaluate(node, [item and item.array for item in inputs])
        self._budget -= sum(result.size for result in results)
        if not _combine_flags(inputs):
            return [Constant(result) for result in results]
        return _propagate_flags(node, inputs, results)


def _propagate_flags(
    node: Node, inputs: Sequence[Constant | None], results: list[Array]
) -> list[Constant]:
    constants = [item for item in inputs if item]
    shape_flags = int(np.bitwise_or.reduce([item.shape_flags for item in constants]))
    if node.op_type in ("Shape", "Size"):
        return [Constant(results[0], np.full(results[0].shape, shape_flags, np.uint8))]
    if node.op_type in (*_ELEMENTWISE, "Identity", "CastLike"):
        constants = constants[:1] if node.op_type == "CastLike" else constants
        flags = np.broadcast_arrays(*(item.get_element_flags(False) for item in constants))
        shape_flags = int(np.bitwise_or.reduce([item.shape_flags for item in constants]))
        return [Constant(results[0], np.bitwise_or.reduce(flags), shape_flags)]
    if node.op_type in ("ConstantOfShape", "Expand"):
        *data, target = constants
        batch_sizes = target.array[target.get_element_flags() & BATCH_SIZE != 0].tolist()
        if batch_sizes in ([], [SYMBOLIC_BATCH_SIZE]):  # then the elements do not depend on it
            element_flags = data[0].get_element_flags(False) if data else np.uint8(0)
            element_flags = np.broadcast_to(element_flags, results[0].shape)
            return [Constant(results[0], element_flags, shape_flags | target.flags)]
    if node.op_type in _REARRANGING:  # the same operator rearranges the flags
        data_count = len(inputs) if node.op_type == "Concat" else 1
        operands = [
            item and (item.get_element_flags() if index < data_count else item.array)
            for index, item in enumerate(inputs)
        ]
        shape_flags |= _combine_flags(inputs[data_count:])
        pairs = zip(results, _evaluate(node, operands), strict=True)
        return [Constant(result, flags, shape_flags) for result, flags in pairs]
    if node.op_type in ("ConstantOfShape", "Range") or _combine_flags(inputs[1:]):
        shape_flags = _combine_flags(inputs)
    element_flags = np.full(results[0].shape, _combine_flags(inputs), np.uint8)
    return [Constant(results[0], element_flags, shape_flags)]
