ctypedef void (*Task)(void* data, int index) noexcept nogil
ctypedef void (*LoopRunner)(Task task, void* data, int count) noexcept nogil

# For benchmarks/scaling.py: unless it is NULL, `runner` runs every loop of more than one task.
cdef void set_loop_runner(LoopRunner runner) noexcept nogil

# Call body(data, 0) inside one parallel region, whose threads then serve its `run_tasks` calls.
cdef void run_with_team(Task body, void* data, int max_task_count) noexcept nogil
# Outside such a region, return False and call nothing.
cdef bint try_run_in_team(Task task, void* data, int count) noexcept nogil
cdef void run_parallel_tasks(Task task, void* data, int count) noexcept nogil


cdef inline void run_tasks(Task task, void* data, int count) noexcept nogil:
    """Call task(data, index) for each index in range(count), in parallel."""
    if count == 1:  # embedded calls must avoid thread-local storage, which can allocate
        task(data, 0)
    else:
        run_parallel_tasks(task, data, count)
