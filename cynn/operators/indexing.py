"""Indexing, transposing and summing, traced to a `Gather` or its adjoint."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cynn.arguments import is_sequence, validate_integer
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.base import Layer
from cynn.operators.arithmetic import apply_binary
from cynn.operators.gather import Gather
from cynn.operators.selection import Selection


def validate_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """Return distinct non-negative axes, none of which is the batch axis."""
    entries = axis if is_sequence(axis) else (0 if axis is None else axis,)
    axes = tuple(validate_integer("axis", entry, -rank, rank - 1) % rank for entry in entries)
    if 0 in axes:
        raise ValueError(f"axis={axis} includes the batch axis, 0, and would mix rows")
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={axis} repeats an axis")
    return axes


def _encode_index(entry: Any) -> Any:
    if entry is None or entry is Ellipsis:
        return entry and "..."
    try:
        if isinstance(entry, slice):
            bounds = entry.start, entry.stop, entry.step
            return tuple(None if bound is None else operator.index(bound) for bound in bounds)
        array = np.array(entry)
        if array.dtype.kind in "iu" or (array.dtype == bool and array.ndim):
            return array if array.ndim else int(array)
    except TypeError:
        pass
    raise ValueError(f"an index must be an integer, a slice, None, ... or an array, got {entry!r}")


class Index(Layer):
    """``x[key]``. In `key`, a slice is a tuple of its three numbers, and the ellipsis "..."."""

    def __init__(self, key: Sequence[Any]) -> None:
        super().__init__()
        self.key = tuple(key)

    @classmethod
    def from_key(cls, key: Sequence[Any]) -> Index:
        return cls(tuple(map(_encode_index, key)))

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        key = tuple(
            slice(*entry) if isinstance(entry, tuple) else ... if isinstance(entry, str) else entry
            for entry in self.key
        )
        message = "this index would mix rows: start it with ':', as in x[:, :3]"
        if not _takes_all_rows(key, len(x.shape)):
            raise ValueError(message)
        selection = Selection("index", key, x.shape)
        try:
            shapes = [
                selection.apply(np.broadcast_to(np.int8(0), (rows, *x.shape))).shape
                for rows in (1, 2)
            ]
        except (IndexError, TypeError) as error:
            raise ValueError(f"cannot index the shape {(None, *x.shape)}: {error}") from None
        if [shape[:1] for shape in shapes] != [(1,), (2,)]:  # separated index arrays go first
            raise ValueError(message)
        shape = shapes[0][1:]
        if all(entry is None or entry is Ellipsis or _is_full_slice(entry) for entry in key):
            return tracer.view(x, shape)
        return tracer.apply(Gather(selection), x, shape=shape)


def _takes_all_rows(key: tuple[Any, ...], sample_rank: int) -> bool:
    if not key or key[0] is not Ellipsis:
        return not key or (isinstance(key[0], slice) and key[0] in (slice(None), slice(0, None)))
    indexed_axis_count = sum(
        entry.ndim if isinstance(entry, np.ndarray) and entry.dtype == bool else entry is not None
        for entry in key[1:]
    )
    return indexed_axis_count <= sample_rank


def _is_full_slice(entry: object) -> bool:
    return isinstance(entry, slice) and entry == slice(None)


class Transpose(Layer):
    """``x.transpose(0, *axes)``."""

    def __init__(self, axes: Sequence[int]) -> None:
        super().__init__()
        self.axes = tuple(axes)

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if sorted(self.axes) != list(range(1, len(x.shape) + 1)):
            raise self._make_shape_error(f"{len(self.axes)} sample axes", x.shape)
        shape = tuple(x.shape[axis - 1] for axis in self.axes)
        moved_axes = [axis for axis in self.axes if x.shape[axis - 1] > 1]
        if moved_axes == sorted(moved_axes):
            return tracer.view(x, shape)
        return tracer.apply(
            Gather(Selection("transpose", (0, *self.axes), x.shape)), x, shape=shape
        )


class Sum(Layer):
    """The sum or the mean over `axes`, which count the batch axis."""

    def __init__(self, axes: Sequence[int], keepdims: bool = False, mean: bool = False) -> None:
        super().__init__()
        self.axes, self.keepdims, self.mean = tuple(axes), bool(keepdims), bool(mean)

    @property
    def name(self) -> str:
        return "mean" if self.mean else "sum"

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        axes = validate_axes(self.axes, len(x.shape) + 1)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape, 1))
        count = math.prod(x.shape) // math.prod(shape)
        if count > 1:  # a sum is the adjoint of a broadcast
            x = tracer.apply(Gather(Selection("broadcast", x.shape, shape), True), x, shape=shape)
            if self.mean:
                x = apply_binary(tracer, "divide", x, np.array(count))
        if not self.keepdims:
            shape = tuple(size for axis, size in enumerate(shape, 1) if axis not in axes)
        return tracer.view(x, shape)
