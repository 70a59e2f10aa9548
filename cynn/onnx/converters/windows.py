"""Convolutions and pools."""

from typing import Any

import numpy as np

import cynn
from cynn.layers.copying import copy_with_weights
from cynn.layers.window import SlidingWindow
from cynn.onnx.converters.indexing import pad_axes, slice_axes
from cynn.onnx.converters.registry import register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import Value
from cynn.operators.axes import Pad


def _pop_geometry(node: Node, x: Value, kernel: list[int]) -> tuple[list[int], str, Array]:
    """Return the strides, auto_pad, and a row (before, after) of pads for each spatial axis."""
    count = x.rank - 2
    if count not in (1, 2) or len(kernel) != count:
        raise ValueError(f"a kernel of {len(kernel)} axes on {count} spatial axes is not supported")
    mode = node.pop_choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    pairs = np.reshape(node.pop_attribute("pads", [0] * 2 * count), (2, count)).T
    if pairs.min() < 0 or (mode not in ("NOTSET", "") and pairs.any()):
        raise ValueError(f"pads={pairs.T.ravel().tolist()} is not valid with auto_pad={mode}")
    return node.pop_attribute("strides", [1] * count), mode, pairs


def _get_same_padding(
    x: Value, mode: str, kernel: list[int], strides: list[int], dilations: list[int]
) -> Any:
    """SAME_UPPER is cynn's "same". SAME_LOWER mirrors it, which depends on the sizes if strided."""
    if mode == "SAME_UPPER":
        return "same"
    x.state.depends_on_input_shapes |= max(strides) > 1
    window = SlidingWindow(len(kernel), tuple(kernel), tuple(strides), "same", tuple(dilations))
    axes = window.get_axes((*x.shape[2:], x.shape[1]))[2 - len(kernel) :]
    return [(axis.pad_after, axis.pad_before) for axis in axes]


def _absorb_zero_padding(x: Value) -> tuple[Value, Array]:
    """Return `x` without a preceding Pad of its spatial axes, and that Pad's pairs."""
    pairs = np.zeros((x.rank, 2), np.int64)
    if isinstance(x.producer, Pad) and x.producer.mode == "constant":
        pairs[x.layout] = x.producer.pairs
        if not pairs[:2].any():
            return x.get_producer_input(), pairs[2:]
    return x, np.zeros_like(pairs[2:])


@register_converter("Conv")
def convert_conv(node: Node, x: Value, weight: Array, bias: Array | None = None) -> Value:
    kernel = node.pop_choice("kernel_shape", list(weight.shape[2:]))
    strides, mode, pairs = _pop_geometry(node, x, kernel)
    groups, dilations = (
        node.pop_attribute("group", 1),
        node.pop_attribute("dilations", [1] * len(kernel)),
    )
    if mode.startswith("SAME"):
        padding = _get_same_padding(x, mode, kernel, strides, dilations)
    else:
        x, absorbed = _absorb_zero_padding(x)
        padding = (pairs + absorbed).tolist()
    layer = (cynn.Conv1d if len(kernel) == 1 else cynn.Conv2d)(
        weight.shape[1] * groups, len(weight), kernel,
        stride=tuple(strides), padding=padding, dilation=dilations, groups=groups,
    )  # fmt: skip
    return x.to_channels_last().apply(copy_with_weights(layer, weight, bias))


@register_converter("ConvTranspose")
def convert_conv_transpose(node: Node, x: Value, weight: Array, bias: Array | None = None) -> Value:
    kernel = node.pop_choice("kernel_shape", list(weight.shape[2:]))
    strides, mode, pairs = _pop_geometry(node, x, kernel)
    groups, dilations = (
        node.pop_attribute("group", 1),
        node.pop_attribute("dilations", [1] * len(kernel)),
    )
    extra = np.array(node.pop_attribute("output_padding", [0] * len(kernel)))
    output_shape = node.pop_attribute("output_shape")
    if output_shape or mode.startswith("SAME"):
        totals = (np.array(kernel) - 1) * dilations + 1 + extra - strides
        if output_shape:
            x = x.check_sizes(range(2, x.rank))
            totals += np.multiply(x.shape[2:], strides) - output_shape[-len(kernel) :]
        if totals.min() < 0:
            raise ValueError("an output larger than the kernel covers is not supported")
        before = totals // 2 if mode == "SAME_UPPER" else totals - totals // 2
        pairs = np.stack([before, totals - before], 1)
    # The layer crops both ends equally and then extends the end, by less than the stride.
    padding = np.minimum(pairs[:, 0], pairs[:, 1] - extra + np.array(strides) - 1).clip(0)
    output_padding = (padding + extra - pairs[:, 1]).clip(0)
    layer = (cynn.ConvTranspose1d if len(kernel) == 1 else cynn.ConvTranspose2d)(
        len(weight), weight.shape[1] * groups, kernel, stride=tuple(strides),
        padding=padding.tolist(), output_padding=output_padding.tolist(),
        dilation=dilations, groups=groups,
    )  # fmt: skip
    y = x.to_channels_last().apply(copy_with_weights(layer, weight, bias))
    crops = np.stack([pairs[:, 0] - padding, pairs[:, 1] - extra - padding + output_padding], 1)
    return slice_axes(
        y, {axis: slice(a, -b or None) for axis, (a, b) in enumerate(crops.tolist(), 2) if a or b}
    )


@register_converter("MaxPool", "AveragePool")
def convert_pool(node: Node, x: Value) -> Value:
    kernel = node.pop_attribute("kernel_shape", [])
    dilations = node.pop_choice("dilations", [1] * len(kernel))
    strides, mode, pairs = _pop_geometry(node, x, kernel)
    rounds_up, is_max = node.pop_choice("ceil_mode", 0, 1), node.op_type == "MaxPool"
    if is_max:
        node.pop_attribute("storage_order")  # of the indices, which are not supported
    counts_padding = not is_max and bool(node.pop_choice("count_include_pad", 0, 1))
    if mode.startswith("SAME"):
        padding = _get_same_padding(x, mode, kernel, strides, dilations)
    else:
        if rounds_up:
            # The last window may overhang by up to stride - 1, but must start before the padding.
            max_padding = np.array(kernel) - 1 - pairs[:, 1]
            ceil_mode_padding = np.minimum(np.array(strides) - 1, max_padding).clip(0)
            if counts_padding and ceil_mode_padding.any():  # the divisor counts only `pads`
                x = pad_axes(x.to_channels_last(), np.pad(pairs, [(2, 0), (0, 0)]))
                pairs, counts_padding = np.zeros_like(pairs), False
            pairs[:, 1] += ceil_mode_padding
        elif not is_max and not pairs.any():
            source, absorbed = _absorb_zero_padding(x)
            if absorbed.any() and (absorbed.max(1) < kernel).all():
                x, pairs, counts_padding = source, absorbed, True
        padding = pairs.tolist()
    options = {} if is_max else {"count_include_pad": counts_padding}
    layer_class = getattr(cynn, f"{'Max' if is_max else 'Avg'}Pool{len(kernel)}d")
    return x.to_channels_last().apply(
        layer_class(kernel, stride=strides, padding=padding, **options)
    )
