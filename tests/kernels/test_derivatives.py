"""The derivatives of activations and binary operators, against PyTorch's autograd in float64."""

import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

# Where PyTorch's own function has no third derivative, the formula is written out.
REFERENCES = {
    ("identity",): lambda x: x * 1,
    ("relu",): F.relu,
    ("sigmoid",): torch.sigmoid,
    ("tanh",): torch.tanh,
    ("leaky_relu", 0.25): lambda x: F.leaky_relu(x, 0.25),
    ("elu", 1.5): lambda x: torch.where(x > 0, x, 1.5 * x.expm1()),
    ("gelu",): F.gelu,
    ("gelu_tanh",): lambda x: F.gelu(x, approximate="tanh"),
    ("softplus",): lambda x: x.exp().log1p(),
    ("swish",): lambda x: x * x.sigmoid(),
    ("hard_swish",): lambda x: x * (x / 6 + 0.5).clamp(0, 1),
    ("mish",): lambda x: x * x.exp().log1p().tanh(),
    ("exp",): torch.exp,
    ("log",): torch.log,
    ("sqrt",): torch.sqrt,
    ("sin",): torch.sin,
    ("cos",): torch.cos,
    ("abs",): torch.abs,
    **{("power", p): lambda x, p=p: x**p for p in (0, 1, 2, 3, 5, -1, -2, 11, 2.5, -0.75)},
    ("clip", -1, 2): lambda x: x.clamp(-1, 2),
    ("clip", -np.inf, 0): lambda x: x.clamp(max=0),
    ("affine", -1.5, 2): lambda x: x * -1.5 + 2,
}
BINARY_REFERENCES = {
    "add": torch.add,
    "subtract": torch.subtract,
    "multiply": torch.multiply,
    "divide": torch.divide,
    "pow": torch.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}


def differentiate(function, x):
    """The value and derivatives 1 to 3."""
    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    results = [function(x)]
    for _ in range(3):
        total = results[-1].sum() + 0 * x.sum()  # keeps x in the graph of a constant
        results += torch.autograd.grad(total, x, create_graph=True)
    return [result.detach().numpy() for result in results]


def compute_derivatives(kernels, activation, x):
    third = kernels.activate_derivatives_backward(activation, x, [None, None, np.ones_like(x)])
    return [*kernels.activate_derivatives(activation, x), third]


def sample_domain(rng, activation, dtype, count):
    x = rng.uniform(-6, 6, count).astype(dtype)
    return abs(x) if activation[0] in ("log", "sqrt") else x


def test_every_kind_has_a_reference(kernels):
    assert {activation[0] for activation in REFERENCES} == set(kernels.ACTIVATION_KINDS)
    assert {*BINARY_REFERENCES, "greater_step"} == set(kernels.BINARY_KINDS)


@pytest.mark.parametrize("activation", REFERENCES, ids=str)
def test_activation_derivatives_match_autograd(kernels, rng, dtype, activation):
    x = sample_domain(rng, activation, dtype, 2003)
    expected = differentiate(REFERENCES[activation], x)
    tolerance = {"rtol": 30 * np.finfo(dtype).eps, "atol": 1e-6 if dtype == np.float32 else 1e-13}
    np.testing.assert_allclose(compute_derivatives(kernels, activation, x), expected, **tolerance)
    out = kernels.activate(activation, x)
    np.testing.assert_allclose(out, expected[0], **tolerance)
    saved = out if activation[0] in ("identity", "relu", "sigmoid", "tanh") else x
    grad = kernels.activate_backward(activation, saved, np.full_like(x, -0.5))
    np.testing.assert_allclose(grad, -0.5 * expected[1], **tolerance)


@pytest.mark.parametrize("count", [0, 1, 7, 16, 21])
def test_null_entries_are_skipped(kernels, rng, dtype, count):
    x, *next_grads = map(kernels.copy_before_guard_page, rng.normal(size=(4, count)).astype(dtype))
    expected = differentiate(torch.tanh, x)
    for mask in itertools.product([False, True], repeat=3):
        orders = [k for k in range(3) if mask[k]]
        outputs = kernels.activate_derivatives(("tanh",), x, orders)
        for k in orders:
            np.testing.assert_allclose(outputs[k], expected[k], atol=1e-6)
        selected_grads = [next_grads[k] if mask[k] else None for k in range(3)]
        grad = kernels.activate_derivatives_backward(("tanh",), x, selected_grads)
        expected_grad = sum(next_grads[k] * expected[k + 1] for k in orders)
        np.testing.assert_allclose(grad, expected_grad, atol=5e-6)


