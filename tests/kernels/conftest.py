import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cynn


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    """The compiled kernel_bindings.pyx."""
    pytest.importorskip("Cython")
    build_directory = tmp_path_factory.mktemp("kernel_bindings")
    shutil.copy(Path(__file__).with_name("kernel_bindings.pyx"), build_directory)
    result = subprocess.run(
        [sys.executable, "-m", "Cython.Build.Cythonize", "-i", "kernel_bindings.pyx"],
        cwd=build_directory,
        env=os.environ | {"PYTHONPATH": str(Path(cynn.__file__).parents[1]), "CFLAGS": "-O0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(build_directory)
        return importlib.import_module("kernel_bindings")


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param
