cimport cython

from cynn.engine.gradient_buffer cimport GradientBuffer
from cynn.engine.operation cimport Phase
from cynn.engine.threads cimport ParallelismTuner


cdef enum:
    MIN_CYCLES_TO_RELEASE_GIL = 5000  # below this, releasing it costs a tenth of the call


cdef enum:
    # Indices into Plan.buffers. The graph's inputs and then its outputs follow.
    ABSOLUTE    # always 0, so that an offset is an address
    WORKSPACE
    STATE
    FIRST_EXTERNAL


cdef struct Binding:
    # Sets a pointer to buffers[buffer] + offset + first_row * row_bytes.
    char** target
    Py_ssize_t buffer, offset, row_bytes


cdef struct Call:
    void* operation
    void* context
    Binding* bindings  # only those that change from one call to the next
    int binding_count
    Phase phase
    int partition_index, partition_count
    bint is_skipped
    Py_ssize_t origin  # the index of the forward node in the traced graph


cdef struct Region:
    char* data
    Py_ssize_t size


cdef struct Partition:
    Call* calls
    Region* cleared_regions  # gradient sums that these calls are the first to add to
    Py_ssize_t call_count, cleared_count


cdef enum StageKind:
    FUSED       # each partition runs its rows through all calls, a microbatch at a time
    STANDALONE  # each call in turn gets the full batch, and runs its operation's own prange
    CONCURRENT  # each partition runs its own calls on the full batch


cdef struct Stage:
    # The calls between two barriers.
    StageKind kind
    Partition* partitions
    int partition_count
    Py_ssize_t microbatch_rows


cdef enum Section:
    # Consecutive ranges of stages. In training, FORWARD_SECTION holds the backward calls too.
    PREPARE_SECTION, FORWARD_SECTION, BACKWARD_SECTION, COMMIT_SECTION, SECTION_COUNT


cdef struct Accumulator:
    # The first two of a node's accumulators, in each of its partitions.
    double* data
    Py_ssize_t partition_count, stride
    double weight


cdef inline Py_ssize_t round_up_capacity(Py_ssize_t rows) noexcept nogil:
    """Plans are made for powers of two, so results depend on the batch and not on earlier calls."""
    cdef Py_ssize_t capacity = 1
    while capacity < rows:
        capacity *= 2
    return capacity


@cython.final
cdef class Plan:
    cdef Stage* stages
    cdef Py_ssize_t section_starts[SECTION_COUNT + 1]
    cdef size_t* buffers
    cdef Binding* relocations  # the pointers into the workspace and the state
    cdef Accumulator* losses
    cdef Accumulator* index_checks
    cdef Py_ssize_t relocation_count, loss_count, index_check_count

    cdef readonly GradientBuffer gradients
    cdef readonly Py_ssize_t capacity, min_rows, workspace_bytes, state_bytes, nbytes
    cdef readonly int threads
    cdef readonly double cycles_per_row
    cdef readonly object graph     # after all passes
    cdef readonly tuple locks      # of its Python operations
    cdef readonly list retained_locations
    cdef list references, python_contexts, index_check_operations
    cdef bint flushes_subnormals
    cdef int max_task_count, parallel_loop_count
    cdef bint allows_team  # its loops are short, and no operation needs the GIL
    cdef Plan next_idle    # in its Signature's stack
    cdef ParallelismTuner tuner

    cdef inline void bind(self, Py_ssize_t index, const void* data) noexcept nogil:
        """Supply the memory of the graph's input or, counting on from those, its output."""
        self.buffers[FIRST_EXTERNAL + index] = <size_t>data

    # The caller keeps that memory alive, and uses it for one plan at a time.
    cdef void attach(self, void* workspace, void* state) noexcept nogil

    # On 1 to `capacity` rows. They return -1 after a failure, which `raise_error` then raises.
    cdef int run_sections(self, Section first, Section last, Py_ssize_t rows) noexcept nogil

    cdef inline int run_forward(self, Py_ssize_t rows) noexcept nogil:
        return self.run_sections(PREPARE_SECTION, FORWARD_SECTION, rows)

    cdef inline int run_backward(self, Py_ssize_t rows) noexcept nogil:
        return self.run_sections(BACKWARD_SECTION, BACKWARD_SECTION, rows)

    cdef inline int run_forward_and_backward(self, Py_ssize_t rows) noexcept nogil:
        return self.run_sections(PREPARE_SECTION, BACKWARD_SECTION, rows)

    cdef inline void run_commit(self) noexcept nogil:
        self.run_sections(COMMIT_SECTION, COMMIT_SECTION, 1)

    # `run_sections` for a caller with the GIL. It releases that for large batches, and raises.
    cdef int run_or_raise(self, Section first, Section last, Py_ssize_t rows,
                          Py_ssize_t first_row) except -1
    cdef int raise_error(self, Py_ssize_t first_row) except -1
    cdef int check_rows(self, Py_ssize_t rows) except -1
    cdef void clear_index_errors(self) noexcept nogil
    cdef double take_loss(self) noexcept nogil
    cdef void select_backward_calls(self, Py_ssize_t first_origin, Py_ssize_t stop) noexcept nogil
