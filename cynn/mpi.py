"""Data-parallel training. It needs the extra ``mpi``; start it with ``mpiexec -n N python ...``."""

import atexit
import math
import os
import sys
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType
from typing import TYPE_CHECKING, Any, cast, override

import numpy as np

import cynn
from cynn.extras import require
from cynn.training.communicator import Communicator
from cynn.training.data import Array
from cynn.training.trainer import Trainer

if TYPE_CHECKING:
    from mpi4py import MPI
else:
    MPI = require("mpi4py.MPI", "mpi")

__all__ = ["distribute", "rank", "save", "shard", "size"]

rank: int = MPI.COMM_WORLD.Get_rank()
size: int = MPI.COMM_WORLD.Get_size()

_COMMUNICATOR_KEY = MPI.Comm.Create_keyval()  # caches an MPICommunicator on the user's comm
_communicators: list[MPICommunicator] = []
_trainers: weakref.WeakSet[Trainer] = weakref.WeakSet()
_latest_communicator: MPICommunicator | None = None


class MPICommunicator(Communicator):
    """Runs on a duplicate of the user's communicator, so that messages cannot be confused."""

    def __init__(self, comm: MPI.Comm) -> None:
        self.comm, self.rank, self.size = comm.Dup(), comm.Get_rank(), comm.Get_size()
        self.exit_flag = np.zeros(1, np.intc)

    def post_exit_flag(self, is_exiting: bool) -> MPI.Request:
        """Every collective starts with this one, which a rank also joins when it exits."""
        self.exit_flag[0] = is_exiting
        return self.comm.Iallreduce(MPI.IN_PLACE, self.exit_flag)

    def _check_ranks_are_running(self) -> None:
        self.post_exit_flag(False).Wait()
        if self.exit_flag[0]:
            _abort_all_ranks(RuntimeError("another rank exited while this one was waiting for it"))

    def all_reduce_in_place(self, array: Array) -> None:
        self._check_ranks_are_running()
        self.comm.Allreduce(MPI.IN_PLACE, array)

    @override
    def all_gather[T](self, value: T) -> list[T]:
        self._check_ranks_are_running()
        return self.comm.allgather(value)

    @override
    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.size > 1 and not isinstance(error, SystemExit):  # see _detect_failed_exit
                _abort_all_ranks(error)
            raise


def _get_communicator(comm: MPI.Comm) -> MPICommunicator:
    communicator = cast("MPICommunicator | None", comm.Get_attr(_COMMUNICATOR_KEY))
    if communicator is None:
        communicator = MPICommunicator(comm)
        comm.Set_attr(_COMMUNICATOR_KEY, communicator)
        _communicators.append(communicator)
    return communicator


def _abort_all_ranks(error: BaseException) -> None:
    """The other ranks would otherwise block in their next collective."""
    print(f"rank {rank} failed:", file=sys.stderr)
    traceback.print_exception(error)
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.5)  # on an abort, mpiexec discards the output that it has not yet forwarded
    MPI.COMM_WORLD.Abort(1)


def _announce_exit() -> None:
    if not MPI.Is_finalized():
        MPI.Request.Waitall([communicator.post_exit_flag(True) for communicator in _communicators])


def _detect_failed_exit(code: CodeType, offset: int, error: BaseException) -> None:
    """Abort at exit if SystemExit leaves the outermost frame with a nonzero status.

    Neither sys.excepthook nor atexit sees that status, and MPI_Finalize would block.
    """
    is_failure = isinstance(error, SystemExit) and error.code not in (None, 0)
    if is_failure and sys._getframe(1).f_back is None:
        atexit.unregister(_announce_exit)
        require("mpi4py.run", "mpi").set_abort_status(error)


