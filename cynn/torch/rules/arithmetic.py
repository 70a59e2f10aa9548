"""Rules for elementwise functions, broadcasting, joining and reductions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import cynn
from cynn.operators.arithmetic import Arithmetic
from cynn.operators.concatenate import Concatenate
from cynn.operators.elementwise import Unary
from cynn.operators.indexing import Index, Sum
from cynn.torch.graph import Graph, RankError, Size, Symbol, require_known
from cynn.torch.parameters import to_array, torch
from cynn.torch.rules.shapes import ALL, copy_symbol, index, index_axis, unpack_sizes, unsqueeze


@dataclass(frozen=True)
class Indices:
    """A tensor cast to integers. Only an embedding takes it, since that rejects fractions."""

    symbol: Symbol


def check_settings(**settings: tuple[Any, Sequence[Any]]) -> None:
    """Each setting is its value, and the supported values."""
    for name, (value, supported) in settings.items():
        if value not in supported:
            raise ValueError(f"{name}={value!r} is not supported")


def check_float_dtype(dtype: Any) -> None:
    check_settings(dtype=(dtype, [None, torch.float32, torch.float64]))


def is_variable(value: Any) -> bool:
    return isinstance(value, Symbol) or (isinstance(value, torch.Tensor) and value.requires_grad)


def as_symbol(graph: Graph, value: Any) -> Symbol:
    """A bare parameter becomes the weight of a `Linear` on the constant 1, so it trains."""
    if isinstance(value, Symbol):
        return value
    one = graph.inputs[0].apply(cynn.Flatten()).apply(Index.from_key([ALL, slice(1)]))
    one = one.apply(Unary("power", 0))
    if is_variable(value):
        layer = graph.layers.get_layer(
            cynn.Linear, {"weight": value}, 1, value.numel(), bias=False, layout="column"
        )
    else:
        layer = Arithmetic("multiply", (value := to_array(value)).ravel())
    result = one.apply(layer).apply(cynn.Reshape(tuple(value.shape)))
    if is_variable(value):
        graph.parameters[result.step] = value
    return result.with_layout(range(value.ndim), None)


def find_graph(*values: Any) -> Graph:
    return next(value.graph for value in values if isinstance(value, Symbol))


def _align(x: Symbol, rank: int, batch_axis: int | None) -> Symbol:
    """Add leading axes up to `rank`, and broadcast a tensor without rows along `batch_axis`."""
    x = index(x, (None,) * (rank - x.ndim))
    if x.batch_axis == batch_axis:
        return x
    if (
        x.batch_axis is not None
        or batch_axis is None
        or require_known([x.shape[batch_axis]]) != [1]
    ):
        raise ValueError("the operands' batch axes do not align, which would mix rows")
    x = index_axis(x, batch_axis, 0)
    return x.with_layout([axis + (axis >= batch_axis) for axis in x.order], batch_axis)


def _align_all(symbols: Sequence[Symbol]) -> list[Symbol]:
    """Give the tensors one rank and layout: that of the one that costs most to transpose."""
    rank = max(x.ndim for x in symbols)
    batch_axes = [x.batch_axis + rank - x.ndim for x in symbols if x.batch_axis is not None]
    symbols = [_align(x, rank, batch_axes[0] if batch_axes else None) for x in symbols]
    # On a tie, the latest is likely to be the one that a layer has arranged.
    largest = max(symbols, key=lambda x: (-x.shape.count(1), x.step.number))
    return [x.to_layout(largest.order) for x in symbols]


def apply_binary(function: str, a: Any, b: Any) -> Symbol:
    graph = find_graph(a, b)
    if is_variable(a) and is_variable(b):
        a, b = _align_all([as_symbol(graph, a), as_symbol(graph, b)])
        return a.apply(Arithmetic(function), b)  # type: ignore[no-any-return]
    x, other = (a, b) if is_variable(a) else (b, a)
    constant = to_array(*require_known([other]) if isinstance(other, Size) else [other])
    result = index(x, (None,) * (constant.ndim - x.ndim))
    if constant.size > 1:
        constant = constant.reshape((1,) * (result.ndim - constant.ndim) + constant.shape)
        if result.batch_axis is not None and constant.shape[result.batch_axis] > 1:
            raise ValueError(f"a constant of shape {constant.shape} differs between rows")
        constant = np.moveaxis(constant, result.order, range(-len(result.order), 0))
    shape = constant.shape[constant.ndim - len(result.order) :] if constant.size > 1 else ()
    return result.apply(Arithmetic(function, constant.reshape(shape), constant_first=x is not a))


def _add(function: str, a: Any, other: Any, *, alpha: float = 1) -> Symbol:
    if alpha != 1:
        other = (
            apply_binary("multiply", other, alpha) if isinstance(other, Symbol) else other * alpha
        )
    return apply_binary(function, a, other)


def _divide(a: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    check_settings(rounding_mode=(rounding_mode, [None]))
    return apply_binary("divide", a, other)


def _apply_extremum(function: str, a: Any, other: Any = None, *_: Any, **options: Any) -> Symbol:
    if options or not isinstance(other, Symbol | torch.Tensor):
        raise ValueError(f"cynn has no {function} over an axis; for images, use max_pool2d")
    return apply_binary(function, a, other)


def _clamp(x: Symbol, min: Any = None, max: Any = None) -> Symbol:
    bounds = -math.inf if min is None else min, math.inf if max is None else max
    if all(isinstance(bound, int | float) for bound in bounds):
        return x.apply(Unary("clip", *bounds))
    return apply_binary("minimum", apply_binary("maximum", x, bounds[0]), bounds[1])


def _masked_fill(x: Symbol, mask: Any, value: float) -> Symbol:
    mask = to_array(mask).astype(bool)
    bound = np.where(mask, 1, np.inf)  # an infinity times 0 would be NaN
    x = apply_binary("minimum", apply_binary("maximum", x, -bound), bound)
    return apply_binary(
        "add", apply_binary("multiply", x, ~mask), np.where(mask, to_array(value), 0)
    )


def _softplus(x: Symbol, beta: float = 1, threshold: float = 20) -> Symbol:
    check_settings(threshold=(threshold, [20]))  # above it, softplus(x) - x < 2.1e-9
    if beta == 1:
        return x.apply(cynn.Softplus())
    return apply_binary("divide", apply_binary("multiply", x, beta).apply(cynn.Softplus()), beta)


def _selu(x: Symbol) -> Symbol:
    return apply_binary("multiply", x.apply(cynn.ELU(1.6732632423543772)), 1.0507009873554805)


def _glu(x: Symbol, dim: int = -1) -> Symbol:
    half = require_known([x.shape[x.get_sample_axis(dim)]])[0] // 2
    gate = index_axis(x, dim, slice(half, None)).apply(cynn.Sigmoid())
    return apply_binary("multiply", index_axis(x, dim, slice(half)), gate)


def _softmax(
    layer_type: Any, x: Symbol, dim: int | None = None, _stacklevel: int = 0, dtype: Any = None
) -> Symbol:
    check_float_dtype(dtype)
    if dim is None:  # PyTorch's implicit choice
        dim = 0 if x.ndim in (1, 3) else 1
    return x.store_last(dim).apply(layer_type())


def reduce_axes(is_mean: bool, x: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    dims = range(x.ndim) if dim is None else unpack_sizes([dim]) or range(x.ndim)
    axes = {x.get_sample_axis(entry) for entry in dims}
    is_global_pool = is_mean and axes == set(x.order[:-1])
    stored_axes = [1 + position for position, axis in enumerate(x.order) if axis in axes]
    result = x.apply(cynn.GlobalAvgPool() if is_global_pool else Sum(stored_axes, mean=is_mean))
    remaining = [axis for axis in range(x.ndim) if axis not in axes]
    result = result.with_layout(
        [remaining.index(axis) for axis in x.order if axis not in axes],
        None if x.batch_axis is None else remaining.index(x.batch_axis),
    )
    if keepdim:
        return index(result, tuple(None if axis in axes else ALL for axis in range(x.ndim)))
    return result


def concatenate(tensors: Sequence[Any], dim: int = 0) -> Symbol:
    symbols = [as_symbol(find_graph(*tensors), x) for x in tensors]
    if len({(x.ndim, x.batch_axis) for x in symbols}) > 1:
        raise RankError("the tensors must have the same rank and the same batch axis")
    first, *others = _align_all(symbols)
    return first.apply(Concatenate(1 + first.order.index(first.get_sample_axis(dim))), *others)


def stack(tensors: Sequence[Any], dim: int = 0) -> Symbol:
    symbols = [as_symbol(find_graph(*tensors), x) for x in tensors]
    result = concatenate([unsqueeze(x, dim) for x in symbols], dim)
    if dim == 0:
        result.graph.stacks[result] = symbols
    return result


def _expand(x: Symbol, *arguments: Any) -> Symbol:
    sizes = unpack_sizes(arguments)
    x = index(x, (None,) * (len(sizes) - x.ndim))
    x = _align(x, len(sizes), sizes.index(Size.BATCH) if Size.BATCH in sizes else x.batch_axis)
    shape = [1 if size in (-1, Size.BATCH) else size for size in sizes]
    if math.prod(require_known(shape)) == 1:
        return x
    return apply_binary("add", x, np.zeros(shape))


def _repeat(x: Symbol, *arguments: Any) -> Symbol:
    counts = unpack_sizes(arguments)
    x = _expand(x, [count if count is Size.BATCH else -1 for count in counts])
    for axis, count in enumerate(counts):
        if count not in (1, Size.BATCH):
            x = concatenate([x] * require_known([count])[0], axis)
    return x


def create_constant(
    graph: Graph, sizes: Sequence[Any], value: float, dtype: Any = None, **_: Any
) -> Symbol:
    """A tensor such as ``torch.zeros(2, x.size(0), 8)``."""
    check_float_dtype(dtype)
    shape = require_known(1 if size is Size.BATCH else size for size in sizes)
    result = _expand(
        as_symbol(graph, np.full(shape, value)), [s if s is Size.BATCH else -1 for s in sizes]
    )
    if value == 0:
        graph.zeros.add(result.step)
    return result


def _create_filled(value: float, x: Symbol, *sizes: Any, **options: Any) -> Symbol:
    return create_constant(x.graph, unpack_sizes(sizes), value, **options)


def _pad(x: Symbol, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Symbol:
    amounts = require_known(pad)
    for dim, before, after in zip(range(-1, -x.ndim - 1, -1), amounts[::2], amounts[1::2]):  # noqa: B905
        if min(before, after) < 0:
            x = index_axis(x, dim, slice(max(-before, 0), min(after, 0) or None))
        before, after = max(before, 0), max(after, 0)
        keys = {
            "reflect": (slice(before, 0, -1), slice(-2, -2 - after, -1)),
            "circular": (slice(-before, None), slice(after)),
        }.get(mode, ([0] * before, [-1] * after))
        parts = [x]
        for position, count, key in (0, before, keys[0]), (2, after, keys[1]):
            if count:
                border = index_axis(x, dim, key)
                if mode == "constant":  # x**0 is 1 for any x, even NaN
                    ones = border.apply(Unary("power", 0))
                    border = apply_binary("add", apply_binary("multiply", ones, 0), value or 0)
                parts.insert(position, border)
        x = concatenate(parts, dim) if len(parts) > 1 else x
    return copy_symbol(x)


def _cast(x: Symbol, *arguments: Any, **options: Any) -> Symbol | Indices:
    """`Tensor.to`. The network has one floating-point type."""
    values = [
        v.dtype if isinstance(v, torch.Tensor) else v for v in (*arguments, *options.values())
    ]
    dtypes = [value for value in values if isinstance(value, torch.dtype)]
    if dtypes and dtypes[0] in (torch.int32, torch.int64):
        return Indices(x)
    check_float_dtype(dtypes[0] if dtypes else None)
    return copy_symbol(x)


def _expand_as(x: Symbol, other: Any) -> Any:
    return _expand(x, other.shape)


def _identity(x: Symbol) -> Symbol:
    return x


def _detach(x: Symbol, *_: Any) -> Symbol:
    if x.step not in x.graph.zeros:
        raise ValueError("cynn cannot stop a gradient")
    return x


def _wrap_layer(create_layer: Callable[..., cynn.Layer]) -> Callable[..., Symbol]:
    return lambda x, *arguments, **options: x.apply(create_layer(*arguments, **options))


_LAYERS: dict[str, Callable[..., cynn.Layer]] = {
    "relu": cynn.ReLU, "sigmoid": cynn.Sigmoid, "tanh": cynn.Tanh, "silu": cynn.Swish,
    "hardswish": cynn.HardSwish, "mish": cynn.Mish, "leaky_relu": cynn.LeakyReLU, "elu": cynn.ELU,
    "gelu": cynn.GELU,
    **{name: partial(Unary, name) for name in ("exp", "log", "sqrt", "sin", "cos", "abs")},
    "neg": partial(Unary, "affine", -1), "square": partial(Unary, "power", 2),
    "reciprocal": partial(Unary, "power", -1), "rsqrt": partial(Unary, "power", -0.5),
    "relu6": partial(Unary, "clip", 0, 6),
    "hardtanh": lambda min_val=-1, max_val=1: Unary("clip", min_val, max_val),
}  # fmt: skip

# PyTorch may return the input from these, or a view of it.
VIEW_RULES: dict[str, Callable[..., Any]] = {
    "expand": _expand,
    "expand_as": _expand_as,
    "to": _cast,
    "type_as": _cast,
    "float": _cast,
    "double": _cast,
    "cpu": _identity,
    "pos": _identity,
}
RULES: dict[str, Callable[..., Any]] = {
    **{name: _wrap_layer(create_layer) for name, create_layer in _LAYERS.items()},
    **VIEW_RULES,
    **dict.fromkeys(["cat", "concat", "concatenate"], concatenate),
    **dict.fromkeys(["mul", "multiply"], lambda a, other: apply_binary("multiply", a, other)),
    **dict.fromkeys(["div", "divide", "truediv", "true_divide"], _divide),
    **dict.fromkeys(["sub", "subtract"], partial(_add, "subtract")),
    **dict.fromkeys(["max", "maximum"], partial(_apply_extremum, "maximum")),
    **dict.fromkeys(["min", "minimum"], partial(_apply_extremum, "minimum")),
    **dict.fromkeys(["clamp", "clip"], _clamp),
    **dict.fromkeys(["long", "int"], Indices),
    **dict.fromkeys(["detach", "requires_grad"], _detach),
    "add": partial(_add, "add"),
    "rsub": lambda a, other: apply_binary("subtract", other, a),
    "rdiv": lambda a, other: apply_binary("divide", other, a),
    "pow": lambda a, exponent: apply_binary("power", a, exponent),
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardsigmoid": lambda x: _clamp(x.apply(Unary("affine", 1 / 6, 0.5)), 0, 1),
    "softplus": _softplus,
    "selu": _selu,
    "glu": _glu,
    "masked_fill": _masked_fill,
    "softmax": partial(_softmax, cynn.Softmax),
    "log_softmax": partial(_softmax, cynn.LogSoftmax),
    "sum": partial(reduce_axes, False),
    "mean": partial(reduce_axes, True),
    "stack": stack,
    "repeat": _repeat,
    "pad": _pad,
    "zeros_like": lambda x, **options: create_constant(x.graph, x.shape, 0, **options),
    "ones_like": lambda x, **options: create_constant(x.graph, x.shape, 1, **options),
    "new_zeros": partial(_create_filled, 0),
    "new_ones": partial(_create_filled, 1),
}
