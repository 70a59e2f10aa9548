"""Normalization layers and softmax."""

import math

import numpy as np

import cynn
from cynn.onnx.converters.registry import register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import Value


@register_converter("BatchNormalization")
def convert_batch_norm(
    node: Node, x: Value, gamma: Array, beta: Array, mean: Array, variance: Array
) -> Value:
    node.pop_choice("training_mode", 0)
    node.pop_choice("spatial", 1)
    node.pop_choice("is_test", 1)
    if len(node.outputs) > 1:  # before opset 14, this selects training mode
        raise ValueError("training mode is not supported")
    momentum, eps = node.pop_attribute("momentum", 0.9), node.pop_attribute("epsilon", 1e-5)
    layer = cynn.BatchNorm(len(gamma), momentum=momentum, eps=eps)
    layer.gamma, layer.beta, layer.running_mean, layer.running_var = gamma, beta, mean, variance
    return x.to_channels_last().apply(layer)


@register_converter("GroupNormalization", "InstanceNormalization")
def convert_group_norm(
    node: Node,
    x: Value,
    gamma: Array | None = None,
    beta: Array | None = None,
    shape: Array | None = None,  # of the Reshape that ends a fused pattern
) -> Value:
    node.pop_choice("stash_type", 1, 11)
    x = x.to_channels_last()
    channels = x.shape[1]
    if shape is not None:
        if shape.tolist() not in ([size, *x.shape[1:]] for size in (-1, 0, x.state.batch_size)):
            raise ValueError(f"it reshapes {x.shape} to {shape.tolist()}")
        x = x.check_sizes(x.layout)
    groups = node.pop_attribute("num_groups", channels)
    layer = cynn.GroupNorm(groups, channels, eps=node.pop_attribute("epsilon", 1e-5))
    for name, array in ("gamma", gamma), ("beta", beta):
        if array is not None:  # before opset 21, it has one element for each group
            setattr(
                layer, name, np.repeat(array, channels // groups if array.size == groups else 1)
            )
    return x.apply(layer)


def _apply_over_trailing_axes(x: Value, axis: int, layer: cynn.Layer) -> Value:
    """Apply `layer` to the axes from `axis` on, flattened into one."""
    if axis == x.rank - 1:
        return x.store_last(axis).apply(layer)
    if x.batch_axis > axis:
        raise ValueError(f"the axes from {axis} on include the batch axis")
    flat = x.check_sizes(range(axis + 1, x.rank)).reshape_axes(axis, x.rank, [-1])
    return (
        flat.store_last(axis).apply(layer).reshape_axes(axis, axis + 1, [-1, *x.shape[axis + 1 :]])
    )


@register_converter("LayerNormalization")
def convert_layer_norm(
    node: Node, x: Value, gamma: Array | None = None, beta: Array | None = None
) -> Value:
    axis = node.pop_attribute("axis", -1)
    x = x.avoid_batch_axis(range(x.rank)[axis:])
    axis = x.normalize_axis(axis)
    node.pop_choice("stash_type", 1, 11)
    layer = cynn.LayerNorm(math.prod(x.shape[axis:]), eps=node.pop_attribute("epsilon", 1e-5))
    for name, array in ("gamma", gamma), ("beta", beta):
        if array is not None:
            setattr(layer, name, np.broadcast_to(array, (1,) * axis + x.shape[axis:]).ravel())
    return _apply_over_trailing_axes(x, axis, layer)


@register_converter("Softmax", "LogSoftmax")
def convert_softmax(node: Node, x: Value) -> Value:
    axis = node.pop_attribute("axis", -1 if node.opset >= 13 else 1)
    layer = cynn.Softmax() if node.op_type == "Softmax" else cynn.LogSoftmax()
    if node.opset < 13:
        x = x.avoid_batch_axis(range(x.rank)[axis:])
        return _apply_over_trailing_axes(x, x.normalize_axis(axis), layer)
    return x.avoid_batch_axis([axis]).store_last(axis).apply(layer)
