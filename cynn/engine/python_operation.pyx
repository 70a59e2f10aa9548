"""The bridge from a plan to an operation written in Python."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from cynn.engine.arrays cimport allocate_batch, as_contiguous_array
from cynn.engine.operation cimport (
    Context32, Context64, KernelContext, Operation, Role, RowRange, get_address,
)

cnp.import_array()


@cython.final
cdef class PythonContext:
    """A `KernelContext` as Python code sees it, during one call. It returns copies."""

    cdef KernelContext context
    cdef object dtype

    cdef void* get_operand(self, Role role, Py_ssize_t index) except NULL:
        if self.context is None:
            raise RuntimeError("PythonContext was used after its call returned")
        if self.context.is_double:
            return (<Context64>self.context).get_operand(role, index, 0)
        return (<Context32>self.context).get_operand(role, index, 0)

    def read(self, role: int, shape: tuple[int, ...], index: int = 0) -> NDArray[Any]:
        cdef void* source = self.get_operand(role, index)
        cdef cnp.ndarray array = allocate_batch(self.context.batch_rows, shape, self.dtype)
        memcpy(cnp.PyArray_DATA(array), source, cnp.PyArray_NBYTES(array))
        return array

    def write(self, role: int, values: ArrayLike) -> None:
        """The caller has checked the shape of `values`."""
        cdef cnp.ndarray array = as_contiguous_array(values, self.dtype)
        memcpy(self.get_operand(role, 0), cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))

    def add_gradient(self, index: int, values: ArrayLike) -> None:
        """The caller has checked the shape of `values`."""
        cdef cnp.ndarray array = as_contiguous_array(values, self.dtype)
        cdef void* total = get_address(self.context, 1, index)
        self.context.kernels.axpby(total, 1, cnp.PyArray_DATA(array), 1, total,
                                   cnp.PyArray_SIZE(array))

    def add_loss(self, value: float) -> None:
        self.context.accumulators[0, 0] += value


@cython.final
cdef class PythonOperation(Operation):
    """Calls ``forward(context)`` and ``backward(context)``. The plan raises what they raise."""

    cdef object forward, backward

    def __init__(self, forward: Callable[[PythonContext], None],
                 backward: Callable[[PythonContext], None] | None = None) -> None:
        self.forward, self.backward = forward, backward

    cdef void call(self, KernelContext context, bint is_backward) noexcept with gil:
        cdef PythonContext wrapper = PythonContext()
        wrapper.context = context
        wrapper.dtype = np.dtype(np.float64 if context.is_double else np.float32)
        try:
            (self.backward if is_backward else self.forward)(wrapper)
        except BaseException as error:
            context.error = error
        wrapper.context = None

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        self.call(context, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        self.call(context, True)
