# cython: language_level=3
"""Run cynn's parallel loops on the calling thread, and time each task."""

from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from cynn.engine.team cimport Task, set_loop_runner

cdef double overlapped_seconds = 0  # in all tasks but the longest of each loop
cdef Py_ssize_t loop_count = 0


cdef double get_seconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef void time_tasks(Task task, void* data, int count) noexcept nogil:
    global overlapped_seconds, loop_count
    cdef double longest = 0, start, seconds
    cdef int index
    for index in range(count):
        start = get_seconds()
        task(data, index)
        seconds = get_seconds() - start
        overlapped_seconds += seconds
        longest = max(longest, seconds)
    overlapped_seconds -= longest
    loop_count += 1


def measure_critical_path(call):
    """Return the seconds of `call` if only each loop's longest task counted, and its loops."""
    global overlapped_seconds, loop_count
    overlapped_seconds, loop_count = 0, 0
    set_loop_runner(time_tasks)
    try:
        start = get_seconds()
        call()
        return get_seconds() - start - overlapped_seconds, loop_count
    finally:
        set_loop_runner(NULL)
