"""The intermediate representation: a flat list of operations on batches of samples."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cynn.engine.arrays import MAX_DIMENSIONS
from cynn.engine.operation import Operation
from cynn.engine.requirements import OpContext, Requirements, Shape
from cynn.engine.schedule import Phase, Role

MAX_SAMPLE_SIZE = 1 << 40  # products with a row count then fit in 64 bits


class Value:
    """`width` numbers for each row of a batch. One node writes it, or it is a graph input."""

    __slots__ = ("dtype", "width")

    def __init__(self, width: int, dtype: np.dtype[Any]) -> None:
        self.width, self.dtype = width, dtype

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


class Tensor(NamedTuple):
    """A value, and the shape in which a node reads one sample of it."""

    value: Value
    shape: Shape

    @classmethod
    def create(cls, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        width = math.prod(shape)
        if len(shape) > MAX_DIMENSIONS or min(shape, default=1) < 1 or width > MAX_SAMPLE_SIZE:
            raise ValueError(
                f"a sample must have at most {MAX_DIMENSIONS} dimensions, each >= 1, and at most "
                f"2**40 elements; got shape {shape}"
            )
        return cls(Value(width, dtype), shape)

    def create_like(self) -> Tensor:
        return Tensor(Value(self.value.width, self.value.dtype), self.shape)


class Instance:
    """A forward node's requirements under one `PlanOptions`. All of its phases share this."""

    __slots__ = ("op_context", "requirements")

    def __init__(self, op_context: OpContext, requirements: Requirements) -> None:
        self.op_context, self.requirements = op_context, requirements


class Node(NamedTuple):
    """One call of an operation. Passes fill in the fields from `instance` on."""

    operation: Operation
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    training: bool = False
    path: str = ""  # of the layer in the network, for error messages
    origin: int = -1  # the index of the forward node in the traced graph
    instance: Instance | None = None
    phase: Phase = Phase.FORWARD
    in_backward: bool = False
    # The view that each input and then each output is bound to. By default, those of forward.
    roles: tuple[tuple[Role, int], ...] | None = None
    activation: Operation | None = None  # fused into forward

    @property
    def op_context(self) -> OpContext:
        assert self.instance
        return self.instance.op_context

    @property
    def requirements(self) -> Requirements:
        assert self.instance
        return self.instance.requirements

    @property
    def values(self) -> list[Value]:
        return [tensor.value for tensor in self.inputs + self.outputs]

    def list_operands(self) -> Iterator[tuple[tuple[Role, int], Tensor]]:
        roles = self.roles or (
            *((Role.INPUT, index) for index in range(len(self.inputs))),
            *((Role.OUTPUT, index) for index in range(len(self.outputs))),
        )
        return zip(roles, self.inputs + self.outputs, strict=True)


class OperationInfo(NamedTuple):
    """What a loss needs to know about a network's last operation.

    An output array holds this, and must not hold the operation: the garbage collector does not
    traverse arrays, so a network that retains its output would never be freed.
    """

    operation_class: type[Operation]
    name: str
    outputs_probabilities: bool
    restores_scale: bool


def describe_operation(operation: Operation) -> OperationInfo:
    return OperationInfo(
        type(operation), operation.name, operation._outputs_probabilities, operation._restores_scale
    )


class Graph(NamedTuple):
    """Nodes in execution order. The caller supplies the memory of `inputs` and `outputs`."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    retained: tuple[Tensor | None, ...] = ()  # these must stay readable after the run

    @property
    def observed_values(self) -> set[Value]:
        """The values that are read from outside."""
        return {tensor.value for tensor in (*self.outputs, *self.retained) if tensor}

    def find_producers(self) -> dict[Value, Node]:
        return {tensor.value: node for node in self.nodes for tensor in node.outputs}

    def describe_output_operations(self) -> list[OperationInfo | None]:
        """For each output, the last operation that did more than rearrange its elements."""
        producers, operations = self.find_producers(), []
        for tensor in self.outputs:
            node = producers.get(tensor.value)
            while node and node.operation._is_permutation:
                node = producers.get(node.inputs[0].value)
            operations.append(describe_operation(node.operation) if node else None)
        return operations

    def find_sole_readers(self) -> dict[Value, int]:
        """For each value that is read once, and not from outside: the index of that node."""
        readers = defaultdict(list)
        for index, node in enumerate(self.nodes):
            for tensor in node.inputs:
                readers[tensor.value].append(index)
        observed = self.observed_values
        return {
            value: indices[0]
            for value, indices in readers.items()
            if len(indices) == 1 and value not in observed
        }

    def replace_nodes(
        self, nodes: Iterable[Node], replacements: Mapping[Value, Value] | None = None
    ) -> Graph:
        """Return a graph of `nodes`, in which every read of a key reads its replacement."""
        if not replacements:
            return self._replace(nodes=tuple(nodes))
        return Graph(
            self.inputs,
            substitute(self.outputs, replacements),
            tuple(node._replace(inputs=substitute(node.inputs, replacements)) for node in nodes),
            tuple(tensor and substitute((tensor,), replacements)[0] for tensor in self.retained),
        )


def substitute(
    tensors: Iterable[Tensor], replacements: Mapping[Value, Value]
) -> tuple[Tensor, ...]:
    return tuple(Tensor(replacements.get(value, value), shape) for value, shape in tensors)


class Mode(enum.Enum):
    """What a plan computes, and the external buffers that follow the graph's own."""

    PREDICT = enum.auto()  # the outputs
    STREAM = enum.auto()  # the same, where the rows are consecutive time steps
    DIFFERENTIATE = enum.auto()  # the outputs, and then input gradients any number of times
    RECORD = enum.auto()  # the same with parameter gradients, for Layer.forward and backward
    TRAIN = enum.auto()  # the losses and the parameter gradients, in one run


class PlanOptions(NamedTuple):
    """Everything that a plan depends on, beside its graph."""

    mode: Mode
    dtype: np.dtype[Any]
    rows: int
    threads: int
    frozen: bool = False
