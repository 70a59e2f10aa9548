cimport numpy as cnp

from cynn.engine.executor cimport Executor
from cynn.engine.locks cimport TryLock
from cynn.layers.runtime cimport Runtime
from cynn.training.training_step cimport TrainingOptions, TrainingStep


cdef class StepRunner:
    cdef readonly object network, loss, optimizer, loss_weights, _objective
    cdef readonly TrainingOptions _options
    cdef readonly Executor _executor
    cdef Runtime runtime
    cdef TryLock lock
    cdef cnp.dtype dtype
    cdef bint is_unstructured  # one input and one target
    cdef Py_ssize_t input_count, array_count  # the latter counts the targets too
    # Only the thread that holds `lock` uses these.
    cdef TrainingStep last_step
    cdef tuple last_key

    cdef int check_arrays(self, list arrays) except -1
    cdef TrainingStep get_step(self, list arrays, tuple integer_targets, Py_ssize_t rows)
    cdef double run(self, TrainingStep step, const char** buffers, Py_ssize_t rows,
                    double lr_factor, bint updates) except? -1
    cpdef double _step(self, list arrays, double lr_factor, bint updates=*) except? -1
