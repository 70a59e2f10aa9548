"""Pooling. The 1d and global layers also use 2d windows."""

import math
from typing import Any

from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.padding import MaskedMean, trace_lengths
from cynn.layers.window import Padding, Sizes, SlidingWindow

cimport cython

from cynn.engine.operation cimport (
    FORWARD, AnyContext, Context32, Context64, KernelContext, Phase, RowRange, split_rows,
)
from cynn.kernels.table cimport MAXIMUM, MEAN_WITHOUT_PADDING, MEAN_WITH_PADDING, PoolKind, Window
from cynn.layers.base cimport Layer
from cynn.layers.geometry cimport Geometry

cdef Py_ssize_t MAX_WINDOW_SIZE = 1 << 24  # an argmax index is stored in a float32


cdef void forward(PoolKind kind, AnyContext context, RowRange rows) noexcept nogil:
    """With several partitions, each computes a band of the output rows of every image."""
    cdef Window band = (<Geometry>context.layout).window
    cdef RowRange out_rows = split_rows(RowRange(0, band.height.out_size, 0, rows.partition_count),
                                        rows.partition_index % rows.partition_count)
    cdef Py_ssize_t row_size = band.width.out_size * band.channels, row
    cdef Py_ssize_t offset = out_rows.start * row_size
    cdef bint saves_argmax = kind == MAXIMUM and context.requires_input_grad
    band.height.out_size = out_rows.stop - out_rows.start
    band.height.pad_before -= out_rows.start * band.height.stride
    for row in range(rows.start, rows.stop if band.height.out_size else 0):
        out = &context.out[row, offset]
        context.kernels.pool(kind, &band, &context.x[row, 0], out,
                             &context.saved[row, offset] if saves_argmax else NULL)
        context.kernels.activate(context.activation, out, out, band.height.out_size * row_size)


cdef void backward(PoolKind kind, AnyContext context, RowRange rows) noexcept nogil:
    cdef const Window* window = &(<Geometry>context.layout).window
    cdef Py_ssize_t row
    for row in range(rows.start, rows.stop):
        context.kernels.pool_backward(kind, window, &context.next_grad[row, 0],
                                      &context.saved[row, 0] if kind == MAXIMUM else NULL,
                                      &context.grad[row, 0])


cdef class Pool(Layer):
    """The base of the pooling layers."""

    cdef PoolKind kind
    cdef readonly object _window

    cdef int configure(self, PoolKind kind, int axis_count, kernel_size, stride, padding) except -1:
        Layer.__init__(self)
        stride = kernel_size if stride is None else stride
        window = SlidingWindow(axis_count, kernel_size, stride, padding)
        if any([max(pair) >= size for pair, size in zip(window.padding_pairs, window.kernel_size)]):
            raise ValueError(f"padding must be less than kernel_size; got {padding=} and "
                             f"{kernel_size=}")
        if math.prod(window.kernel_size) > MAX_WINDOW_SIZE:
            raise ValueError(f"kernel_size must cover at most {MAX_WINDOW_SIZE} elements; "
                             f"got {kernel_size!r}")
        self.kind, self._window = kind, window
        return 0

    @property
    def name(self) -> str:
        return f"{type(self).__name__.lower()} {self._window or ''}".strip()

    @property
    def _is_max_pool(self) -> bool:
        return self.kind == MAXIMUM

    def config(self) -> dict[str, Any]:
        average_config = {"count_include_pad": self.kind == MEAN_WITH_PADDING}
        return self._window.config() | ({} if self.kind == MAXIMUM else average_config)

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._window.get_output_sizes(self, shape) + shape[len(shape) - 1:]

    def _get_axes(self, shape: tuple[int, ...]) -> tuple[Axis, Axis]:
        return self._window.get_axes(shape)

    def _get_tiling(self, shape: tuple[int, ...]) -> tuple[Axis, Axis] | None:
        axes = self._get_axes(shape)
        return axes if self.kind == MAXIMUM and all([axis.is_tiled for axis in axes]) else None

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        height, width = self._get_axes(op_context.shape)
        access_count = height.out_size * width.out_size * (height.kernel * width.kernel + 1)
        is_small_batch = op_context.rows < op_context.threads and height.out_size > 1
        return Requirements(
            cycles=1.5 * access_count * op_context.count_vectors(op_context.features),
            backward_reads=(), supports_fused_activation=True,
            saved_size=math.prod(op_context.out_shape) if self.kind == MAXIMUM else 0,
            layout=Geometry(height, width, op_context.features), standalone=is_small_batch,
            partitions_within_rows=is_small_batch, follows_producer=True,
        )

    cdef RowRange get_partition(self, KernelContext context, Phase phase, RowRange batch,
                                int partition_index) noexcept nogil:
        if phase == FORWARD and batch.stop - batch.start < batch.partition_count:
            return RowRange(batch.start, batch.stop, partition_index, batch.partition_count)
        return split_rows(batch, partition_index)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            forward(self.kind, <Context64>context, rows)
        else:
            forward(self.kind, <Context32>context, rows)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            backward(self.kind, <Context64>context, rows)
        else:
            backward(self.kind, <Context32>context, rows)


