cimport cython
from libc.stdint cimport int64_t

from cynn.kernels.table cimport OptimizerParams, Kernels


cdef class Optimizer:
    cdef double rate, weight_decay
    cdef tuple arguments
    cdef readonly dict _state  # (layer, a parameter's name) -> {name: array}
    cdef readonly object _flag
    cdef object last_key, last_update  # of `Layer.update`; guarded by `_flag`

    # The step for a parameter that has had `steps` before, on scale * its gradient.
    cdef OptimizerParams get_params(self, int64_t steps, double scale, double rate) noexcept nogil


cdef enum StepStatus:
    DONE, NOT_FINITE, RAISED


cdef struct Target:
    Py_ssize_t offset, size
    char* value
    const char* grad
    char* moments[2]  # or NULL
    const double* lr_scale
    int64_t* steps


@cython.final
cdef class Update:
    cdef Optimizer optimizer
    cdef const Kernels* kernels
    cdef Target* targets
    cdef Py_ssize_t count, total_size
    cdef int partition_count
    cdef bint is_python
    cdef list entries, references
    cdef object error

    cdef double compute_norm(self) noexcept nogil
    # `norm` is that of the scaled gradients. Anything but DONE has changed nothing.
    cdef StepStatus run(self, double scale, double norm, double lr_factor) noexcept nogil
    cdef void run_partition(self, int index, double scale, double rate) noexcept nogil
    cdef StepStatus run_in_python(self, double scale, double rate) noexcept with gil
