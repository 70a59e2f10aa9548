"""Build a graph by calling each layer's `_trace`."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cynn.engine.operation import Operation
from cynn.engine.primitives import View
from cynn.engine.requirements import Shape
from cynn.graph.ir import Graph, Node, Tensor

if TYPE_CHECKING:
    from cynn.layers.base import Layer

MAX_NODES = 1 << 19  # Models that call each other repeatedly can grow exponentially
_VIEW = View()


class LayerCall(NamedTuple):
    """One call of a layer or container, and the range of nodes that it added."""

    layer: Layer
    depth: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: range


class Tracer:
    """Collects nodes.

    Parameters
    ----------
    dtype : numpy.dtype
    training : bool or None
        None takes each layer's own `train_mode`, and gives each call its own input and output
        values, so that each has gradients of its own.
    """

    def __init__(self, dtype: np.dtype[Any], training: bool | None = False) -> None:
        self.dtype, self.training, self._is_recording = dtype, bool(training), training is None
        self.inputs: list[Tensor] = []
        self.nodes: list[Node] = []
        self.calls: list[LayerCall] = []  # in the order in which they began
        self._path, self._depth = "", 0

    def add_input(self, shape: Shape) -> Tensor:
        self.inputs.append(Tensor.create(shape, self.dtype))
        return self.inputs[-1]

    def add_node(
        self, operation: Operation, inputs: Sequence[Tensor], shapes: Iterable[Shape]
    ) -> tuple[Tensor, ...]:
        if len(self.nodes) >= MAX_NODES:
            raise ValueError(f"a network may expand to at most {MAX_NODES} operations")
        outputs = tuple(Tensor.create(tuple(shape), self.dtype) for shape in shapes)
        self.nodes.append(
            Node(operation, tuple(inputs), outputs, self.training, self._path, len(self.nodes))
        )
        return outputs

    def apply(self, operation: Operation, *inputs: Tensor, shape: Shape | None = None) -> Tensor:
        """Add a node with one output, by default of its first input's shape."""
        return self.add_node(operation, inputs, [inputs[0].shape if shape is None else shape])[0]

    def view(self, x: Tensor, shape: Shape | None = None) -> Tensor:
        """Return `x` as a value of its own, at no cost. `shape` must have as many elements."""
        return self.apply(_VIEW, x, shape=shape)

    def is_training(self, layer: Any) -> bool:
        """Return the mode in which a call of `layer` would be traced."""
        return bool(layer.train_mode) if self._is_recording else self.training

    def call(self, layer: Layer, inputs: Sequence[Tensor], key: str = "") -> tuple[Tensor, ...]:
        """Trace `layer`, which its container knows as `key`. An operator has no key."""
        outer = self._path, self._depth, self.training
        self._path = f"{self._path}.{key}" if self._path and key else self._path or key
        self._depth += 1
        is_recorded = self._is_recording and (bool(key) or self._depth == 1)
        if is_recorded:
            self.training, inputs = layer.train_mode, [self.view(x) for x in inputs]
        first_node, call_index = len(self.nodes), len(self.calls)
        self.calls.append(LayerCall(layer, self._depth - 1, tuple(inputs), (), range(0)))
        try:
            layer._check_call(len(inputs), self._is_recording and self._depth == 1)
            result = layer._trace(self, *inputs)
            outputs = (result,) if isinstance(result, Tensor) else tuple(result)
            if is_recorded:
                outputs = tuple(map(self.view, outputs))
        except ValueError as error:
            _add_path(error, self._path)
            raise
        finally:
            self._path, self._depth, self.training = outer
        nodes = range(first_node, len(self.nodes))
        self.calls[call_index] = self.calls[call_index]._replace(outputs=outputs, nodes=nodes)
        return outputs

    def build_graph(self, outputs: Iterable[Tensor]) -> Graph:
        return Graph(tuple(self.inputs), tuple(outputs), tuple(self.nodes))


def _add_path(error: ValueError, path: str) -> None:
    """Edit the error in place, because a Python layer's own must reach the caller."""
    if path and type(error) is ValueError and not hasattr(error, "layer_path"):
        error.args = (f'layer "{path}": {error}',)
        vars(error)["layer_path"] = path


def trace_network(network: Layer, shapes: Iterable[Shape], training: bool | None = False) -> Graph:
    """Return the graph of `network` on inputs of these sample shapes."""
    tracer = Tracer(network.dtype, training)
    return tracer.build_graph(tracer.call(network, [tracer.add_input(shape) for shape in shapes]))
