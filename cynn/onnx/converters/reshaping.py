"""Operators that change a shape or permute axes."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import cynn
from cynn.engine.requirements import Shape
from cynn.onnx.constants import BATCH_SIZE, SAMPLE_SIZES
from cynn.onnx.converters.registry import register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import Value, call_layer
from cynn.operators.indexing import Transpose

_INFERRED = 4  # a dependency flag for the size -1


def get_onnx_shape(x: Value) -> Shape:
    return (x.shape[0] * x.shape[1], *x.shape[2:]) if x.merges_leading_axes else x.shape


@register_converter("Transpose", integer_inputs=(0,))
def convert_transpose(node: Node, x: Value) -> Value:
    permutation = node.pop_attribute("perm", range(x.rank)[::-1])
    if sorted(permutation) != list(range(x.rank)):
        raise ValueError(f"perm={permutation} is not a permutation of {x.rank} axes")
    return x.transpose(permutation)


@register_converter("Squeeze", integer_inputs=(0,))
def convert_squeeze(node: Node, x: Value, axes_input: Array | None = None) -> Value:
    axes = node.pop_list("axes", axes_input)
    if not axes:
        raise ValueError("without axes it could remove the batch axis")
    x = x.avoid_batch_axis(axes)
    return x.squeeze_axes(sorted({x.normalize_axis(axis) for axis in axes}))


@register_converter("Unsqueeze", integer_inputs=(0,))
def convert_unsqueeze(node: Node, x: Value, axes_input: Array | None = None) -> Value:
    axes = node.pop_list("axes", axes_input)
    result_axes = range(x.rank + len(axes))
    if len({result_axes[axis] for axis in axes}) < len(axes):
        raise ValueError(f"axes={axes} repeats an axis")
    return x.insert_axes([result_axes[axis] for axis in axes])


@register_converter("Flatten", integer_inputs=(0,))
def convert_flatten(node: Node, x: Value) -> Value:
    axis = node.pop_attribute("axis", 1)
    axis += x.rank * (axis < 0)
    if not 0 < axis <= x.rank:
        raise ValueError(f"axis={axis} does not keep the batch axis")
    x = x.move_batch_axis(0)
    y = x if axis == x.rank - 1 else x.reshape_axes(axis, x.rank, [-1])
    return y if axis == 1 else replace(y.reshape_axes(1, axis, [-1]), merges_leading_axes=True)


def _reshape_in_layout(x: Value, shape: list[int], batch_axis: int) -> Value:
    """Reshape with at most one transposition, and none if no axes are merged out of order.

    Both shapes are refined to common factors. Each new axis is stored where its first factor is.
    """
    x.state.depends_on_input_shapes = True
    old_axes, new_axes = sorted(x.layout), [i for i in range(len(shape)) if i != batch_axis]
    old_ends = list(itertools.accumulate((x.shape[axis] for axis in old_axes), operator.mul))
    new_ends = list(itertools.accumulate((shape[axis] for axis in new_axes), operator.mul))
    bounds = list(itertools.pairwise(sorted({1, *old_ends, *new_ends})))
    tensor, layout = x.tensor, new_axes
    if any(end % start for start, end in bounds):
        tensor = x.to_onnx_layout().tensor
    else:
        sizes = [end // start for start, end in bounds]
        sources = [old_axes[sum(other < end for other in old_ends)] for _, end in bounds]
        targets = [new_axes[sum(other < end for other in new_ends)] for _, end in bounds]
        stored = sorted(range(len(sizes)), key=lambda factor: x.order[sources[factor]])
        layout = sorted(
            new_axes, key=lambda axis: stored.index(targets.index(axis)) if axis in targets else -1
        )
        required = sorted(range(len(sizes)), key=lambda factor: layout.index(targets[factor]))
        if required != stored:
            tensor = call_layer(cynn.Reshape([sizes[factor] for factor in stored]), tensor)
            tensor = call_layer(
                Transpose([stored.index(factor) + 1 for factor in required]), tensor
            )
    tensor = call_layer(cynn.Reshape([shape[axis] for axis in layout]), tensor)
    return x.with_layout(tensor, batch_axis, layout)


def _reshape(x: Value, shape: list[int], flags: list[int], axis: int, copied_count: int) -> Value:
    """Reshape so that the batch is at `axis`. The first `copied_count` sizes are those of `x`.

    A single variable size follows from the element count, and then the network stays valid at other
    input sizes.
    """
    variable_axes = [i for i in range(copied_count, len(shape)) if flags[i] and i != axis]
    is_shape_independent = len(variable_axes) <= (not flags[axis] & (_INFERRED | SAMPLE_SIZES))
    needs_no_copy = x.layout == sorted(x.layout) or len(shape) == 2
    follows_open_axes = x.state.has_open_axes and (variable_axes or copied_count > 1)
    if not is_shape_independent or not (needs_no_copy or follows_open_axes):
        return _reshape_in_layout(x, shape, axis)
    sizes = [-1 if index in variable_axes else size for index, size in enumerate(shape)]
    # The axes after the batch axis, then those before it.
    start = max(copied_count, axis + 1)
    old_start = x.batch_axis + start - axis
    if old_start < x.rank or sizes[start:]:
        x = x.reshape_axes(old_start, x.rank, sizes[start:])
    if copied_count < max(axis, x.batch_axis):
        x = x.reshape_axes(copied_count, x.batch_axis, sizes[copied_count:axis])
    return x


def _find_unit_axes(shape: Sequence[int]) -> dict[int, int]:
    """Return the axes of size 1, by the product of the sizes before them."""
    return {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size == 1}


@register_converter("Reshape", integer_inputs=(0,), shape_inputs=(1,), accepts_merged_axes=True)
def convert_reshape(node: Node, x: Value, target: Array) -> Value:
    shape, old_shape, state = target.tolist(), get_onnx_shape(x), x.state
    flags = state.constants[node.inputs[1]].get_element_flags().tolist()
    allows_zero, copied_count = node.pop_choice("allowzero", 0, 1), 0
    for axis, size in enumerate(shape):
        if size == 0 and not allows_zero:
            is_batch = axis == (0 if x.merges_leading_axes else x.batch_axis)
            shape[axis] = old_shape[axis]
            flags[axis] = BATCH_SIZE * is_batch | SAMPLE_SIZES * (
                x.merges_leading_axes or not is_batch
            )
            copied_count += axis == copied_count and not x.merges_leading_axes
            # Any later copy would be inferred, and so accept shapes that ONNX refuses.
            if axis >= copied_count and state.has_open_axes and not x.merges_leading_axes:
                state.depends_on_input_shapes |= not is_batch
    if shape.count(-1) == 1 and 0 not in shape:
        axis = shape.index(-1)
        shape[axis], flags[axis] = math.prod(old_shape) // -math.prod(shape), _INFERRED
    if math.prod(shape) != math.prod(old_shape) or min(shape, default=1) < 1:
        raise ValueError(f"it cannot reshape {old_shape} to {target.tolist()}")
    x, outer_size = replace(x, merges_leading_axes=False), math.prod(x.shape[: x.batch_axis])
    # The batch may go to an axis with as many elements before it, whose size follows the batch's.
    candidates = [
        axis
        for axis, flag in enumerate(flags)
        if (state.fixed_batch_size or flag & (BATCH_SIZE | _INFERRED))
        and (
            state.fixed_batch_size
            or not any(f & BATCH_SIZE for f in flags[:axis] + flags[axis + 1 :])
        )
    ]
    for axis in sorted(candidates, key=lambda axis: abs(axis - x.batch_axis)):
        if shape[axis] == state.batch_size and math.prod(shape[:axis]) == outer_size:
            copied_count = (
                copied_count if axis == x.batch_axis else min(copied_count, axis, x.batch_axis)
            )
            return _reshape(x, shape, flags, axis, copied_count)
    row_count, remainder = divmod(shape[0] if shape else 0, state.batch_size)
    if 0 not in candidates or remainder or outer_size not in (1, row_count):
        # With a fixed batch of 1, any axis of size 1 that the reshape keeps can be the batch axis.
        old_axes, new_axes = _find_unit_axes(x.shape), _find_unit_axes(shape)
        if state.fixed_batch_size == 1 and (common := old_axes.keys() & new_axes.keys()):
            x = x.move_batch_axis(old_axes[min(common)])
            return _reshape_in_layout(x, shape, new_axes[min(common)])
        raise ValueError(f"reshaping to {target.tolist()} does not keep the batch axis")
    # (batch * steps, ...) or (steps * batch, ...), as around a Gemm.
    axis, leading_sizes, leading_flags = int(outer_size > 1), [row_count] * 2, [SAMPLE_SIZES] * 2
    leading_sizes[axis], leading_flags[axis] = state.batch_size, BATCH_SIZE
    state.depends_on_input_shapes |= not flags[0]
    y = _reshape(x, leading_sizes + shape[1:], leading_flags + flags[1:], axis, 0)
    return replace(y, merges_leading_axes=True)


@register_converter("DepthToSpace")
def convert_depth_to_space(node: Node, x: Value) -> Value:
    size, x = node.pop_attribute("blocksize"), x.to_channels_last()
    if x.rank != 4:
        raise ValueError(f"its input must have 4 axes, got {x.rank}")
    if node.pop_choice("mode", "DCR", "CRD") == "CRD":
        return x.apply(cynn.PixelShuffle(size))
    blocks = x.reshape_axes(1, 2, [size, size, -1]).transpose([0, 3, 4, 1, 5, 2])
    return blocks.to_channels_last().reshape_axes(4, 6, [-1]).reshape_axes(2, 4, [-1])


@register_converter("SpaceToDepth")
def convert_space_to_depth(node: Node, x: Value) -> Value:
    size, x = node.pop_attribute("blocksize"), x.to_channels_last()
    if x.rank != 4:
        raise ValueError(f"its input must have 4 axes, got {x.rank}")
    blocks = x.reshape_axes(3, 4, [-1, size]).reshape_axes(2, 3, [-1, size])
    channel_axes = [3, 5, 1] if node.pop_choice("mode", "DCR", "CRD") == "DCR" else [1, 3, 5]
    blocks = blocks.transpose([0, *channel_axes, 2, 4])
    return blocks.to_layout([4, 5, 1, 2, 3]).reshape_axes(1, 4, [-1])
