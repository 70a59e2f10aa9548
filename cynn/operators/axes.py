"""Operators that check, reshape, pad or reduce some axes of a sample, whatever the other sizes."""

import math
from collections.abc import Sequence

import numpy as np

from cynn.arguments import (
    matches_shape,
    validate_choice,
    validate_integer,
    validate_integers,
    validate_sample_shape,
)
from cynn.engine.arrays import check_memory
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.base import Layer
from cynn.layers.pooling import MaxPool2d
from cynn.layers.shapes import Reshape
from cynn.operators.gather import Gather
from cynn.operators.indexing import validate_axes
from cynn.operators.selection import Selection


class CheckShape(Layer):
    """The identity on samples of `shape`, where None is any size. Other shapes raise."""

    def __init__(self, shape: Sequence[int | None]) -> None:
        super().__init__()
        self.shape = validate_sample_shape(shape, True)

    @property
    def name(self) -> str:
        return "shape check"

    @property
    def _declared_shapes(self) -> tuple[tuple[int | None, ...], ...]:
        return (self.shape,)

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if not matches_shape(x.shape, self.shape):
            hint = "; the network was built for these sizes: import it with another sample_shape"
            raise self._make_shape_error(f"samples of shape {self.shape}", x.shape, hint)
        return tracer.view(x)


class ReshapeAxes(Layer):
    """Replace ``x.shape[start:stop]``, which counts the batch axis, by `sizes`. One may be -1."""

    def __init__(self, start: int, stop: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.start = validate_integer("start", start)
        self.stop, self.sizes = validate_integer("stop", stop, start), Reshape(sizes).shape

    @property
    def name(self) -> str:
        return f"reshape axes {self.start}:{self.stop} to {self.sizes}"

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        count = math.prod(x.shape[self.start - 1 : self.stop - 1])
        sizes = [count // -math.prod(self.sizes) if size == -1 else size for size in self.sizes]
        if math.prod(sizes) != count or self.stop > len(x.shape) + 1:
            raise self._make_shape_error("as many elements in these axes", x.shape)
        return tracer.view(x, (*x.shape[: self.start - 1], *sizes, *x.shape[self.stop - 1 :]))


class Pad(Layer):
    """`numpy.pad`, with a (before, after) pair for each sample axis. "constant" pads with zeros."""

    MODES = ("constant", "reflect", "edge", "wrap")

    def __init__(self, pairs: Sequence[Sequence[int]], mode: str = "constant") -> None:
        super().__init__()
        self.pairs = tuple(validate_integers("pairs", pair, 2, minimum=0) for pair in pairs)
        self.mode = validate_choice("mode", mode, self.MODES)

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if len(x.shape) != len(self.pairs):
            raise self._make_shape_error(f"{len(self.pairs)} sample axes", x.shape)
        axes = list(zip(x.shape, self.pairs, strict=True))
        shape = tuple(size + sum(pair) for size, pair in axes)
        if self.mode == "constant":  # the adjoint of cropping
            key = (slice(None), *(slice(pair[0], pair[0] + size) for size, pair in axes))
            return tracer.apply(Gather(Selection("index", key, shape), True), x, shape=shape)
        check_memory(8 * sum(shape), f"padding to the shape {shape}")
        indices = [np.pad(np.arange(size), pair, self.mode) for size, pair in axes]  # type: ignore[call-overload]
        selection = Selection("index", (slice(None), *np.ix_(*indices)), x.shape)
        return tracer.apply(Gather(selection), x, shape=shape)


class Max(Layer):
    """The maximum over `axes`, which count the batch axis and are kept with size 1."""

    def __init__(self, axes: Sequence[int]) -> None:
        super().__init__()
        self.axes = tuple(axes)

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        axes, shape = set(validate_axes(self.axes, len(x.shape) + 1)), list(x.shape)
        for start in sorted(axis for axis in axes if axis - 1 not in axes):
            stop = next(axis for axis in range(start, len(shape) + 2) if axis not in axes)
            axis_groups = shape[: start - 1], shape[start - 1 : stop - 1], shape[stop - 1 :]
            height, width, channels = map(math.prod, axis_groups)
            image = tracer.view(x, (height, width, channels))
            x = tracer.apply(MaxPool2d((1, width)), image, shape=(height, 1, channels))
            shape[start - 1 : stop - 1] = [1] * (stop - start)
        return tracer.view(x, tuple(shape))
