"""These compile small extensions, outside the checkout, against the cynn under test."""

import copy
import ctypes
import gc
import hashlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import parts
import pytest
from reference import assert_close, assert_same_state

import cynn

TEST_DIRECTORY = Path(__file__).parent
PACKAGE = Path(cynn.__file__).parent
EXAMPLE = TEST_DIRECTORY.parents[1] / "examples" / "embedding"
OK, NULL_POINTER, WRONG_DTYPE, WRONG_SIZE, OVERLAP, IN_USE, NOT_FINITE = range(7)
INVALID_INDEX, UNSUPPORTED = 7, 8

pytest.importorskip("Cython")


def run(directory, *arguments, first_on_path=PACKAGE.parent):
    environment = os.environ | {"PYTHONPATH": str(first_on_path), "CFLAGS": "-O1"}
    process = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


def build(source, *options, **paths):
    run(source.parent, "-m", "Cython.Build.Cythonize", "-i", *options, source.name, **paths)


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    directory = tmp_path_factory.mktemp("caller")
    build(Path(shutil.copy(TEST_DIRECTORY / "caller.pyx", directory)))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        return importlib.import_module("caller")


def create_image_caller(module):
    """A caller on a network with every kind of workspace, and the arrays for its calls."""
    net = cynn.Sequential(
        cynn.Conv2d(2, 24, 3), cynn.BatchNorm(24), cynn.Mish(),
        cynn.Residual(cynn.Conv2d(24, 24, 3, padding=1)), cynn.MaxPool2d(),
        cynn.Flatten(), cynn.Dropout(), cynn.Linear(384, 300), cynn.Linear(300, 3),
    )  # fmt: skip
    caller = module.Caller(net.freeze((10, 10, 2)), 8, parts.trainer(net), [(10, 10, 2), ()])
    return caller, [np.ones(8 * size, np.float32) for size in (200, 1, 3, 200, 600)]


def create_stream_network():
    return cynn.Sequential(
        cynn.Conv1d(1, 8, 3, dilation=4, padding="causal"), cynn.Tanh(), cynn.Linear(8, 1)
    )


def create_stream_caller(module):
    caller = module.Caller(create_stream_network().freeze((None, 1)), 8)
    return caller, [np.ones(20, np.float32) for _ in range(5)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("capacity", "rows"), [(1, 1), (1, 5), (4, 11)])
def test_predict_vjp_and_jacobian_match_python_api(module, dtype, capacity, rows, rng):
    net, x = parts.mlp(cynn.Tanh()).astype(dtype), rng.normal(size=(rows, 4)).astype(dtype)
    expected, expected_jacobian = net.predict(x), net.freeze(4).jacobian(x)
    caller = module.Caller(net.freeze(4), capacity)
    del net
    gc.collect()  # the handle owns its references
    out, grad, jacobian = (np.empty(rows * size, dtype) for size in (3, 4, 12))
    x = x.ravel()
    assert caller.predict(x, out) == caller.vjp(x, out, grad) == caller.jacobian(x, jacobian) == OK
    assert caller.sizes == (4, 3)
    assert_close(out, expected.ravel(), 1e-5)
    assert_close(jacobian, expected_jacobian.ravel(), 1e-5)
    assert_close(grad, np.einsum("ro,roi->ri", expected, expected_jacobian).ravel(), 1e-5)


def test_invalid_arguments_return_status_and_nan(module):
    caller, ones = module.Caller(parts.mlp().freeze(4)), lambda size: np.ones(size, np.float32)
    shared = ones(5)
    for instance, x, out, status in [
        (module.Caller(), ones(4), ones(3), NULL_POINTER),
        (caller, np.ones(4), np.ones(3), WRONG_DTYPE),
        (caller, ones(5), ones(3), WRONG_SIZE),
        (caller, ones(8), ones(3), WRONG_SIZE),
        (caller, shared[:4], shared[2:], OVERLAP),
    ]:
        assert instance.predict(x, out) == status and np.isnan(out).all()
    with pytest.raises(ValueError, match="freeze"):
        module.Caller(parts.mlp())


