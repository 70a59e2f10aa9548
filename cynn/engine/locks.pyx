"""Two threads must not change one network at once. The second gets an error; none blocks."""

from collections.abc import Iterable

cimport cython

from cynn.engine.system cimport try_lock, unlock

IN_USE: str = ("this network or its optimizer is already being trained or changed; only predict "
               "may run in several threads at once")


cdef class LockFlag:
    """Set while its owner, a layer or an optimizer, is being changed."""


@cython.final
cdef class TryLock:
    """Acquires all of `flags`, or none."""

    def __cinit__(self, flags: Iterable[LockFlag]) -> None:
        self.flags = tuple([<LockFlag?>flag for flag in flags])

    cdef bint try_acquire(self) noexcept nogil:
        cdef Py_ssize_t i, j
        for i in range(get_length(self.flags)):
            if not try_lock(&(<LockFlag>get_item(self.flags, i)).is_locked):
                for j in range(i):
                    unlock(&(<LockFlag>get_item(self.flags, j)).is_locked)
                return False
        return True

    cdef int acquire(self) except -1:
        if not self.try_acquire():
            raise RuntimeError(IN_USE)
        return 0

    cdef void release(self) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(get_length(self.flags)):
            unlock(&(<LockFlag>get_item(self.flags, i)).is_locked)

    @property
    def is_held(self) -> bool:
        """Whether any of the flags is set. It does not set any."""
        return any([(<LockFlag>flag).is_locked for flag in self.flags])

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()
