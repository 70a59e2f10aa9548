cimport cython
cimport numpy as cnp

from cynn.engine.executor cimport CacheEntry, Executor
from cynn.engine.plan cimport Plan


@cython.final
cdef class Signature(CacheEntry):
    cdef readonly object graph
    cdef readonly tuple input_shapes, output_shapes, input_dtypes
    cdef readonly Py_ssize_t chunk_rows
    cdef readonly bint is_single
    cdef int threads, first_type_number  # the latter is -1 unless it has one input and one output
    cdef tuple is_wide, row_bytes, output_tags
    cdef list idle_plans  # for each power of two, a stack of the plans of that capacity, or None


@cython.final
cdef class Predictor:
    cdef object trace
    cdef readonly cnp.dtype dtype
    cdef readonly Executor executor
    cdef bint frozen
    cdef Signature last

    cpdef Signature get_signature(self, tuple shapes, tuple is_wide, bint is_single=*)
    cdef Signature find_signature(self, list arrays)
    cdef Signature match_last(self, object x)
    cpdef Plan create_plan(self, Signature signature, object mode, Py_ssize_t capacity, int threads)
    cdef double run_chunk(self, Signature signature, const void** buffers, Py_ssize_t rows,
                          Py_ssize_t first_row) except? -1
    cdef object run_array(self, Signature signature, cnp.ndarray x, cnp.ndarray out)
    cdef list run(self, Signature signature, list arrays, list outputs, double* loss,
                  Py_ssize_t first_row=*)


cpdef tuple find_wide_arrays(list arrays, cnp.dtype dtype)