def test_step_matches_trainer_step(module):
    cynn.set_num_threads(1)
    first, (x, y) = parts.trainer(), parts.blobs(16)
    second, y = copy.deepcopy(first), y.astype(np.float32)
    caller = module.Caller(trainer=first, rows=16, shapes=[(4,), ()])
    for _ in range(3):
        assert caller.step(x.ravel(), y) == (OK, second.step(x, y))
    np.testing.assert_equal(caller.step(x.ravel(), y + 5), (NOT_FINITE, np.nan))
    assert (
        caller.step(x[0], y[:1])[0]
        == caller.step(np.tile(x.ravel(), 2), np.tile(y, 2))[0]
        == WRONG_SIZE
    )
    assert_same_state(first.network, second.network)
    with pytest.raises(ValueError, match="LogLoss needs the GIL"):
        module.Caller(trainer=parts.trainer(loss=parts.LogLoss()), shapes=[(4,), ()])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("capacity", [1, 8])
def test_process_matches_predict_on_the_sequence(module, dtype, capacity, rng):
    frozen = create_stream_network().astype(dtype).freeze((None, 1))
    caller, x = module.Caller(frozen, capacity), rng.normal(size=50).astype(dtype)
    expected = frozen.predict(x[:, None]).ravel()
    assert caller.sizes == (1, 1)
    for _ in range(2):
        out, predicted = np.empty_like(x), np.empty_like(x)
        for start, stop in pairwise([0, 1, 2, 2, 7, 30, 31, 50]):
            assert caller.process(x[start:stop], out[start:stop]) == OK
            # Neither a prediction nor a failed call changes the stream.
            assert caller.predict(x, predicted) == OK
            assert caller.process(x, np.empty(3, dtype)) == WRONG_SIZE
        assert_close(out, expected, 1e-5)
        assert_close(predicted, expected, 1e-5)
        assert caller.reset_state() == OK


def test_functions_of_the_other_kind_of_network_are_unsupported(module):
    fixed, stream = (module.Caller(cynn.Tanh().freeze(shape)) for shape in (1, (None, 1)))
    x, out = np.ones(1, np.float32), np.ones(1, np.float32)
    assert fixed.process(x, out) == fixed.reset_state() == UNSUPPORTED and np.isnan(out)
    assert stream.vjp(x, x, out) == stream.jacobian(x, out) == UNSUPPORTED
    assert module.Caller().process(x, out) == module.Caller().reset_state() == NULL_POINTER
    with pytest.raises(ValueError, match="cannot stream MaxPool1d"):
        module.Caller(cynn.MaxPool1d().freeze((None, 1)))


def pack_rows(arrays):
    return np.hstack([array.reshape(len(array), -1) for array in arrays], dtype=np.float64).ravel()


def create_two_sided_model():
    # The keys are not in alphabetical order, and rows follow the declared one.
    state, action = cynn.Input((2, 3)), cynn.Input(2)
    hidden = cynn.Tanh()(cynn.Linear(8, 5)(cynn.concatenate([cynn.Flatten()(state), action])))
    outputs = {"value": cynn.Linear(5, 1)(hidden), "logits": cynn.Linear(5, 3)(hidden)}
    return cynn.Model({"state": state, "action": action}, outputs).astype(np.float64)


@pytest.mark.parametrize("capacity", [1, 4])
def test_several_inputs_and_outputs_lie_end_to_end(module, capacity, rng):
    model = create_two_sided_model()
    x = {"state": rng.normal(size=(6, 2, 3)), "action": rng.normal(size=(6, 2))}
    caller, rows = module.Caller(model.freeze(), capacity), pack_rows(x.values())
    out, grad, jacobian, above, below = (np.empty(6 * size) for size in (4, 8, 32, 4, 4))
    assert caller.sizes == (8, 4)
    assert caller.predict(rows, out) == caller.vjp(rows, out, grad) == OK
    assert caller.jacobian(rows, jacobian) == OK
    assert_close(out, pack_rows(model.predict(x).values()), 1e-12)
    jacobian = jacobian.reshape(6, 4, 8)
    assert_close(grad, np.einsum("ro,roi->ri", out.reshape(6, 4), jacobian).ravel(), 1e-12)
    for index, direction in enumerate(np.tile(1e-5 * np.eye(8), 6)):
        assert caller.predict(rows + direction, above) == OK
        assert caller.predict(rows - direction, below) == OK
        assert_close(jacobian[..., index].ravel(), (above - below) / 2e-5, 1e-7)


