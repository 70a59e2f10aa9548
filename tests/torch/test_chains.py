import numpy as np
import pytest
from reference import assert_close

import cynn

torch = pytest.importorskip("torch")
nn = torch.nn


def build_image_module():
    return nn.Sequential(
        nn.Conv2d(2, 4, (2, 3), padding="same"), nn.BatchNorm2d(4, momentum=0.3), nn.SiLU(),
        nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 6, 2, groups=2, dilation=2, bias=False)),
        nn.Softmax(1), nn.AvgPool2d(2, 1, 1, count_include_pad=False), nn.Linear(4, 5), nn.Mish(),
        nn.Flatten(), nn.Linear(90, 7), nn.BatchNorm1d(7), nn.GELU("tanh"), nn.LogSoftmax(1),
    ), (2, 8, 9)  # fmt: skip


def build_signal_module():
    return nn.Sequential(
        nn.BatchNorm1d(3), nn.Conv1d(3, 4, 3, stride=2, padding=1), nn.LayerNorm(10), nn.ELU(0.5),
        nn.MaxPool1d(2), nn.AvgPool1d(2), nn.LeakyReLU(0.2), nn.AdaptiveAvgPool1d(1), nn.Softplus(),
    ), (3, 20)  # fmt: skip


def build_image_output_module():
    return nn.Sequential(nn.Unflatten(1, (2, 3, 4)), nn.Conv2d(2, 3, 1), nn.Hardswish()), (24,)


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(
    "build", [build_image_module, build_signal_module, build_image_output_module]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
def test_converted_network_matches_module(build, dtype, tolerance):
    torch.manual_seed(0)
    module, shape = build()
    x = torch.randn(6, *shape, dtype=dtype)
    module.to(dtype)(x)  # updates the running statistics
    net = cynn.torch.from_torch(module)
    expected = module.eval()(x).detach()
    assert_close(net.predict(x), expected.numpy(), tolerance)
    assert_close(net.freeze(shape).predict(x), expected.numpy(), tolerance)
    trainer = cynn.Trainer(net, cynn.MeanSquaredError(), cynn.SGD(0.1))
    optimizer, y = torch.optim.SGD(module.parameters(), 0.1), torch.randn_like(expected)
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(module.train()(x), y)
        loss.backward()
        optimizer.step()
        assert trainer.step(x, y) == pytest.approx(loss.item(), tolerance)
    means = [value for name, value in net.state().items() if name.endswith("running_mean")]
    for actual, torch_norm in zip(
        means, [m for m in module if hasattr(m, "running_mean")], strict=True
    ):
        assert_close(actual, torch_norm.running_mean.numpy(), tolerance, 1)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.LSTM(2, 2), "LSTM"),
        (nn.MaxPool2d(2, ceil_mode=True), "ceil_mode"),
        (nn.Softmax(0), "dim=0"),
        (nn.Flatten(0), "start_dim"),
        (nn.utils.spectral_norm(nn.Linear(2, 2)), "hooks"),
        (nn.Conv3d(1, 1, 2), "Conv3d"),
        (nn.Linear(2, 2).half(), "float16"),
    ],
)
def test_unsupported_models_raise_with_cause(module, message):
    with pytest.raises(ValueError, match=message):
        cynn.torch.from_torch(nn.Sequential(nn.ReLU(), module))


@pytest.mark.parametrize("has_example", [False, True])
def test_module_of_one_rank_distinguishes_samples_from_batches(has_example):
    module = nn.BatchNorm2d(2).eval()
    module.running_mean += torch.tensor([1.0, 5.0])
    x = torch.randn(1, 2, 2, 3)
    network = cynn.torch.from_torch(module, x if has_example else None)
    assert_close(network.predict(x[0].numpy()), module(x)[0].detach().numpy(), 1e-6)
    with pytest.raises(ValueError, match="expects 2"):
        network.predict(np.zeros((2, 3, 4, 4)))


def test_frozen_parameters_stay_frozen():
    net = cynn.torch.from_torch(
        nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    )
    assert [layer.trainable for layer in net] == [False, True] and net.dtype == np.float32
