"""Chains of torch.nn modules that would train differently, or whose rank would be a guess."""

import numpy as np
import pytest
from reference import assert_close

import cynn

torch = pytest.importorskip("torch")
nn = torch.nn
from_torch = cynn.torch.from_torch


def freeze_bias(module):
    module.bias.requires_grad_(False)
    return module


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.BatchNorm1d(3, bias=False), "bias=False"),
        (lambda: nn.BatchNorm2d(3, bias=False), "bias=False"),
        (lambda: nn.LayerNorm(3, bias=False), "bias=False"),
        (lambda: nn.BatchNorm1d(3).requires_grad_(False), "requires_grad=False"),
        (lambda: nn.BatchNorm2d(3).requires_grad_(False), "requires_grad=False"),
        (lambda: nn.BatchNorm1d(3).eval(), "evaluation mode"),
        (lambda: freeze_bias(nn.Linear(3, 3)), "requires_grad=False"),
    ],
)
def test_layers_that_would_train_differently_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        from_torch(nn.Sequential(nn.ReLU(), build()))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.BatchNorm1d(3).requires_grad_(False).eval(),
        lambda: nn.LayerNorm(3, elementwise_affine=False),
        lambda: nn.Dropout().eval(),
    ],
)
def test_fixed_layers_train_as_in_pytorch(build):
    module = nn.Sequential(nn.Linear(3, 3), build(), nn.Linear(3, 3)).double()
    x, y = torch.randn(2, 8, 3).double()
    trainer = cynn.Trainer(from_torch(module), cynn.MeanSquaredError(), cynn.SGD(0.1))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(module(x), y)
        loss.backward()
        optimizer.step()
        assert trainer.step(x, y) == pytest.approx(loss.item(), 1e-10)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("has_log_softmax", [False, True])
def test_cross_entropy_never_reads_the_wrong_class_axis(rank, size, has_log_softmax):
    convolution = getattr(nn, f"Conv{rank}d")(2, 3, 1)
    module = nn.Sequential(convolution, *[nn.LogSoftmax(1)] * has_log_softmax).double()
    x, labels = torch.randn(4, 2, *[size] * rank).double(), torch.randint(3, (4, *[size] * rank))
    network = from_torch(module)
    trainer = cynn.Trainer(network, cynn.CrossEntropy(), cynn.SGD(0.1))
    for method in trainer.step, trainer.evaluate, trainer.fit:
        with pytest.raises(ValueError, match="ChannelsFirst"):
            method(x, labels)
    expected = nn.functional.cross_entropy(module(x), labels).item()
    for advised in network[:-1], cynn.Sequential(network, cynn.ChannelsLast()):
        trainer = cynn.Trainer(advised, cynn.CrossEntropy(), cynn.SGD(0))
        assert trainer.step(x, labels) == pytest.approx(expected, 1e-10)


AMBIGUOUS_CHAINS = {
    "unflatten": (lambda: [nn.Unflatten(1, (2, -1)), nn.Softmax(-1)], [(4,), (4, 3)]),
    "unflatten last": (lambda: [nn.Unflatten(-1, (2, 2)), nn.Softmax(-1)], [(4,), (3, 4)]),
    "pool 1d": (lambda: [nn.Linear(4, 6), nn.MaxPool1d(2), nn.Flatten()], [(4,), (3, 4)]),
    "pool 2d": (lambda: [nn.AvgPool2d(2), nn.Flatten()], [(4, 4), (3, 4, 4)]),
    "global pool": (lambda: [nn.AdaptiveAvgPool1d(1)], [(4,), (3, 4)]),
    "softmax": (lambda: [nn.Softmax(2)], [(3, 4), (3, 4, 5)]),
}


@pytest.mark.parametrize("name", AMBIGUOUS_CHAINS)
def test_ambiguous_rank_needs_the_example(name):
    build, shapes = AMBIGUOUS_CHAINS[name]
    module = nn.Sequential(*build())
    with pytest.raises(ValueError, match="example_input"):
        from_torch(module)
    for shape, other_shape in shapes, shapes[::-1]:
        x = torch.randn(3, *shape)
        network = from_torch(module, x)
        assert_close(network.predict(x), module(x).detach().numpy(), 1e-5)
        if len(other_shape) > len(shape):  # fewer axes would be read as one sample
            with pytest.raises(ValueError, match="shape"):
                network.predict(np.ones((3, *other_shape)))


def test_chain_without_an_example_accepts_every_rank():
    module = nn.Sequential(nn.Linear(3, 3), nn.Softmax(1), nn.Linear(3, 2), nn.LogSoftmax(-1))
    network = from_torch(module)
    for shape in (4, 3), (4, 5, 3), (4, 2, 5, 3):
        x = torch.randn(shape)
        assert_close(network.predict(x), module(x).detach().numpy(), 1e-5)


@pytest.mark.parametrize("method", ["__call__", "_call_impl"])
def test_overridden_call_is_refused(method):
    doubling = type("Doubling", (nn.Sequential,), {method: lambda self, x: 2 * self.forward(x)})
    with pytest.raises(ValueError, match=method):
        from_torch(nn.Sequential(doubling(nn.ReLU())))


@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_hooks_are_refused(kind):
    module = nn.Sequential(nn.Linear(2, 2))
    registrations = [
        getattr(nn.modules.module, f"register_module_{kind}"),
        getattr(module[0], f"register_{kind}"),
        module[0].weight.register_hook,
    ]
    for register in registrations:
        with register(lambda *arguments: None), pytest.raises(ValueError, match="hooks"):
            from_torch(module)
