"""Activations, arithmetic with broadcasting, and casts."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

import cynn
from cynn.onnx.converters.affine import apply_affine
from cynn.onnx.converters.registry import ALL_INPUTS, register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import FLOAT_TYPES, Value, align_layouts
from cynn.operators.arithmetic import Arithmetic
from cynn.operators.elementwise import Unary

type Operand = Value | Array

INTEGER_TYPES = (
    TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64,
    TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64,
)  # fmt: skip
# The result of a cast that could truncate or wrap. Only layers that check indices read it.
INDEX_TYPE = -1

_UNARY_LAYERS: dict[str, Callable[[Node], list[cynn.Layer]]] = {
    "Relu": lambda _: [cynn.ReLU()],
    "Sigmoid": lambda _: [cynn.Sigmoid()],
    "Tanh": lambda _: [cynn.Tanh()],
    "Softplus": lambda _: [cynn.Softplus()],
    "HardSwish": lambda _: [cynn.HardSwish()],
    "Mish": lambda _: [cynn.Mish()],
    "LeakyRelu": lambda node: [cynn.LeakyReLU(node.pop_attribute("alpha", 0.01))],
    "Elu": lambda node: [cynn.ELU(node.pop_attribute("alpha", 1))],
    "Gelu": lambda node: [cynn.GELU(node.pop_attribute("approximate", "none"))],
    "Selu": lambda node: [
        cynn.ELU(node.pop_attribute("alpha", 1.67326319217681884765625)),
        Unary("affine", node.pop_attribute("gamma", 1.05070102214813232421875)),
    ],
    "HardSigmoid": lambda node: [
        Unary("affine", node.pop_attribute("alpha", 0.2), node.pop_attribute("beta", 0.5)),
        Unary("clip", 0, 1),
    ],
    "Neg": lambda _: [Unary("affine", -1)],
    "Reciprocal": lambda _: [Unary("power", -1)],
    **dict.fromkeys(
        ["Abs", "Exp", "Log", "Sqrt", "Sin", "Cos"], lambda node: [Unary(node.op_type.lower())]
    ),
}
_BINARY_FUNCTIONS = {
    "Add": "add", "Sum": "add", "Mean": "add", "Sub": "subtract", "Mul": "multiply",
    "Div": "divide", "Pow": "power", "Max": "maximum", "Min": "minimum",
}  # fmt: skip


@register_converter(*_UNARY_LAYERS, accepts_merged_axes=True)
def convert_unary(node: Node, x: Value) -> Value:
    return functools.reduce(Value.apply, _UNARY_LAYERS[node.op_type](node), x)


@register_converter("Swish", accepts_merged_axes=True)
def convert_swish(node: Node, x: Value) -> Value:
    node.pop_choice("alpha", 1)
    return x.apply(cynn.Swish())


@register_converter("Softsign", accepts_merged_axes=True)
def convert_softsign(_: Node, x: Value) -> Value:
    return x.apply(Arithmetic("divide"), x.apply(Unary("abs")).apply(Unary("affine", 1, 1)))


@register_converter("Celu", accepts_merged_axes=True)
def convert_celu(node: Node, x: Value) -> Value:
    if (alpha := node.pop_attribute("alpha", 1)) <= 0:
        raise ValueError(f"the attribute alpha={alpha} is not supported")
    return x.apply(Unary("affine", 1 / alpha)).apply(cynn.ELU()).apply(Unary("affine", alpha))


def _clip(x: Value, minimum: float, maximum: float) -> Value:
    if (minimum, maximum) == (0, math.inf):
        return x.apply(cynn.ReLU())
    return x.apply(Unary("clip", min(minimum, maximum), maximum))


@register_converter("Clip", accepts_merged_axes=True)
def convert_clip(
    node: Node, x: Value, minimum: Array | None = None, maximum: Array | None = None
) -> Value:
    lower = node.pop_attribute("min", -math.inf) if minimum is None else minimum.item()
    upper = node.pop_attribute("max", math.inf) if maximum is None else maximum.item()
    return _clip(x, lower, upper)


def expand_rank(x: Value, rank: int) -> Value:
    """Add the leading axes that broadcasting implies."""
    return x.insert_axes(range(rank - x.rank))


def broadcast_constant(constant: Array, x: Value) -> Array:
    """Return `constant` in float64 with the rank of `x`, and size 1 on its batch axis."""
    if x.merges_leading_axes and math.prod(constant.shape[: 2 - x.rank or None]) > 1:
        raise ValueError(f"a constant of shape {constant.shape} differs between rows")
    array = constant.reshape((1,) * (x.rank - constant.ndim) + constant.shape).astype(np.float64)
    first_row = array.take([0], x.batch_axis)
    has_equal_rows = array.shape[x.batch_axis] == 1 or (
        array.shape[x.batch_axis] == x.state.batch_size and (array == first_row).all()
    )
    if array.ndim > x.rank or not has_equal_rows:
        raise ValueError(f"a constant of shape {constant.shape} differs along the batch axis")
    return first_row


def apply_binary(function: str, a: Operand, b: Operand) -> Value:
    """Return ``function(a, b)`` with broadcasting. At least one operand is computed."""
    rank = max(len(a.shape), len(b.shape))
    if isinstance(a, Value) and isinstance(b, Value):
        a, b = align_layouts([expand_rank(a, rank), expand_rank(b, rank)])
        return a.apply(Arithmetic(function), b)
    x, constant = (a, b) if isinstance(a, Value) else (b, a)
    assert isinstance(x, Value) and not isinstance(constant, Value)
    is_constant_first = x is b and function in ("subtract", "divide", "power")
    if x.merges_leading_axes and constant.ndim >= x.rank:
        raise ValueError(f"a constant of shape {constant.shape} adds axes before the batch axis")
    x = expand_rank(x, rank)
    constant = broadcast_constant(constant, x)
    if function in ("maximum", "minimum") and constant.size == 1:
        bound = constant.item()
        return _clip(x, bound, math.inf) if function == "maximum" else _clip(x, -math.inf, bound)
    is_affine = function in ("add", "subtract", "multiply", "divide") and not is_constant_first
    if is_affine and (result := apply_affine(x, function, constant)):
        return result
    stored = np.ascontiguousarray(constant.transpose(x.batch_axis, *x.layout))
    stored = stored.reshape(()) if stored.size == 1 else stored
    return x.apply(Arithmetic(function, stored, is_constant_first))


@register_converter(
    *_BINARY_FUNCTIONS,
    computed_inputs=ALL_INPUTS,
    accepts_repeated_rows=True,
    accepts_merged_axes=True,
)
def convert_arithmetic(node: Node, *inputs: Operand) -> Value:
    function, operands = _BINARY_FUNCTIONS[node.op_type], list(inputs)
    if node.op_type in ("Sum", "Mean", "Max", "Min"):  # commutative, of any number of inputs
        operands.sort(key=lambda operand: not isinstance(operand, Value))
    elif len(operands) != 2:
        raise ValueError(f"it must have 2 inputs, got {len(operands)}")
    if node.pop_choice("broadcast", 0, 1) and "axis" in node.attributes:  # before opset 7
        x, constant = operands
        if not isinstance(x, Value) or isinstance(constant, Value) or x.merges_leading_axes:
            raise ValueError("with the attribute axis, its input 1 must be a constant")
        trailing_count = x.rank - node.pop_attribute("axis") % x.rank - constant.ndim
        operands[1] = constant.reshape(constant.shape + (1,) * min(trailing_count, x.rank))
    result = functools.reduce(functools.partial(apply_binary, function), operands)
    assert isinstance(result, Value)
    return result.apply(Unary("affine", 1 / len(operands))) if node.op_type == "Mean" else result


@register_converter("PRelu")
def convert_prelu(node: Node, x: Value, slope: Array) -> Value:
    if node.opset < 7 and slope.ndim == 1:  # one slope for each channel
        slope = slope.reshape(-1, *[1] * (x.rank - 2))
    slope = broadcast_constant(slope, x)
    axes = [axis for axis, size in enumerate(slope.shape) if size > 1]
    if len(axes) > 1:
        negative_part = apply_binary("multiply", _clip(x, -math.inf, 0), slope)
        return apply_binary("add", x.apply(cynn.ReLU()), negative_part)
    layer = cynn.PReLU(slope.size)
    layer.state()["weight"][...] = slope.ravel()
    return (x.store_last(axes[0]) if axes else x).apply(layer)


@register_converter("Identity", integer_inputs=(0,), accepts_merged_axes=True)
def convert_identity(_: Node, x: Value) -> Value:
    return x


@register_converter("Dropout", accepts_merged_axes=True)
def convert_dropout(
    node: Node, x: Value, ratio: Array | None = None, training_mode: Array | None = None
) -> Value:
    if training_mode is not None and training_mode.item():
        raise ValueError("training_mode=True is not supported")
    node.pop_attribute("seed")
    node.pop_choice("is_test", 1)
    probability = node.pop_attribute("ratio", 0.5) if ratio is None else ratio.item()
    return x.apply(cynn.Dropout(probability, rng=int(x.state.rng.integers(2**63))))


def check_numeric(x: Value) -> None:
    if x.element_type == INDEX_TYPE:
        raise ValueError("a tensor that was cast to an integer type is supported only as indices")


@register_converter(
    "Cast", "CastLike", computed_inputs=(0, 1), integer_inputs=(0, 1), accepts_merged_axes=True
)
def convert_cast(node: Node, x: Value, like: Operand | None = None) -> Value:
    for name in "saturate", "round_mode":  # they concern 8-bit floats only
        node.pop_attribute(name)
    if like is None:
        target = node.pop_attribute("to")
    elif isinstance(like, Value):
        target = like.element_type
    else:
        target = helper.np_dtype_to_tensor_dtype(like.dtype)
    if target in FLOAT_TYPES:
        check_numeric(x)
        return replace(x, element_type=target)
    if x.element_type in INTEGER_TYPES and target in INTEGER_TYPES:
        source_dtype, target_dtype = map(helper.tensor_dtype_to_np_dtype, (x.element_type, target))
        if np.can_cast(source_dtype, target_dtype):
            return replace(x, element_type=target)
    if target not in (TensorProto.INT32, TensorProto.INT64):
        raise ValueError(f"a cast to {TensorProto.DataType.Name(target)} is not supported")
    return replace(x, element_type=INDEX_TYPE)
