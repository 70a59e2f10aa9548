"""One cdef class for each layer."""
