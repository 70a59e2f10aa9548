"""Operators that select, join, repeat or pad elements. They keep their input's layout."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import TensorProto

import cynn
from cynn.onnx.constants import BATCH_SIZE, SAMPLE_SIZES
from cynn.onnx.converters.elementwise import Operand, apply_binary, broadcast_constant, expand_rank
from cynn.onnx.converters.registry import ALL_INPUTS, register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import (
    FLOAT_TYPES,
    MAX_TABLE_SIZE,
    Value,
    align_layouts,
    call_layer,
    check_sample_size,
)
from cynn.operators.axes import Pad
from cynn.operators.concatenate import Concatenate
from cynn.operators.indexing import Index

_OPEN_END = 2**31 - 1  # exporters write this or more for a slice to the end


def _create_index(x: Value, entries: Mapping[int, slice | int | Array]) -> Index:
    return Index.from_key([entries.get(axis, slice(None)) for axis in (x.batch_axis, *x.layout)])


def take_indices(x: Value, axis: int, indices: Array) -> Value:
    """`numpy.take`."""
    if indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, got {indices.dtype}")
    if not indices.ndim:
        return x.drop_axes([axis], call_layer(_create_index(x, {axis: int(indices)}), x.tensor))
    check_sample_size(indices.size if other == axis else x.shape[other] for other in x.layout)
    y = x.apply(_create_index(x, {axis: indices.ravel()}))
    return y.reshape_axes(axis, axis + 1, indices.shape) if indices.ndim > 1 else y


def slice_axes(x: Value, slices: Mapping[int, slice]) -> Value:
    return x.apply(_create_index(x, slices)) if slices else x


@register_converter("Gather", computed_inputs=(0, 1), integer_inputs=(0, 1))
def convert_gather(node: Node, data: Operand, indices: Operand) -> Value:
    axis = node.pop_attribute("axis", 0)
    if not isinstance(indices, Value):
        assert isinstance(data, Value)
        data = data.avoid_batch_axis([axis])
        return take_indices(data, data.normalize_axis(axis), indices)
    if isinstance(data, Value) or axis not in (0, -data.ndim) or data.dtype.kind != "f":
        raise ValueError("computed indices must select rows of a constant table of floats")
    table = data.reshape(len(data), -1)
    layer = cynn.Embedding(*table.shape)
    layer.state()["weight"][...] = table
    tensor = call_layer(layer, indices.tensor)
    y = indices.with_layout(tensor, indices.batch_axis, [*indices.layout, indices.rank])
    y = replace(y, element_type=TensorProto.DOUBLE if data.dtype == float else TensorProto.FLOAT)
    return y if data.ndim == 2 else y.reshape_axes(indices.rank, y.rank, data.shape[1:])


@register_converter("Slice", integer_inputs=(0,))
def convert_slice(node: Node, x: Value, *bounds: Array | None) -> Value:
    names = "starts", "ends", "axes", "steps"
    starts, ends, axes, steps = itertools.starmap(
        node.pop_list, itertools.zip_longest(names, bounds)
    )
    axes, slices = axes or list(range(len(starts))), {}
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        is_batch_axis = axis in (x.batch_axis, x.batch_axis - x.rank)
        full_end = (is_batch_axis and x.state.fixed_batch_size) or _OPEN_END
        if (start, step) != (0, 1) or end < full_end:
            is_open = end >= _OPEN_END if step > 0 else end <= -_OPEN_END
            slices[axis] = slice(start, None if is_open else end, step)
    x = x.avoid_batch_axis(slices)
    return slice_axes(x, {x.normalize_axis(axis): entry for axis, entry in slices.items()})


@register_converter("Split", integer_inputs=(0,))
def convert_split(node: Node, x: Value, split: Array | None = None) -> list[Value]:
    axis = node.pop_attribute("axis", 0)
    x = x.avoid_batch_axis([axis])
    axis, count = x.normalize_axis(axis), node.pop_choice("num_outputs", len(node.outputs))
    size, part_size = x.shape[axis], -(-x.shape[axis] // count)
    sizes = node.pop_list("split", split) or [
        *[part_size] * (count - 1),
        size - part_size * (count - 1),
    ]
    if sum(sizes) != size or len(sizes) != count or min(sizes) < 0:
        raise ValueError(f"it cannot split an axis of size {size} into {sizes}")
    x, offsets = x.check_sizes([axis]), itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [
        slice_axes(x, {axis: slice(*bounds)}) if name else x
        for name, bounds in zip(node.outputs, offsets, strict=True)
    ]


def pad_axes(x: Value, pairs: Array, mode: str = "constant", fill: Array | float = 0) -> Value:
    """`pairs` has a row (before, after) for each axis. `fill` broadcasts to the result."""
    if pairs[x.batch_axis].any():
        raise ValueError("it pads the batch axis")
    if not pairs.any():
        return x
    check_sample_size(x.shape[axis] + sum(pairs[axis].tolist()) for axis in x.layout)
    check_sample_size([max(x.shape[i] + sum(pairs[i].tolist()) for i in x.layout)], MAX_TABLE_SIZE)
    y = x.apply(Pad(pairs[x.layout].tolist(), mode))
    if mode != "constant" or not np.any(fill):
        return y
    padded_axes = [axis for axis in x.layout if pairs[axis].any()]
    sizes = [size if axis in padded_axes else 1 for axis, size in enumerate(x.shape)]
    check_sample_size((y.shape[axis] for axis in padded_axes), MAX_TABLE_SIZE)
    is_padding = np.pad(np.zeros(sizes, bool), pairs, constant_values=True)
    return apply_binary("add", y.check_sizes(padded_axes), np.where(is_padding, fill, 0))


@register_converter("Pad")
def convert_pad(
    node: Node,
    x: Value,
    pads: Array | None = None,
    value: Array | None = None,
    axes: Array | None = None,
) -> Value:
    mode, pairs = node.pop_choice("mode", *Pad.MODES), np.zeros((x.rank, 2), np.int64)
    amounts = np.reshape(node.pop_list("pads", pads), (2, x.rank if axes is None else axes.size))
    pairs[slice(None) if axes is None else axes] = amounts.T
    if pairs.min() < 0 and mode != "constant":
        raise ValueError(f"negative pads are not supported with mode={mode!r}")
    x = x.avoid_batch_axis(np.flatnonzero(pairs.any(1)))
    crops = {
        x.normalize_axis(axis): slice(max(-before, 0), after if after < 0 else None)
        for axis, (before, after) in enumerate(pairs.tolist())
        if min(before, after) < 0
    }
    fill = node.pop_attribute("value", 0) if value is None or not value.size else value.item()
    return pad_axes(slice_axes(x, crops), pairs.clip(0), mode, fill)


def concatenate_values(values: list[Value], axis: int) -> Value:
    first, *others = align_layouts([x.avoid_batch_axis([axis]) for x in values])
    stored_axis = first.order[first.normalize_axis(axis)]
    return first.apply(Concatenate(stored_axis), *others) if others else first


def _join_constant(x: Value, constant: Array, axis: int, is_before: bool) -> Value:
    x = x.avoid_batch_axis([axis])
    axis, constant = x.normalize_axis(axis), broadcast_constant(constant, x)
    if x.element_type not in FLOAT_TYPES:
        raise ValueError("joining constants to integer tensors is not supported")
    check_sample_size(x.stored_shape, MAX_TABLE_SIZE)
    pairs = np.zeros((x.rank, 2), np.int64)
    pairs[axis, int(not is_before)] = constant.shape[axis]
    sample = np.zeros([1 if i == x.batch_axis else size for i, size in enumerate(x.shape)])
    fill = np.concatenate([constant, sample] if is_before else [sample, constant], axis)
    return pad_axes(x.check_sizes(set(x.layout) - {axis}), pairs, fill=fill)


@register_converter(
    "Concat", computed_inputs=ALL_INPUTS, integer_inputs=ALL_INPUTS, accepts_repeated_rows=True
)
def convert_concat(node: Node, *inputs: Operand) -> Value:
    axis, values, leading_constants = node.pop_attribute("axis"), [], []
    for operand in inputs:
        if isinstance(operand, Value):
            values.append(operand)
        elif operand.size and values:
            values[-1] = _join_constant(values[-1], operand, axis, False)
        elif operand.size:
            leading_constants.append(operand)
    for constant in reversed(leading_constants):
        values[0] = _join_constant(values[0], constant, axis, True)
    result = concatenate_values(values, axis)
    # INDEX_TYPE is the lowest code, so the result is restricted if any input is.
    return replace(result, element_type=min(x.element_type for x in values))


def _repeat_axes(x: Value, counts: list[int]) -> Value:
    x = x.avoid_batch_axis(axis for axis, count in enumerate(counts) if count != 1)
    if counts[x.batch_axis] != 1:
        raise ValueError("it repeats the batch axis")
    check_sample_size(x.shape[axis] * counts[axis] for axis in x.layout)
    for axis, count in enumerate(counts):
        if count != 1:
            check_sample_size([x.shape[axis] * count], MAX_TABLE_SIZE)
            x = take_indices(x.check_sizes([axis]), axis, np.tile(np.arange(x.shape[axis]), count))
    return x


@register_converter("Tile", integer_inputs=(0,))
def convert_tile(_: Node, x: Value, repeats: Array) -> Value:
    return _repeat_axes(x, repeats.reshape(x.rank).tolist())


def check_target_shape(node: Node, index: int, x: Value, axes: list[int]) -> None:
    """Handle the dependency flags of the input `index`, which has a size for each of `axes`."""
    flags = x.state.constants[node.inputs[index]].get_element_flags().tolist()
    for axis, flag in zip(axes, flags, strict=True):
        if flag & BATCH_SIZE and axis != x.batch_axis:
            raise ValueError(f"the size of axis {axis} is computed from the batch axis")
        x.state.depends_on_input_shapes |= bool(flag & SAMPLE_SIZES)


@register_converter("Expand", integer_inputs=(0,), shape_inputs=(1,))
def convert_expand(node: Node, x: Value, shape: Array) -> Value:
    x = expand_rank(x, max(x.rank, len(shape)))
    check_target_shape(node, 1, x, list(range(x.rank - len(shape), x.rank)))
    sizes = np.broadcast_shapes(x.shape, tuple(shape.tolist()))
    x = x.check_sizes(x.rank - len(shape) + np.flatnonzero(shape > 1))
    return _repeat_axes(x, [new // old for new, old in zip(sizes, x.shape, strict=True)])
