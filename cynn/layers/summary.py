"""The table that `Layer.summary` returns."""

from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from cynn.engine.requirements import Shape
from cynn.graph.ir import Node
from cynn.graph.tracer import Tracer

if TYPE_CHECKING:
    from cynn.layers.base import Layer


class Line(NamedTuple):
    """One call of a layer. A container's counts include those of the lines indented below it."""

    name: str
    shape: Shape | tuple[Shape, ...]  # a tuple of shapes for several outputs
    parameters: int
    flops: int
    note: str = ""


class Summary:
    """Each layer's output shape, parameters and FLOPs for one sample.

    A multiply-add counts as two FLOPs, and a layer without a product as one per input.

    Attributes
    ----------
    lines : list of (name, shape, parameters, flops, note)
    parameters, trainable_parameters, flops : int
        The totals. A shared layer's parameters count once.
    """

    def __init__(self, lines: list[Line], trainable_parameters: int) -> None:
        self.lines, self.trainable_parameters = lines, trainable_parameters
        self.parameters, self.flops = lines[0].parameters, lines[0].flops

    def __repr__(self) -> str:
        rows = [("Layer", "Output", "Parameters", "FLOPs", "")]
        rows += [(n, str(s), f"{p:,}", f"{f:,}", note) for n, s, p, f, note in self.lines]
        is_mixed = self.trainable_parameters != self.parameters
        note = f"{self.trainable_parameters:,} trainable" if is_mixed else ""
        rows += [("Total", "", f"{self.parameters:,}", f"{self.flops:,}", note)]
        a, b, c, d, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            f"{r[0]:<{a}}  {r[1]:<{b}}  {r[2]:>{c}}  {r[3]:>{d}}  {r[4]}".rstrip() for r in rows
        )


def _count_flops(node: Node) -> int:
    return node.operation._count_flops(
        (node.inputs or node.outputs)[0].shape, node.outputs[0].shape
    )


def _count_parameters(network: Layer, only_trainable: bool = False) -> int:
    return sum(
        parameter.storage.size
        for _, layer in network._list_layers()
        for parameter in layer._get_parameters()
        if parameter.trained and (layer.trainable or not only_trainable)
    )


def summarize(network: Layer, shapes: Iterable[Shape]) -> Summary:
    tracer = Tracer(network.dtype)
    tracer.call(network, [tracer.add_input(shape) for shape in shapes])
    cumulative_flops = list(accumulate(map(_count_flops, tracer.nodes), initial=0))
    lines, listed = [], set()
    for layer, depth, _, outputs, nodes in tracer.calls:
        count, note = _count_parameters(layer), ""
        if count and id(layer) in listed:
            note = "shared"
        elif count and not _count_parameters(layer, only_trainable=True):
            note = "not trainable"
        listed.add(id(layer))
        shape = outputs[0].shape if len(outputs) == 1 else tuple(y.shape for y in outputs)
        flops = cumulative_flops[nodes.stop] - cumulative_flops[nodes.start]
        lines.append(Line("  " * depth + layer.name, shape, count, flops, note))
    return Summary(lines, _count_parameters(network, only_trainable=True))
