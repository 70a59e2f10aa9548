"""Saving under concurrent training, interrupts and file system errors."""

import copy
import errno
import io
import os
import pickle
import signal
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import parts
import pytest
from reference import assert_same_state

import cynn

X, Y = parts.blobs()


class Blocking(cynn.Layer):
    """Suspends a step in its backward pass."""

    entered, resume = threading.Event(), threading.Event()

    def _forward(self, x):
        return x

    def _backward(self, x, next_grad):
        self.entered.set()
        assert self.resume.wait(60)
        return next_grad


class Hooked(cynn.Layer):
    """Calls `hook` while it is being saved or copied."""

    hook = None

    def config(self):
        if Hooked.hook:
            Hooked.hook()
        return {}

    def _forward(self, x):
        return x

    def _backward(self, x, next_grad):
        return next_grad


class Block(cynn.Sequential):
    def __init__(self, middle):
        super().__init__(cynn.Linear(4, 8), middle, cynn.Linear(8, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.cynn"


@pytest.fixture(params=["save", "pickle", "deepcopy"])
def duplicate(request, path):
    functions = {"pickle": pickle.dumps, "deepcopy": copy.deepcopy}
    return functions.get(request.param, lambda saved: cynn.save(saved, path))


def raise_os_error(*args, **kwargs):
    raise OSError(errno.EPERM, "refused by the file system")


def test_copy_during_a_step_raises(duplicate):
    trainer = parts.trainer(parts.mlp(Blocking()))
    Blocking.entered.clear()
    Blocking.resume.clear()
    with ThreadPoolExecutor(1) as executor:
        step = executor.submit(trainer.step, X, Y)
        try:
            assert Blocking.entered.wait(60)
            for saved in trainer, trainer.network, trainer.network[0]:
                with pytest.raises(RuntimeError):
                    duplicate(saved)
        finally:
            Blocking.resume.set()
        assert np.isfinite(step.result())


@pytest.mark.parametrize("build_network", [parts.mlp, Block])
@pytest.mark.parametrize(("is_trainer", "lr"), [(False, 0.01), (True, 0.01), (True, 0)])
def test_step_during_a_copy_succeeds_and_the_copy_raises(
    duplicate, monkeypatch, build_network, is_trainer, lr
):
    trainer = parts.trainer(build_network(Hooked()), optimizer=cynn.Adam(lr))
    monkeypatch.setattr(Hooked, "hook", lambda: trainer.step(X, Y))
    with pytest.raises(RuntimeError, match="while it was being saved or copied"):
        duplicate(trainer if is_trainer else trainer.network)
    assert trainer.steps


def test_concurrent_copies_do_not_conflict():
    network = parts.mlp()
    with ThreadPoolExecutor(4) as executor:
        for result in executor.map(copy.deepcopy, [network] * 100):
            assert_same_state(result, network)


def test_interrupt_at_any_line_of_the_archive_writer_propagates(path, request):
    # A shell's background job inherits SIG_IGN.
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited_handler))
    network = cynn.Linear(2, 2)
    cynn.save(network, path)
    line_count = 0

    def trace(frame, event, argument):
        nonlocal line_count
        if not any(name in frame.f_code.co_filename for name in ("zipfile", "archive.py")):
            return None
        line_count += 1
        if line_count == interrupt_line:
            signal.raise_signal(signal.SIGINT)
        return trace

    def save_traced():
        previous_trace = sys.gettrace()
        sys.settrace(trace)
        try:
            cynn.save(network, path)
        finally:
            sys.settrace(previous_trace)

    interrupt_line = None
    save_traced()
    assert line_count > 100
    for interrupt_line in range(line_count, 0, -3):  # noqa: B007 (trace reads it)
        line_count = 0
        with pytest.raises(KeyboardInterrupt):
            save_traced()
        assert list(path.parent.iterdir()) == [path]
        assert_same_state(cynn.load(path), network)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.fixture(params=["save", "to_onnx"])
def write_file(request, path):
    if request.param == "save":
        return lambda: cynn.save(parts.mlp(), path)
    pytest.importorskip("onnx")
    return lambda: cynn.onnx.to_onnx(parts.mlp(), (4,), path)


def test_read_only_file_is_not_replaced(path, write_file):
    path.write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(PermissionError):
        write_file()
    assert path.read_bytes() == b"old"


def test_failed_write_preserves_the_old_file(path, write_file, monkeypatch):
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_os_error)
    with pytest.raises(OSError, match="refused"):
        write_file()
    assert [item.read_bytes() for item in path.parent.iterdir()] == [b"old"]


def test_file_and_directory_are_synced(write_file, monkeypatch):
    is_directory = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: is_directory.append(stat.S_ISDIR(os.fstat(fd).st_mode))
    )
    write_file()
    assert is_directory == [False, True]


def test_refused_rename_keeps_the_complete_file(path, monkeypatch):
    network = parts.mlp()
    monkeypatch.setattr(os, "replace", raise_os_error)
    with pytest.raises(OSError, match="refused") as raised:
        cynn.save(network, path)
    assert_same_state(cynn.load(Path(raised.value.__notes__[0].split(" at ")[1])), network)


def test_refused_chmod_does_not_widen_permissions(path, monkeypatch):
    path.touch(0o600)
    monkeypatch.setattr(os, "chmod", raise_os_error)
    cynn.save(cynn.ReLU(), path)
    assert isinstance(cynn.load(path), cynn.ReLU)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("fault", ["rename", "rename onto existing", "read-only"])
def test_unwritable_checkpoint_is_found_before_training(path, monkeypatch, fault):
    if fault != "rename":
        path.write_bytes(b"old")
    if fault == "read-only":
        path.chmod(0o444)
    else:
        monkeypatch.setattr(os, "replace", raise_os_error)
    trainer = parts.trainer()
    with pytest.raises(PermissionError):
        parts.fit(trainer, checkpoint=path)
    assert trainer.steps == 0
    assert [item.read_bytes() for item in path.parent.iterdir()] == [b"old"] * (fault != "rename")


def test_write_to_a_full_non_blocking_pipe_raises():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with (
        open(reader, "rb"),
        open(writer, "wb", buffering=0) as stream,
        pytest.raises(BlockingIOError, match="accepted only"),
    ):
        cynn.Linear(1000, 1000).write(stream)


@pytest.mark.parametrize("returns_count", [False, True])
def test_write_to_a_file_like_object(returns_count):
    class Sink:
        def write(self, data):
            count = actual.write(data[:5] if returns_count else data)
            return count if returns_count else None

    layer, actual, expected = cynn.Linear(3, 3), io.BytesIO(), io.BytesIO()
    layer.write(Sink())
    layer.write(expected)
    assert actual.getvalue() == expected.getvalue()
