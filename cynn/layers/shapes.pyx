"""Layers that only rearrange a sample."""

import math
from typing import Any

from cynn.arguments import is_sequence, validate_integer
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer

cimport cython

from cynn.engine.operation cimport AnyContext, Context32, Context64, KernelContext, RowRange
from cynn.layers.base cimport Layer


@cython.final
cdef class Flatten(Layer):
    """Join all axes of a sample into one."""

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor:
        return tracer.view(x, (math.prod(x.shape),))


@cython.final
cdef class Reshape(Layer):
    """Give each sample a new shape.

    Parameters
    ----------
    *shape : int, or one tuple of int
        Without the batch axis. One size may be -1.
    """

    cdef readonly tuple shape

    def __init__(self, *shape: Any) -> None:
        Layer.__init__(self)
        sizes = shape[0] if len(shape) == 1 and is_sequence(shape[0]) else shape
        self.shape = tuple([validate_integer("each size", size, -1) for size in sizes])
        if self.shape.count(-1) > 1 or 0 in self.shape:
            raise ValueError(f"Reshape takes positive sizes and at most one -1, got {self.shape}")

    @property
    def name(self) -> str:
        return f"reshape {self.shape}"

    def config(self) -> dict[str, Any]:
        return {"shape": self.shape}

    @classmethod
    def _from_config(cls, config: dict[str, Any]) -> Reshape:
        return cls(config["shape"])

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor:
        width, fixed_size = math.prod(x.shape), abs(math.prod(self.shape))
        shape = tuple([width // fixed_size if size == -1 else size for size in self.shape])
        if math.prod(shape) != width:
            count = f"a multiple of {fixed_size}" if -1 in self.shape else fixed_size
            raise self._make_shape_error(f"{count} values", x.shape)
        return tracer.view(x, shape)


cdef void transpose(AnyContext context, RowRange rows, bint is_backward) noexcept nogil:
    cdef Py_ssize_t row, height = context.sizes[0], width = context.sizes[1]
    for row in range(rows.start, rows.stop):
        if is_backward:
            context.kernels.transpose(&context.next_grad[row, 0], width, height, height,
                                      &context.grad[row, 0], width)
        else:
            context.kernels.transpose(&context.x[row, 0], height, width, width,
                                      &context.out[row, 0], height)


cdef class Rotation(Layer):
    """Moves a sample's first axes behind the others, which transposes it as a matrix."""

    _is_permutation = _accepts_float64 = True

    def _count_moved_axes(self, shape: tuple[int, ...]) -> int:
        return 1

    def _get_matrix_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        count = self._count_moved_axes(shape)
        return math.prod(shape[:count]), math.prod(shape[count:])

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor:
        if not x.shape:
            raise self._make_shape_error("an axis of channels", x.shape)
        count = self._count_moved_axes(x.shape)
        shape = x.shape[count:] + x.shape[:count]
        if 1 in self._get_matrix_shape(x.shape):
            return tracer.view(x, shape)
        return tracer.apply(self, x, shape=shape)

    def _trace_inverse(self, tracer: Tracer, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tracer.apply(ChannelsFirst() if isinstance(self, ChannelsLast) else ChannelsLast(),
                            y, shape=shape)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(cycles=6 * op_context.vectors, backward_reads=(),
                            sizes=self._get_matrix_shape(op_context.shape))

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            transpose(<Context64>context, rows, False)
        else:
            transpose(<Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            transpose(<Context64>context, rows, True)
        else:
            transpose(<Context32>context, rows, True)


@cython.final
cdef class ChannelsLast(Rotation):
    """From ``(batch, channels, ...)``, as PyTorch and ONNX hold images, to cynn's order."""


@cython.final
cdef class ChannelsFirst(Rotation):
    """From cynn's ``(batch, ..., channels)`` to ``(batch, channels, ...)``."""

    def _count_moved_axes(self, shape: tuple[int, ...]) -> int:
        return len(shape) - 1
