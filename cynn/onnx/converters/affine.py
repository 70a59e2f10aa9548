"""Scaling and shifting by constants, merged into the preceding layer where that has a parameter."""

import numpy as np

import cynn
from cynn.layers.convolution import Convolution
from cynn.layers.copying import copy_with_weights
from cynn.onnx.nodes import Array
from cynn.onnx.values import Value

_MIN_FACTOR, _MAX_FACTOR = 1e-30, 1e30  # so that a reciprocal is a normal float32


def _merge_into_layer(x: Value, function: str, vector: Array) -> cynn.Layer | None:
    """A layer that computes ``function(x, vector)`` from the input of the producer of `x`."""
    layer = x.producer
    if isinstance(layer, cynn.Linear | Convolution) and function == "add":
        return copy_with_weights(
            layer, layer.weight, vector + (layer.bias if layer.has_bias else 0)
        )
    if isinstance(layer, cynn.LayerNorm | cynn.GroupNorm) and not layer.state()["beta"].any():
        gamma = layer.state()["gamma"]
        if function == "add" or (function == "multiply" and (gamma == 1).all()):
            merged = type(layer)(**layer.config())
            merged.state()["gamma"][...] = gamma
            merged.state()["beta" if function == "add" else "gamma"][...] = vector
            return merged
    if isinstance(layer, cynn.Standardize):
        if function == "add" and layer.inverted:
            return cynn.Standardize(layer.mean + vector, layer.std, inverted=True)
        if function != "add" and not layer.inverted and (layer.std == 1).all() and vector.min() > 0:
            return cynn.Standardize(layer.mean, vector if function == "divide" else 1 / vector)
    return None


def apply_affine(x: Value, function: str, constant: Array) -> Value | None:
    """Return ``function(x, constant)`` as a layer that freezing can fold, if there is one.

    `function` is "add", "subtract", "multiply" or "divide", and `constant` has the rank of `x`.
    """
    axes = [axis for axis, size in enumerate(constant.shape) if size > 1]
    if not x.layout or len(axes) > 1 or not (abs(constant) < _MAX_FACTOR).all():
        return None
    if function == "subtract":
        function, constant = "add", -constant
    if function != "add" and not (abs(constant) > _MIN_FACTOR).all():
        return None
    if axes == [1] and x.batch_axis == 0 and x.tensor._call is None:
        x = x.to_channels_last()  # a convolution follows the normalization of an input image
    if axes and (axes != x.layout[-1:] or constant.size != x.stored_shape[-1]):
        return None
    vector = np.broadcast_to(constant.ravel(), x.stored_shape[-1:])
    if (merged := _merge_into_layer(x, function, vector)) is not None:
        return x.get_producer_input().apply(merged)
    if not axes:  # a scalar is fused into the preceding layer
        return None
    if function == "add":
        return x.apply(cynn.Standardize(-vector, 1))
    if vector.min() > 0:
        return x.apply(cynn.Standardize(0, vector, inverted=function == "multiply"))
    return None
