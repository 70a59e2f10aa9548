"""The thread limit, and the number of threads that each parallel region gets.

The *partition count* depends only on the amount of work and the thread limit, so that results are
reproducible. The OpenMP *team* that runs the partitions may be smaller: in a forked child, under
CPU contention, or where inter-core latency makes small work faster on one thread.
"""

import os

from cynn.arguments import validate_integer
from cynn.engine.cgroups import read_cpu_quota

from posix.resource cimport RUSAGE_SELF, getrusage, rusage
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from cynn.engine.system cimport OPENMP, omp_get_max_threads, omp_get_num_procs, omp_in_parallel


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)(), void (*parent)(), void (*child)())
    ctypedef unsigned int pthread_key_t
    int pthread_key_create(pthread_key_t* key, void (*destructor)(void*))
    void* pthread_getspecific(pthread_key_t key)
    int pthread_setspecific(pthread_key_t key, const void* value)

cdef extern from "cynn/engine/fork.h" nogil:
    bint may_have_inherited_openmp "cynn_may_have_inherited_openmp"(const char* package_directory)

cdef extern from *:
    """
    static __thread int cynn_is_serial_call;
    /* threadpoolctl identifies this library by an exported symbol. */
    __attribute__((visibility("default"))) int cynn_threadpoolctl_marker;
    """
    bint is_serial_call "cynn_is_serial_call"


# About 3 us. Entering and leaving a parallel region takes 1 us, and moving the data another.
cdef double MIN_PARTITION_CYCLES = 11000

# OpenMP threads spin at barriers, which wastes whole time slices when another process competes
# for the cores. Frequent preemption together with low CPU utilization indicates that contention.
cdef double MONITOR_INTERVAL_SECONDS = 0.02
cdef double CONTENDED_PREEMPTION_RATE = 40  # per thread and second
cdef double CONTENDED_CPU_UTILIZATION = 0.8
# The team then shrinks, with exponential backoff while retries fail within the retry window.
cdef double MIN_BACKOFF_SECONDS = 0.02, MAX_BACKOFF_SECONDS = 0.32, RETRY_WINDOW_SECONDS = 0.1

# Once per period, a ParallelismTuner times TRIAL_CALLS calls in each mode and keeps the faster
# one: the latency between two virtual CPUs can change at any time.
cdef enum:
    TRIAL_CALLS = 8
    MIN_PERIOD_CALLS = 1024
cdef double PERIOD_SECONDS = 0.2
# A thread that has slept runs slowly for some milliseconds, so a parallel trial may last this long.
cdef double MAX_TRIAL_SECONDS = 0.006


cdef int core_count = min(omp_get_num_procs(), read_cpu_quota() or MAX_PARTITIONS, MAX_PARTITIONS)
cdef int default_limit = core_count
cdef int explicit_limit = 0  # from set_num_threads, or 0
cdef bint is_forked_child = False

# OpenMP's limit, which other libraries share, at import and at the last set_num_threads.
cdef int initial_openmp_limit = omp_get_max_threads()
cdef int overridden_openmp_limit = 0

# The calling thread's limit from threadpoolctl, or 0. Unlike __thread, reading never allocates.
cdef pthread_key_t local_limit_key
pthread_key_create(&local_limit_key, NULL)


cdef struct ContentionMonitor:
    # Unsynchronized: a data race can only cause a suboptimal team size for one interval.
    int max_team_size, peak_team_size
    double sample_time, cpu_seconds, backoff_seconds, retry_time
    long preemption_count

cdef ContentionMonitor monitor = ContentionMonitor(core_count, 1, 0, 0, MIN_BACKOFF_SECONDS, 0, 0)


cdef void disable_parallelism() noexcept nogil:
    # libgomp's threads do not survive a fork, and the child would deadlock waiting for them.
    global is_forked_child
    is_forked_child = True


pthread_atfork(NULL, NULL, disable_parallelism)
if may_have_inherited_openmp(os.fsencode(os.path.dirname(os.path.dirname(__file__)) + os.sep)):
    disable_parallelism()


cdef int get_thread_limit() noexcept nogil:
    """Return the limit on partitions. A fork preserves it, so that the child's results match."""
    cdef int openmp_limit = omp_get_max_threads()
    if not explicit_limit or not OPENMP:
        return min(openmp_limit, default_limit)
    cdef int local_limit = <int><size_t>pthread_getspecific(local_limit_key)
    if local_limit:
        return min(explicit_limit, local_limit)
    # A threadpoolctl controller created before set_num_threads changes only OpenMP's limit.
    if openmp_limit < core_count and openmp_limit not in (initial_openmp_limit,
                                                          overridden_openmp_limit):
        return min(explicit_limit, openmp_limit)
    return explicit_limit


cpdef int get_partition_count(double cycles, int limit) noexcept nogil:
    """Return the number of partitions, at most `limit`, for work of about `cycles` CPU cycles."""
    return <int>max(1., min(cycles / MIN_PARTITION_CYCLES, <double>limit))


cdef inline double get_monotonic_time() noexcept nogil:
    cdef timespec clock
    clock_gettime(CLOCK_MONOTONIC, &clock)
    return clock.tv_sec + 1e-9 * clock.tv_nsec


