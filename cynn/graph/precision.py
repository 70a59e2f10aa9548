"""Center float64 inputs before narrowing them: float32 has two values in a minute of timestamps."""

from collections.abc import Sequence

import numpy as np

from cynn.engine.primitives import Narrow
from cynn.graph.ir import Graph, Node, Tensor, Value

_FLOAT64 = np.dtype(np.float64)


def _find_wide_nodes(graph: Graph, wide_inputs: set[Value]) -> set[int]:
    """The nodes from `wide_inputs` up to the last centering that they can reach in float64."""
    candidates, reachable = [], set(wide_inputs)
    for index, node in enumerate(graph.nodes):
        inputs = {tensor.value for tensor in node.inputs}
        if node.operation._accepts_float64 and inputs and inputs <= reachable:
            candidates.append(index)
            reachable.update(tensor.value for tensor in node.outputs)
    wide_nodes: set[int] = set()
    required: set[Value] = set()
    for index in reversed(candidates):
        node = graph.nodes[index]
        if node.operation._centers_input or any(out.value in required for out in node.outputs):
            wide_nodes.add(index)
            required.update(tensor.value for tensor in node.inputs)
    return wide_nodes


def center_before_narrowing(graph: Graph, is_wide: Sequence[bool]) -> Graph:
    """Make float64 each input that `is_wide` marks and that the float32 `graph` centers."""
    marked = {tensor.value for tensor, flag in zip(graph.inputs, is_wide, strict=True) if flag}
    wide_nodes = _find_wide_nodes(graph, marked)
    if not wide_nodes:
        return graph
    wide_values = {
        value: Value(value.width, _FLOAT64)
        for index in wide_nodes
        for value in graph.nodes[index].values
    }
    nodes: list[Node] = []
    narrowed: set[Value] = set()

    def widen(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(Tensor(wide_values.get(value, value), shape) for value, shape in tensors)

    def add_narrowing(tensors: Sequence[Tensor], origin: int = -1) -> None:
        for tensor in tensors:
            if tensor.value in wide_values and tensor.value not in narrowed:
                narrowed.add(tensor.value)
                nodes.append(Node(Narrow(), widen((tensor,)), (tensor,), origin=origin))

    for index, node in enumerate(graph.nodes):
        if index in wide_nodes:
            node = node._replace(inputs=widen(node.inputs), outputs=widen(node.outputs))
        else:
            add_narrowing(node.inputs, node.origin)
        nodes.append(node)
    add_narrowing(graph.outputs)
    retained = tuple(tensor and widen((tensor,))[0] for tensor in graph.retained)
    return Graph(widen(graph.inputs), graph.outputs, tuple(nodes), retained)
