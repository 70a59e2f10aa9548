"""A plan's parameter gradients, summed over the batch."""

from collections.abc import Callable, Hashable, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.engine.arrays import allocate
from cynn.engine.operation import Operation
from cynn.engine.parameter import Parameter
from cynn.engine.schedule import Location

cimport cython
cimport numpy as cnp
from libc.math cimport isfinite

from cynn.engine.team cimport run_tasks
from cynn.engine.threads cimport MAX_PARTITIONS, get_partition_count
from cynn.kernels.dispatch cimport get_kernels

cnp.import_array()

cdef double UPDATE_CYCLES = 12  # per vector of parameters: reduction, norm and one Adam step
cdef Py_ssize_t MIN_VECTORS_TO_PARTITION = 512  # below this, a barrier costs more than it saves


cdef inline char* get_data(cnp.ndarray array) noexcept nogil:
    return <char*>cnp.PyArray_DATA(array)


cdef int count_update_partitions(Py_ssize_t size, const Kernels* kernels, int threads) noexcept:
    return get_partition_count(UPDATE_CYCLES * size / kernels.lanes, threads)


cdef struct Reduction:
    bint sums_copies, computes_norms
    double l2
    double layer_scale  # if not 0, add the sums times this to the layers' gradients


cdef SquaredNorms reduce_partition(GradientBuffer buffer, Reduction task, int index) noexcept nogil:
    cdef const Kernels* kernels = buffer.kernels
    cdef SquaredNorms norms = SquaredNorms(0, 0)
    cdef Segment* segment
    cdef Span span
    cdef Py_ssize_t i, copy, offset
    cdef char* total
    cdef char* copies
    for i in range(buffer.count):
        segment = &buffer.segments[i]
        span = intersect_partition(segment.offset, segment.size, buffer.trained_size, index,
                                   buffer.partition_count)
        if span.count <= 0 or segment.is_skipped:
            continue
        offset = span.start * kernels.itemsize
        total = get_data(buffer.flat) + segment.offset * kernels.itemsize + offset
        copies = <char*>(buffer.buffers[segment.copy_buffer] + segment.copy_offset + offset)
        for copy in range(segment.copy_count if task.sums_copies else 0):
            kernels.axpby(total, 1, copies + copy * segment.copy_bytes, 1, total, span.count)
        if task.l2 and segment.is_matrix:
            kernels.axpby(total, 1, segment.value + offset, task.l2, total, span.count)
            norms.matrices += kernels.sum_squares(segment.value + offset, span.count)
        if task.computes_norms and buffer.partition_count > 1:  # while it is in cache
            norms.gradients += kernels.sum_squares(total, span.count)
        if task.layer_scale:
            kernels.axpby(segment.grad + offset, 1, total, task.layer_scale, segment.grad + offset,
                          span.count)
    if task.computes_norms and buffer.partition_count == 1:  # in one call: the padding is zero
        norms.gradients = kernels.sum_squares(get_data(buffer.flat), buffer.trained_size)
    return norms


cdef struct ReductionTask:
    void* buffer
    Reduction reduction
    SquaredNorms* norms


cdef void run_reduction_task(void* data, int index) noexcept nogil:
    cdef ReductionTask* task = <ReductionTask*>data
    task.norms[index] = reduce_partition(<GradientBuffer>task.buffer, task.reduction, index)


cdef SquaredNorms run_reduction(GradientBuffer buffer, Reduction reduction) noexcept nogil:
    cdef SquaredNorms norms[MAX_PARTITIONS]
    cdef ReductionTask task = ReductionTask(<void*>buffer, reduction, &norms[0])
    cdef int index
    run_tasks(run_reduction_task, &task, buffer.partition_count)
    for index in range(1, buffer.partition_count):
        norms[0].gradients += norms[index].gradients
        norms[0].matrices += norms[index].matrices
    return norms[0]


@cython.final
cdef class GradientBuffer:
    """One flat array: the trained parameters' sums, the batch's statistics, then EXTRA_ELEMENTS.

    Where several partitions add to one parameter, the first uses `flat` and each of the others a
    copy in the workspace.

    Parameters
    ----------
    trained : list of (layer, Parameter, number of copies)
    statistics : dict
        The size of each, under a key for `get_locations`.
    reserve : callable
        Returns the location of a number of bytes in the workspace.
    shared_arrays : mapping
        Plans that run one at a time share `flat` through this.
    """

    def __init__(self, trained: list[tuple[Operation, Parameter, int]],
                 statistics: dict[Hashable, int], dtype: np.dtype[Any], threads: int,
                 stage_partition_count: int, reserve: Callable[[int], Location],
                 shared_arrays: MutableMapping[Hashable, NDArray[Any]]) -> None:
        self.kernels, self.count = get_kernels(dtype), len(trained)
        parameters = tuple([parameter for _, parameter, _ in trained])
        self.trained_size = sum([pad_to_cache_line(entry.storage.size) for entry in parameters])
        self.statistics_size = sum(statistics.values())
        size = self.trained_size + self.statistics_size + <int>EXTRA_ELEMENTS
        self.flat = shared_arrays.get((parameters, size))
        if self.flat is None:
            self.flat = shared_arrays[parameters, size] = allocate((size,), dtype)
        self.statistics = self.flat[self.trained_size:self.trained_size + self.statistics_size]
        self.segment_memory = np.zeros(self.count * sizeof(Segment), np.uint8)
        self.segments = <Segment*>get_data(self.segment_memory)
        self.partition_count = count_update_partitions(self.trained_size, self.kernels, threads)
        if self.trained_size > MIN_VECTORS_TO_PARTITION * self.kernels.lanes:
            self.partition_count = max(self.partition_count, stage_partition_count)

        self.entries, self.locations, self.statistic_views, offset = [], {}, {}, 0
        for index, (layer, parameter, copy_count) in enumerate(trained):
            size = parameter.storage.size
            total, copy_bytes = self.flat[offset:offset + size], pad_to_cache_line(size)
            copy_bytes *= dtype.itemsize
            copies = reserve((copy_count - 1) * copy_bytes)
            self.segments[index] = Segment(
                offset, size, get_data(parameter.storage), get_data(parameter.grad_storage),
                copies.buffer, copies.offset, copy_count - 1, copy_bytes,
                parameter.storage.ndim > 1, False)
            self.entries.append((layer, parameter, total))
            self.locations[parameter] = [Location.from_array(total)] + [
                copies.advance(copy * copy_bytes) for copy in range(copy_count - 1)]
            offset += pad_to_cache_line(size)
        for key, size in statistics.items():
            self.statistic_views[key] = self.flat[offset:offset + size]
            self.locations[key] = [Location.from_array(self.statistic_views[key])]
            offset += size

    def get_locations(self, key: Hashable) -> list[Location]:
        """Return the locations of the copies of a parameter's sum, or that of a statistic."""
        return self.locations.get(key, [])

    cdef void reduce(self) noexcept nogil:
        run_reduction(self, Reduction(True, False, 0, 0))

    cdef SquaredNorms compute_norms(self, bint is_reduced, double l2) noexcept nogil:
        return run_reduction(self, Reduction(not is_reduced, True, l2, 0))

    cdef void add_to_layers(self, double scale) noexcept nogil:
        run_reduction(self, Reduction(True, False, 0, scale))

    cdef bint has_finite_statistics(self) noexcept nogil:
        return not self.statistics_size or isfinite(
            self.kernels.sum_squares(get_data(self.statistics), self.statistics_size))
