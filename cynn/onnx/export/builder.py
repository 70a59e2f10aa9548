"""An ONNX graph under construction, and the axis order in which it holds each value."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from cynn.engine.parameter import Parameter
from cynn.engine.requirements import Shape
from cynn.graph.ir import Tensor, Value

type Order = tuple[int, ...]  # a sample's axes, in the order in which the ONNX tensor has them
type Operand = Expression | ArrayLike


def get_natural_order(shape: Shape) -> Order:
    return tuple(range(len(shape)))


def get_channels_first_order(shape: Shape) -> Order:
    return (len(shape) - 1, *range(len(shape) - 1))


def permute(shape: Sequence[int], order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


class Expression:
    """An ONNX tensor whose operators add nodes, so that the rules read as formulas."""

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.name = builder, name

    def apply(self, op_type: str, *operands: Operand | None, **attributes: Any) -> Expression:
        return self.builder.add_node(op_type, self, *operands, **attributes)

    def reshape(self, shape: Sequence[int]) -> Expression:
        """`shape` excludes the batch axis."""
        return self.apply("Reshape", [-1, *shape])

    def select(self, if_true: Operand, if_false: Operand) -> Expression:
        return self.apply("Where", if_true, if_false)

    def __add__(self, other: Operand) -> Expression:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Expression:
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> Expression:
        return self.builder.add_node("Sub", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Expression:
        return self.apply("Div", other)

    def __rtruediv__(self, other: float) -> Expression:
        return self.builder.add_node("Div", other, self)

    def __neg__(self) -> Expression:
        return self.apply("Neg")

    def __lt__(self, other: Operand) -> Expression:
        return self.apply("Less", other)

    def __gt__(self, other: Operand) -> Expression:
        return self.apply("Greater", other)

    __radd__, __rmul__ = __add__, __mul__


class Binding(NamedTuple):
    """`expression` holds samples of `shape`, with their axes in `order`."""

    expression: Expression
    shape: Shape
    order: Order


def _list_runs(shape: Shape, order: Order) -> list[tuple[int, int]]:
    """The stored axes as (size, stride in the sample), merged where they are adjacent in both.

    A Reshape converts between any two layouts with equal runs.
    """
    runs: list[tuple[int, int]] = []
    for axis in order:
        size, stride = shape[axis], math.prod(shape[axis + 1 :])
        if runs and runs[-1][1] == size * stride:
            size *= runs.pop()[0]
        if size > 1:
            runs.append((size, stride))
    return runs


def _find_order(shape: Shape, runs: list[tuple[int, int]]) -> Order | None:
    """Return the order in which samples of `shape` have these runs, if there is one."""

    def find_run(axis: int) -> int:
        stride = math.prod(shape[axis + 1 :])
        matches = (i for i, (size, start) in enumerate(runs) if start <= stride < size * start)
        # A leading axis of size 1 is in no run, and joins the outermost one.
        return next(matches, max(range(len(runs)), key=lambda i: runs[i][1], default=0))

    order = tuple(sorted(range(len(shape)), key=find_run))
    return order if _list_runs(shape, order) == runs else None


class Builder:
    """Collects nodes and initializers. Equal nodes and constants are added once."""

    def __init__(
        self, reserved_names: Iterable[str], parameter_names: Mapping[Parameter, str]
    ) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.bindings: dict[Value, Binding] = {}
        self.broadcast_sources: dict[Tensor, Tensor] = {}
        self._names, self._parameter_names = set(reserved_names), parameter_names
        self._cache: dict[Hashable, list[Expression]] = {}

    def _create_expression(self, name: str) -> Expression:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return Expression(self, name)

    def _add_initializer(self, key: Hashable, name: str, array: np.ndarray[Any, Any]) -> Expression:
        if key not in self._cache:
            self._cache[key] = [self._create_expression(name)]
            self.initializers.append(numpy_helper.from_array(array, self._cache[key][0].name))
        return self._cache[key][0]

    def add_constant(self, value: ArrayLike) -> Expression:
        """A list becomes int64, and anything else float32."""
        with np.errstate(over="ignore"):
            array = np.array(value, np.int64 if isinstance(value, list) else np.float32, order="C")
        key = array.dtype, array.shape, array.tobytes()
        return self._add_initializer(key, f"constant_{len(self.initializers)}", array)

    def add_parameter(self, parameter: Parameter, value: ArrayLike | None = None) -> Expression:
        """The parameter's one initializer. `value` is the parameter in its operator's layout."""
        array = np.array(parameter.value if value is None else value, np.float32, order="C")
        return self._add_initializer(parameter, self._parameter_names[parameter], array)

    def add_node(self, op_type: str, *operands: Operand | None, **attributes: Any) -> Expression:
        return self.add_node_with_outputs(op_type, 1, *operands, **attributes)[0]

    def add_node_with_outputs(
        self, op_type: str, output_count: int, *operands: Operand | None, **attributes: Any
    ) -> list[Expression]:
        """An operand of None is an omitted optional input."""
        inputs = [
            "" if x is None else (x if isinstance(x, Expression) else self.add_constant(x)).name
            for x in operands
        ]
        while inputs and not inputs[-1]:
            inputs.pop()
        key = op_type, output_count, *inputs, repr(attributes)
        if key not in self._cache:
            name = f"{op_type.lower()}_{len(self.nodes)}"
            self._cache[key] = [self._create_expression(name) for _ in range(output_count)]
            outputs = [output.name for output in self._cache[key]]
            self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))
        return self._cache[key]

    def get_order(self, *tensors: Tensor) -> Order:
        """An order in which one of `tensors`, which have one rank, needs no Transpose."""
        for tensor in tensors:
            _, shape, source_order = self.bindings[tensor.value]
            order: Order | None = source_order
            if shape != tensor.shape:
                order = _find_order(tensor.shape, _list_runs(shape, source_order))
            if order and order != get_natural_order(tensor.shape):
                return order
        return get_natural_order(tensors[0].shape)

    def read(self, tensor: Tensor, order: Order | None = None) -> Expression:
        """Return `tensor` with its axes in `order`, by default its own."""
        order = get_natural_order(tensor.shape) if order is None else order
        x, shape, source_order = self.bindings[tensor.value]
        runs, sizes = _list_runs(tensor.shape, order), permute(tensor.shape, order)
        if _list_runs(shape, source_order) == runs:
            return x if permute(shape, source_order) == sizes else x.reshape(sizes)
        if shape != tensor.shape:
            source = Tensor(tensor.value, shape)
            if equivalent_order := _find_order(shape, runs):
                return self.read(source, equivalent_order).reshape(sizes)
            x, source_order = self.read(source).reshape(tensor.shape), get_natural_order(sizes)
        if source_order == order:
            return x
        return x.apply("Transpose", perm=[0, *(1 + source_order.index(axis) for axis in order)])

    def write(self, tensor: Tensor, expression: Expression, order: Order | None = None) -> None:
        order = get_natural_order(tensor.shape) if order is None else order
        self.bindings[tensor.value] = Binding(expression, tensor.shape, order)

    def remove_unused(self, output_names: Iterable[str]) -> None:
        nodes, live = [], set(output_names)
        for node in reversed(self.nodes):
            if live.intersection(node.output):
                nodes.append(node)
                live.update(node.input)
        self.nodes = nodes[::-1]
        self.initializers = [tensor for tensor in self.initializers if tensor.name in live]
