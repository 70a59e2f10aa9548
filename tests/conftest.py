import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import cynn

# tests/ is on sys.path, so without the real package, tests/onnx would import as a namespace
# package and defeat `importorskip`. An installed package takes precedence over it.
for name in "onnx", "sklearn", "torch":
    if (spec := find_spec(name)) and spec.origin is None:
        sys.modules[name] = None

# CYNN_TEST_BUDGET multiplies the number of examples; CYNN_TEST_FRESH_SEEDS=1 draws new ones.
settings.register_profile(
    "cynn",
    max_examples=round(40 * float(os.environ.get("CYNN_TEST_BUDGET", "1"))),
    derandomize=not os.environ.get("CYNN_TEST_FRESH_SEEDS"),
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("cynn")


@pytest.fixture(autouse=True)
def reset_global_state():
    cynn.manual_seed(0)
    yield
    cynn.set_num_threads(None)


@pytest.fixture
def reused_buffers(monkeypatch):
    """Plan memory as a normal build does. A sanitizer build gives each value its own buffer."""
    monkeypatch.setattr("cynn.graph.layout.EXACT_BUFFERS", False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def python(tmp_path):
    """Run code in a new interpreter that finds the cynn under test, and return its stdout."""

    def run(code, *launcher, check=True, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code))
        paths = [str(Path(cynn.__file__).parents[1]), str(Path(__file__).parent)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
        command = [*launcher, sys.executable, str(script)]
        process = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert not (check and process.returncode), process.stdout + process.stderr
        return process.stdout if check else process

    return run
