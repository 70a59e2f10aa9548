"""Symbolic tensors: the record of layer calls from which a `Model` is made."""

import itertools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from cynn.arguments import is_sequence, validate_sample_shape
from cynn.engine.requirements import Shape
from cynn.graph.tracer import trace_network
from cynn.layers.base import Layer
from cynn.layers.shapes import Reshape
from cynn.operators.arithmetic import Arithmetic
from cynn.operators.concatenate import Concatenate
from cynn.operators.elementwise import Unary
from cynn.operators.indexing import Index, Sum, Transpose, validate_axes
from cynn.tables import read_array

# Shapes with open axes are inferred by trial: each open axis takes each of these sizes, the trials
# that a layer rejects are dropped, and a size that differs between the others is open.
TRIAL_SIZES = (8, 16, 48, 192, 384, 9216, 147456)
MAX_TRIAL_ELEMENTS = 1 << 20  # beyond the first two sizes

TrialShapes = dict[int, Shape]  # by trial size; the key 0 alone, if no axis is open

_call_counter = itertools.count()


class Call(NamedTuple):
    """A layer applied to tensors. An operator is not listed among its model's layers."""

    layer: Layer
    inputs: tuple[Tensor, ...]
    is_operator: bool
    output_count: int
    sequence_number: int


type Operand = Tensor | ArrayLike