cdef void update_contention_monitor(double now) noexcept nogil:
    cdef rusage usage
    getrusage(RUSAGE_SELF, &usage)
    cdef double cpu_seconds = (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec
                               + 1e-6 * (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec))
    cdef double thread_seconds = (now - monitor.sample_time) * monitor.peak_team_size
    cdef bint is_contended = (
        usage.ru_nivcsw - monitor.preemption_count > 1 + CONTENDED_PREEMPTION_RATE * thread_seconds
        and cpu_seconds - monitor.cpu_seconds < CONTENDED_CPU_UTILIZATION * thread_seconds
    )
    if is_contended and monitor.peak_team_size > 1:
        monitor.max_team_size = monitor.peak_team_size // 2
        if now < monitor.retry_time + RETRY_WINDOW_SECONDS:
            monitor.backoff_seconds = min(2 * monitor.backoff_seconds, MAX_BACKOFF_SECONDS)
        else:
            monitor.backoff_seconds = MIN_BACKOFF_SECONDS
        monitor.retry_time = now + monitor.backoff_seconds
    elif now > monitor.retry_time:
        monitor.max_team_size = min(2 * monitor.max_team_size, core_count)
    monitor.sample_time, monitor.cpu_seconds = now, cpu_seconds
    monitor.preemption_count, monitor.peak_team_size = usage.ru_nivcsw, 1


cdef int get_parallel_team_size(int partition_count) noexcept nogil:
    if core_count == 1 or is_forked_child or is_serial_call or omp_in_parallel():
        return 1
    cdef double now = get_monotonic_time()
    if now - monitor.sample_time > MONITOR_INTERVAL_SECONDS:
        update_contention_monitor(now)
    cdef int team_size = max(1, min(partition_count, monitor.max_team_size))
    monitor.peak_team_size = max(monitor.peak_team_size, team_size)
    return team_size


cdef void start_tuned_call(ParallelismTuner* tuner) noexcept nogil:
    global is_serial_call
    is_serial_call = tuner.prefers_serial if tuner.phase == TUNED else tuner.phase == SERIAL_TRIAL
    if tuner.phase != TUNED:
        tuner.start_time = get_monotonic_time()


cdef void finish_tuned_call(ParallelismTuner* tuner, Py_ssize_t rows) noexcept nogil:
    global is_serial_call
    is_serial_call = False
    tuner.call_count += 1
    if tuner.phase == TUNED:
        if tuner.call_count >= tuner.period_calls:
            tuner.phase, tuner.call_count = SERIAL_TRIAL, 0
        return
    cdef double now = get_monotonic_time(), seconds = now - tuner.start_time
    cdef double* minimum = &tuner.row_seconds[<int>tuner.phase]
    if tuner.call_count == 1:
        tuner.trial_start_time = now
    # The first call of a trial is a warm-up.
    minimum[0] = min(seconds / rows, minimum[0]) if tuner.call_count > 2 else seconds / rows
    if tuner.call_count < TRIAL_CALLS:
        return
    if tuner.phase == SERIAL_TRIAL:
        tuner.phase, tuner.call_count = PARALLEL_TRIAL, 0
        return
    tuner.prefers_serial = tuner.row_seconds[<int>SERIAL_TRIAL] < minimum[0]
    if not tuner.prefers_serial or now - tuner.trial_start_time > MAX_TRIAL_SECONDS:
        tuner.phase, tuner.call_count = TUNED, 0
        tuner.period_calls = max(<double>MIN_PERIOD_CALLS, PERIOD_SECONDS / (seconds + 1e-7))


def has_openmp() -> bool:
    return OPENMP


def get_local_limit() -> int:
    """Return the value that `set_local_limit` needs to restore the calling thread's state."""
    return <size_t>pthread_getspecific(local_limit_key) or explicit_limit or get_thread_limit()


def set_local_limit(count: int) -> None:
    """Lower the limit from `set_num_threads` to `count`, in the calling thread only."""
    cdef size_t local_limit = max(count, 1) if count < explicit_limit else 0
    pthread_setspecific(local_limit_key, <void*>local_limit)


def set_num_threads(count: int | None) -> None:
    """Set the maximum number of threads that cynn uses, for the whole process.

    It overrides earlier OpenMP settings, such as ``torch.set_num_threads``, without changing them.
    Later threadpoolctl limits still apply.

    Parameters
    ----------
    count : int or None
        None restores the default: the cores that CPU affinity, cgroup quotas and
        ``OMP_NUM_THREADS`` allow.
    """
    global explicit_limit, overridden_openmp_limit
    explicit_limit = 0 if count is None else validate_integer("count", count, 1, MAX_PARTITIONS)
    overridden_openmp_limit = omp_get_max_threads()
    pthread_setspecific(local_limit_key, NULL)
    if explicit_limit > 1:
        from cynn.engine.threadpool_controller import register_controller

        register_controller()


def get_num_threads() -> int:
    """Return the maximum number of threads that a call from the current thread uses.

    Returns
    -------
    int
        1 in a forked child, which cannot use the parent's OpenMP threads.
    """
    return 1 if is_forked_child or omp_in_parallel() else get_thread_limit()
