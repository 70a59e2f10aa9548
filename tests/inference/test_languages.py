"""The examples for C, C++, Fortran, Numba and cffi, and the table of functions behind them."""

import ctypes
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import parts
import pytest
from reference import assert_close

import cynn

EXAMPLES = Path(__file__).parents[2] / "examples" / "languages"
INCLUDE = Path(cynn.get_include())
PYTHON_HEADERS = f"-I{sysconfig.get_path('include')}"


def compile_library(compiler, directory, name, *arguments):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{INCLUDE}"]
    flags += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    subprocess.run([compiler, *flags, *arguments, "-o", name], cwd=directory, check=True)


def test_c_example(python, tmp_path):
    compile_library("cc", tmp_path, "rollout.so", PYTHON_HEADERS, EXAMPLES / "rollout.c")
    code = """
        import cynn, pytest, rollout
        layer = cynn.Linear(2, 2)
        layer.weight = [[0, 1], [1, 1]]
        print(rollout.iterate(layer.freeze(2), 0, 1, 10))
        with pytest.raises(ValueError, match="expected a frozen network"):
            rollout.iterate(layer, 0, 1, 10)
    """
    assert python(code) == "(55.0, 89.0)\n"


def test_cpp_example(python, tmp_path):
    arguments = "-std=c++17", PYTHON_HEADERS, EXAMPLES / "effect.cpp"
    compile_library("c++", tmp_path, "effect.so", *arguments)
    code = """
        import cynn, effect, numpy as np
        frozen = cynn.Conv1d(1, 1, 4, dilation=30, padding="causal").freeze((None, 1))
        signal = np.sin(np.arange(200, dtype=np.float32))
        expected = frozen.predict(signal[:, None]).ravel()
        effect.apply(frozen, signal)
        print(abs(signal - expected).max())
    """
    assert float(python(code)) < 1e-5


def test_fortran_example(python, tmp_path):
    sources = INCLUDE / "cynn.f90", EXAMPLES / "descent.f90"
    compile_library("gfortran", tmp_path, "libdescent.so", "-std=f2018", *sources)
    assert python((EXAMPLES / "descent.py").read_text()) == "status 0, minimum at 3.000, -1.000\n"


def test_numba_example(python):
    pytest.importorskip("numba")
    assert python((EXAMPLES / "numba_control.py").read_text()) == "position 2.000\n"


def test_cffi_example(python):
    pytest.importorskip("cffi")
    assert python((EXAMPLES / "cffi_learning.py").read_text()) == "weight 2.000, bias 1.000\n"


def test_every_language_has_every_function_and_status():
    header, fortran = ((INCLUDE / name).read_text() for name in ("cynn_api.h", "cynn.f90"))
    declarations = (INCLUDE.parent / "embed.pxd").read_text()
    names = re.findall(r"\(\*(\w+)\)", header)
    assert set(names) == {name.removesuffix("_raw") for name in cynn.embed.__pyx_capi__}
    assert re.findall(r"functions\((\d+)\), cynn_(\w+)", fortran) == [
        (str(index), name) for index, name in enumerate(names, 1)
    ]
    size, *addresses = (ctypes.c_size_t * (1 + len(names))).from_address(cynn.embed.API_ADDRESS)
    assert size == (1 + len(names)) * ctypes.sizeof(ctypes.c_size_t)
    functions = map(cynn.embed.get_ctypes_function, names)
    assert addresses == [ctypes.cast(function, ctypes.c_void_p).value for function in functions]

    statuses = re.findall(r"^    ([A-Z_]+) = (\d+)", declarations, re.M)
    assert re.findall(r"CYNN_(\w+) = (\d+)", header) == statuses
    enumerators = re.findall(r"cynn_(\w+)", fortran.split("enum, bind")[1].split("end enum")[0])
    assert [(name.upper(), str(index)) for index, name in enumerate(enumerators)] == statuses


def test_ctypes_prototypes():
    def call(name, *arguments):
        return cynn.embed.get_ctypes_function(name)(*arguments)

    def list_buffers(*arrays):
        return [4, *(value for array in arrays for value in (array.ctypes.data, array.size))]

    frozen = parts.mlp(cynn.Tanh()).freeze(4)
    x, out, grad, jacobian = (np.ones(shape, np.float32) for shape in (4, 3, 4, (3, 4)))
    network = call("open_network", frozen)
    workspace = call("open_workspace", network, 1)
    assert (call("input_size", network), call("output_size", network)) == (4, 3)
    assert call("predict", workspace, *list_buffers(x, out)) == 0
    assert call("vjp", workspace, *list_buffers(x, out, grad)) == 0
    assert call("jacobian", workspace, *list_buffers(x, jacobian)) == 0
    assert call("reset_state", workspace) == 8
    assert_close(out, frozen.predict(x), 1e-6)
    assert_close(jacobian, frozen.jacobian(x), 1e-6)
    assert_close(grad, out @ jacobian, 1e-5)
    call("close_workspace", workspace)
    call("close_network", network)

    trainer, loss = cynn.Trainer(parts.mlp(), cynn.Huber(), cynn.SGD(0.1)), ctypes.c_double()
    learner = call("open_learner", trainer, (4,), (3,), 2)
    batch = list_buffers(xs := np.stack([x, -x]), ys := np.stack([out, out]))
    assert call("step", learner, *batch, ctypes.addressof(loss)) == 0
    assert trainer.step(xs, ys) < loss.value
    call("close_learner", learner)
    with pytest.raises(ValueError, match="expected a frozen network"):
        call("open_network", trainer)
