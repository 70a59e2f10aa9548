from cynn.engine.operation cimport Operation


cdef class Loss(Operation):
    # Its inputs are the prediction, the targets and optionally the rows' weights. Forward writes
    # the gradient of each row's loss to `out`, and adds the losses to accumulators[partition, 0].
    # An invalid target makes that sum NaN.
    cdef double value_scale, grad_scale, max_loss
    cdef bint is_compiled
    cdef tuple arguments
    cdef dict predictors  # by dtype
    cdef readonly object _loss_lock
    cdef public object _expects_target_column  # for one written in Python; None until known
