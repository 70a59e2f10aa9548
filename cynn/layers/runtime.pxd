cimport cython

from cynn.engine.executor cimport Executor
from cynn.engine.locks cimport LockFlag, TryLock
from cynn.layers.predictor cimport Predictor


@cython.final
cdef class LayerState(LockFlag):
    cdef public bint train_mode, trainable
    cdef public double lr_scale
    cdef public Py_ssize_t batch_size, parameter_count
    cdef public object tape  # of the last forward, while backward can use it
    # A result is copied out of its tape on first use.
    cdef object out, grad, out_tape, grad_tape

    cdef void set_out(self, object value, object tape) noexcept
    cdef void set_grad(self, object value, object tape) noexcept


@cython.final
cdef class Runtime:
    cdef readonly tuple layers, states
    cdef readonly object input_structure, output_structure
    cdef bint is_unstructured  # one array in, and one out
    cdef readonly TryLock lock
    cdef readonly Executor executor
    cdef readonly Predictor predictor

    cdef bytes get_modes(self, bint includes_train_mode)
