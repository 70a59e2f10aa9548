cimport cython
cimport numpy as cnp

from cynn.engine.plan cimport Plan


@cython.final
cdef class StreamRunner:
    cdef Plan step_plan, block_plan  # they lay out the state alike
    cdef Plan check_plan             # None without index checks
    cdef cnp.ndarray memory
    cdef Py_ssize_t input_row_bytes, output_row_bytes

    # On any number of steps. The arrays must not overlap. It returns -1 or, with `state`
    # unchanged and the error left in `check_plan`, the first step of a chunk with an invalid index.
    cdef Py_ssize_t process(self, void* state, const char* x, char* out,
                            Py_ssize_t step_count) noexcept nogil
