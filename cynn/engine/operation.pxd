# The contract between a plan and the operations that it calls: layers, losses and primitives.
#
# An Operation holds settings and parameters. Whatever belongs to one call is in a KernelContext,
# so that many threads can run one Operation at once.

cimport cython

from cynn.kernels.table cimport ActivationParams, GemvArgs, GemvKernel, Kernels


# Every extension that cimports this file looks this name up first. Raise its number with any
# change here, in kernels/table.pxd or in layers/base.pxd: stale builds then fail at import.
cdef class Layout3:
    pass


cdef enum Phase:
    # These run on a RowRange,
    FORWARD, BACKWARD, PARAMETER_BACKWARD, STATISTICS, GRADIENT_STATISTICS
    # and these once per batch.
    PREPARE, FINALIZE_STATISTICS, FINALIZE_GRADIENT_STATISTICS, COMMIT


cdef struct RowRange:
    # The rows of a context that one call computes. It is never empty.
    Py_ssize_t start, stop
    int partition_index  # selects the scratch, the accumulators and the copy of the gradients
    int partition_count  # above 1, that many calls get these same rows, and divide the work


cdef inline RowRange split_rows(RowRange rows, int partition_index) noexcept nogil:
    """One of `rows.partition_count` near-equal ranges."""
    cdef Py_ssize_t count = rows.stop - rows.start
    return RowRange(rows.start + count * partition_index // rows.partition_count,
                    rows.start + count * (partition_index + 1) // rows.partition_count,
                    partition_index, 1)


cdef enum Role:
    INPUT, OUTPUT, OUTPUT_GRAD, INPUT_GRAD, SAVED


cdef struct Operand:
    char* data  # NULL if this phase does not use it
    Py_ssize_t row_bytes


cdef class KernelContext:
    cdef const Kernels* kernels
    cdef bint is_double                 # a Context64, not a Context32
    cdef bint training
    cdef bint requires_input_grad       # backward must write the input gradients that are bound
    cdef bint requires_parameter_grads  # this phase must add to get_gradient(...)
    cdef size_t uninitialized_gradients  # bit i: run_parameter_backward must store i, not add
    cdef Py_ssize_t first_row           # of the views, within the batch
    cdef Py_ssize_t batch_rows
    cdef ActivationParams activation    # see Requirements.supports_fused_activation
    cdef double[:, ::1] accumulators    # [partition, Requirements.accumulator_size]
    cdef Py_ssize_t sizes[6]            # Requirements.sizes
    cdef object layout                  # Requirements.layout
    cdef object error                   # raised by Python code, for the plan to raise again
    # If forward on one row is one GEMV, it may leave that here. The plan then calls the kernel
    # directly, with `x` and `out` updated.
    cdef GemvKernel row_kernel
    cdef GemvArgs row_args

    # Read these through the accessors below.
    cdef Operand* operands              # [index - 1, Role]: all but the first of each role
    cdef Py_ssize_t operand_count, parameter_count
    cdef void** addresses               # [0, :] of the parameters, [1 + partition, :] of their sums


cdef inline void* get_address(KernelContext context, int row, Py_ssize_t index) noexcept nogil:
    if index >= context.parameter_count:
        return NULL
    return context.addresses[row * context.parameter_count + index]


# Samples are flattened: x, out, next_grad and grad are [row, element], and hold the first input,
# the first output and their gradients. Only what a phase needs is bound. No view that is written
# overlaps another.
#
#   saved                           [row, Requirements.saved_size]; unbound without backward
#   scratch                         [partition, Requirements.scratch_size]
#   prepared                        [Requirements.prepared_size]; only serial phases write it
#   state                           [Requirements.state_size]
#   get_operand(role, index, row)   a row of any input, output or gradient, or NULL if unbound
#   get_parameter(index)            in the order of declaration, or NULL if there is none
#   get_gradient(index, partition)  its gradient's sum over the rows, which starts at zero

cdef inline void* get_later_operand(KernelContext context, Role role, Py_ssize_t index,
                                    Py_ssize_t row) noexcept nogil:
    if index >= context.operand_count:
        return NULL
    cdef Operand* operand = &context.operands[(index - 1) * SAVED + role]
    return operand.data + row * operand.row_bytes if operand.data else NULL


