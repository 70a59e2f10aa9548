"""Several inputs or outputs as one row that holds them flattened and concatenated."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from cynn.graph.ir import Graph, Node, Tensor
from cynn.operators.concatenate import Concatenate
from cynn.operators.gather import Gather
from cynn.operators.selection import Selection


def _create_row(tensors: Sequence[Tensor]) -> Tensor:
    return Tensor.create((sum(x.value.width for x in tensors),), tensors[0].value.dtype)


def pack_inputs(graph: Graph, group_sizes: Sequence[int]) -> Graph:
    """Replace each group of consecutive inputs by one."""
    inputs, nodes = [], []
    for start, stop in pairwise(accumulate(group_sizes, initial=0)):
        group = graph.inputs[start:stop]
        inputs.append(_create_row(group) if len(group) > 1 else group[0])
        offset = 0
        for x in group if len(group) > 1 else ():
            key = slice(None), slice(offset, offset + x.value.width)
            nodes.append(
                Node(Gather(Selection("index", key, inputs[-1].shape)), (inputs[-1],), (x,))
            )
            offset += x.value.width
    return graph._replace(inputs=tuple(inputs), nodes=(*nodes, *graph.nodes))


def pack_outputs(graph: Graph) -> Graph:
    """Replace the outputs by one."""
    if len(graph.outputs) == 1:
        return graph
    row = _create_row(graph.outputs)
    flattened = tuple(Tensor(y.value, (y.value.width,)) for y in graph.outputs)
    node = Node(Concatenate(1), flattened, (row,))
    return graph._replace(outputs=(row,), nodes=(*graph.nodes, node))
