cimport cython
cimport numpy as cnp

from cynn.engine.plan cimport Plan


cdef class CacheEntry:
    cdef unsigned long long last_use
    cdef Py_ssize_t nbytes


@cython.final
cdef class Executor:
    cdef dict entries
    cdef cnp.ndarray idle_workspace  # the last one released; emptying a list would free its memory
    cdef list other_idle_workspaces
    cdef unsigned long long clock
    cdef readonly Py_ssize_t nbytes
    cdef readonly object shared_arrays

    cdef inline void mark_used(self, CacheEntry entry) noexcept:
        # Threads may race on this, which can only change the order of eviction.
        self.clock += 1
        entry.last_use = self.clock

    cdef CacheEntry get_entry(self, object key)  # or None
    cdef int add_entry(self, object key, CacheEntry entry) except -1
    cdef int grow_entry(self, CacheEntry entry, Py_ssize_t nbytes) except -1

    # Attach a workspace that no other thread is using. Pass it to `release_workspace` afterwards.
    cdef cnp.ndarray acquire_workspace(self, Plan plan)
    cdef int release_workspace(self, cnp.ndarray workspace) except -1
