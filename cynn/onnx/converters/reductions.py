"""Reductions over sample axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import cynn
from cynn.onnx.converters.registry import register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import Value, call_layer
from cynn.operators.arithmetic import Arithmetic
from cynn.operators.axes import Max
from cynn.operators.elementwise import Unary
from cynn.operators.indexing import Sum

_MAX_FLOAT32 = float(np.finfo(np.float32).max)

# The arguments of the `Unary` before and after the reduction, and the reduction.
_REDUCTIONS: dict[str, tuple[tuple[Any, ...], str, tuple[Any, ...]]] = {
    "ReduceSum": ((), "sum", ()),
    "ReduceMean": ((), "mean", ()),
    "ReduceMax": ((), "max", ()),
    "ReduceMin": (("affine", -1), "max", ("affine", -1)),
    "ReduceL1": (("abs",), "sum", ()),
    "ReduceL2": (("power", 2), "sum", ("sqrt",)),
    "ReduceSumSquare": (("power", 2), "sum", ()),
    "ReduceLogSumExp": ((), "logsumexp", ()),
    "ReduceLogSum": ((), "sum", ("log",)),
}


def reduce_axes(x: Value, reduction: str, axes: Sequence[int], keepdims: bool) -> Value:
    stored_axes = sorted(x.order[axis] for axis in axes)
    if reduction == "mean" and stored_axes == list(range(1, x.rank - 1)):
        means = x.drop_axes(axes, call_layer(cynn.GlobalAvgPool(), x.tensor))
        return means.insert_axes(axes) if keepdims else means
    if reduction == "logsumexp":
        # The shift is finite, so that infinite inputs give no NaN.
        shift = x.apply(Max(stored_axes)).apply(Unary("clip", -_MAX_FLOAT32, _MAX_FLOAT32))
        terms = x.apply(Arithmetic("subtract"), shift).apply(Unary("exp"))
        y = terms.apply(Sum(stored_axes, True)).apply(Unary("log")).apply(Arithmetic("add"), shift)
        return y if keepdims else y.squeeze_axes(axes)
    if reduction == "max":
        maxima = x.apply(Max(stored_axes))
        return maxima if keepdims else maxima.squeeze_axes(axes)
    layer = Sum(stored_axes, keepdims, reduction == "mean")
    return x.apply(layer) if keepdims else x.drop_axes(axes, call_layer(layer, x.tensor))


@register_converter(*_REDUCTIONS)
def convert_reduction(node: Node, x: Value, axes_input: Array | None = None) -> Value:
    before, reduction, after = _REDUCTIONS[node.op_type]
    axes, keepdims = node.pop_list("axes", axes_input), node.pop_choice("keepdims", 1, 0)
    if not node.pop_choice("noop_with_empty_axes", 0, 1) and not axes:
        raise ValueError("without axes it reduces the batch axis")
    x = x.avoid_batch_axis(axes)
    x = x.apply(Unary(*before)) if before else x
    if axes:
        x = reduce_axes(x, reduction, sorted({x.normalize_axis(axis) for axis in axes}), keepdims)
    return x.apply(Unary(*after)) if after else x


@register_converter("GlobalAveragePool", "GlobalMaxPool")
def convert_global_pool(node: Node, x: Value) -> Value:
    if x.rank < 3:
        raise ValueError(f"its input must have a spatial axis, got shape {x.shape}")
    reduction = "max" if node.op_type == "GlobalMaxPool" else "mean"
    return reduce_axes(x.move_batch_axis(0), reduction, range(2, x.rank), True)
