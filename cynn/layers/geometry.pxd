from cynn.kernels.table cimport Window


cdef class Geometry:
    # A layer's window for one image size, passed to the kernels as KernelContext.layout.
    cdef Window window
