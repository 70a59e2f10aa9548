from cynn.kernels.table cimport ActivationParams
from cynn.layers.base cimport Layer


cdef class Activation(Layer):
    cdef ActivationParams activation
