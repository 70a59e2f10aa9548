"""Each elementwise function and its first two derivatives, as in kernels/activation.pxi."""

import math
from collections.abc import Callable

import cynn
from cynn.layers.activations import Activation
from cynn.onnx.export.builder import Expression
from cynn.operators.elementwise import Unary

# By order. The builder drops the nodes of those that nothing reads.
type Derivatives = tuple[Expression, Expression, Expression]

_GELU_LINEAR, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _fill_like(x: Expression, value: float) -> Expression:
    return (x > 0).select(value, value)


def _make_piecewise_linear(value: Expression, derivative: Expression) -> Derivatives:
    return value, derivative, _fill_like(value, 0)


def _apply_gate(x: Expression, value: Expression, gate: Derivatives) -> Derivatives:
    """`value` is ``x * gate(x)``."""
    return value, gate[0] + x * gate[1], 2 * gate[1] + x * gate[2]


def _sigmoid(x: Expression, *_: float) -> Derivatives:
    value = x.apply("Sigmoid")
    first = value * (1 - value)
    return value, first, first * (1 - 2 * value)


def _tanh(x: Expression, *_: float) -> Derivatives:
    value = x.apply("Tanh")
    first = 1 - value * value
    return value, first, -2 * value * first


def _elu(x: Expression, alpha: float, _: float) -> Derivatives:
    scaled_exp = x.apply("Min", 0).apply("Exp") * alpha
    return x.apply("Elu", alpha=alpha), (x > 0).select(1, scaled_exp), (x > 0).select(0, scaled_exp)


def _gelu(x: Expression, *_: float) -> Derivatives:
    doubled_gate = (x / math.sqrt(2)).apply("Erf") + 1
    density = (x * x * -0.5).apply("Exp") / math.sqrt(2 * math.pi)
    return _apply_gate(x, x * doubled_gate * 0.5, (doubled_gate * 0.5, density, -x * density))


def _gelu_tanh(x: Expression, *_: float) -> Derivatives:
    # x (1 + tanh(u)) / 2, where du and d2u are the derivatives of u
    t = _tanh((x + x.apply("Pow", 3) * _GELU_CUBIC) * _GELU_LINEAR)
    du, d2u = (x * x * (3 * _GELU_CUBIC) + 1) * _GELU_LINEAR, x * (6 * _GELU_CUBIC * _GELU_LINEAR)
    gate = (t[0] + 1) * 0.5, t[1] * du * 0.5, (t[2] * du * du + t[1] * d2u) * 0.5
    return _apply_gate(x, x * (t[0] + 1) * 0.5, gate)


def _hard_swish(x: Expression, *_: float) -> Derivatives:
    gate = x.apply("HardSigmoid", alpha=1 / 6), (x.apply("Abs") < 3).select(1 / 6, 0)
    return _apply_gate(x, x.apply("HardSwish"), _make_piecewise_linear(*gate))


def _mish(x: Expression, *_: float) -> Derivatives:
    s, t = _sigmoid(x), _tanh(x.apply("Softplus"))
    return _apply_gate(x, x * t[0], (t[0], t[1] * s[0], t[2] * s[0] * s[0] + t[1] * s[1]))


def _power(x: Expression, p: float, _: float) -> Derivatives:
    def compute_monomial(coefficient: float, exponent: float) -> Expression:
        return x.apply("Pow", exponent) * coefficient if coefficient else _fill_like(x, 0)

    return x.apply("Pow", p), compute_monomial(p, p - 1), compute_monomial(p * (p - 1), p - 2)


def _square_root(x: Expression, *_: float) -> Derivatives:
    value = x.apply("Sqrt")
    return value, 0.5 / value, -0.25 / value / x


def _clip(x: Expression, lower: float, upper: float) -> Derivatives:
    # Clip's default bounds are finite, so infinite ones are given too.
    is_inside = (x > lower).apply("And", x < upper)
    return _make_piecewise_linear(x.apply("Clip", lower, upper), is_inside.select(1, 0))


def _affine(x: Expression, scale: float, shift: float) -> Derivatives:
    scaled = x if scale == 1 else x * scale
    return _make_piecewise_linear(scaled + shift if shift else scaled, _fill_like(x, scale))


# By class, or by the name of a `Unary`'s function. Each takes x and the activation's two numbers.
FORMULAS: dict[type | str, Callable[[Expression, float, float], Derivatives]] = {
    cynn.Identity: lambda x, *_: _affine(x, 1, 0),
    cynn.ReLU: lambda x, *_: _make_piecewise_linear(x.apply("Relu"), (x > 0).select(1, 0)),
    cynn.LeakyReLU: lambda x, slope, _: _make_piecewise_linear(
        x.apply("LeakyRelu", alpha=slope), (x > 0).select(1, slope)
    ),
    cynn.Sigmoid: _sigmoid,
    cynn.Tanh: _tanh,
    cynn.ELU: _elu,
    cynn.GELU: _gelu,
    cynn.Softplus: lambda x, *_: (x.apply("Softplus"), *_sigmoid(x)[:2]),
    cynn.Swish: lambda x, *_: _apply_gate(x, x * x.apply("Sigmoid"), _sigmoid(x)),
    cynn.HardSwish: _hard_swish,
    cynn.Mish: _mish,
    "exp": lambda x, *_: (x.apply("Exp"), x.apply("Exp"), x.apply("Exp")),
    "log": lambda x, *_: (x.apply("Log"), 1 / x, -1 / (x * x)),
    "sqrt": _square_root,
    "sin": lambda x, *_: (x.apply("Sin"), x.apply("Cos"), -x.apply("Sin")),
    "cos": lambda x, *_: (x.apply("Cos"), -x.apply("Sin"), -x.apply("Cos")),
    "tanh": _tanh,
    "abs": lambda x, *_: _make_piecewise_linear(x.apply("Abs"), x.apply("Sign")),
    "power": _power,
    "clip": _clip,
    "affine": _affine,
}


def compute_derivatives(activation: Activation, x: Expression) -> Derivatives:
    formula = FORMULAS[activation.function if isinstance(activation, Unary) else type(activation)]
    if formula is _gelu and activation.config()["approximate"] == "tanh":
        formula = _gelu_tanh
    assert activation._activation_params
    return formula(x, *activation._activation_params[1:])
