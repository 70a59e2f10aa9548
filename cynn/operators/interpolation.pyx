"""Linear interpolation along one axis, or its adjoint. Each is the other's backward pass.

With a sample viewed as [outer, position, inner]:

    fine[:, j, :] = (1 - fraction[j]) coarse[:, lower[j], :] + fraction[j] coarse[:, upper[j], :]
"""

import math
from collections.abc import Hashable

import numpy as np

from cynn.engine.arrays import check_memory
from cynn.engine.requirements import OpContext, Requirements

cimport cython
from libc.string cimport memset

from cynn.engine.operation cimport (
    AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)
from cynn.kernels.table cimport Kernels

cdef enum:
    MIN_VECTOR_SIZE = 8  # a shorter inner axis is faster element by element than by a kernel call


@cython.final
cdef class InterpolationTable:
    cdef const Py_ssize_t[::1] lower, upper
    cdef const double[::1] fractions
    cdef Py_ssize_t outer_size, coarse_size, inner_size

    def __init__(self, coarse_shape: tuple[int, ...], axis: int, factor: int,
                 align_corners: bool) -> None:
        size = coarse_shape[axis]
        check_memory(48 * size * factor, f"interpolating to {size * factor} positions")
        if align_corners:
            positions = np.linspace(0, size - 1, size * factor)
        else:
            positions = np.clip((np.arange(size * factor) + 0.5) / factor - 0.5, 0, size - 1)
        self.lower = np.floor(positions).astype(np.intp)
        self.upper = np.ceil(positions).astype(np.intp)
        self.fractions = positions % 1
        self.outer_size, self.coarse_size = math.prod(coarse_shape[:axis]), size
        self.inner_size = math.prod(coarse_shape[axis + 1:])


cdef inline void add_scaled(const Kernels* kernels, cython.floating* a, double a_scale,
                            cython.floating* b, double b_scale, cython.floating* out,
                            Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    if count >= MIN_VECTOR_SIZE:
        kernels.axpby(a, a_scale, b, b_scale, out, count)
        return
    for i in range(count):
        out[i] = a[i] * <cython.floating>a_scale + b[i] * <cython.floating>b_scale


cdef void interpolate_rows(Interpolate operation, InterpolationTable table, AnyContext context,
                           RowRange rows, bint is_backward) noexcept nogil:
    cdef Py_ssize_t inner_size = table.inner_size, line_size = table.coarse_size * inner_size, j
    cdef double fraction
    cdef bint is_adjoint = operation.is_adjoint != is_backward
    coarse = &context.next_grad[rows.start, 0] if is_backward else &context.x[rows.start, 0]
    fine = &context.grad[rows.start, 0] if is_backward else &context.out[rows.start, 0]
    if is_adjoint:
        coarse, fine = fine, coarse
    for _ in range((rows.stop - rows.start) * table.outer_size):
        if is_adjoint:
            memset(coarse, 0, line_size * context.kernels.itemsize)
        for j in range(table.fractions.shape[0]):
            a, b = coarse + table.lower[j] * inner_size, coarse + table.upper[j] * inner_size
            fraction = table.fractions[j]
            if is_adjoint:
                add_scaled(context.kernels, a, 1, fine, 1 - fraction, a, inner_size)
                add_scaled(context.kernels, b, 1, fine, fraction, b, inner_size)
            else:
                add_scaled(context.kernels, a, 1 - fraction, b, fraction, fine, inner_size)
            fine += inner_size
        coarse += line_size


@cython.final
cdef class Interpolate(Operation):
    """Multiply the size of a sample's `axis` by `factor` or, if `is_adjoint`, divide it."""

    cdef readonly Py_ssize_t axis, factor
    cdef readonly bint align_corners, is_adjoint

    def __init__(self, axis: int, factor: int, align_corners: bool,
                 is_adjoint: bool = False) -> None:
        self.axis, self.factor = axis, factor
        self.align_corners, self.is_adjoint = align_corners, is_adjoint

    def create_adjoint(self) -> Interpolate:
        return Interpolate(self.axis, self.factor, self.align_corners, not self.is_adjoint)

    @property
    def _expression_key(self) -> Hashable:
        return Interpolate, self.axis, self.factor, self.align_corners, self.is_adjoint

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return 3 * max(math.prod(shape), math.prod(out_shape))

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        coarse_shape = op_context.out_shape if self.is_adjoint else op_context.shape
        cdef InterpolationTable table = InterpolationTable(coarse_shape, self.axis, self.factor,
                                                           self.align_corners)
        position_count = table.outer_size * len(table.fractions)
        position_cycles = 8 + 2 * op_context.count_vectors(table.inner_size)
        return Requirements(cycles=position_count * position_cycles, backward_reads=(),
                            layout=table)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            interpolate_rows(self, <InterpolationTable>context.layout, <Context64>context, rows,
                             False)
        else:
            interpolate_rows(self, <InterpolationTable>context.layout, <Context32>context, rows,
                             False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            interpolate_rows(self, <InterpolationTable>context.layout, <Context64>context, rows,
                             True)
        else:
            interpolate_rows(self, <InterpolationTable>context.layout, <Context32>context, rows,
                             True)
