cimport cython

from cynn.engine.executor cimport CacheEntry
from cynn.engine.plan cimport Plan
from cynn.training.optimizers cimport StepStatus, Update


@cython.final
cdef class TrainingOptions:
    # What all steps of a Trainer share.
    cdef public Py_ssize_t steps
    cdef public double clip_norm        # or 0
    cdef public double l2               # adds l2 / 2 * sum(matrices**2) to a batch's summed loss
    cdef public bint divide_by_weights  # a batch's sums are divided by its weights, not its rows
    cdef public object all_reduce       # sums an array over all ranks, in place; or None


cdef struct Totals:
    double loss     # the batch's mean
    double divisor  # from the gradient buffer's sums to means
    double norm     # of the mean gradients


@cython.final
cdef class TrainingStep(CacheEntry):
    cdef Plan plan
    cdef Update update
    cdef TrainingOptions options
    cdef readonly tuple dtypes         # of the inputs, the targets and any weights
    cdef readonly list output_shapes   # as the losses see them
    cdef Py_ssize_t weights_index      # among the plan's buffers, or -1
    cdef object error

    # The caller holds the network's lock, and has bound up to `capacity` rows and a workspace.
    # Anything but DONE has changed nothing.
    cdef StepStatus run(self, Py_ssize_t rows, double lr_factor, double* loss) noexcept nogil
    cdef StepStatus train(self, Py_ssize_t rows, double lr_factor, double* loss) noexcept nogil
    cdef StepStatus compute_gradients(self, Py_ssize_t rows, Totals* totals) noexcept nogil
    cdef bint reduce_over_ranks(self, double* loss_sum, double* rows) noexcept with gil
    cdef int raise_error(self) except -1