class Tensor:
    """A batch of values in a graph under construction. `Input` and calling a layer return one.

    It has ``+ - * / **``, negation and `abs`, with NumPy's broadcasting against tensors and
    constants; indexing by integers, slices, None, ``...`` and constant index arrays; and NumPy's
    `exp`, `log`, `sqrt`, `sin`, `cos`, `tanh`, `square`, `abs`, `maximum` and `minimum`. Axes count
    the batch axis. Anything that would mix rows raises ValueError.
    """

    def __init__(self, shapes: TrialShapes, call: Call | None, output_index: int = 0) -> None:
        self._shapes, self._call, self._output_index = shapes, call, output_index

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes, with None for the batch axis and for any other open axis."""
        axes = zip(*self._shapes.values(), strict=True)
        return (None, *(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes))

    @property
    def ndim(self) -> int:
        """The number of axes, with the batch axis."""
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.shape}>"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Tensor has no values: put it in a cynn.Model, and call predict")

    def __bool__(self) -> NoReturn:
        self.__array__()

    def __iter__(self) -> NoReturn:
        raise TypeError("iterating over a Tensor would mix rows: index it, as in x[:, 0]")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Operand, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or kwargs:
            return NotImplemented
        if name in Arithmetic.FUNCTIONS:
            return _apply_binary(name, *inputs)
        if name in _UNARY_UFUNCS:
            return apply_operator(Unary(*_UNARY_UFUNCS[name]), self)
        return NotImplemented

    def __add__(self, other: Operand) -> Tensor:
        return _apply_binary("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return _apply_binary("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return _apply_binary("subtract", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return _apply_binary("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return _apply_binary("multiply", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return _apply_binary("multiply", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return _apply_binary("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return _apply_binary("divide", other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return _apply_binary("power", self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return _apply_binary("power", other, self)

    def __neg__(self) -> Tensor:
        return self * -1

    def __abs__(self) -> Tensor:
        return apply_operator(Unary("abs"), self)

    def __getitem__(self, key: Any) -> Tensor:
        entries = key if isinstance(key, tuple) else (key,)
        if any(isinstance(entry, Tensor) for entry in entries):
            raise ValueError("an index must be a constant, got a Tensor: see cynn.Embedding")
        return apply_operator(Index.from_key(entries), self)

    def sum(
        self, axis: int | Sequence[int] | None = None, keepdims: bool = False, out: None = None
    ) -> Tensor:
        """Return the sum over `axis`, which must not include the batch axis."""
        return apply_operator(Sum(validate_axes(axis, self.ndim), keepdims), self)

    def mean(
        self,
        axis: int | Sequence[int] | None = None,
        keepdims: bool = False,
        dtype: None = None,
        out: None = None,
    ) -> Tensor:
        """Return the mean over `axis`, which must not include the batch axis."""
        return apply_operator(Sum(validate_axes(axis, self.ndim), keepdims, mean=True), self)

    def reshape(self, *shape: Any) -> Tensor:
        """Return each sample in a new shape.

        The first size is the batch's: None, as in ``x.shape[0]``, or -1. One other size may be -1
        or None, and is inferred.
        """
        sizes = tuple(shape[0]) if len(shape) == 1 and is_sequence(shape[0]) else shape
        if not sizes or sizes[0] not in (None, -1):
            raise ValueError(f"reshape would mix rows: the first size must be -1, got {sizes}")
        return apply_operator(Reshape([-1 if size is None else size for size in sizes[1:]]), self)

    def transpose(self, *axes: Any) -> Tensor:
        """Return the tensor with its axes permuted. The batch axis, 0, must stay first."""
        order = tuple(axes[0]) if len(axes) == 1 and is_sequence(axes[0]) else axes
        if len(order) != self.ndim or order[0] not in (0, -self.ndim):
            raise ValueError(
                f"transpose would mix rows: list all {self.ndim} axes, starting with 0; got {order}"
            )
        return apply_operator(Transpose(validate_axes(order[1:], self.ndim)), self)

    def clip(
        self, min: Operand | None = None, max: Operand | None = None, out: None = None
    ) -> Tensor:
        """Return the tensor limited to [`min`, `max`]. Either bound may be None."""
        lower, upper = -math.inf if min is None else min, math.inf if max is None else max
        if isinstance(lower, Real) and isinstance(upper, Real):
            return apply_operator(Unary("clip", float(lower), float(upper)), self)
        result = self if min is None else _apply_binary("maximum", self, min)
        return result if max is None else _apply_binary("minimum", result, max)


class Input(Tensor):
    """The start of a graph.

    Parameters
    ----------
    shape : int or tuple of int or None
        Of one sample, without the batch axis. None is an axis of any length.
    name : str, optional
        For error messages and ONNX export.
    """

    def __init__(self, shape: int | Sequence[int | None] | None, name: str | None = None) -> None:
        self.sample_shape: tuple[int | None, ...] = validate_sample_shape(shape, True)
        self.name = None if name is None else str(name)
        sizes = TRIAL_SIZES if None in self.sample_shape else (0,)
        shapes = {trial: tuple(size or trial for size in self.sample_shape) for trial in sizes}
        super().__init__(
            {
                trial: shape
                for trial, shape in shapes.items()
                if trial <= TRIAL_SIZES[1] or math.prod(shape) <= MAX_TRIAL_ELEMENTS
            },
            None,
        )


_UNARY_UFUNCS: dict[str, tuple[Any, ...]] = {
    **{name: (name,) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh")},
    "absolute": ("abs",),
    "fabs": ("abs",),
    "negative": ("affine", -1),
    "square": ("power", 2),
    "reciprocal": ("power", -1),
}


def _apply_binary(function: str, a: Operand, b: Operand) -> Tensor:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return apply_operator(Arithmetic(function), a, b)
    x, constant = (a, b) if isinstance(a, Tensor) else (b, a)
    assert isinstance(x, Tensor)
    array = read_array(constant, "a constant").astype(np.float64)
    return apply_operator(Arithmetic(function, array, constant_first=x is b), x)


def list_trial_sizes(tensors: Sequence[Tensor]) -> list[int]:
    """The trial sizes at which all `tensors` have a shape."""
    open_tensors = [tensor for tensor in tensors if 0 not in tensor._shapes]
    sizes = [size for size in TRIAL_SIZES if all(size in x._shapes for x in open_tensors)]
    if not sizes:
        raise ValueError("these tensors have no common length: give their Inputs fixed sizes")
    return sizes if open_tensors else [0]


def get_trial_shape(tensor: Tensor, size: int) -> Shape:
    return tensor._shapes[size if size in tensor._shapes else 0]


def _infer_shapes(layer: Layer, inputs: Sequence[Tensor]) -> list[TrialShapes]:
    results, errors = {}, []
    for size in list_trial_sizes(inputs):
        try:
            graph = trace_network(layer, [get_trial_shape(x, size) for x in inputs])
            results[size] = [tensor.shape for tensor in graph.outputs]
        except ValueError as error:
            errors.append(error)
    if not results:
        if len(errors) > 1:
            errors[0].add_note(f"Each axis of any length was tried at the size {TRIAL_SIZES[0]}.")
        raise errors[0]
    return [
        dict(zip(results, shapes, strict=True)) for shapes in zip(*results.values(), strict=True)
    ]


def record_call(
    layer: Layer, inputs: Sequence[Tensor], shapes: list[TrialShapes], is_operator: bool
) -> list[Tensor]:
    call = Call(layer, tuple(inputs), is_operator, len(shapes), next(_call_counter))
    return [Tensor(trial_shapes, call, index) for index, trial_shapes in enumerate(shapes)]


def apply_operator(operator: Layer, *inputs: Tensor) -> Tensor:
    return record_call(operator, inputs, _infer_shapes(operator, inputs), True)[0]


def call_layer(layer: Layer, arguments: Sequence[Any]) -> Any:
    """`Layer.__call__`."""
    inputs = list(arguments)
    if len(inputs) == 1 and not isinstance(inputs[0], Tensor | np.ndarray):
        inputs = layer._input_structure.flatten(inputs[0], f"the argument of {layer.name}")
    if not inputs or not all(isinstance(x, Tensor) for x in inputs):
        raise TypeError(
            f"calling {layer.name} builds a graph, and takes Tensors from cynn.Input; got "
            f"{[type(x).__name__ for x in inputs]}. To compute on arrays, use predict or forward"
        )
    outputs = record_call(layer, inputs, _infer_shapes(layer, inputs), False)
    return layer._output_structure.unflatten(outputs)


def concatenate(tensors: Sequence[Tensor], axis: int = -1) -> Tensor:
    """Join tensors along an axis.

    Parameters
    ----------
    tensors : sequence of Tensor
        Their other sizes must be equal.
    axis : int
        It counts the batch axis, and must not be that.

    Returns
    -------
    Tensor
    """
    if not (
        isinstance(tensors, Sequence) and tensors and all(isinstance(x, Tensor) for x in tensors)
    ):
        raise ValueError("tensors must be a list of at least one Tensor")
    return apply_operator(Concatenate(*validate_axes(axis, tensors[0].ndim)), *tensors)
