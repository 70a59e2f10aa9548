"""An elementwise function of a tensor and a parameter that repeats along its last axis.

`prepared` holds a block of repetitions, so that even a parameter of one element fills the lanes.
"""

from cynn.arguments import validate_choice
from cynn.engine.requirements import OpContext, Requirements

cimport cython
from libc.string cimport memset

from cynn.engine.operation cimport (
    AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)
from cynn.kernels.table cimport MULTIPLY, PRELU, BinaryKind

cdef enum:
    PARAMETER_SIZE, BLOCK_SIZE  # indices of context.sizes

cdef dict KINDS = {"multiply": MULTIPLY, "prelu": PRELU}
cdef Py_ssize_t MAX_BLOCK_SIZE = 512  # unless the parameter is larger


cdef void forward(BinaryKind kind, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t offset, size = (rows.stop - rows.start) * context.x.shape[1]
    cdef Py_ssize_t block_size = context.sizes[BLOCK_SIZE]
    for offset from 0 <= offset < size by block_size:
        context.kernels.apply_binary(
            kind, &context.x[rows.start, 0] + offset, &context.prepared[0],
            &context.out[rows.start, 0] + offset, min(block_size, size - offset))


cdef void backward(BinaryKind kind, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t offset, count, size = (rows.stop - rows.start) * context.x.shape[1]
    cdef Py_ssize_t block_size = context.sizes[BLOCK_SIZE]
    cdef Py_ssize_t parameter_size = context.sizes[PARAMETER_SIZE]
    block_grad = &context.scratch[rows.partition_index, 0]
    block_total = block_grad + block_size
    memset(block_total, 0, block_size * context.kernels.itemsize)
    for offset from 0 <= offset < size by block_size:
        count = min(block_size, size - offset)
        context.kernels.apply_binary_backward(
            kind, &context.x[rows.start, 0] + offset, &context.prepared[0],
            &context.next_grad[rows.start, 0] + offset,
            &context.grad[rows.start, 0] + offset if context.requires_input_grad else NULL,
            block_grad, count)
        if context.requires_parameter_grads:
            context.kernels.axpby(block_total, 1, block_grad, 1, block_total, count)
    if context.requires_parameter_grads:
        context.kernels.reduce_sum_rows(
            block_total, block_size // parameter_size, parameter_size, parameter_size,
            context.get_gradient(0, rows.partition_index), True)


cdef void repeat_parameter(AnyContext context) noexcept nogil:
    cdef Py_ssize_t size = context.sizes[PARAMETER_SIZE]
    context.kernels.copy_matrix(context.get_parameter(0), 0, &context.prepared[0], size,
                                context.sizes[BLOCK_SIZE] // size, size)


@cython.final
cdef class ParameterBinary(Operation):
    cdef BinaryKind kind

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        if context.is_double:
            repeat_parameter(<Context64>context)
        else:
            repeat_parameter(<Context32>context)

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


def get_requirements(op_context: OpContext, function: str, parameter_size: int) -> Requirements:
    """For an operation whose one parameter has `parameter_size` elements: 1, or the last axis."""
    cdef ParameterBinary implementation = ParameterBinary()
    implementation.kind = KINDS[validate_choice("function", function, KINDS)]
    size = min(MAX_BLOCK_SIZE, op_context.rows * op_context.width)
    block_size = max(1, size // parameter_size) * parameter_size
    return Requirements(
        cycles=3 * op_context.vectors, backward_reads=("x",), prepared_size=block_size,
        prepare_tasks=1, scratch_size=2 * block_size if op_context.requires_backward else 0,
        sizes=(parameter_size, block_size), implementation=implementation)
