"""Reject NaN and infinity in the inputs, except at padded steps that the network never reads."""

from collections.abc import Sequence

import numpy as np

from cynn.graph.ir import Graph
from cynn.graph.passes import simplify
from cynn.graph.tracer import trace_network
from cynn.layers.base import Layer
from cynn.training.data import Array, check_finite


def _zero_padding(graph: Graph, arrays: Sequence[Array], index: int) -> Array:
    """Return input `index`, with zeros at the steps that all of its readers ignore."""
    x, producers = graph.inputs[index], graph.find_producers()
    arrays_by_value = {y.value: array for y, array in zip(graph.inputs, arrays, strict=True)}
    lengths = []
    for node in (node for node in graph.nodes if x.value in node.values):
        if not (node.operation._ignores_padding and len(node.inputs) == 2 and node.inputs[0] == x):
            return arrays[index]
        unchecked_lengths = producers[node.inputs[1].value].inputs[0].value
        if unchecked_lengths not in arrays_by_value:
            return arrays[index]
        lengths.append(arrays_by_value[unchecked_lengths].reshape(-1, 1, 1))
    if not lengths or x.value in graph.observed_values:
        return arrays[index]
    return np.where(np.arange(x.shape[0])[:, None] < np.max(lengths, axis=0), arrays[index], 0)


def check_finite_inputs(network: Layer, arrays: Sequence[Array], first_row: int = 0) -> None:
    """Raise ValueError with the index of the first such value. `first_row` offsets it."""
    for index, name in enumerate(network._input_structure.name_leaves("x")):
        x = arrays[index]
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            if len(arrays) > 1:
                graph = simplify(trace_network(network, [array.shape[1:] for array in arrays]))
                x = _zero_padding(graph, arrays, index)
            check_finite(name, x, first_row)
