"""Rewrites that keep a graph's results. Each is a function from a graph to a graph."""

from collections import defaultdict
from collections.abc import Hashable

from cynn.engine.primitives import Copy, View
from cynn.engine.schedule import Phase
from cynn.graph.ir import Graph, Node, Tensor, Value, substitute

MAX_SIBLINGS = 8  # searched for each node, so that the pass stays linear


def remove_views(graph: Graph) -> Graph:
    """Make the readers of each `View` read its input."""
    nodes = []
    sources: dict[Value, Value] = {}
    for node in graph.nodes:
        if isinstance(node.operation, View):
            source = node.inputs[0].value
            sources[node.outputs[0].value] = sources.get(source, source)
        else:
            nodes.append(node)
    return graph.replace_nodes(nodes, sources)


def remove_dead_nodes(graph: Graph) -> Graph:
    """Drop the forward nodes that no output depends on."""
    nodes, live = [], graph.observed_values
    for node in reversed(graph.nodes):
        if any(tensor.value in live for tensor in node.outputs):
            nodes.append(node)
            live.update(tensor.value for tensor in node.inputs)
    return graph.replace_nodes(reversed(nodes))


def merge_common_subexpressions(graph: Graph) -> Graph:
    """Compute an operation on given inputs once."""
    nodes = []
    first_nodes: dict[Hashable, Node] = {}
    replacements: dict[Value, Value] = {}
    for node in graph.nodes:
        first = node
        if (key := node.operation._expression_key) is not None:
            shapes = tuple(tensor.shape for tensor in node.outputs)
            first = first_nodes.setdefault(
                (key, substitute(node.inputs, replacements), shapes), node
            )
        if first is node:
            nodes.append(node)
        else:
            for duplicate, original in zip(node.outputs, first.outputs, strict=True):
                replacements[duplicate.value] = original.value
    return graph.replace_nodes(nodes, replacements)


def merge_sibling_nodes(graph: Graph) -> Graph:
    """Join nodes on the same inputs that share work, such as an activation and its derivatives."""
    nodes: list[Node] = []
    readers: dict[tuple[Tensor, ...], list[int]] = defaultdict(list)
    for node in graph.nodes:
        for index in readers[node.inputs][-MAX_SIBLINGS:]:
            earlier = nodes[index]
            if (merged := node.operation._merge_with(earlier.operation)) is not None:
                nodes[index] = earlier._replace(
                    operation=merged, outputs=earlier.outputs + node.outputs
                )
                break
        else:
            readers[node.inputs].append(len(nodes))
            nodes.append(node)
    return graph.replace_nodes(nodes)


def pool_before_activation(graph: Graph) -> Graph:
    """max(f(x)) is f(max(x)) for a monotonic f, which then has a fraction of the elements."""
    nodes, readers = list(graph.nodes), graph.find_sole_readers()
    for index, activation in enumerate(graph.nodes):
        if activation.operation._is_monotonic and activation.outputs[0].value in readers:
            reader_index = readers[activation.outputs[0].value]
            pool = nodes[reader_index]
            if pool.operation._is_max_pool:
                x = Tensor(nodes[index].inputs[0].value, pool.inputs[0].shape)
                pooled = pool.outputs[0].create_like()
                nodes[index] = pool._replace(inputs=(x,), outputs=(pooled,))
                nodes[reader_index] = activation._replace(inputs=(pooled,), outputs=pool.outputs)
    return graph.replace_nodes(nodes)


def fuse_max_pools(graph: Graph) -> Graph:
    """Let a node pool the output that only a max pool reads, which is then never stored."""
    nodes: list[Node | None] = list(graph.nodes)
    readers = graph.find_sole_readers()
    for index, node in enumerate(graph.nodes):
        if (reader_index := readers.get(node.outputs[0].value)) is None:
            continue
        pool, shape = graph.nodes[reader_index], node.outputs[0].shape
        axes = pool.operation._get_tiling(shape) if pool.inputs[0].shape == shape else None
        if axes and (fused := node.operation._fuse_with_max_pool(axes)) is not None:
            nodes[index], nodes[reader_index] = (
                node._replace(operation=fused, outputs=pool.outputs),
                None,
            )
    return graph.replace_nodes(filter(None, nodes))


def simplify(graph: Graph) -> Graph:
    """Run the passes that every use of a traced graph starts with."""
    return remove_dead_nodes(merge_common_subexpressions(remove_views(graph)))


def separate_outputs(graph: Graph, forward_output_count: int) -> Graph:
    """Copy each output that is also an input or an earlier output: each has its own buffer."""
    nodes, outputs = list(graph.nodes), []
    external = {tensor.value for tensor in graph.inputs}
    for index, tensor in enumerate(graph.outputs):
        if tensor.value in external:
            in_backward = index >= forward_output_count
            nodes.append(Node(Copy(), (tensor,), (tensor.create_like(),), in_backward=in_backward))
            tensor = nodes[-1].outputs[0]
        external.add(tensor.value)
        outputs.append(tensor)
    nodes.sort(key=lambda node: node.in_backward)
    return graph._replace(nodes=tuple(nodes), outputs=tuple(outputs))


def fuse_activations(graph: Graph) -> Graph:
    """Let a node apply the activation that alone reads its output, which is then never stored."""
    nodes: list[Node | None] = list(graph.nodes)
    readers = graph.find_sole_readers()
    for index, node in enumerate(graph.nodes):
        if node.phase is not Phase.FORWARD or not node.requirements.supports_fused_activation:
            continue
        if (reader_index := readers.get(node.outputs[0].value)) is None:
            continue
        reader = graph.nodes[reader_index]
        if reader.phase is Phase.FORWARD and reader.operation._activation_params:
            outputs = (*reader.outputs, *node.outputs[1:])
            nodes[index] = node._replace(outputs=outputs, activation=reader.operation)
            nodes[reader_index] = None
    return graph.replace_nodes(filter(None, nodes))


def add_statistics_phases(graph: Graph) -> Graph:
    """Precede each node that needs statistics of the full batch with their two phases."""
    phases = {
        Phase.FORWARD: (Phase.STATISTICS, Phase.FINALIZE_STATISTICS),
        Phase.BACKWARD: (Phase.GRADIENT_STATISTICS, Phase.FINALIZE_GRADIENT_STATISTICS),
    }
    nodes = []
    for node in graph.nodes:
        if node.requirements.reduces_statistics and node.phase in phases:
            accumulate, finalize = phases[node.phase]
            roles = node.roles and node.roles[: len(node.inputs)]
            nodes.append(node._replace(phase=accumulate, outputs=(), roles=roles))
            nodes.append(node._replace(phase=finalize, inputs=(), outputs=(), roles=None))
        nodes.append(node)
    return graph.replace_nodes(nodes)
