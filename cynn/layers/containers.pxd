from cynn.layers.base cimport Layer


cdef class Container(Layer):
    cdef dict children
