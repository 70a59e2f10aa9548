"""Models from both of PyTorch's exporters."""

import numpy as np
import pytest
from reference import assert_close

import cynn

onnx = pytest.importorskip("onnx")
torch = pytest.importorskip("torch")

from onnx_modules import CHAINS, GRAPHS  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

DYNAMIC_BATCH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
EXPORTERS = {
    "dynamo": {"dynamo": True, "external_data": True},
    "dynamo, any batch": {"dynamo": True, "dynamic_shapes": ({0: "batch"},)},
    "script": {"dynamo": False},
    "script 7": {"dynamo": False, "opset_version": 7},
    "script 9": {"dynamo": False, "opset_version": 9},
    "script 11, any batch": {"dynamo": False, "opset_version": 11, **DYNAMIC_BATCH},
    "script 14, any batch": {"dynamo": False, "opset_version": 14, **DYNAMIC_BATCH},
}
# PyTorch cannot export these, or exports another function.
NEEDS_OPSET_11 = {"tensor operators", "resized unet", "decoder"}
CASES = [
    (name, exporter)
    for name in CHAINS | GRAPHS
    for exporter, options in EXPORTERS.items()
    if name not in NEEDS_OPSET_11 or options.get("opset_version", 11) >= 11
]


@pytest.mark.parametrize(("name", "exporter"), CASES)
def test_pytorch_export_matches_and_trains(name, exporter, tmp_path):
    torch.manual_seed(0)
    module, shape = (CHAINS | GRAPHS)[name]()
    x, path = torch.randn(5, *shape), tmp_path / "model.onnx"
    module(x)  # updates the running statistics
    example = x[: 2 if "any" in exporter else 1]
    torch.onnx.export(module.eval(), (example,), path, verbose=False, **EXPORTERS[exporter])
    network, expected = cynn.onnx.from_onnx(path), module(x).detach().numpy()
    assert name not in CHAINS or isinstance(network, cynn.Sequential)
    cynn.save(network, tmp_path / "network.cynn")
    assert_close(cynn.load(tmp_path / "network.cynn").freeze(shape).predict(x), expected, 1e-5)
    trainer = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.Adam(0.01))
    losses = [trainer.step(x, np.roll(expected, 1, 1)) for _ in range(30)]
    assert min(losses[-5:]) < losses[0]


@pytest.mark.parametrize("name", ["stacked lstm", "final states", "time major"])
def test_recurrent_export_works_at_any_length(name, tmp_path):
    module, shape = GRAPHS[name]()
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "n", 1: "steps"}}}
    torch.onnx.export(module.eval(), (torch.randn(2, *shape),), tmp_path / "model.onnx", **options)
    network = cynn.onnx.from_onnx(tmp_path / "model.onnx")
    for step_count in 1, 11:
        x = torch.randn(3, step_count, shape[1])
        assert_close(network.predict(x), module(x).detach().numpy(), 1e-5)
