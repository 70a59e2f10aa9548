cimport cython
cimport numpy as cnp

from cynn.inference.stream_runner cimport StreamRunner
from cynn.layers.predictor cimport Predictor, Signature
from cynn.layers.runtime cimport Runtime


@cython.final
cdef class Streamer:
    cdef object snapshot
    cdef Runtime runtime
    cdef Predictor predictor
    cdef tuple input_shapes, output_shapes  # of one step
    cdef tuple idle_runners  # for data in the network's dtype, and for wider data

    cdef Signature get_signature(self, bint is_wide)
    cdef StreamRunner acquire_runner(self, bint is_wide)
    cdef int release_runner(self, StreamRunner runner, bint is_wide) except -1
    cdef StreamState create_state(self)
    cdef object process(self, object block, StreamState state, object out)


@cython.final
cdef class StreamState:
    cdef Streamer streamer
    cdef cnp.ndarray memory
    cdef int is_locked
