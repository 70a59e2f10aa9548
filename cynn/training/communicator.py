"""The collective operations of data-parallel training."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from numpy.typing import NDArray


class Communicator:
    """The processes that train together. This base class is one process; see `cynn.mpi`."""

    rank, size = 0, 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        return [value]

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return the sum over ranks. It adds in rank order, so all ranks get the same bits."""
        first, *others = self.all_gather(array)
        return sum(others, first)

    def abort_on_error(self) -> AbstractContextManager[None]:
        """Wrap collective calls: an exception on one rank must not leave the others blocked."""
        return nullcontext()
