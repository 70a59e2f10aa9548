"""Tell each operation the conditions under which it will run, and collect its requirements."""

from collections import Counter
from collections.abc import Hashable

from cynn.engine.requirements import OpContext
from cynn.graph.ir import Graph, Instance, Mode, Node, PlanOptions, Value


def _has_parameter_grads(node: Node, mode: Mode) -> bool:
    operation = node.operation
    is_requested = mode is Mode.RECORD or (
        mode is Mode.TRAIN and operation._parameter_owner._is_trainable
    )
    return is_requested and any(parameter.trained for parameter in operation._get_parameters())


def _find_dependent_values(graph: Graph, mode: Mode) -> set[Value]:
    """The values that depend on something whose gradient is requested."""
    dependent = set() if mode is Mode.TRAIN else {tensor.value for tensor in graph.inputs}
    for node in graph.nodes:
        if node.operation._is_differentiable and (
            _has_parameter_grads(node, mode) or any(x.value in dependent for x in node.inputs)
        ):
            dependent.update(tensor.value for tensor in node.outputs)
    return dependent


def _find_differentiated_nodes(graph: Graph, mode: Mode) -> set[int]:
    """The indices of the nodes that a gradient reaches."""
    indices = set()
    reached = set() if mode is Mode.TRAIN else {tensor.value for tensor in graph.outputs}
    for index, node in reversed(list(enumerate(graph.nodes))):
        if node.operation._loss_weight is not None:
            reached.add(node.inputs[0].value)
        elif node.operation._is_differentiable and any(y.value in reached for y in node.outputs):
            indices.add(index)
            reached.update(tensor.value for tensor in node.inputs)
    return indices


def _create_op_context(node: Node, options: PlanOptions) -> OpContext:
    operation = node.operation
    # A layer that is not trainable stays as it is, its running statistics included.
    is_excluded = bool(operation._get_parameters()) and not operation._parameter_owner._is_trainable
    return OpContext(
        tuple(tensor.shape for tensor in node.inputs),
        tuple(tensor.shape for tensor in node.outputs),
        options.rows,
        options.threads,
        node.outputs[0].value.dtype,
        training=node.training and not is_excluded,
        frozen=options.frozen,
        recording=options.mode is Mode.RECORD,
        input_grads=(False,) * len(node.inputs),
    )


def _attach_instance(node: Node, op_context: OpContext) -> Node:
    return node._replace(
        instance=Instance(op_context, node.operation._get_requirements(op_context))
    )


def instantiate(graph: Graph, options: PlanOptions) -> Graph:
    """Give each node of a forward graph its `Instance`."""
    dependent: set[Value] = set()
    differentiated: set[int] = set()
    if options.mode not in (Mode.PREDICT, Mode.STREAM):
        dependent = _find_dependent_values(graph, options.mode)
        differentiated = _find_differentiated_nodes(graph, options.mode)
    call_counts = Counter(node.operation._call_key for node in graph.nodes)
    earlier_calls: Counter[Hashable] = Counter()
    nodes = []
    for index, node in enumerate(graph.nodes):
        key, is_reached = node.operation._call_key, index in differentiated
        op_context = _create_op_context(node, options)._replace(
            input_grads=tuple(is_reached and x.value in dependent for x in node.inputs),
            requires_parameter_grads=is_reached and _has_parameter_grads(node, options.mode),
            call_index=earlier_calls[key],
            call_count=call_counts[key],
        )
        earlier_calls[key] += 1
        nodes.append(_attach_instance(node, op_context))
    return graph.replace_nodes(nodes)


def instantiate_added_nodes(graph: Graph, options: PlanOptions) -> Graph:
    """The same for the nodes that later passes added, which are not differentiated."""
    return graph.replace_nodes(
        node if node.instance else _attach_instance(node, _create_op_context(node, options))
        for node in graph.nodes
    )
