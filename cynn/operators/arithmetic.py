"""Binary operators with NumPy's broadcasting, traced to operations on equal shapes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.arguments import validate_choice
from cynn.engine.primitives import Add
from cynn.engine.requirements import Shape
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.base import Layer
from cynn.operators.elementwise import Binary, Unary
from cynn.operators.gather import Gather
from cynn.operators.selection import Selection

Operand = Tensor | NDArray[Any]


def _get_batch_shape(operand: Operand) -> tuple[int | None, ...]:
    return (None, *operand.shape) if isinstance(operand, Tensor) else operand.shape


def _broadcast_shapes(function: str, a: Operand, b: Operand) -> Shape:
    """The result's sample shape. Batch axes must align with each other, or with a size of 1."""
    shapes = _get_batch_shape(a), _get_batch_shape(b)
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    message = f"{function} cannot broadcast the shapes {shapes[0]} and {shapes[1]}"
    if any(None in shape[1:] or shape[0] not in (None, 1) for shape in padded):
        raise ValueError(f"{message} without mixing rows: None is the batch axis")
    try:
        return np.broadcast_shapes(*(tuple(filter(None, shape[1:])) for shape in padded))
    except ValueError:
        raise ValueError(message) from None


def _broadcast(tracer: Tracer, x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    return tracer.apply(Gather(Selection("broadcast", shape, x.shape)), x, shape=shape)


def _as_unary(function: str, constant: float, constant_first: bool) -> Unary | None:
    """The same operator with a scalar, as a function that the preceding operation can fuse."""
    if not 1e-30 < abs(constant or 1) < 1e30:  # it might overflow float32 as a factor
        return None
    match function, constant_first:
        case "add", _:
            return Unary("affine", 1, constant)
        case "subtract", _:
            return (
                Unary("affine", -1, constant) if constant_first else Unary("affine", 1, -constant)
            )
        case "multiply", _:
            return Unary("affine", constant)
        case "divide", False if constant:
            return Unary("affine", 1 / constant)
        case "power", False:
            return Unary("sqrt") if constant == 0.5 else Unary("power", constant)
    return None


def apply_binary(tracer: Tracer, function: str, a: Operand, b: Operand) -> Tensor:
    """Add the nodes for ``function(a, b)``. One of the operands may be a constant array."""
    shape = _broadcast_shapes(function, a, b)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        operation = Add() if function == "add" else Binary(function)
        return tracer.apply(operation, _broadcast(tracer, a, shape), _broadcast(tracer, b, shape))
    constant_first = not isinstance(a, Tensor)
    x, constant = (b, a) if constant_first else (a, b)
    assert isinstance(x, Tensor) and not isinstance(constant, Tensor)
    if not constant.size:
        raise ValueError(f"{function} got an empty constant, of shape {constant.shape}")
    unary = _as_unary(function, constant.item(), constant_first) if constant.size == 1 else None
    return tracer.apply(
        unary or Binary(function, constant, constant_first), _broadcast(tracer, x, shape)
    )


class Arithmetic(Layer):
    """A NumPy ufunc of two tensors, or of a tensor and a constant."""

    FUNCTIONS = ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum")

    def __init__(
        self, function: str, constant: NDArray[Any] | None = None, constant_first: bool = False
    ) -> None:
        super().__init__()
        self.function = validate_choice("function", function, self.FUNCTIONS)
        self.constant = None if constant is None else np.asarray(constant, np.float64)
        self.constant_first = bool(constant_first)

    @property
    def _input_counts(self) -> tuple[int, ...]:
        return (2 if self.constant is None else 1,)

    @property
    def name(self) -> str:
        return self.function

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> Tensor:
        operands: list[Operand] = [*inputs]
        if self.constant is not None:
            operands.insert(0 if self.constant_first else 1, self.constant)
        return apply_binary(tracer, self.function, *operands)
