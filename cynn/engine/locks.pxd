cimport cython


cdef extern from "Python.h" nogil:
    # Tuples are immutable, so they can be read without the GIL.
    void* get_item "PyTuple_GET_ITEM"(tuple items, Py_ssize_t index)
    Py_ssize_t get_length "PyTuple_GET_SIZE"(tuple items)


cdef class LockFlag:
    cdef int is_locked


@cython.final
cdef class TryLock:
    cdef tuple flags

    cdef bint try_acquire(self) noexcept nogil
    cdef int acquire(self) except -1
    cdef void release(self) noexcept nogil