def test_step_with_several_inputs_and_targets(module, rng):
    cynn.set_num_threads(1)
    losses = {"logits": cynn.CrossEntropy(), "value": cynn.MeanSquaredError()}
    first = cynn.Trainer(create_two_sided_model(), losses, cynn.Adam(), loss_weights={"value": 0.5})
    second = copy.deepcopy(first)
    x = {"state": rng.normal(size=(8, 2, 3)), "action": rng.normal(size=(8, 2))}
    y = {"value": rng.normal(size=(8, 1)), "logits": rng.integers(3, size=8)}
    shapes = [{"action": (2,), "state": (2, 3)}, {"logits": (), "value": (1,)}]
    caller = module.Caller(trainer=first, rows=8, shapes=shapes)
    for _ in range(3):
        expected = OK, pytest.approx(second.step(x, y), rel=1e-12)
        assert caller.step(pack_rows(x.values()), pack_rows(y.values())) == expected
    assert_same_state(first.network, second.network)


def test_invalid_index_returns_status_and_changes_nothing(module):
    net = cynn.Sequential(cynn.Embedding(5, 3), cynn.GRU(3, 2))
    trainer, initial = cynn.Trainer(net, cynn.Huber(), cynn.SGD(0.1)), copy.deepcopy(net)
    fixed = module.Caller(net.freeze(6), 1, trainer, [(6,), (6, 2)])
    stream, x = module.Caller(net.freeze((None,)), 2), np.array([0, 4, 2, 1, 3, 3], np.float32)
    expected, y = net.predict(x[None]).ravel(), np.zeros(12, np.float32)
    out, grad, jacobian = (np.zeros(size, np.float32) for size in (12, 6, 72))
    assert stream.sizes == (1, 2) and stream.process(x[:1], out[:2]) == OK
    for index in 5, -1, 0.5, np.nan:
        invalid = np.append(x[:5], np.float32(index))  # in the stream's last chunk
        assert stream.process(invalid, out) == INVALID_INDEX and np.isnan(out).all()
        assert stream.predict(invalid, out) == fixed.predict(invalid, out) == INVALID_INDEX
        assert fixed.vjp(invalid, y, grad) == fixed.jacobian(invalid, jacobian) == INVALID_INDEX
        assert fixed.step(invalid, y)[0] == INVALID_INDEX
    assert_same_state(net, initial)
    assert stream.process(x[1:], out[2:]) == OK
    assert_close(out[2:], expected[2:], 1e-5)
    assert fixed.predict(x, out) == fixed.step(x, y)[0] == OK
    assert_close(out, expected, 1e-5)


def test_extension_built_against_released_declarations(tmp_path, python):
    package = tmp_path / "released" / "cynn"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(TEST_DIRECTORY.parent / "data" / "released" / "embed.pxd", package)
    source = (TEST_DIRECTORY / "caller.pyx").read_text()
    source = re.sub(r"embed\.(process|reset_state)\([^)]*\)", "0", source)
    (tmp_path / "caller.pyx").write_text(source)
    build(tmp_path / "caller.pyx", first_on_path=package.parent)
    assert "process_raw" not in (tmp_path / "caller.c").read_text()
    code = f"""
        import sys
        sys.path.append({str(TEST_DIRECTORY)!r})
        import caller, numpy as np, test_embed
        test_embed.test_predict_vjp_and_jacobian_match_python_api(
            caller, np.float32, 4, 11, np.random.default_rng(0))
        test_embed.test_invalid_arguments_return_status_and_nan(caller)
        test_embed.test_step_matches_trainer_step(caller)
        print("passed")
    """
    assert python(code) == "passed\n"


@pytest.mark.parametrize("create_caller", [create_image_caller, create_stream_caller])
def test_calls_finish_while_another_thread_holds_the_gil(module, create_caller):
    caller, arrays = create_caller(module)
    with ThreadPoolExecutor() as pool:
        pool.submit(caller.run_while_gil_is_held, *arrays)
        assert module.hold_gil()


def test_concurrent_predict_matches_serial(module, rng):
    frozen = parts.mlp(cynn.Tanh(), cynn.LayerNorm(8)).freeze(4)

    def predict_repeatedly(x):
        out = np.empty(3, np.float32)
        assert module.Caller(frozen).predict(x, out, 50_000) == OK
        return out

    rows = rng.normal(size=(8, 4)).astype(np.float32)
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(
            list(pool.map(predict_repeatedly, rows)), [frozen.predict(x) for x in rows]
        )


