"""The operations that the graph passes themselves insert or inspect."""

from collections.abc import Hashable
from typing import Any

from cynn.engine.requirements import OpContext, Requirements

cimport cython
from libc.string cimport memcpy

from cynn.engine.operation cimport (
    INPUT, AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)


cdef class Primitive(Operation):
    """An operation without parameters whose backward reads no saved value."""

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(cycles=op_context.count_vectors(op_context.out_width),
                            backward_reads=())

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return 0


@cython.final
cdef class View(Primitive):
    """The input under a new identity, and perhaps a new shape. `remove_views` deletes these."""

    _forwards_gradient = _accepts_float64 = _is_permutation = True


cdef void copy(AnyContext context, RowRange rows) noexcept nogil:
    memcpy(&context.out[rows.start, 0], &context.x[rows.start, 0],
           (rows.stop - rows.start) * context.x.strides[0])


@cython.final
cdef class Copy(Primitive):
    """out = x, for a graph output that needs memory of its own."""

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            copy(<Context64>context, rows)
        else:
            copy(<Context32>context, rows)


cdef void narrow(Context32 context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t i
    cdef const double* x = <double*>&context.x[rows.start, 0]
    cdef float* out = &context.out[rows.start, 0]
    for i in range((rows.stop - rows.start) * context.out.shape[1]):
        out[i] = x[i]


cdef void widen(Context32 context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t i
    cdef const float* next_grad = &context.next_grad[rows.start, 0]
    cdef double* grad = <double*>&context.grad[rows.start, 0]
    for i in range((rows.stop - rows.start) * context.next_grad.shape[1]):
        grad[i] = next_grad[i]


@cython.final
cdef class Narrow(Primitive):
    """From float64 to float32. Its context is float32, so the input's view is twice as wide."""

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        narrow(<Context32>context, rows)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        widen(<Context32>context, rows)


cdef void fill(double value, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t i
    out = &context.out[rows.start, 0]
    for i in range((rows.stop - rows.start) * context.out.shape[1]):
        out[i] = value


@cython.final
cdef class Fill(Primitive):
    """A constant. It has no input."""

    cdef readonly double value

    def __init__(self, value: float) -> None:
        self.value = value

    @property
    def _expression_key(self) -> Hashable:
        return Fill, self.value

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            fill(self.value, <Context64>context, rows)
        else:
            fill(self.value, <Context32>context, rows)


cdef void scale(double factor, AnyContext context, RowRange rows) noexcept nogil:
    x = &context.x[rows.start, 0]
    context.kernels.axpby(x, factor, x, 0, &context.out[rows.start, 0],
                          (rows.stop - rows.start) * context.out.shape[1])


@cython.final
cdef class Scale(Primitive):
    """out = factor * x, for the gradient of a weighted loss."""

    cdef double factor

    def __init__(self, factor: float) -> None:
        self.factor = factor

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            scale(self.factor, <Context64>context, rows)
        else:
            scale(self.factor, <Context32>context, rows)


cdef void add(AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t count = (rows.stop - rows.start) * context.out.shape[1]
    out = &context.out[rows.start, 0]
    context.kernels.axpby(&context.x[rows.start, 0], 1, context.get_operand(INPUT, 1, rows.start),
                          1, out, count)
    context.kernels.activate(context.activation, out, out, count)


@cython.final
cdef class Add(Primitive):
    """The sum of two tensors of one shape: of two branches, or of their gradients."""

    _forwards_gradient = _accepts_float64 = True

    @property
    def _expression_key(self) -> Hashable:
        return Add

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return Operation._count_flops(self, shape, out_shape)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(cycles=3 * op_context.vectors, supports_fused_activation=True,
                            backward_reads=())

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            add(<Context64>context, rows)
        else:
            add(<Context32>context, rows)


cdef void check_indices(CheckIndices check, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t row, i
    cdef double index
    cdef double* failure = &context.accumulators[rows.partition_index, 0]
    for row in range(rows.start, rows.stop):
        for i in range(context.x.shape[1]):
            index = context.x[row, i]
            if not (check.minimum <= index <= check.maximum and index == <Py_ssize_t>index):
                if not failure[0]:
                    failure[0], failure[1] = 1 + context.first_row + row, index
                index = check.minimum
            context.out[row, i] = index


@cython.final
cdef class CheckIndices(Primitive):
    """Copies integers in [minimum, maximum]. Any other value fails the plan's run.

    That value is replaced by `minimum`, so the operations that follow index memory safely. A
    partition's accumulators hold its first failure: 1 + the row, and the value.

    Parameters
    ----------
    minimum, maximum : int
    description : str
        Names the values in the error message, such as "the indices of embedding 10 -> 4".
    """

    _is_differentiable = False

    cdef readonly Py_ssize_t minimum, maximum
    cdef readonly str description

    def __init__(self, minimum: int, maximum: int, description: str) -> None:
        self.minimum, self.maximum, self.description = minimum, maximum, description

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(cycles=3 * op_context.width, backward_reads=(), accumulator_size=2)

    def make_error(self, row: int, value: Any) -> ValueError:
        return ValueError(f"{self.description} must be integers from {self.minimum} to "
                          f"{self.maximum}, but row {row} has {value:.9g}")

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            check_indices(self, <Context64>context, rows)
        else:
            check_indices(self, <Context32>context, rows)
