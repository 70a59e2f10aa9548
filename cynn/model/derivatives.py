"""The derivative rules behind `cynn.gradient`. Each adds nodes that have rules themselves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cynn.engine.primitives import Add, View
from cynn.graph.ir import Node, Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.activations import Activation, ActivationDerivatives, ReLU
from cynn.layers.layer_norm import LayerNorm
from cynn.layers.linear import Linear
from cynn.layers.prelu import PReLU
from cynn.layers.rescaling import Standardize
from cynn.layers.shapes import Rotation
from cynn.layers.softmax import LogSoftmax, Softmax
from cynn.operators.arithmetic import apply_binary
from cynn.operators.concatenate import Concatenate
from cynn.operators.elementwise import Binary, ParameterProduct, Unary
from cynn.operators.gather import Gather
from cynn.operators.indexing import Index, Sum
from cynn.operators.interpolation import Interpolate

MAX_ACTIVATION_ORDER = 2  # backward then takes the third derivative, the highest that kernels have


class _Expression:
    """A tensor whose operators add nodes, so that the rules read as formulas."""

    def __init__(self, tracer: Tracer, tensor: Tensor) -> None:
        self.tracer, self.tensor = tracer, tensor

    def apply(self, operation: Any, shape: tuple[int, ...] | None = None) -> _Expression:
        return _Expression(self.tracer, self.tracer.apply(operation, self.tensor, shape=shape))

    def trace(self, layer: Any) -> _Expression:
        return _Expression(self.tracer, layer._trace(self.tracer, self.tensor))

    def sum_last_axis(self, mean: bool = False) -> _Expression:
        return self.trace(Sum((len(self.tensor.shape),), True, mean))

    def __add__(self, other: _Operand) -> _Expression:
        return _apply_binary("add", self, other)

    def __sub__(self, other: _Operand) -> _Expression:
        return _apply_binary("subtract", self, other)

    def __mul__(self, other: _Operand) -> _Expression:
        return _apply_binary("multiply", self, other)

    def __truediv__(self, other: _Operand) -> _Expression:
        return _apply_binary("divide", self, other)


type _Operand = _Expression | np.ndarray[Any, Any] | float


def _apply_binary(function: str, a: _Operand, b: _Operand) -> _Expression:
    tracer = next(x.tracer for x in (a, b) if isinstance(x, _Expression))
    first, second = (x.tensor if isinstance(x, _Expression) else np.asarray(x) for x in (a, b))
    return _Expression(tracer, apply_binary(tracer, function, first, second))


class _RuleContext:
    """What a rule differentiates: the input `index` of `node`, given the output's gradient `g`."""

    def __init__(self, tracer: Tracer, node: Node, output_grad: Tensor, index: int) -> None:
        self.node, self.index, self.shape = node, index, node.inputs[index].shape
        self.operation: Any = node.operation
        self.inputs = [_Expression(tracer, tensor) for tensor in node.inputs]
        self.x, self.y = self.inputs[0], _Expression(tracer, node.outputs[0])
        self.g = _Expression(tracer, output_grad)


def _differentiate_activation(context: _RuleContext) -> _Expression:
    operation = context.operation
    if isinstance(operation, Unary) and operation.function == "affine":
        return context.g * float(operation.config()["a"])
    activation, order = operation, 1
    if isinstance(operation, ActivationDerivatives):
        activation, order = operation.activation, operation.orders[0] + 1
    if order > MAX_ACTIVATION_ORDER:
        raise ValueError(
            f"gradient nests at most {MAX_ACTIVATION_ORDER} deep through {activation.name}"
        )
    return context.g * context.x.apply(ActivationDerivatives(activation, (order,)))


def _differentiate_prelu(context: _RuleContext) -> _Expression:
    positive_part = context.g * context.x.apply(ActivationDerivatives(ReLU(), (1,)))
    return positive_part + (context.g - positive_part).apply(ParameterProduct(context.operation, 0))


