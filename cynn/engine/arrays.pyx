"""Arrays at the boundary: converting what users pass, and allocating what compiled code fills."""

import math
import os

import numpy as np

from cynn.tables import read_array

cimport cython
cimport numpy as cnp
from cython.parallel cimport prange

from cynn.engine.system cimport SANITIZED
from cynn.engine.threads cimport get_partition_count, get_team_size, get_thread_limit

cnp.import_array()

MAX_DIMENSIONS: int = 16
EXACT_BUFFERS: bool = SANITIZED  # nothing shares an allocation, so that any overrun is detected
cdef double CHECKSUM_BYTES_PER_CYCLE = 24
cdef double MIN_ALIGNED_SIZE = 1 << 16  # aligning a result takes a microsecond
cdef object PHYSICAL_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_memory(size: float, description: str) -> None:
    """Raise MemoryError beyond physical memory: overcommit would defer it to the OOM killer."""
    if size > PHYSICAL_BYTES:
        raise MemoryError(f"{description} needs {size / 2**30:.3g} GiB, and this machine has "
                          f"{PHYSICAL_BYTES / 2**30:.3g}")


def allocate(shape: tuple[int, ...], dtype: Any, zeroed: bool = True) -> NDArray[Any]:
    """An array that starts on a cache line."""
    size, make = math.prod(shape) * np.dtype(dtype).itemsize, np.zeros if zeroed else np.empty
    check_memory(size, f"an array of shape {shape}")
    if SANITIZED:  # no padding, so that AddressSanitizer detects any overrun
        return make(shape, dtype)
    cdef cnp.ndarray raw = make(size + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -<Py_ssize_t>cnp.PyArray_DATA(raw) & 63)


cpdef cnp.ndarray as_numeric_array(object x, str name="x", tuple columns=None):
    """`x` as an array of real numbers, without a copy if it is one. See `tables.read_array`."""
    if cnp.PyArray_CheckExact(x) and (cnp.PyArray_ISFLOAT(<cnp.ndarray>x)
                                      or cnp.PyArray_ISINTEGER(<cnp.ndarray>x)):
        return x
    return read_array(x, name, columns)


cdef cnp.ndarray convert_labels(cnp.ndarray x):
    """From int64 to float32. Setting up NumPy's cast takes a tenth of a small training step."""
    cdef cnp.ndarray result = cnp.PyArray_SimpleNew(cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x),
                                                    cnp.NPY_FLOAT)
    cdef const cnp.int64_t* source = <cnp.int64_t*>cnp.PyArray_DATA(x)
    cdef float* target = <float*>cnp.PyArray_DATA(result)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(x)):
        target[i] = <float>source[i]
    return result


cpdef cnp.ndarray as_contiguous_array(object x, cnp.dtype dtype, str name="x"):
    """`x` as a contiguous array of `dtype`, without a copy if it is one."""
    if is_contiguous_array(x, dtype.type_num):
        return x
    if is_contiguous_array(x, cnp.NPY_INT64) and dtype.type_num == cnp.NPY_FLOAT and (
            cnp.PyArray_SIZE(x) < MIN_ALIGNED_SIZE):
        return convert_labels(x)
    cdef cnp.ndarray array = as_numeric_array(x, name)
    if cnp.PyArray_SIZE(array) > 1 << 28:  # it may be a broadcast view, or mapped from disk
        check_memory(array.size * dtype.itemsize, f"{name} as {dtype}")
    return cnp.PyArray_FROM_OTF(array, dtype.type_num,
                                cnp.NPY_ARRAY_CARRAY_RO | cnp.NPY_ARRAY_FORCECAST)


cdef bint has_shape(cnp.ndarray x, int first_axis, tuple shape) except -1:
    """Whether x.shape[first_axis:] == shape."""
    cdef int axis
    if cnp.PyArray_NDIM(x) != first_axis + len(shape):
        return False
    for axis in range(len(shape)):
        if cnp.PyArray_DIM(x, first_axis + axis) != <Py_ssize_t>shape[axis]:
            return False
    return True


cdef list validate_out(object out, object structure, list shapes, cnp.dtype dtype):
    """Return the arrays of a caller's `out`, which compiled code can then write."""
    outputs = []
    for index, y in enumerate(structure.flatten(out, "out")):
        y = np.asarray(y) if isinstance(y, np.ndarray) else y
        if not (is_contiguous_array(y, dtype.type_num) and cnp.PyArray_ISWRITEABLE(y)
                and has_shape(y, 0, shapes[index])):
            raise ValueError(f"{structure.name_leaves('out')[index]} must be a writable, "
                             f"contiguous {dtype} array of shape {shapes[index]}")
        for other in outputs:
            if np.may_share_memory(other, y):
                raise ValueError("the arrays of out must not overlap")
        outputs.append(y)
    return outputs


cdef cnp.ndarray allocate_batch(Py_ssize_t rows, tuple shape, cnp.dtype dtype):
    """An empty array of `rows` samples, or of one without a batch axis if `rows` is -1."""
    cdef cnp.npy_intp sizes[32]
    cdef int axes = rows >= 0
    cdef double count = rows if axes else 1
    sizes[0] = rows
    for size in shape:  # a graph has checked these against MAX_DIMENSIONS
        sizes[axes] = size
        axes += 1
        count *= sizes[axes - 1]
    if count > MIN_ALIGNED_SIZE:
        return allocate(shape if rows < 0 else (rows, *shape), dtype, False)
    return cnp.PyArray_SimpleNew(axes, sizes, dtype.type_num)


@cython.final
cdef class OutputTag:
    """The `base` of a network's output: it owns the memory, and names the last operation."""

    cdef cnp.ndarray owner
    cdef object operation  # an OperationInfo, or None


cdef cnp.ndarray tag_output(cnp.ndarray array, object operation, bint is_writable):
    """A view of a contiguous array. If not `is_writable`, its flag cannot be set again."""
    cdef OutputTag tag = OutputTag.__new__(OutputTag)
    tag.owner, tag.operation = array, operation
    cdef cnp.ndarray view = cnp.PyArray_SimpleNewFromData(
        cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), cnp.PyArray_TYPE(array),
        cnp.PyArray_DATA(array))
    cnp.set_array_base(view, tag)
    if not is_writable:
        cnp.PyArray_CLEARFLAGS(view, cnp.NPY_ARRAY_WRITEABLE)
    return view


def find_output_operation(x: object) -> OperationInfo | None:
    """Return the operation that `tag_output` recorded for `x`, or for the array that it views."""
    while cnp.PyArray_Check(x):
        x = x.base
    return (<OutputTag>x).operation if isinstance(x, OutputTag) else None


cdef tuple compute_checksum(const Kernels* kernels, cnp.ndarray x):
    """A hash of a contiguous array's contents, to detect a change without keeping a copy."""
    cdef const char* data = <char*>cnp.PyArray_DATA(x)
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(x), words = size // 8
    cdef int index, count = get_partition_count(size / CHECKSUM_BYTES_PER_CYCLE, get_thread_limit())
    cdef unsigned long long total = 0
    if count == 1:
        total = kernels.compute_checksum(data, 0, words)
    else:
        for index in prange(count, num_threads=get_team_size(count), nogil=True):
            total += kernels.compute_checksum(data, words * index // count,
                                              words * (index + 1) // count)
    return total, data[8 * words:size]
