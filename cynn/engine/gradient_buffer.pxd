cimport cython
cimport numpy as cnp

from cynn.kernels.table cimport Kernels

cdef enum:
    EXTRA_ELEMENTS = 16  # at the end of `flat`, for the scalars that MPI reduces along with it


cdef struct Span:
    Py_ssize_t start, count


cdef inline Span intersect_partition(Py_ssize_t offset, Py_ssize_t size, Py_ssize_t total_size,
                                     int partition_index, int partition_count) noexcept nogil:
    """The range of one array that falls in a partition of `total_size`, cut at cache lines."""
    cdef Py_ssize_t lines = (total_size + 15) // 16
    cdef Py_ssize_t start = max(lines * partition_index // partition_count * 16 - offset, 0)
    cdef Py_ssize_t stop = min(lines * (partition_index + 1) // partition_count * 16 - offset, size)
    return Span(start, stop - start)


cdef inline Py_ssize_t pad_to_cache_line(Py_ssize_t size) noexcept nogil:
    return (size + 15) // 16 * 16


cdef int count_update_partitions(Py_ssize_t size, const Kernels* kernels, int threads) noexcept


cdef struct Segment:
    Py_ssize_t offset, size
    char* value
    char* grad          # the layer's own gradient
    Py_ssize_t copy_buffer, copy_offset, copy_count, copy_bytes  # the copies after the first
    bint is_matrix      # a weight, not a bias or a scale
    bint is_skipped


cdef struct SquaredNorms:
    double gradients, matrices


@cython.final
cdef class GradientBuffer:
    cdef const Kernels* kernels
    cdef const size_t* buffers  # the plan's
    cdef Segment* segments
    cdef Py_ssize_t count, trained_size, statistics_size
    cdef int partition_count
    cdef readonly cnp.ndarray flat, statistics
    cdef readonly list entries
    cdef readonly dict statistic_views
    cdef dict locations
    cdef object segment_memory

    # Sum the partitions' copies, in order.
    cdef void reduce(self) noexcept nogil
    # Unless `is_reduced`, reduce. Then add l2 * matrices to the sums, and return the norms.
    cdef SquaredNorms compute_norms(self, bint is_reduced, double l2) noexcept nogil
    # Reduce, and add scale * the sums to the layers' own gradients.
    cdef void add_to_layers(self, double scale) noexcept nogil
    cdef bint has_finite_statistics(self) noexcept nogil
