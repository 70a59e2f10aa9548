"""A Hypothesis strategy for models with branches, shared layers and tensor operators."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

import cynn
from cynn.testing.strategies import Draw, layers

_SIZES = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 17])
_SEEDS = st.integers(0, 2**32 - 1)
_DEFAULT_KINDS = ["Linear", "Tanh", "Sigmoid", "Swish", "Softmax", "LayerNorm", "Residual", "ReLU"]

# Each is defined for any input, and keeps values of order 1 near that order.
_UNARY: list[Callable[[Any], Any]] = [
    lambda x: -x,
    lambda x: 0.5 * x + 1,
    lambda x: (2 - x) / 3,
    lambda x: 1 / (1 + x**2),
    lambda x: np.exp(-x * x),
    lambda x: np.log(1 + x * x),
    lambda x: np.sqrt(1 + x * x),
    lambda x: (1 + x * x) ** -0.7,
    lambda x: 2 ** np.sin(x),
    np.cos,
    np.abs,
    lambda x: x.clip(-0.7, 0.6),
    lambda x: np.maximum(x, 0.1),
]
_BINARY: list[Callable[[Any, Any], Any]] = [
    lambda a, b: a + b,
    lambda a, b: a - 0.9 * b,
    lambda a, b: a * np.sin(b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: (2 + np.sin(a)) ** np.cos(b),
    lambda a, b: np.maximum(a, b + 0.3),
    lambda a, b: np.minimum(a + 0.3, b),
]


def _get_sample_shape(x: cynn.Tensor) -> tuple[int, ...]:
    return tuple(filter(None, x.shape))


class _GraphDrawer:
    def __init__(self, draw: Draw, kinds: Collection[str], tensors: list[cynn.Tensor]) -> None:
        self.draw, self.kinds, self.tensors = draw, kinds, tensors
        self.calls: list[tuple[cynn.Layer, tuple[int, ...]]] = []

    def choose[T](self, options: list[T]) -> T:
        return options[self.draw(st.integers(0, len(options) - 1))]

    def draw_axis(self, x: cynn.Tensor) -> int:
        return int(self.draw(st.integers(1, x.ndim - 1))) - self.choose([0, x.ndim])

    def call_new_layer(self, x: cynn.Tensor) -> cynn.Tensor:
        self.calls.append(
            (self.draw(layers(_get_sample_shape(x), self.kinds)), _get_sample_shape(x))
        )
        result: cynn.Tensor = self.calls[-1][0](x)
        return result

    def call_layer_again(self, x: cynn.Tensor) -> cynn.Tensor:
        if not self.calls:
            self.tensors.append(self.call_new_layer(x))
        layer, shape = self.choose(self.calls)
        source = self.choose([y for y in self.tensors if _get_sample_shape(y) == shape])
        result: cynn.Tensor = layer(0.5 * source + 0.25)
        return result

    def apply_unary(self, x: cynn.Tensor) -> Any:
        return self.choose(_UNARY)(x)

    def apply_binary(self, x: cynn.Tensor) -> Any:
        others: list[Any] = [
            y
            for y in self.tensors
            if y.ndim == x.ndim
            and all(a == b or 1 in (a, b) for a, b in zip(x.shape, y.shape, strict=True))
        ]
        shape = _get_sample_shape(x)[self.draw(st.integers(0, x.ndim - 1)) :]
        constant = np.random.default_rng(self.draw(_SEEDS)).normal(size=shape)
        operands = [x, self.choose([*others, x.mean(self.draw_axis(x), keepdims=True), constant])]
        return self.choose(_BINARY)(*self.choose([operands, operands[::-1]]))

    def concatenate(self, x: cynn.Tensor) -> cynn.Tensor:
        axis = self.draw_axis(x)
        index = axis % x.ndim
        others = [
            y
            for y in self.tensors
            if (y.ndim, y.shape[:index], y.shape[index + 1 :])
            == (x.ndim, x.shape[:index], x.shape[index + 1 :])
        ]
        count = self.draw(st.integers(1, 2))
        return cynn.concatenate([x, *(self.choose(others) for _ in range(count))], axis)

    def index(self, x: cynn.Tensor) -> cynn.Tensor:
        axis = self.draw_axis(x) % x.ndim
        size = _get_sample_shape(x)[axis - 1]
        position = self.draw(st.integers(0, size - 1))
        keys: list[Any] = [
            slice(position, None),
            slice(None, position + 1, 2),
            slice(None, None, -1),
            self.draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=5)),
            *([position] if x.ndim > 2 else []),
            *([None] if x.ndim < 4 else []),
        ]
        return x[(slice(None),) * axis + (self.choose(keys),)]

    def reduce(self, x: cynn.Tensor) -> cynn.Tensor:
        method: Callable[..., cynn.Tensor] = x.sum if self.draw(st.booleans()) else x.mean
        return method(self.draw_axis(x), keepdims=x.ndim == 2 or self.draw(st.booleans()))

    def rearrange(self, x: cynn.Tensor) -> cynn.Tensor:
        if self.draw(st.booleans()):
            return x.transpose(0, *self.draw(st.permutations(range(1, x.ndim))))
        size = math.prod(_get_sample_shape(x))
        divisor = self.choose([n for n in range(1, 10) if size % n == 0])
        return x.reshape(-1, *self.choose([(size,), (divisor, size // divisor)]))

    def add_tensor(self) -> None:
        methods = [self.call_new_layer, self.call_layer_again, self.apply_binary] * 2
        methods += [self.apply_unary, self.concatenate, self.index, self.reduce, self.rearrange]
        self.tensors.append(self.choose(methods)(self.choose(self.tensors[:-4:-1])))


@st.composite
def graphs(
    draw: Draw,
    kinds: Collection[str] | None = None,
    max_operations: int = 10,
    derivative_order: int = 0,
) -> tuple[cynn.Model, list[NDArray[np.float64]]]:
    """Pairs of a `Model`, whose inputs and outputs are lists, and a batch for it.

    Parameters
    ----------
    kinds : collection of str, optional
        As for `networks`. By default, some that `cynn.gradient` supports.
    max_operations : int
    derivative_order : int
        The model also returns `cynn.gradient` of a scalar, nested up to this depth.
    """
    shapes = draw(st.lists(st.lists(_SIZES, min_size=1, max_size=2), min_size=1, max_size=2))
    inputs = [cynn.Input(shape) for shape in shapes]
    drawer = _GraphDrawer(draw, _DEFAULT_KINDS if kinds is None else kinds, [*inputs])
    for _ in range(draw(st.integers(2, max_operations))):
        drawer.add_tensor()
    outputs = [drawer.tensors[-1], *draw(st.lists(st.sampled_from(drawer.tensors), max_size=2))]
    if derivative_order:
        flattened = cynn.concatenate([cynn.Flatten()(y) for y in [*outputs, inputs[0]]])
        head = cynn.Linear(_get_sample_shape(flattened)[0], 2, rng=draw(_SEEDS))
        derivative = cynn.Tanh()(head(flattened))
        for _ in range(derivative_order):
            outputs.append(cynn.gradient(derivative, inputs[0]))
            derivative = cynn.Tanh()(outputs[-1])
    rng, row_count = np.random.default_rng(draw(_SEEDS)), draw(st.sampled_from([2, 3, 5, 9, 26]))
    return cynn.Model(inputs, outputs), [rng.normal(size=(row_count, *shape)) for shape in shapes]
