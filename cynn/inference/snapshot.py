"""The private copy of a network behind a `Frozen`, and its graphs."""

from typing import Any

from cynn.arguments import matches_shape
from cynn.engine.requirements import Shape
from cynn.graph.ir import Graph
from cynn.graph.passes import simplify
from cynn.graph.tracer import trace_network
from cynn.inference.folding import FoldedLayers, fold_scaling
from cynn.inference.packing import pack_inputs, pack_outputs
from cynn.inference.time_axis import check_streamable, substitute_streaming_operations
from cynn.layers.base import Layer
from cynn.model.tensor import Input

OpenShape = tuple[int | None, ...]


def _check_compiled(network: Layer) -> None:
    for _, layer in network._list_layers():
        kind = type(layer)
        if kind._get_requirements is Layer._get_requirements and kind._trace is Layer._trace:
            raise ValueError(
                f"{kind.__name__} ({layer.name}) is written in Python and needs the GIL, so it "
                "cannot be frozen"
            )


class Snapshot:
    def __init__(self, network: Layer, sample_shape: Any) -> None:
        self.input_shapes: tuple[OpenShape, ...] = network._read_sample_shapes(sample_shape, True)
        _check_compiled(network)
        self.network = network.astype(network.dtype)
        outputs = self.network(*map(Input, self.input_shapes))
        self.output_shapes: tuple[OpenShape, ...] = tuple(
            y.shape[1:] for y in network._output_structure.flatten(outputs, "the output")
        )
        self._folded_layers: FoldedLayers = {}
        self._step_graph: Graph | None = None

    @property
    def has_open_axes(self) -> bool:
        return any(None in shape for shape in self.input_shapes)

    def trace(self, shapes: tuple[Shape, ...]) -> Graph:
        if not all(map(matches_shape, shapes, self.input_shapes, strict=True)):
            unflatten = self.network._input_structure.unflatten
            raise ValueError(
                f"this frozen network expects a sample of shape {unflatten(self.input_shapes)}, or "
                f"a batch of them; got a batch of samples of shape {unflatten(shapes)}"
            )
        return fold_scaling(simplify(trace_network(self.network, shapes)), self._folded_layers)

    def trace_packed(self, shapes: tuple[Shape, ...]) -> Graph:
        """The same graph with one input and one output."""
        return pack_outputs(pack_inputs(self.trace(shapes), [len(shapes)]))

    def trace_step(self, step_shapes: tuple[Shape, ...]) -> Graph:
        """The packed graph whose rows are time steps. Its plans share one graph's operations."""
        if self._step_graph is None:
            check_streamable(self.network, self.input_shapes)
            graph = self.trace_packed(tuple((1, *shape) for shape in step_shapes))
            self._step_graph = substitute_streaming_operations(graph)
        return self._step_graph
