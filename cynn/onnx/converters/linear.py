"""Matrix products."""

import numpy as np

import cynn
from cynn.layers.copying import copy_with_weights
from cynn.onnx.converters.elementwise import Operand, apply_binary
from cynn.onnx.converters.reductions import reduce_axes
from cynn.onnx.converters.registry import register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import Value


def _apply_linear(x: Value, weight: Array) -> Value:
    """`weight` is (in_features, out_features)."""
    if weight.ndim != 2:
        raise ValueError(f"the weight must be a matrix, got shape {weight.shape}")
    layer = copy_with_weights(cynn.Linear(*weight.shape, bias=False), weight.T, None)
    return x.avoid_batch_axis([-1]).store_last(-1).apply(layer)


def _multiply_computed(a: Value, b: Value) -> Value:
    """There is no layer for this product, so it is a sum over broadcast terms."""
    if min(a.rank, b.rank) < 3 or a.merges_leading_axes:
        raise ValueError("a product of two computed tensors needs a batch axis before the matrices")
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"it cannot multiply the shapes {a.shape} and {b.shape}")
    terms = apply_binary("multiply", a.insert_axes([a.rank]), b.insert_axes([b.rank - 2]))
    return reduce_axes(terms, "sum", [terms.normalize_axis(-2)], False)


def _swap_matrix_axes(x: Value) -> Value:
    return x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])


@register_converter("MatMul", computed_inputs=(0, 1), accepts_merged_axes=True)
def convert_matmul(_: Node, x: Operand, weight: Operand) -> Value:
    if isinstance(weight, Value):
        if isinstance(x, Value):
            return _multiply_computed(x, weight)
        if weight.merges_leading_axes or weight.rank < 2:
            raise ValueError("it would mix rows")
        return _swap_matrix_axes(_apply_linear(_swap_matrix_axes(weight), x.T))
    assert isinstance(x, Value)
    if weight.ndim == 1:
        y = _apply_linear(x, weight[:, np.newaxis])
        return y.squeeze_axes([y.rank - 1])
    return _apply_linear(x, weight)


@register_converter("Gemm", computed_inputs=(0, 2), accepts_merged_axes=True)
def convert_gemm(node: Node, x: Operand, weight: Array, bias: Operand | None = None) -> Value:
    if not isinstance(x, Value):
        raise ValueError("its input 0 must not be a constant")
    node.pop_choice("broadcast", 0, 1)
    if node.pop_choice("transA", 0, *[1] * (not x.merges_leading_axes)):
        x = x.transpose([1, 0])
    if x.rank > 2 + x.merges_leading_axes:  # early exporters relied on an implicit Flatten
        x = x.move_batch_axis(0).reshape_axes(1 + x.merges_leading_axes, x.rank, [-1])
    weight = weight.T if node.pop_choice("transB", 0, 1) else weight
    y, beta = (
        _apply_linear(x, node.pop_attribute("alpha", 1) * weight),
        node.pop_attribute("beta", 1),
    )
    if bias is None:
        return y
    if beta != 1:
        is_computed = isinstance(bias, Value)
        bias = apply_binary("multiply", bias, np.array(beta)) if is_computed else beta * bias
    return apply_binary("add", y, bias)
