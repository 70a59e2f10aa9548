"""Constructs of `forward` that a trace could miss: each converts exactly, or is refused."""

import math
import random

import numpy as np
import pytest
from reference import assert_close

import cynn

torch = pytest.importorskip("torch")
nn, functional, from_torch = torch.nn, torch.nn.functional, cynn.torch.from_torch
MASK = torch.tensor([True, False, False, False])


class Module(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4).double()

    def forward(self, x):
        return self.function(self.linear(x))


class ReverseGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: -gradient)


def square_in_place(x):
    alias = x
    alias **= 2
    return x


def change_a_cast_in_place(x):
    x.float().relu_()
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.max_pool1d(functional.pad(x, (1, 1), value=-math.inf), 3, 1),
        lambda x: x.masked_fill(MASK, -math.inf).masked_fill(MASK, -math.inf).softmax(-1),
        lambda x: x.index_select(1, torch.tensor(2)),
        square_in_place,
    ],
)
def test_outputs_and_gradients_match(function):
    module, x = Module(function), torch.randn(2, 3, 4).double().requires_grad_()
    network, expected = from_torch(module, x), module(x)
    next_grad = torch.randn_like(expected)
    expected.backward(next_grad)
    assert_close(network.forward(x.detach()), expected.detach().numpy(), 1e-12)
    assert_close(network.backward(x.detach(), next_grad), x.grad.numpy(), 1e-12)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ReverseGradient.apply(x), "autograd.Function"),
        (ReverseGradient.apply, "autograd.Function"),
        (lambda x: x if random.random() < 1e-9 else x.relu(), "random numbers"),
        (lambda x: x if np.random.rand() < 1e-9 else x.relu(), "random numbers"),
        (lambda x: x.max(1).values if x.dim() == 3 else x, "example_input"),
        (lambda x: x if x.is_sparse else x.relu(), "is_sparse"),
        (lambda x: x.type_as(torch.tensor(1)) + 1, "integers"),
        (lambda x: x.softmax(-1, dtype=torch.float16), "dtype"),
        (change_a_cast_in_place, "in place"),
    ],
)
def test_untraceable_constructs_are_refused(function, message):
    with pytest.raises(ValueError, match=message):
        from_torch(Module(function))


def test_the_size_of_a_truncating_slice_fixes_its_axis():
    module = Module(lambda x: x[:, :6].sum(1) / x[:, :6].size(1))
    network = from_torch(module, torch.randn(2, 8, 4))
    with pytest.raises(ValueError, match=r"\(8, 4\)"):
        network.predict(np.ones((2, 3, 4)))


def test_an_encoder_layer_with_a_replaced_child_is_refused():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    module = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    module.linear1 = Doubled(8, 16)
    with pytest.raises(ValueError, match="linear1"):
        from_torch(module, torch.randn(2, 3, 8))


def test_batch_norms_with_tied_parameters_are_refused():
    first, second = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    second.weight, second.bias = first.weight, first.bias
    with pytest.raises(ValueError, match="two operations"):
        from_torch(nn.Sequential(first, nn.Linear(4, 4), second), torch.randn(8, 4))
