cimport cython
from libc.stdint cimport uint64_t

from cynn.engine.operation cimport KernelContext
from cynn.layers.base cimport Layer


cdef inline uint64_t mix(uint64_t word) noexcept nogil:
    word = (word ^ word >> 33) * 0xFF51AFD7ED558CCDULL
    word = (word ^ word >> 33) * 0xC4CEB9FE1A85EC53ULL
    return word ^ word >> 33


@cython.final
cdef class Dropout(Layer):
    cdef readonly double p
    cdef uint64_t seed, batches

    # Needs `run_prepare` on the same context, and the call index in context.sizes[0].
    cdef uint64_t get_batch_key(self, KernelContext context) noexcept nogil
