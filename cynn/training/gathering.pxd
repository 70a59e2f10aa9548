# Copy a shuffled batch's rows into a contiguous buffer.

from cython.parallel cimport prange
from libc.string cimport memcpy

from cynn.engine.system cimport prefetch
from cynn.engine.threads cimport get_partition_count, get_team_size, get_thread_limit

cdef enum:
    MAX_PREFETCHED_BYTES = 32 * 1024  # more would evict the network from the cache
    COPIED_BYTES_PER_CYCLE = 8


cdef inline void copy_rows(const char* source, const Py_ssize_t* order, Py_ssize_t start,
                           Py_ssize_t stop, Py_ssize_t row_bytes, char* target) noexcept nogil:
    cdef Py_ssize_t row
    if row_bytes == 4:  # labels: a call of memcpy would cost more than the copy
        for row in range(start, stop):
            memcpy(target + 4 * row, source + 4 * order[row], 4)
    else:
        for row in range(start, stop):
            memcpy(target + row * row_bytes, source + order[row] * row_bytes, row_bytes)


cdef inline void gather_rows(const char* source, const Py_ssize_t* order, Py_ssize_t rows,
                             Py_ssize_t row_bytes, char* target) noexcept nogil:
    cdef int index, count = get_partition_count(<double>rows * row_bytes / COPIED_BYTES_PER_CYCLE,
                                                get_thread_limit())
    if count > 1:
        for index in prange(count, num_threads=get_team_size(count)):
            copy_rows(source, order, rows * index // count, rows * (index + 1) // count, row_bytes,
                      target)
    else:
        copy_rows(source, order, 0, rows, row_bytes, target)


cdef inline void prefetch_rows(const char* source, const Py_ssize_t* order, Py_ssize_t rows,
                               Py_ssize_t row_bytes) noexcept nogil:
    """Shuffled rows miss the cache. Prefetched a step early, they arrive while it computes."""
    cdef Py_ssize_t row, offset
    for row in range(min(rows, <Py_ssize_t>MAX_PREFETCHED_BYTES // max(row_bytes, 1))):
        for offset in range(row_bytes - 1, 0, -64):
            prefetch(source + order[row] * row_bytes + offset)
        prefetch(source + order[row] * row_bytes)
