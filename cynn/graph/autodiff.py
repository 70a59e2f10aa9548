"""The backward pass, as nodes that call the operations' own backward methods."""

from typing import Any

import numpy as np

from cynn.engine.primitives import Add, Fill, Narrow, Scale
from cynn.engine.schedule import Phase, Role
from cynn.graph.ir import Graph, Mode, Node, PlanOptions, Tensor, Value

Operands = list[tuple[tuple[Role, int], Tensor]]


def _bind(node: Node, phase: Phase, inputs: Operands, outputs: Operands) -> Node:
    return node._replace(
        phase=phase,
        in_backward=phase is not Phase.FORWARD,
        inputs=tuple(tensor for _, tensor in inputs),
        outputs=tuple(tensor for _, tensor in outputs),
        roles=tuple(role for role, _ in inputs + outputs),
    )


def _assign_roles(role: Role, tensors: tuple[Tensor, ...]) -> Operands:
    return [((role, index), tensor) for index, tensor in enumerate(tensors)]


class _BackwardBuilder:
    def __init__(self) -> None:
        self.gradients: dict[Value, Tensor] = {}
        self.nodes: list[Node] = []
        self.deferred_nodes: list[Node] = []

    def accumulate(self, x: Tensor, gradient: Tensor, origin: int = -1) -> None:
        if earlier := self.gradients.get(x.value):
            total = gradient.create_like()
            self.nodes.append(
                Node(Add(), (earlier, gradient), (total,), origin=origin, in_backward=True)
            )
            gradient = total
        self.gradients[x.value] = Tensor(gradient.value, x.shape)

    def seed_from_loss(self, node: Node, weight: float) -> None:
        (gradient,) = node.outputs
        if weight != 1:
            gradient = gradient.create_like()
            self.nodes.append(Node(Scale(weight), node.outputs, (gradient,), in_backward=True))
        self.accumulate(node.inputs[0], gradient)

    def differentiate(self, node: Node) -> Node:
        """Add the backward nodes of `node`. Return it with any output that they read added."""
        op_context, requirements = node.op_context, node.requirements
        required = [
            (index, x) for index, x in enumerate(node.inputs) if op_context.input_grads[index]
        ]
        if node.operation._forwards_gradient:
            for _, x in required:
                self.accumulate(x, self.gradients[node.outputs[0].value], node.origin)
            return node

        inputs = _assign_roles(Role.INPUT, node.inputs)
        outputs = _assign_roles(Role.OUTPUT, node.outputs)
        saved: Operands = []
        if requirements.saved_size:
            saved = [((Role.SAVED, 0), Tensor.create((requirements.saved_size,), op_context.dtype))]
        reads = [
            *(inputs if "x" in requirements.backward_reads else ()),
            *(outputs if "out" in requirements.backward_reads else ()),
            *saved,
            *(
                ((Role.OUTPUT_GRAD, index), self.gradients[out.value])
                for index, out in enumerate(node.outputs)
                if out.value in self.gradients
            ),
        ]
        writes = [((Role.INPUT_GRAD, index), x.create_like()) for index, x in required]
        is_deferred = op_context.requires_parameter_grads and requirements.defers_parameter_grads
        if writes or not is_deferred:
            self.nodes.append(_bind(node, Phase.BACKWARD, reads, writes))
        if is_deferred:
            self.deferred_nodes.append(_bind(node, Phase.PARAMETER_BACKWARD, reads, []))
        for (_, x), (_, gradient) in zip(required, writes, strict=True):
            self.accumulate(x, gradient, node.origin)
        return _bind(node, Phase.FORWARD, inputs, outputs + saved)

    def get_input_gradient(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        gradient = self.gradients.get(x.value)
        if gradient and gradient.value.dtype == dtype:
            return gradient
        result = Tensor.create(x.shape, dtype)
        operation, inputs = (Narrow(), (gradient,)) if gradient else (Fill(0), ())
        self.nodes.append(Node(operation, inputs, (result,), in_backward=True))
        return result


def add_backward(graph: Graph, options: PlanOptions) -> Graph:
    """Append the backward pass to an instantiated graph.

    In training, the loss nodes supply the first gradients, and the result has no outputs.
    Otherwise the outputs' gradients are appended to the inputs, the inputs' gradients to the
    outputs, and the retained tensors' gradients to those.
    """
    builder = _BackwardBuilder()
    output_grads = [] if options.mode is Mode.TRAIN else [y.create_like() for y in graph.outputs]
    for out, gradient in zip(graph.outputs, output_grads, strict=False):
        builder.accumulate(out, gradient)
    forward_nodes = list(graph.nodes)
    for index, node in reversed(list(enumerate(graph.nodes))):
        if node.operation._loss_weight is not None:
            builder.seed_from_loss(node, node.operation._loss_weight)
        elif node.op_context.requires_backward:
            forward_nodes[index] = builder.differentiate(node)

    outputs: tuple[Tensor, ...] = ()
    if options.mode is not Mode.TRAIN:
        input_grads = [builder.get_input_gradient(x, options.dtype) for x in graph.inputs]
        outputs = (*graph.outputs, *input_grads)
    retained_grads = [tensor and builder.gradients.get(tensor.value) for tensor in graph.retained]
    return Graph(
        (*graph.inputs, *output_grads),
        outputs,
        (*forward_nodes, *builder.nodes, *builder.deferred_nodes),
        (*graph.retained, *retained_grads),
    )
