from cynn.kernels.table cimport Kernels


cdef const Kernels* get_kernels(object dtype) except NULL
