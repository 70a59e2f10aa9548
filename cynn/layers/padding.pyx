"""Operations on padded batches. Each takes (steps, features) and a checked length for each row."""

from collections.abc import Hashable

from cynn.engine.primitives import CheckIndices
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.base import Layer

cimport cython
from libc.string cimport memcpy, memset

from cynn.engine.operation cimport (
    INPUT, AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)

cdef enum:
    FEATURES  # index of context.sizes

cdef Py_ssize_t MAX_STEPS = 1 << 24  # a length is stored in a float32


def trace_lengths(layer: Layer, tracer: Tracer, x: Tensor, lengths: Tensor) -> Tensor:
    """Return `lengths`, checked to be integers from 1 to the number of steps in `x`."""
    if len(x.shape) != 2 or x.shape[0] > MAX_STEPS:
        raise layer._make_shape_error(
            f"(steps, features), with at most {MAX_STEPS} steps, when it gets lengths", x.shape)
    if lengths.shape not in ((), (1,)):
        raise layer._make_shape_error("one length for each row", lengths.shape, " as the lengths")
    return tracer.apply(CheckIndices(1, x.shape[0], f"the lengths of {layer.name}"), lengths)


cdef inline Py_ssize_t get_length(AnyContext context, Py_ssize_t row) noexcept nogil:
    return <Py_ssize_t>context.get_operand(INPUT, 1, row)[0]


cdef void zero_padding(AnyContext context, RowRange rows, bint is_backward) noexcept nogil:
    cdef Py_ssize_t row, size, itemsize = context.kernels.itemsize
    for row in range(rows.start, rows.stop):
        size = get_length(context, row) * context.sizes[FEATURES]
        source = &context.next_grad[row, 0] if is_backward else &context.x[row, 0]
        target = &context.grad[row, 0] if is_backward else &context.out[row, 0]
        memcpy(target, source, size * itemsize)
        memset(target + size, 0, (context.x.shape[1] - size) * itemsize)


@cython.final
cdef class ZeroPadding(Operation):
    """`x` with zeros at its padded steps, which it never reads."""

    _ignores_padding = True

    @property
    def _expression_key(self) -> Hashable:
        return ZeroPadding

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(cycles=op_context.vectors, backward_reads=("x",),
                            sizes=(op_context.features,))

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            zero_padding(<Context64>context, rows, False)
        else:
            zero_padding(<Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            zero_padding(<Context64>context, rows, True)
        else:
            zero_padding(<Context32>context, rows, True)


cdef void compute_masked_mean(AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t row, length, i, features = context.sizes[FEATURES]
    for row in range(rows.start, rows.stop):
        length, out = get_length(context, row), &context.out[row, 0]
        context.kernels.reduce_sum_rows(&context.x[row, 0], length, features, features, out, False)
        for i in range(features):
            out[i] /= length


cdef void compute_masked_mean_backward(AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t row, length, i, features = context.sizes[FEATURES]
    for row in range(rows.start, rows.stop):
        length, grad = get_length(context, row), &context.grad[row, 0]
        for i in range(features):
            grad[i] = context.next_grad[row, i] / length
        context.kernels.copy_matrix(grad, 0, grad + features, features, length - 1, features)
        memset(grad + length * features, 0,
               (context.grad.shape[1] - length * features) * context.kernels.itemsize)


@cython.final
cdef class MaskedMean(Operation):
    """The mean over the steps before each row's length."""

    _ignores_padding = True

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(cycles=op_context.vectors, backward_reads=("x",),
                            sizes=(op_context.features,))

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_masked_mean(<Context64>context, rows)
        else:
            compute_masked_mean(<Context32>context, rows)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_masked_mean_backward(<Context64>context, rows)
        else:
            compute_masked_mean_backward(<Context32>context, rows)
