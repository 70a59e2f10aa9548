# The stable C-level API: `from cynn cimport embed`. docs/embedding.md is its manual.
#
# It needs no headers and no compiler or linker flags. Functions are only ever added here, so an
# extension keeps working with later versions of cynn.
#
# Whatever is `noexcept nogil` allocates nothing, never blocks and starts no threads. It returns
# a Status and, unless that is OK, fills its result with NaN.

cimport cython
from cython cimport floating


cdef extern from *:
    """
    typedef struct cynn_network cynn_network;
    typedef struct cynn_workspace cynn_workspace;
    typedef struct cynn_learner cynn_learner;
    """
    ctypedef struct Network "cynn_network"
    ctypedef struct Workspace "cynn_workspace"
    ctypedef struct Learner "cynn_learner"


cdef enum Status:
    OK = 0
    NULL_POINTER = 1
    WRONG_DTYPE = 2
    WRONG_SIZE = 3
    OVERLAP = 4     # the result shares memory with an argument
    IN_USE = 5      # by another thread
    NOT_FINITE = 6  # a step's data, loss or gradients, or a label out of range; nothing changed
    INVALID_INDEX = 7  # an embedding index or a sequence length out of range; nothing changed
    UNSUPPORTED = 8    # streaming without an open time axis, or derivatives with one


# Handles. Opening and closing need the GIL, and closing NULL does nothing. A network keeps its
# cynn.Frozen alive, a workspace its network, and a learner its Trainer.
#
# With an open time axis, as in freeze((None, features)), a row is one step of one sequence.

cdef Network* open_network(object frozen) except NULL
cdef void close_network(Network* network) noexcept
cdef Py_ssize_t input_size(const Network* network) noexcept nogil
cdef Py_ssize_t output_size(const Network* network) noexcept nogil

# One for each thread. It computes `rows` at a time, and a call may pass any number.
cdef Workspace* open_workspace(const Network* network, Py_ssize_t rows) except NULL
cdef void close_workspace(Workspace* workspace) noexcept

# For steps on up to `rows` samples. A label's shape is ().
cdef Learner* open_learner(object trainer, object sample_shape, object target_shape,
                           Py_ssize_t rows) except NULL
cdef void close_learner(Learner* learner) noexcept


# On pointers. `itemsize` is sizeof(float) or sizeof(double). Each size counts the elements of a
# contiguous array of whole samples.

cdef Status predict_raw(Workspace* workspace, int itemsize, const void* x, Py_ssize_t x_size,
                        void* out, Py_ssize_t out_size) noexcept nogil

# grad[row] = next_grad[row] @ Jacobian[row]
cdef Status vjp_raw(Workspace* workspace, int itemsize, const void* x, Py_ssize_t x_size,
                    const void* next_grad, Py_ssize_t next_grad_size, void* grad,
                    Py_ssize_t grad_size) noexcept nogil

# result[row, output, input]
cdef Status jacobian_raw(Workspace* workspace, int itemsize, const void* x, Py_ssize_t x_size,
                         void* result, Py_ssize_t result_size) noexcept nogil

# Trainer.step. Labels are integers in the network's dtype. `loss` may be NULL.
cdef Status step_raw(Learner* learner, int itemsize, const void* x, Py_ssize_t x_size,
                     const void* y, Py_ssize_t y_size, double* loss) noexcept nogil

# The next steps of the workspace's stream. `predict` there takes a whole sequence instead, and
# does not change the stream's state.
cdef Status process_raw(Workspace* workspace, int itemsize, const void* x, Py_ssize_t x_size,
                        void* out, Py_ssize_t out_size) noexcept nogil

cdef Status reset_state_raw(Workspace* workspace) noexcept nogil


# On typed memoryviews: one flattened sample, or several concatenated.

cdef inline const void* start_of(const floating[::1] view) noexcept nogil:
    with cython.boundscheck(False):
        return &view[0] if view is not None and view.shape[0] else NULL


cdef inline Py_ssize_t size_of(const floating[::1] view) noexcept nogil:
    return view.shape[0] if view is not None else -1


cdef inline Status predict(Workspace* workspace, const floating[::1] x,
                           floating[::1] out) noexcept nogil:
    return predict_raw(workspace, sizeof(floating), start_of(x), size_of(x),
                       <void*>start_of(out), size_of(out))


cdef inline Status vjp(Workspace* workspace, const floating[::1] x, const floating[::1] next_grad,
                       floating[::1] grad) noexcept nogil:
    return vjp_raw(workspace, sizeof(floating), start_of(x), size_of(x), start_of(next_grad),
                   size_of(next_grad), <void*>start_of(grad), size_of(grad))


cdef inline Status jacobian(Workspace* workspace, const floating[::1] x,
                            floating[::1] result) noexcept nogil:
    return jacobian_raw(workspace, sizeof(floating), start_of(x), size_of(x),
                        <void*>start_of(result), size_of(result))


cdef inline Status step(Learner* learner, const floating[::1] x, const floating[::1] y,
                        double* loss) noexcept nogil:
    return step_raw(learner, sizeof(floating), start_of(x), size_of(x), start_of(y), size_of(y),
                    loss)


cdef inline Status process(Workspace* workspace, const floating[::1] x,
                           floating[::1] out) noexcept nogil:
    return process_raw(workspace, sizeof(floating), start_of(x), size_of(x),
                       <void*>start_of(out), size_of(out))


cdef inline Status reset_state(Workspace* workspace) noexcept nogil:
    return reset_state_raw(workspace)