@cython.final
cdef class MaxPool2d(Pool):
    """The largest value in each window of ``(batch, height, width, channels)``.

    Parameters
    ----------
    kernel_size : int or pair of int
    stride : int or pair of int, optional
        By default `kernel_size`.
    padding : int, tuple, "valid" or "same"
        Padded positions are excluded from the maximum.
    """

    def __init__(self, kernel_size: Sizes = 2, *, stride: Sizes | None = None,
                 padding: Padding = 0) -> None:
        self.configure(MAXIMUM, 2, kernel_size, stride, padding)


@cython.final
cdef class MaxPool1d(Pool):
    """`MaxPool2d` for ``(batch, length, channels)``."""

    def __init__(self, kernel_size: Sizes = 2, *, stride: Sizes | None = None,
                 padding: Padding = 0) -> None:
        self.configure(MAXIMUM, 1, kernel_size, stride, padding)


cdef inline PoolKind get_mean_kind(bint count_include_pad):
    return MEAN_WITH_PADDING if count_include_pad else MEAN_WITHOUT_PADDING


@cython.final
cdef class AvgPool2d(Pool):
    """The mean of each window of ``(batch, height, width, channels)``.

    Parameters
    ----------
    kernel_size, stride, padding
        As for `MaxPool2d`.
    count_include_pad : bool
        Whether padding counts as zeros, or is left out of the mean.
    """

    def __init__(self, kernel_size: Sizes = 2, *, stride: Sizes | None = None,
                 padding: Padding = 0, count_include_pad: bool = True) -> None:
        self.configure(get_mean_kind(count_include_pad), 2, kernel_size, stride, padding)


@cython.final
cdef class AvgPool1d(Pool):
    """`AvgPool2d` for ``(batch, length, channels)``."""

    def __init__(self, kernel_size: Sizes = 2, *, stride: Sizes | None = None,
                 padding: Padding = 0, count_include_pad: bool = True) -> None:
        self.configure(get_mean_kind(count_include_pad), 1, kernel_size, stride, padding)


@cython.final
cdef class GlobalAvgPool(Pool):
    """The mean of each channel: from ``(batch, ..., channels)`` to ``(batch, channels)``.

    In a `Model`, ``layer(x, lengths)`` takes ``(batch, steps, channels)``, and averages each row's
    steps up to its length.
    """

    _input_counts = (1, 2)

    def __cinit__(self) -> None:
        self.kind = MEAN_WITH_PADDING

    def config(self) -> dict[str, Any]:
        return {}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) < 2:
            raise self._make_shape_error("at least one spatial axis before the channel axis", shape)
        return shape[len(shape) - 1:]

    def _trace(self, tracer: Tracer, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        shape = self._output_shape(x.shape)
        if lengths is None:
            return tracer.apply(self, x, shape=shape)
        return tracer.apply(MaskedMean(), x, trace_lengths(self, tracer, x, lengths), shape=shape)

    def _get_axes(self, shape: tuple[int, ...]) -> tuple[Axis, Axis]:
        *leading_sizes, width, channels = shape
        image_shape = math.prod(leading_sizes), width
        return SlidingWindow(2, image_shape, 1, 0).get_axes((*image_shape, channels))