@cython.final
cdef class Context32(KernelContext):
    cdef float[:, ::1] x, out, next_grad, grad, saved, scratch
    cdef float[::1] prepared, state

    cdef inline float* get_operand(self, Role role, Py_ssize_t index,
                                   Py_ssize_t row) noexcept nogil:
        return <float*>find_operand(self, role, index, row)

    cdef inline float* get_parameter(self, Py_ssize_t index) noexcept nogil:
        return <float*>get_address(self, 0, index)

    cdef inline float* get_gradient(self, Py_ssize_t index, int partition_index) noexcept nogil:
        return <float*>get_address(self, 1 + partition_index, index)


@cython.final
cdef class Context64(KernelContext):
    cdef double[:, ::1] x, out, next_grad, grad, saved, scratch
    cdef double[::1] prepared, state

    cdef inline double* get_operand(self, Role role, Py_ssize_t index,
                                    Py_ssize_t row) noexcept nogil:
        return <double*>find_operand(self, role, index, row)

    cdef inline double* get_parameter(self, Py_ssize_t index) noexcept nogil:
        return <double*>get_address(self, 0, index)

    cdef inline double* get_gradient(self, Py_ssize_t index, int partition_index) noexcept nogil:
        return <double*>get_address(self, 1 + partition_index, index)


ctypedef fused AnyContext:
    Context32
    Context64


cdef inline void* find_operand(AnyContext context, Role role, Py_ssize_t index,
                               Py_ssize_t row) noexcept nogil:
    if index:
        return get_later_operand(context, role, index, row)
    if role == INPUT:
        return &context.x[row, 0] if context.x.shape[0] else NULL
    if role == OUTPUT:
        return &context.out[row, 0] if context.out.shape[0] else NULL
    if role == OUTPUT_GRAD:
        return &context.next_grad[row, 0] if context.next_grad.shape[0] else NULL
    return &context.grad[row, 0] if context.grad.shape[0] else NULL


cdef class Operation:
    # Keep these unfused: Cython ignores an override that has fused arguments. Each selects the
    # context class and calls one fused function. Requirements enables the optional ones.

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil
    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil
    # All partitions get the full batch, and each computes its own entries of copy 0.
    cdef void run_parameter_backward(self, KernelContext context, RowRange rows) noexcept nogil

    # Before the batch: derive `prepared` from the parameters.
    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil
    # Statistics of the full batch: accumulated by rows, then reduced, before forward and backward.
    cdef void accumulate_statistics(self, KernelContext context, RowRange rows) noexcept nogil
    cdef void finalize_statistics(self, KernelContext context) noexcept nogil
    cdef void accumulate_gradient_statistics(self, KernelContext context,
                                             RowRange rows) noexcept nogil
    cdef void finalize_gradient_statistics(self, KernelContext context) noexcept nogil
    # Once the step is known to succeed: change the operation's own state.
    cdef void run_commit(self, KernelContext context) noexcept nogil

    # The prange across the batch, for an operation that is a stage of its own.
    cdef void run_parallel(self, KernelContext context, Phase phase, RowRange batch) noexcept nogil
    # One thread's work in that prange. By default, a range of the rows.
    cdef RowRange get_partition(self, KernelContext context, Phase phase, RowRange batch,
                                int partition_index) noexcept nogil


cdef inline void run_phase(Operation operation, KernelContext context, Phase phase,
                           RowRange rows) noexcept nogil:
    if phase == FORWARD:
        operation.run_forward(context, rows)
    elif phase == BACKWARD:
        operation.run_backward(context, rows)
    elif phase == PARAMETER_BACKWARD:
        operation.run_parameter_backward(context, rows)
    elif phase == STATISTICS:
        operation.accumulate_statistics(context, rows)
    elif phase == GRADIENT_STATISTICS:
        operation.accumulate_gradient_statistics(context, rows)
    elif phase == PREPARE:
        operation.run_prepare(context, rows.partition_index)
    elif phase == FINALIZE_STATISTICS:
        operation.finalize_statistics(context)
    elif phase == FINALIZE_GRADIENT_STATISTICS:
        operation.finalize_gradient_statistics(context)
    elif phase == COMMIT:
        operation.run_commit(context)