# For each (activation, x): the activation minus its asymptote, in a form that does not cancel.
TAILS = [
    (("tanh",), 10, lambda x: -2 / (1 + (2 * x).exp())),
    (("tanh",), -30, lambda x: 2 / (1 + (-2 * x).exp())),
    (("sigmoid",), 50, lambda x: -1 / (1 + x.exp())),
    (("sigmoid",), -50, torch.sigmoid),
    (("sigmoid",), 1e-10, lambda x: (x / 2).tanh() / 2),
    (("softplus",), 50, lambda x: (-x).exp().log1p()),
    (("elu", 1.5), -50, lambda x: 1.5 * x.exp()),
    (("swish",), 50, lambda x: -x / (1 + x.exp())),
    (("mish",), 30, lambda x: -2 * x / ((1 + x.exp()) ** 2 + 1)),
    (("mish",), -50, REFERENCES["mish",]),
    (("gelu",), -10, lambda x: x * torch.erfc(-x / 2**0.5) / 2),
    (("gelu_tanh",), -8, lambda x: x * ((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)).sigmoid()),
]


@pytest.mark.parametrize(("activation", "point", "remainder"), TAILS)
def test_derivatives_are_relatively_accurate_in_tails(kernels, dtype, activation, point, remainder):
    x = np.array([point], dtype)
    expected = differentiate(remainder, x)
    if point > 0 and activation[0] in ("softplus", "swish", "mish"):
        expected[1] += 1  # the asymptote is x
    actual = compute_derivatives(kernels, activation, x)
    np.testing.assert_allclose(actual[1:], expected[1:], rtol=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("activation", list(REFERENCES)[:12], ids=str)
def test_saturated_derivatives_are_finite(kernels, dtype, activation):
    x = np.array([1e4, np.finfo(dtype).max, np.inf], dtype)
    value, first, *higher = compute_derivatives(kernels, activation, np.concatenate([x, -x]))
    assert not np.isnan(value).any() and np.isin(first, [0, 0.25, 1]).all()
    np.testing.assert_array_equal(higher, 0)
    assert np.isnan(kernels.activate(activation, np.array([np.nan], dtype)))


@pytest.mark.parametrize(
    "activation", [("abs",), *(("power", p) for p in (0, 1, 2, 3, 11))], ids=str
)
def test_derivatives_at_zero_match_autograd(kernels, dtype, activation):
    x = np.array([-1, 0, 2], dtype)
    expected = differentiate(REFERENCES[activation], x)
    np.testing.assert_allclose(compute_derivatives(kernels, activation, x), expected, rtol=1e-6)


def test_clip_derivative_is_zero_at_bounds(kernels, dtype):
    x = np.array([-1.5, -1, 0, 2, 2.5], dtype)
    value, first, _ = kernels.activate_derivatives(("clip", -1, 2), x)
    np.testing.assert_array_equal([value, first], [[-1, -1, 0, 2, 2], [0, 0, 1, 0, 0]])


def test_clip_masks_an_infinite_gradient(kernels, dtype):
    x, next_grad = np.array([-1, 1], dtype), np.full(2, np.inf, dtype)
    grad = kernels.activate_backward(("clip", 0, np.inf), x, next_grad)
    np.testing.assert_array_equal(grad, [0, np.inf])


@pytest.mark.parametrize("name", BINARY_REFERENCES)
def test_binary_operator_matches_autograd(kernels, rng, dtype, name):
    values = [0, 0.5, 1, 2, 3, -1, -2.5, np.inf, -np.inf, np.nan, *rng.integers(-99, 99, 9) / 16]
    a, b = (kernels.copy_before_guard_page(v.astype(dtype)) for v in np.meshgrid(values, values))
    next_grad = rng.normal(size=a.shape).astype(dtype)
    operands = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (a, b)]
    expected = BINARY_REFERENCES[name](*operands)
    expected_grads = torch.autograd.grad(expected, operands, torch.tensor(next_grad).double())
    rtol = 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(kernels.apply_binary(name, a, b), expected.detach(), rtol)
    if name in ("add", "subtract"):
        a = b = None
    for requires_grads in (True, True), (True, False), (False, True):
        grads = kernels.apply_binary_backward(name, a, b, next_grad, requires_grads)
        for grad, expected_grad in zip(grads, expected_grads, strict=True):
            if grad is not None:
                np.testing.assert_allclose(grad, expected_grad, rtol)


def test_greater_step(kernels, dtype):
    a, b = np.array([[2, 1, 0, np.inf, np.nan], [1, 1, 1, np.inf, 1]], dtype)
    np.testing.assert_array_equal(kernels.apply_binary("greater_step", a, b), [1, 0.5, 0, 0.5, 0])
    np.testing.assert_array_equal(kernels.apply_binary_backward("greater_step", a, b, a), 0)
