cimport cython

from cynn.inference.streaming cimport Streamer
from cynn.inference.workspace cimport Workspace
from cynn.layers.predictor cimport Predictor, Signature
from cynn.layers.runtime cimport Runtime


@cython.final
cdef class Frozen:
    cdef readonly object _snapshot
    cdef Runtime runtime
    cdef Predictor predictor, packed_predictor
    cdef Streamer streamer

    cdef list check_out(self, Signature signature, list arrays, object out)
    cdef object differentiate(self, object x, object next_grads)
    cdef Workspace lock_workspace(self, tuple shapes, bint is_wide, Py_ssize_t rows)
