"""Turn the Tensors of an import into a Sequential where possible, and otherwise into a Model."""

from collections.abc import Mapping
from typing import NamedTuple

import cynn
from cynn.model.program import collect_calls
from cynn.model.tensor import Input, Tensor
from cynn.operators.arithmetic import Arithmetic
from cynn.operators.axes import CheckShape
from cynn.operators.rank import needs_rank_check


class Chain(NamedTuple):
    """The layers from the input to a tensor, as a linked list."""

    previous: Chain | None = None
    layer: cynn.Layer | None = None
    length: int = 0

    def append_layer(self, layer: cynn.Layer) -> Chain:
        return Chain(self, layer, self.length + 1)

    def list_layers(self, start: int = 0) -> list[cynn.Layer]:
        layers, chain = [], self
        while chain.previous and chain.layer is not None and chain.length > start:
            layers.append(chain.layer)
            chain = chain.previous
        return layers[::-1]


def _join_chains(first: Chain, second: Chain) -> Chain:
    """The sum of two chains, as a Residual after their common prefix."""
    shortcut, body = sorted([first, second], key=lambda chain: chain.length)
    while first is not second:
        first, second = sorted([first, second], key=lambda chain: chain.length)
        second = second.previous or second
    body_layers, shortcut_layers = (chain.list_layers(first.length) for chain in (body, shortcut))
    projection = cynn.Sequential(*shortcut_layers) if shortcut_layers else None
    return first.append_layer(cynn.Residual(cynn.Sequential(*body_layers), projection))


def _build_sequential(source: Input, output: Tensor, checks_shape: bool) -> cynn.Sequential | None:
    calls, start = collect_calls([output])[1], Chain()
    if checks_shape:
        start = start.append_layer(CheckShape(source.sample_shape))
    elif needs_rank_check([call.layer for call in calls], None in source.sample_shape):
        start = start.append_layer(CheckShape([None] * len(source.sample_shape)))
    chains = {-1: start}

    def get_chain(tensor: Tensor) -> Chain:
        return chains[tensor._call.sequence_number if tensor._call else -1]

    try:
        for call in calls:
            is_sum = isinstance(call.layer, Arithmetic) and call.layer.function == "add"
            if len(call.inputs) == 1:
                chain = get_chain(call.inputs[0]).append_layer(call.layer)
            elif is_sum and call.inputs[0].shape == call.inputs[1].shape:
                chain = _join_chains(*map(get_chain, call.inputs))
            else:
                return None
            chains[call.sequence_number] = chain
        return cynn.Sequential(*get_chain(output).list_layers())
    except ValueError:  # the branches do not nest, so a layer is on two of them
        return None


def build_network(
    inputs: Mapping[str, Input], outputs: Mapping[str, Tensor], checks_shape: bool
) -> cynn.Sequential | cynn.Model:
    """A Model always checks its inputs' shapes, and a Sequential does if `checks_shape`."""
    (first_input, *other_inputs), (first_output, *other_outputs) = inputs.values(), outputs.values()
    if not other_inputs and not other_outputs:
        network = _build_sequential(first_input, first_output, checks_shape)
        if network is not None:
            return network
    return cynn.Model(
        dict(inputs) if other_inputs else first_input,
        dict(outputs) if other_outputs else first_output,
    )