MALLOC_COUNTER_SOURCE = (
    "#include <stddef.h>\nstatic long count; long allocations(void) { return count; }\n"
)
MALLOC_COUNTER_SOURCE += "".join(
    f"void *__libc_{real}({types});"
    f"void *{name}({types}) {{ count++; return __libc_{real}({names}); }}\n"
    for name, real, types, names in [
        ("malloc", "malloc", "size_t a", "a"),
        ("calloc", "calloc", "size_t a, size_t b", "a, b"),
        ("realloc", "realloc", "void *a, size_t b", "a, b"),
        ("memalign", "memalign", "size_t a, size_t b", "a, b"),
        ("aligned_alloc", "memalign", "size_t a, size_t b", "a, b"),
    ]
)


@pytest.mark.skipif(
    sys.platform != "linux" or "LD_PRELOAD" in os.environ, reason="wraps glibc's malloc"
)
@pytest.mark.parametrize("kind", ["image", "stream"])
def test_calls_do_not_allocate_or_start_threads(module, python, tmp_path, kind):
    (tmp_path / "counter.c").write_text(MALLOC_COUNTER_SOURCE)
    compiler = sysconfig.get_config_var("CC").split()
    subprocess.run(
        [*compiler, "-shared", "-fPIC", "counter.c", "-o", "counter.so"], cwd=tmp_path, check=True
    )
    code = f"""
        import ctypes, os, sys
        sys.path += [{str(Path(module.__file__).parent)!r}, {str(TEST_DIRECTORY)!r}]
        import caller, test_embed
        instance, arrays = test_embed.create_{kind}_caller(caller)
        threads = os.listdir("/proc/self/task")
        print(instance.count_allocations(*arrays), ctypes.CDLL(None).allocations() > 1000)
        print(threads == os.listdir("/proc/self/task"))
    """
    # A free-threaded Python cannot be told to take its own objects from malloc too.
    allocator = "default" if sysconfig.get_config_var("Py_GIL_DISABLED") else "malloc"
    assert (
        python(code, LD_PRELOAD=str(tmp_path / "counter.so"), PYTHONMALLOC=allocator)
        == "(0, 0) True\nTrue\n"
    )


def test_predict_through_function_pointer():
    frozen, x, out = parts.mlp().freeze(4), np.ones(4, np.float32), np.empty(3, np.float32)
    array = [ctypes.c_void_p, ctypes.c_ssize_t]
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, *array, *array)
    workspace = frozen.workspace()
    assert (
        signature(cynn.embed.PREDICT_ADDRESS)(
            workspace.address, 4, x.ctypes.data, 4, out.ctypes.data, 3
        )
        == OK
    )
    np.testing.assert_array_equal(out, frozen.predict(x))


def test_caller_compiles_as_cpp(tmp_path):
    build(Path(shutil.copy(TEST_DIRECTORY / "caller.pyx", tmp_path)), "--cplus")
    run(
        tmp_path,
        "-c",
        "import caller, cynn; assert caller.Caller(cynn.ReLU().freeze(2)).sizes == (2, 2)",
    )


def test_example_package_builds_and_passes(tmp_path):
    directory = shutil.copytree(EXAMPLE, tmp_path / "embedding")
    run(directory, "setup.py", "build_ext", "-i", "-j2")
    run(directory, "-m", "pytest", "-q")


def test_abi_mismatch_raises_import_error(tmp_path, python):
    old = shutil.copytree(PACKAGE, tmp_path / "old" / "cynn", ignore=shutil.ignore_patterns("*.so"))
    header = old / "engine" / "operation.pxd"
    text = re.sub(r"Layout\d+", "Layout0", header.read_text())
    header.write_text(text.replace("cdef bint training", "cdef long training, since_removed"))
    (tmp_path / "stale.pyx").write_text(
        "from cynn.layers.base cimport Layer\ncdef class Stale(Layer): pass\n"
    )
    build(tmp_path / "stale.pyx", first_on_path=old.parent)
    assert re.search("ImportError.*rebuild", python("import stale", check=False).stderr)


def test_abi_version_tracks_headers():
    names = ["engine/operation.pxd", "kernels/table.pxd", "layers/base.pxd"]
    text = "".join((PACKAGE / name).read_text() for name in names)
    digest = hashlib.sha256(re.sub(r"#.*|\s", "", text).encode()).hexdigest()[:12]
    assert (re.search(r"Layout\d+", text)[0], digest) == ("Layout3", "253dd5c4e313")
