"""Fold BatchNorm and Standardize into the adjacent linear layers."""

import numpy as np

from cynn.engine.operation import Operation
from cynn.graph.ir import Graph, Node
from cynn.layers.convolution.layers import Convolution
from cynn.layers.copying import copy_with_weights
from cynn.layers.linear import Linear
from cynn.layers.rescaling import Rescaling

# A folded offset takes part in the product's sum, where it rounds each term or cancels afterwards.
# Up to this many times the scale of the values, that loses less than one digit.
MAX_FOLDED_OFFSET = 8

# Folded layers by the pair that each replaces, so that the graphs for all shapes share them.
FoldedLayers = dict[tuple[Operation, Operation], Operation | None]


def _merge_operations(first: Operation, second: Operation) -> Linear | Convolution | None:
    if isinstance(first, Linear | Convolution) and isinstance(second, Rescaling):
        scale, shift = second._get_affine()
        if scale.ndim <= 1 and second._get_relative_offset() <= MAX_FOLDED_OFFSET:
            bias = first.bias if first.has_bias else np.zeros(len(first.weight))
            return copy_with_weights(first, (first.weight.T * scale).T, bias * scale + shift)
    if isinstance(first, Rescaling) and isinstance(second, Linear):
        scale, shift = first._get_affine()
        if scale.ndim <= 1 and (abs(shift) <= MAX_FOLDED_OFFSET).all():
            bias = (second.weight * shift).sum(1) + (second.bias if second.has_bias else 0)
            return copy_with_weights(second, second.weight * scale, bias)
    return None


def fold_scaling(graph: Graph, folded_layers: FoldedLayers) -> Graph:
    """Merge each such pair of nodes whose intermediate value nothing else reads."""
    nodes: list[Node | None] = list(graph.nodes)
    readers = graph.find_sole_readers()
    # A transposed layer shares its weights with the original, which folding would duplicate.
    shared_owners = {
        node.operation._parameter_owner
        for node in graph.nodes
        if node.operation._parameter_owner is not node.operation
    }
    for index in range(len(nodes)):
        first = nodes[index]
        if first is None or (reader_index := readers.get(first.outputs[0].value)) is None:
            continue
        second = graph.nodes[reader_index]
        pair = first.operation, second.operation
        if first.outputs[0].shape != second.inputs[0].shape or any(
            operation._parameter_owner in shared_owners for operation in pair
        ):
            continue
        if pair not in folded_layers:
            with np.errstate(all="ignore"):
                merged = _merge_operations(*pair)
            is_finite = merged and all(np.isfinite(p).all() for p in merged.state().values())
            folded_layers[pair] = merged if is_finite else None
        if (operation := folded_layers[pair]) is not None:
            nodes[index] = None
            nodes[reader_index] = second._replace(operation=operation, inputs=first.inputs)
    return graph.replace_nodes(filter(None, nodes))
