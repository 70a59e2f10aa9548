"""Importing cynn with and without its optional dependencies."""

import pytest

import cynn


def test_import_does_not_load_optional_dependencies(python):
    slow_modules = {"tqdm", "torch", "sklearn", "onnx", "mpi4py", "hypothesis", "matplotlib"}
    assert python(f"import sys, cynn; print({slow_modules} & set(sys.modules))") == "set()\n"


@pytest.mark.parametrize(
    ("name", "dependency"), [("onnx",) * 2, ("torch",) * 2, ("sklearn",) * 2, ("mpi", "mpi4py")]
)
def test_missing_extra_is_named(python, name, dependency):
    process = python(
        f"import sys; sys.modules[{dependency!r}] = None; import cynn.{name}", check=False
    )
    assert f"pip install 'cynn[{name}]'" in process.stderr


@pytest.mark.parametrize("order", ["cynn, torch, sklearn.cluster", "torch, sklearn.cluster, cynn"])
def test_coexists_with_other_openmp_runtimes(python, order):
    pytest.importorskip("torch")
    pytest.importorskip("sklearn")
    code = f"""
        import {order}, numpy as np
        x, net = np.random.default_rng(0).random((300, 400), "f4"), cynn.Linear(400, 400)
        for _ in range(3):
            sklearn.cluster.KMeans(2, n_init=1).fit(x)
            expected = torch.tensor(x) @ torch.tensor(net.weight.T)
            print(np.allclose(net.predict(x), expected.numpy(), atol=1e-4))
    """
    assert python(code) == "True\n" * 3


def test_a_new_process_loads_classes_that_it_has_not_named(python, tmp_path):
    x = cynn.Input((3, 2))
    model = cynn.Model(x, cynn.PReLU(4)(cynn.GRU(2, 4)(x)).sum(axis=1))
    cynn.save(cynn.Trainer(model, cynn.Huber(), cynn.Adam()), tmp_path / "run.cynn")
    code = """
        import sys, cynn
        assert "cynn.layers.recurrent" not in sys.modules
        print(cynn.load("run.cynn").network.layers[0].name)
    """
    assert python(code).startswith("gru")
