"""What `help`, `inspect`, `dir` and a type checker see."""

import ast
import inspect
import pydoc
import re
import shutil
import sys
from pathlib import Path

import pytest

import cynn

BASES = (cynn.Layer, cynn.Loss, cynn.Optimizer)
CLASSES = [
    kind
    for kind in map(vars(cynn).get, cynn.__all__)
    if isinstance(kind, type) and issubclass(kind, BASES) and not inspect.isfunction(kind.__init__)
]


def read_stub_arguments(kind):
    definer = next(base for base in kind.__mro__ if "__init__" in vars(base))
    directory = Path(sys.modules[definer.__module__].__file__).parent
    for stub in directory.glob("*.pyi"):
        for node in ast.parse(stub.read_text()).body:
            if getattr(node, "name", None) == definer.__name__:
                return next(f.args for f in node.body if getattr(f, "name", None) == "__init__")


@pytest.mark.parametrize("kind", CLASSES)
def test_constructor_signatures_match_the_stubs(kind):
    parameters, stub = inspect.signature(kind).parameters.values(), read_stub_arguments(kind)
    for parameter_kind, arguments in [
        (inspect.Parameter.POSITIONAL_OR_KEYWORD, stub.args[1:]),
        (inspect.Parameter.KEYWORD_ONLY, stub.kwonlyargs),
    ]:
        assert [p.name for p in parameters if p.kind == parameter_kind] == [
            a.arg for a in arguments
        ]


def test_help_puts_the_star_before_the_keyword_arguments():
    text = pydoc.render_doc(cynn.MaxPool2d, renderer=pydoc.plaintext)
    assert "= 2, *, stride" in text and "*, padding" not in text


def test_a_python_subclass_and_an_instance_keep_their_own_signatures():
    class Scale(cynn.Layer):
        def __init__(self, features): ...

    assert str(inspect.signature(Scale)) == "(features)"
    assert cynn.Huber().__signature__ is None


def test_dir_lists_lazy_names_and_parameters():
    assert {"save", "load", "datasets"} <= set(dir(cynn))
    assert {"weight", "grad_weight", "predict"} <= set(dir(cynn.Linear(1, 1)))


def test_mypy_rejects_misspelled_names(tmp_path, python):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(
        "import cynn\n"
        "net = cynn.Sequential(cynn.Lienar(1, 1))\n"
        "net.predcit\n"
        "net[0].predcit\n"
        "cynn.load('file', expected_type=cynn.Trainer).fitt\n"
        "cynn.datasets.load_digit\n"
        "cynn.Linear(1, 1).weight.shape\n"
    )
    # A copy, since mypy refuses site-packages on its path. Skipping other packages saves a minute.
    patterns = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(cynn.__file__).parent, tmp_path / "cynn", ignore=patterns)
    options = ["user.py", "--no-site-packages", "--follow-imports=silent"]
    output = python(f"from mypy import api; print(api.run({options})[0])")
    assert re.findall(r"^user.py:(\d+): error", output, re.M) == list("23456")
