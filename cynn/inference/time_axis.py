"""Turn a graph on sequences into one whose rows are consecutive time steps.

A network streams if time stays the first sample axis of every tensor, and each operation either
works step by step or has a stateful equivalent. Any other operation raises.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cynn.engine.operation import Operation
from cynn.engine.primitives import Add, CheckIndices, Fill, View
from cynn.graph.ir import Graph, Node, Value
from cynn.graph.passes import remove_dead_nodes
from cynn.graph.tracer import Tracer
from cynn.layers.activations import Activation, ActivationDerivatives
from cynn.layers.base import Layer
from cynn.layers.batch_norm import BatchNorm
from cynn.layers.layer_norm import LayerNorm
from cynn.layers.linear import Linear
from cynn.layers.rescaling import Standardize
from cynn.layers.softmax import LogSoftmax, Softmax
from cynn.model.tensor import TRIAL_SIZES
from cynn.operators.concatenate import Concatenate
from cynn.operators.elementwise import Binary, ParameterProduct
from cynn.operators.gather import Gather
from cynn.operators.selection import Selection

REQUIRED_TRIAL_COUNT = 2  # a fixed size can equal one trial's step count, but not two


def _selects_every_step(selection: Selection) -> bool:
    """Read from the key, since ``x[:, :1000]`` also selects every step of a short sequence."""
    if selection.kind != "index":
        return selection.kind == "broadcast" or selection.argument[1] == 1
    key = list(selection.argument)
    if positions := [position for position, entry in enumerate(key) if entry is Ellipsis]:
        indexed_count = sum(
            entry.ndim if getattr(entry, "dtype", None) == np.bool_ else entry is not None
            for entry in key
        )
        skipped_count = len(selection.source_shape) + 2 - indexed_count
        key[positions[0] : positions[0] + 1] = [slice(None)] * skipped_count
    entry = key[1] if len(key) > 1 else slice(None)
    return (
        isinstance(entry, slice)
        and entry.start in (None, 0)
        and entry.stop is None
        and entry.step in (None, 1)
    )


def _count_constant_axes(operation: Binary) -> int:
    shape = () if operation.constant is None else operation.constant.shape
    return max((len(shape) - axis for axis, size in enumerate(shape) if size > 1), default=0)


# `Operation._core_axis_count` for the operations that do not declare it themselves.
_CORE_AXIS_COUNTS: dict[type, Callable[[Any, int], int]] = {
    **dict.fromkeys(
        (View, Add, Fill, CheckIndices, Activation, ActivationDerivatives), lambda *_: 0
    ),
    **dict.fromkeys(
        (Linear, LayerNorm, BatchNorm, Softmax, LogSoftmax, ParameterProduct), lambda *_: 1
    ),
    Standardize: lambda operation, rank: operation._get_parameters()[0].storage.ndim,
    Binary: lambda operation, rank: _count_constant_axes(operation),
    Concatenate: lambda operation, rank: rank + 1 - operation.axis,
    Gather: lambda operation, rank: 0 if _selects_every_step(operation.selection) else rank,
}


def _get_core_axis_count(operation: Operation, rank: int) -> int | None:
    if operation._core_axis_count is None and type(operation).__module__.startswith("cynn."):
        for kind in type(operation).__mro__:
            if kind in _CORE_AXIS_COUNTS:
                return _CORE_AXIS_COUNTS[kind](operation, rank)
    return operation._core_axis_count


def _check_node(node: Node, step_count: int, stateful_values: set[Value]) -> None:
    """Raise ValueError with the reason, or add the outputs that depend on a state to the set."""
    operation = node.operation
    if isinstance(operation, View) and node.inputs[0].shape[:1] != (step_count,):
        return  # a container's view of such an input; the error names the layer that reads it
    is_stateful = operation._create_streaming_operation() is not None
    for x in node.inputs:
        if x.shape[:1] != (step_count,):
            raise ValueError("it reads a tensor without a time axis, such as a sequence length")
    for y in node.outputs:
        if y.shape[:1] != (step_count,):
            raise ValueError(
                "its output does not have one entry per step along the first axis: it has "
                f"shape {y.shape} for {step_count} steps"
            )
    if not is_stateful:
        rank = len((node.inputs or node.outputs)[0].shape)
        core_axis_count = _get_core_axis_count(operation, rank)
        if core_axis_count is None:
            raise ValueError("it is not known to work step by step")
        if core_axis_count >= rank:
            raise ValueError("it mixes steps, or depends on the index of a step")
    reads_state = any(x.value in stateful_values for x in node.inputs)
    if reads_state and isinstance(operation, CheckIndices):
        raise ValueError("its indices depend on the state, so they cannot be checked in advance")
    if is_stateful or reads_state:
        stateful_values.update(y.value for y in node.outputs)


def _check_graph(tracer: Tracer, graph: Graph, step_count: int) -> None:
    stateful_values: set[Value] = set()
    for node in remove_dead_nodes(graph).nodes:
        try:
            _check_node(node, step_count, stateful_values)
        except ValueError as error:
            layer = [call.layer for call in tracer.calls if node.origin in call.nodes][-1]
            location = f' in layer "{node.path}"' if node.path else ""
            raise ValueError(
                f"cannot stream {type(layer).__name__} ({layer.name}){location}: {error}"
            ) from None


def check_streamable(network: Layer, input_shapes: Sequence[tuple[int | None, ...]]) -> None:
    """Raise a ValueError that names the first layer that cannot stream."""
    shape_error = ValueError(
        "streaming needs each input frozen with None as its first size and no other, as in "
        f"freeze((None, features)); got {network._input_structure.unflatten(input_shapes)}"
    )
    has_time_axis = [shape[:1] == (None,) for shape in input_shapes]
    if not any(has_time_axis) or any(None in shape[1:] for shape in input_shapes):
        raise shape_error
    errors, trial_count = [], 0
    for step_count in TRIAL_SIZES:
        tracer = Tracer(network.dtype)
        try:
            shapes = [tuple(size or step_count for size in shape) for shape in input_shapes]
            outputs = tracer.call(network, [tracer.add_input(shape) for shape in shapes])
        except ValueError as error:  # a longer trial may give a more specific reason
            errors.append(error)
            continue
        _check_graph(tracer, tracer.build_graph(outputs), step_count)
        if (trial_count := trial_count + 1) == REQUIRED_TRIAL_COUNT:
            break
    if errors:
        raise ValueError(f"cannot stream a network that restricts the step count: {errors[0]}")
    if not all(has_time_axis):
        raise shape_error


def substitute_streaming_operations(graph: Graph) -> Graph:
    """Give the stateful operations of a graph on samples of one step their streaming form."""
    return graph.replace_nodes(
        node._replace(operation=node.operation._create_streaming_operation() or node.operation)
        for node in graph.nodes
    )


def extract_index_checks(graph: Graph) -> Graph | None:
    """Return the part of `graph` that can fail, which has no state and no outputs, if any."""
    checked = [node.outputs[0] for node in graph.nodes if isinstance(node.operation, CheckIndices)]
    if not checked:
        return None
    return remove_dead_nodes(graph._replace(outputs=tuple(checked)))._replace(outputs=())
