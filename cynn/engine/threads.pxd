cdef enum:
    MAX_PARTITIONS = 256

cdef int get_thread_limit() noexcept nogil
cdef int get_parallel_team_size(int partition_count) noexcept nogil
cpdef int get_partition_count(double cycles, int limit) noexcept nogil


cdef inline int get_team_size(int partition_count) noexcept nogil:
    """Return the number of threads that should run `partition_count` partitions now."""
    # Embedded calls have one partition and must avoid thread-local storage, which can allocate.
    return 1 if partition_count == 1 else get_parallel_team_size(partition_count)


cdef enum TunerPhase:
    TUNED, SERIAL_TRIAL, PARALLEL_TRIAL


cdef struct ParallelismTuner:
    # Measures whether one plan's partitions run faster in parallel or on the calling thread.
    bint enabled, prefers_serial
    TunerPhase phase
    Py_ssize_t call_count  # in this phase
    double period_calls, start_time, trial_start_time
    double row_seconds[3]  # the minimum in each trial


cdef void start_tuned_call(ParallelismTuner* tuner) noexcept nogil
cdef void finish_tuned_call(ParallelismTuner* tuner, Py_ssize_t rows) noexcept nogil
