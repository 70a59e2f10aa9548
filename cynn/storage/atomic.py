"""Replace a file so that, whatever fails, the path holds either the old or the new content."""

import errno
import os
import secrets
import shutil
import signal
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import BinaryIO

type StrPath = str | os.PathLike[str]
type Writer = Callable[[BinaryIO], object]


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Deliver a first SIGINT when the block ends, and a second one immediately.

    `zipfile` turns a KeyboardInterrupt into other errors, or discards it in a finalizer.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield
        return
    is_pending = False

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_pending
        if is_pending:
            previous_handler(signal_number, frame)
        is_pending = True

    try:
        signal.signal(signal.SIGINT, handle_interrupt)
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if is_pending:
            previous_handler(signal.SIGINT, None)


def _resolve_target(path: StrPath) -> tuple[Path, int | None]:
    """Follow symbolic links. Return the target and, if it exists, its permission bits."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the parent directory of {os.fspath(path)!r} does not exist")
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return target, None
    if not stat.S_ISREG(mode):
        raise OSError(f"{os.fspath(path)!r} is not a regular file")
    # A rename ignores the target's permissions, and os.access ignores them for root.
    if not (mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file is read-only", os.fspath(path))
    return target, stat.S_IMODE(mode)


def _write_temporary_file(directory: Path, mode: int | None, write: Writer) -> Path:
    """Return the path of a complete, synced file. An incomplete one is deleted."""
    path = directory / f".cynn-{secrets.token_hex(8)}.partial"
    initial_mode = 0o666 if mode is None else mode
    try:
        with open(
            path, "xb", opener=lambda name, flags: os.open(name, flags, initial_mode)
        ) as file:
            if mode is not None:
                with suppress(OSError):  # the file then lacks only the bits that the umask cleared
                    path.chmod(mode)
            write(file)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and the file is already in place
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: StrPath, write: Writer) -> None:
    """Call `write` on a temporary file in the same directory, and rename that to `path`."""
    target, mode = _resolve_target(path)
    temporary_path = _write_temporary_file(target.parent, mode, write)
    try:
        temporary_path.replace(target)
    except OSError as error:
        error.add_note(f"The complete new file remains at {temporary_path}")
        raise
    _sync_directory(target.parent)


def check_replaceable(path: StrPath) -> None:
    """Raise what `write_atomically` would raise, without changing the content at `path`."""
    target, mode = _resolve_target(path)
    with ExitStack() as cleanup:

        def create_probe(write: Writer) -> Path:
            probe = _write_temporary_file(target.parent, mode, write)
            cleanup.callback(probe.unlink, missing_ok=True)
            return probe

        if mode is None:
            first_probe, second_probe = (create_probe(lambda file: None) for _ in range(2))
            first_probe.replace(second_probe)
        else:  # a sticky directory or a bind mount refuses only the rename onto this very file
            with target.open("rb") as source:
                probe = create_probe(lambda file: shutil.copyfileobj(source, file))
            probe.replace(target)
