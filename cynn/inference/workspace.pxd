cimport cython
cimport numpy as cnp

from cynn.engine.executor cimport CacheEntry
from cynn.engine.plan cimport Plan
from cynn.inference.stream_runner cimport StreamRunner


@cython.final
cdef class Workspace(CacheEntry):
    cdef Plan prediction, differentiation
    cdef Py_ssize_t capacity, width, out_width, itemsize, input_row_bytes
    cdef cnp.ndarray memory, out, next_grad, grad
    cdef int is_locked
    # With an open time axis, these replace the plans. `predict` uses the second state.
    cdef StreamRunner stream
    cdef cnp.ndarray state, sequence_state

    # On any number of rows, `capacity` at a time. The arrays must not overlap. They return the
    # first row of a chunk that failed, or -1.
    cdef Py_ssize_t predict(self, const char* x, char* out, Py_ssize_t rows) noexcept nogil
    cdef Py_ssize_t compute_vjp(self, const char* x, const char* next_grad, char* grad,
                                Py_ssize_t rows) noexcept nogil
    cdef Py_ssize_t compute_jacobian(self, const char* x, char* result,
                                     Py_ssize_t rows) noexcept nogil
    cdef Py_ssize_t predict_sequence(self, const char* x, char* out, Py_ssize_t rows) noexcept nogil
    cdef Py_ssize_t process(self, const char* x, char* out, Py_ssize_t rows) noexcept nogil
    cdef void reset_state(self) noexcept nogil
    cdef int run_forward(self, const char* x, Py_ssize_t rows) noexcept nogil
    cdef void clear_errors(self) noexcept nogil
