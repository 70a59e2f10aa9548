"""Parallel loops over partitions: a `prange` each, or a sequence of them in one parallel region.

Each `prange` passes three barriers, and libgomp makes a system call in each. A small plan has
up to ten loops of a few microseconds each, so its threads stay in one region and spin instead.
"""

from cython.parallel cimport parallel, prange, threadid

from cynn.engine.system cimport (
    add_release, load_acquire, omp_get_num_threads, relax_cpu, sched_yield, store_release,
)
from cynn.engine.threads cimport get_team_size


cdef extern from *:
    """static __thread void* cynn_current_team;"""
    void* current_team "cynn_current_team"

cdef enum:
    # A few milliseconds, as in libgomp. A yield counts as a preemption, so earlier ones would make
    # the contention monitor shrink the team on an idle machine.
    SPINS_BEFORE_YIELD = 1 << 17


cdef LoopRunner loop_runner = NULL


cdef struct Team:
    Task task  # NULL ends the region
    void* data
    int count, size
    unsigned int started_loops
    char padding[128]  # the primary thread writes the fields above, and the others the one below
    unsigned int completion_count


cdef inline void wait_until_equal(const unsigned int* counter, unsigned int value) noexcept nogil:
    cdef int spin_count = 0
    while load_acquire(counter) != value:
        if spin_count < SPINS_BEFORE_YIELD:
            spin_count += 1
            relax_cpu()
        else:
            sched_yield()


cdef inline void run_thread_tasks(const Team* team, int thread_index) noexcept nogil:
    """The schedule is static, so that a partition's data stays in one core's cache."""
    cdef int index = thread_index
    while index < team.count:
        team.task(team.data, index)
        index += team.size


cdef inline void start_loop(Team* team, Task task, void* data, int count) noexcept nogil:
    team.task, team.data, team.count = task, data, count
    store_release(&team.started_loops, team.started_loops + 1)


cdef void run_primary(Team* team, Task body, void* data) noexcept nogil:
    global current_team
    team.size, current_team = omp_get_num_threads(), team
    body(data, 0)
    current_team = NULL
    start_loop(team, NULL, NULL, 0)


cdef void run_worker(Team* team, int thread_index) noexcept nogil:
    cdef unsigned int loop_count = 1
    while True:
        wait_until_equal(&team.started_loops, loop_count)
        if team.task == NULL:
            return
        run_thread_tasks(team, thread_index)
        add_release(&team.completion_count, 1)
        loop_count += 1


cdef void run_with_team(Task body, void* data, int max_task_count) noexcept nogil:
    cdef Team storage
    cdef Team* team = &storage
    cdef int team_size = get_team_size(max_task_count)
    if team_size == 1:
        body(data, 0)
        return
    team.started_loops = team.completion_count = 0
    with parallel(num_threads=team_size):
        if threadid() == 0:
            run_primary(team, body, data)
        else:
            run_worker(team, threadid())


cdef void set_loop_runner(LoopRunner runner) noexcept nogil:
    global loop_runner
    loop_runner = runner


cdef bint try_run_in_team(Task task, void* data, int count) noexcept nogil:
    cdef Team* team = <Team*>current_team
    if loop_runner:
        loop_runner(task, data, count)
        return True
    if team == NULL:
        return False
    start_loop(team, task, data, count)
    run_thread_tasks(team, 0)
    wait_until_equal(&team.completion_count, team.started_loops * (team.size - 1))
    return True


cdef void run_parallel_tasks(Task task, void* data, int count) noexcept nogil:
    if try_run_in_team(task, data, count):
        return
    cdef int index, team_size = get_team_size(count)
    if team_size == 1:  # entering a parallel region costs a microsecond
        for index in range(count):
            task(data, index)
    else:
        for index in prange(count, num_threads=team_size):
            task(data, index)
