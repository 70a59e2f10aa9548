"""The cache of a network's plans, and the workspaces that they share."""

from collections.abc import Hashable, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from cynn.engine.arrays import allocate

cimport cython
cimport numpy as cnp

cnp.import_array()

# Without the workspaces. It holds the plans of a 20-layer network for about 500 shapes.
cdef Py_ssize_t PLAN_CACHE_BYTES = 128 << 20


cdef class CacheEntry:
    """The base of whatever holds plans in an `Executor`."""


@cython.final
cdef class Executor:
    """An LRU cache of plans, bounded in bytes, and one workspace per concurrent call.

    Attributes
    ----------
    nbytes : int
        The size of the cached entries.
    shared_arrays : mapping
        Gradient buffers and frozen prepared data, each alive while a plan uses it.
    """

    def __cinit__(self, shared_arrays: MutableMapping[Hashable, Any] | None = None) -> None:
        self.entries, self.other_idle_workspaces = {}, []
        self.shared_arrays = WeakValueDictionary() if shared_arrays is None else shared_arrays

    def __len__(self) -> int:
        return len(self.entries)

    cdef CacheEntry get_entry(self, object key):
        cdef CacheEntry entry
        with cython.critical_section(self):
            entry = self.entries.get(key)
        if entry is not None:
            self.mark_used(entry)
        return entry

    cdef int add_entry(self, object key, CacheEntry entry) except -1:
        with cython.critical_section(self):
            self.entries[key] = entry
        return self.grow_entry(entry, 0)

    cdef int grow_entry(self, CacheEntry entry, Py_ssize_t nbytes) except -1:
        cdef CacheEntry other
        self.mark_used(entry)
        with cython.critical_section(self):
            entry.nbytes += nbytes
            items = list(self.entries.items())
        cdef Py_ssize_t total = sum([other.nbytes for _, other in items])
        if total > PLAN_CACHE_BYTES:
            order = [(other.last_use, index) for index, (_, other) in enumerate(items)]
            # The two latest entries stay at any size, so that alternating calls do not plan again.
            for _, index in sorted(order)[:max(len(items) - 2, 0)]:
                if total > PLAN_CACHE_BYTES:
                    key, other = items[index]
                    total -= other.nbytes
                    with cython.critical_section(self):
                        self.entries.pop(key, None)
        self.nbytes = total
        return 0

    cdef cnp.ndarray acquire_workspace(self, Plan plan):
        cdef cnp.ndarray workspace = None
        with cython.critical_section(self):
            if self.idle_workspace is not None:
                workspace, self.idle_workspace = self.idle_workspace, None
            elif self.other_idle_workspaces:
                workspace = self.other_idle_workspaces.pop()
        if workspace is None or cnp.PyArray_DIM(workspace, 0) < plan.workspace_bytes:
            workspace = None  # free it before allocating the larger one
            workspace = allocate((plan.workspace_bytes,), np.uint8, False)
        plan.attach(cnp.PyArray_DATA(workspace), NULL)
        return workspace

    cdef int release_workspace(self, cnp.ndarray workspace) except -1:
        with cython.critical_section(self):
            if self.idle_workspace is not None:
                self.other_idle_workspaces.append(self.idle_workspace)
            self.idle_workspace = workspace
        return 0
