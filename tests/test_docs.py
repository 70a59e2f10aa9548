"""The manual's snippets and the examples run as written."""

import re
from pathlib import Path

import pytest
from parts import extract_snippets

ROOT = Path(__file__).parents[1]


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if extract_snippets(page)
]
EXTRAS = {
    "switching.md": ["sklearn", "torch"],
    "onnx.md": ["onnx"],
    "mpi.md": ["mpi4py"],
    "derivatives.md": ["scipy"],
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_snippets_run(page, python):
    for module in EXTRAS.get(page.name, []):
        pytest.importorskip(module)
    assert python(extract_snippets(page) + "\nprint('finished')").endswith("finished\n")


def test_cython_snippets_compile_and_run(python, tmp_path):
    pytest.importorskip("Cython")
    pages = "README.md", "docs/embedding.md", "docs/streaming.md"
    snippets = [extract_snippets(ROOT / page, "cython") for page in pages]
    (tmp_path / "snippets.pyx").write_text("\n".join(snippets))
    code = """
        import cynn, numpy as np
        from Cython.Build.Cythonize import main
        main(["-i", "snippets.pyx"])
        from snippets import predict, process_twice, relax
        x, out = np.float32([1, -2]), np.empty(2, np.float32)
        assert predict(cynn.ReLU().freeze(2), x, out) == 0 and out.tolist() == [1, 0]

        net = cynn.Sequential(cynn.GRU(1, 4), cynn.Linear(4, 1))
        assert process_twice(net.freeze((None, 1)), x, out) == 0
        assert np.allclose(out, net.predict(np.tile(x, 2)[None, :, None])[0, 2:, 0], atol=1e-5)

        print(relax(cynn.Identity().freeze(2), x, 100), f"{x[0]:.3f}")
    """
    assert python(code).endswith(f"0 {1.01**100:.3f}\n")


def run_and_parse_percentages(example, python):
    output = python((ROOT / "examples" / example).read_text())
    return [float(number) for number in re.findall(r"([\d.]+)%", output)]


def test_digits_example_accuracy(python):
    assert run_and_parse_percentages("digits.py", python)[0] >= 98


def test_table_example_error(python):
    assert max(run_and_parse_percentages("table.py", python)) < 2


def test_burgers_example_approaches_the_exact_solution(python):
    pytest.importorskip("scipy")
    code = f"""
        import runpy, sys
        sys.argv[1:] = "--steps", "4000", "--iterations", "200"
        runpy.run_path({str(ROOT / "examples" / "burgers.py")!r}, run_name="__main__")
    """
    assert float(re.search(r"L2 error (\S+)", python(code))[1]) < 0.2  # 0.6 without training
