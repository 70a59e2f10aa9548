# A compiled layer overrides `_get_requirements`, `run_forward` and `run_backward` (see
# engine/operation.pxd), and `_output_shape` if it changes the shape. It inherits everything else,
# including the prange across the batch.

from cynn.engine.operation cimport Operation


cdef class Layer(Operation):
    cdef readonly object dtype
    cdef bint is_built
    cdef dict declared          # name -> Parameter
    cdef tuple arguments        # as the constructor got them
    cdef object runtime         # or None before the first run
    cdef public object _column_names, _target_column_names
    cdef readonly object _layer_state, _lock
    cdef object __weakref__