def _install_exit_hooks() -> None:
    sys.excepthook = lambda _type, error, _traceback: _abort_all_ranks(error)
    atexit.register(_announce_exit)
    monitoring = sys.monitoring
    tool_id = next(tool_id for tool_id in (4, 3, 5, 2) if monitoring.get_tool(tool_id) is None)
    monitoring.use_tool_id(tool_id, __name__)
    monitoring.register_callback(tool_id, monitoring.events.PY_UNWIND, _detect_failed_exit)
    monitoring.set_events(tool_id, monitoring.events.PY_UNWIND)


if size > 1:
    _install_exit_hooks()


def _count_available_cores(communicator: Communicator) -> int:
    """Divide each core equally between the ranks whose CPU affinity includes it."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    host_cores = [(MPI.Get_processor_name(), core) for core in cores]
    rank_counts = Counter(core for cores in communicator.all_gather(host_cores) for core in cores)
    return max(1, math.floor(round(sum(1 / rank_counts[core] for core in host_cores), 6)))


def distribute(trainer: Trainer, comm: MPI.Comm | None = None) -> Trainer:
    """Make a Trainer one of several that train together, each on its own rows.

    Every rank calls this, and then the same sequence of `fit`, `step` and `evaluate`. All start
    from rank 0's parameters. Ranks on one machine divide the cores that they may use.

    Parameters
    ----------
    trainer : cynn.Trainer
        New, or loaded from the same file on every rank.
    comm : mpi4py.MPI.Comm, optional
        By default, all ranks.

    Returns
    -------
    cynn.Trainer
        The same object.
    """
    global _latest_communicator
    communicator = _get_communicator(MPI.COMM_WORLD if comm is None else comm)
    state = trainer.network.state()
    signature = (
        [(name, value.shape, value.dtype) for name, value in state.items()],
        (
            [(term.loss.name, term.weight) for term in trainer._objective.terms],
            trainer.optimizer.config(),
            trainer.clip_norm,
        ),
        (trainer.steps, trainer.epochs),
    )
    if any(other != signature for other in communicator.all_gather(signature)):
        raise ValueError("the ranks' Trainers differ in network, loss, optimizer or steps taken")
    for value in state.values():
        buffer = np.array(value, order="C")
        communicator.comm.Bcast(buffer)
        value[...] = buffer
    # A checkpoint holds rank 0's seed, from which each rank derives its own shuffling.
    trainer._seed = communicator.all_gather(trainer._seed)[0]
    cynn.set_num_threads(min(cynn.get_num_threads(), _count_available_cores(communicator)))
    trainer._communicator = _latest_communicator = communicator
    trainer._options.all_reduce = communicator.all_reduce_in_place
    _trainers.add(trainer)
    return trainer


def shard[Rows: Any](rows: Rows) -> Rows:
    """Return this rank's rows of an array that every rank has: ``rows[rank::size]``."""
    local_rows: Rows = rows[rank::size]
    return local_rows


def _find_communicator(saved: object) -> Communicator:
    for candidate in saved.values() if isinstance(saved, Mapping) else [saved]:
        for trainer in _trainers:
            layers = [layer for _, layer in trainer.network._list_layers()]
            if any(candidate is owned for owned in (trainer, *layers)):
                return trainer._communicator
    return _latest_communicator or _get_communicator(MPI.COMM_WORLD)


def save(
    saved: Any, path: str | os.PathLike[str], comm: MPI.Comm | None = None, **options: Any
) -> None:
    """Call `cynn.save` on rank 0 of a communicator.

    Each of its ranks calls this, and returns once the file exists. If saving fails, all raise.

    Parameters
    ----------
    saved, path, **options
        As for `cynn.save`.
    comm : mpi4py.MPI.Comm, optional
        By default, the one that `saved` was distributed on; failing that, the one of the latest
        `distribute`; failing that, all ranks.
    """
    communicator = _find_communicator(saved) if comm is None else _get_communicator(comm)
    try:
        if communicator.is_root:
            cynn.save(saved, path, **options)
    except Exception as error:
        communicator.all_gather(f"{type(error).__name__}: {error}")
        raise
    if (message := communicator.all_gather(None)[0]) is not None:
        raise OSError(f"rank 0 could not save {os.fspath(path)!r}: {message}")
