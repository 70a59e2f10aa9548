cimport numpy as cnp

from cynn.kernels.table cimport Kernels


cdef inline bint is_contiguous_array(object x, int type_number) noexcept:
    """Whether compiled code can read `x` without conversion."""
    return (cnp.PyArray_CheckExact(x) and cnp.PyArray_TYPE(<cnp.ndarray>x) == type_number
            and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>x))


cpdef cnp.ndarray as_numeric_array(object x, str name=*, tuple columns=*)
cpdef cnp.ndarray as_contiguous_array(object x, cnp.dtype dtype, str name=*)
cdef bint has_shape(cnp.ndarray x, int first_axis, tuple shape) except -1
cdef list validate_out(object out, object structure, list shapes, cnp.dtype dtype)
cdef cnp.ndarray allocate_batch(Py_ssize_t rows, tuple shape, cnp.dtype dtype)
cdef cnp.ndarray tag_output(cnp.ndarray array, object operation, bint is_writable)
cdef tuple compute_checksum(const Kernels* kernels, cnp.ndarray x)


cdef inline bint exceeds_float32(cnp.dtype dtype) noexcept:
    """Whether a numeric dtype has values that float32 would round."""
    return dtype.itemsize > (4 if dtype.kind == b"f" else 2)