def _differentiate_binary(context: _RuleContext) -> _Expression:
    operation, g = context.operation, context.g
    operands: list[_Operand] = [*context.inputs]
    is_first = context.index == 0
    if operation.constant is not None:
        operands.insert(0 if operation.constant_first else 1, operation.constant)
        is_first = not operation.constant_first
    a, b = operands
    match operation.function:
        case "add":
            return g
        case "subtract":
            return g if is_first else g * -1
        case "multiply":
            return g * (b if is_first else a)
        case "divide":
            return g / b if is_first else g * context.y / b * -1
        case "power" if is_first:  # b a**(b - 1), which is 0 where b is 0
            exponent = b - (b != 0) if isinstance(b, np.ndarray) else b - 1
            return g * b * _apply_binary("power", a, exponent)
        case "power":
            if isinstance(a, _Expression):
                return g * context.y * a.apply(Unary("log"))
            with np.errstate(invalid="ignore"):
                return g * context.y * np.log(np.where(a == 0, 1, a))
        case "maximum" | "minimum":
            is_greater = is_first == (operation.function == "maximum")
            return g * (_apply_binary("step", a, b) if is_greater else _apply_binary("step", b, a))
    return g * 0


def _differentiate_layer_norm(context: _RuleContext) -> _Expression:
    # With z the normalised row and h = g gamma: (h - mean(h) - z mean(h z)) / std
    layer: LayerNorm = context.operation
    centered = context.x - context.x.sum_last_axis(mean=True)
    variance = (centered * centered).sum_last_axis(mean=True)
    inverse_std = (variance + layer.eps).apply(Unary("sqrt")).apply(Unary("power", -1))
    z, h = centered * inverse_std, context.g.apply(ParameterProduct(layer, 0))
    return (h - h.sum_last_axis(mean=True) - z * (h * z).sum_last_axis(mean=True)) * inverse_std


def _differentiate_concatenation(context: _RuleContext) -> _Expression:
    axis = context.operation.axis
    start = sum(x.shape[axis - 1] for x in context.node.inputs[: context.index])
    key = (*[slice(None)] * axis, slice(start, start + context.shape[axis - 1]))
    return context.g.trace(Index.from_key(key))


def _apply_adjoint(context: _RuleContext) -> _Expression:
    return context.g.apply(context.operation.create_adjoint(), context.shape)


def _invert_permutation(context: _RuleContext) -> _Expression:
    tracer = context.g.tracer
    return _Expression(
        tracer, context.operation._trace_inverse(tracer, context.g.tensor, context.shape)
    )


_RULES: dict[type, Callable[[_RuleContext], _Expression]] = {
    View: _invert_permutation,
    Add: lambda context: context.g,
    Linear: lambda context: context.g.apply(context.operation._get_transpose(), context.shape),
    Activation: _differentiate_activation,
    ActivationDerivatives: _differentiate_activation,
    PReLU: _differentiate_prelu,
    Binary: _differentiate_binary,
    Gather: _apply_adjoint,
    Interpolate: _apply_adjoint,
    Concatenate: _differentiate_concatenation,
    Rotation: _invert_permutation,
    Standardize: lambda context: context.g.apply(context.operation._get_linear_part()),
    ParameterProduct: lambda context: context.g.apply(context.operation),
    Softmax: lambda context: context.y * (context.g - (context.g * context.y).sum_last_axis()),
    LogSoftmax: lambda context: (
        context.g - context.y.apply(Unary("exp")) * context.g.sum_last_axis()
    ),
    LayerNorm: _differentiate_layer_norm,
}


def differentiate_node(tracer: Tracer, node: Node, output_grad: Tensor, index: int) -> Tensor:
    """Add the nodes that compute the gradient of `node`'s input `index`, and return it."""
    rule = next((_RULES[kind] for kind in type(node.operation).__mro__ if kind in _RULES), None)
    if rule is None:
        raise ValueError(
            f"gradient cannot pass through {type(node.operation).__name__} "
            f"({node.operation.name}), which has no derivative rule"
        )
    return rule(_RuleContext(tracer, node, output_grad, index)).tensor
