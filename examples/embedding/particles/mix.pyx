# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
# cython: freethreading_compatible=True
"""A compiled layer of one's own, on cynn's matrix kernel: out = x + x W."""

import numpy as np

import cynn

from cynn.engine.operation cimport AnyContext, Context32, Context64, KernelContext, RowRange
from cynn.kernels.table cimport GemmArgs, make_gemm_args
from cynn.layers.base cimport Layer


cdef void forward(AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t row, i, width = context.x.shape[1]
    cdef GemmArgs args = make_gemm_args(&context.x[rows.start, 0], context.get_parameter(0),
                                        &context.out[rows.start, 0], rows.stop - rows.start, width,
                                        width)
    context.kernels.gemm(&args)
    for row in range(rows.start, rows.stop):
        for i in range(width):
            context.out[row, i] += context.x[row, i]


cdef void backward(AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t row, i, width = context.x.shape[1], row_count = rows.stop - rows.start
    next_grad = &context.next_grad[rows.start, 0]
    cdef GemmArgs args
    if context.requires_input_grad:  # next_grad + next_grad W'
        args = make_gemm_args(next_grad, context.get_parameter(0), &context.grad[rows.start, 0],
                              row_count, width, width)
        args.b_row_stride, args.b_column_stride = 1, width
        context.kernels.gemm(&args)
        for row in range(rows.start, rows.stop):
            for i in range(width):
                context.grad[row, i] += context.next_grad[row, i]
    if context.requires_parameter_grads:  # x' next_grad, added to this partition's sum
        args = make_gemm_args(&context.x[rows.start, 0], next_grad,
                              context.get_gradient(0, rows.partition_index), width, row_count,
                              width)
        args.a_row_stride, args.a_column_stride, args.accumulate = 1, width, True
        context.kernels.gemm(&args)


cdef class Mix(Layer):
    """Each feature, plus a learnt mixture of all."""

    cdef readonly Py_ssize_t features

    def __init__(self, features):
        Layer.__init__(self)
        self.add_parameter("weight", np.zeros((features, features)))
        self.features = features

    def config(self):
        return {"features": self.features}

    def _output_shape(self, shape):
        if shape != (self.features,):
            raise ValueError(f"{self.name} expects {self.features} features, got {shape}")
        return shape

    def _get_requirements(self, op_context):
        cycles = op_context.width * op_context.vectors
        return cynn.Requirements(cycles=cycles, backward_reads=("x",))

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            forward(<Context64>context, rows)
        else:
            forward(<Context32>context, rows)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            backward(<Context64>context, rows)
        else:
            backward(<Context32>context, rows)
