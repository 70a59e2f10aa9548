"""Softmax and its logarithm, over the last axis."""

from cynn.engine.requirements import OpContext, Requirements

cimport cython

from cynn.engine.operation cimport AnyContext, Context32, Context64, KernelContext, RowRange
from cynn.layers.base cimport Layer


cdef void compute_softmax(Normalizing layer, AnyContext context, RowRange rows,
                          bint is_backward) noexcept nogil:
    cdef Py_ssize_t row = rows.start, class_count = context.sizes[0]
    cdef Py_ssize_t position_count = (rows.stop - row) * (context.out.shape[1] // class_count)
    if is_backward:
        context.kernels.softmax_backward(
            &context.out[row, 0], &context.next_grad[row, 0], &context.grad[row, 0],
            position_count, class_count, layer.is_logarithmic)
    else:
        context.kernels.softmax(&context.x[row, 0], &context.out[row, 0], position_count,
                                class_count, layer.is_logarithmic, NULL, NULL)


cdef class Normalizing(Layer):
    cdef bint is_logarithmic

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape:
            raise self._make_shape_error("a class axis", shape)
        return shape

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(
            cycles=12 * op_context.vectors + 10 * op_context.width / op_context.features,
            backward_reads=("out",), sizes=(op_context.features,), preferred_rows=16,
        )

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_softmax(self, <Context64>context, rows, False)
        else:
            compute_softmax(self, <Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_softmax(self, <Context64>context, rows, True)
        else:
            compute_softmax(self, <Context32>context, rows, True)


@cython.final
cdef class Softmax(Normalizing):
    """``exp(x) / sum(exp(x))`` over the last axis."""

    _outputs_probabilities = True


@cython.final
cdef class LogSoftmax(Normalizing):
    """``x - log(sum(exp(x)))`` over the last axis."""

    def __cinit__(self) -> None:
        self.is_logarithmic = True
