"""The plan that `Trainer.step` runs, against central differences, through the public API only.

A step of SGD at `lr=1` subtracts the gradient, and a step at `lr=0` returns the loss.
"""

import copy

import numpy as np
import parts
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_same_state, get_output_shape

import cynn
from cynn.testing import cases, inputs, layers, networks, shapes

THREAD_COUNTS = st.sampled_from([1, 2, 3, 5])
LOSSES = [
    cynn.CrossEntropy, cynn.BinaryCrossEntropy, cynn.MeanSquaredError, cynn.MeanAbsoluteError,
    cynn.Huber, cynn.Poisson,
]  # fmt: skip
ACTIVATIONS = ["ReLU", "LeakyReLU", "ELU", "Sigmoid", "Tanh", "GELU", "Swish", "Mish", "Softplus"]
OUTPUT_COUNT = 3
# A perturbation may cross a kink, or be lost to rounding. A wrong gradient agrees at no step size.
STEP_SIZES = 1e-5, 1e-6, 1e-7, 1e-8


def append_head(body, sample_shape, *output_layers):
    feature_count = int(np.prod(get_output_shape(body, sample_shape)))
    head = cynn.Linear(feature_count, OUTPUT_COUNT, rng=0)
    return cynn.Sequential(body, cynn.Flatten(), head, *output_layers)


def create_batch(x, loss, weighted):
    """Return the arguments of `step`. The row weights include zero and negative values."""
    rng = np.random.default_rng(1)
    y = rng.random((len(x), OUTPUT_COUNT))
    weights = rng.normal(size=len(x)) * (np.arange(len(x)) != 1)
    return (
        x,
        y.argmax(1) if isinstance(loss, cynn.CrossEntropy) else y,
        weights if weighted else None,
    )


def create_trainer(network, loss, dtype=np.float64):
    return cynn.Trainer(network.astype(dtype), loss, cynn.SGD(0))


def compute_loss(trainer, batch, name=None, offset=0):
    trainer = copy.deepcopy(trainer)  # every copy draws the same dropout masks
    if name is not None:
        trainer.network.state()[name][...] += offset
    return trainer.step(*batch)


def compute_gradients(trainer, batch):
    updated = copy.deepcopy(trainer)
    updated.optimizer.lr = 1
    updated.step(*batch)
    state = updated.network.state()
    return {name: value - state[name] for name, value in trainer.network.parameters().items()}


def assert_matches_central_differences(trainer, batch, frozen_prefixes=()):
    """Check each parameter's gradient along a random unit direction."""
    rng, gradients = np.random.default_rng(2), compute_gradients(trainer, batch)
    assert gradients
    rounding_error = 1e-8 * max(1, abs(compute_loss(trainer, batch)))
    for name, gradient in gradients.items():
        if name.startswith(frozen_prefixes):
            assert not gradient.any(), f"the frozen parameter {name} was updated"
            continue
        direction = rng.normal(size=gradient.shape)
        direction /= np.linalg.norm(direction)
        actual, estimates = np.sum(gradient * direction), []
        tolerance = 1e-5 * np.sqrt(np.mean(gradient**2)) + rounding_error
        for step_size in STEP_SIZES:
            upper, lower = (
                compute_loss(trainer, batch, name, sign * step_size * direction) for sign in (1, -1)
            )
            estimates.append((upper - lower) / (2 * step_size))
            if abs(estimates[-1] - actual) <= tolerance:
                break
        else:
            raise AssertionError(f"derivative along {name} is {actual}, expected {estimates}")


@given(cases(), st.sampled_from(LOSSES), st.booleans(), THREAD_COUNTS)
def test_random_networks(case, loss_class, weighted, thread_count):
    cynn.set_num_threads(thread_count)
    (body, x), loss = case, loss_class()
    trainer = create_trainer(append_head(body, x.shape[1:], cynn.Tanh()), loss)
    assert_matches_central_differences(trainer, create_batch(x, loss, weighted))


@pytest.mark.parametrize("kind", ["Linear", "Conv"])
@given(data=st.data(), weighted=st.booleans(), thread_count=THREAD_COUNTS)
def test_fusable_sequences(kind, data, weighted, thread_count):
    """Blocks of a GEMM, a norm, an activation and a pool, which the planner fuses or reorders."""
    cynn.set_num_threads(thread_count)
    sample_shape = data.draw(shapes(1) if kind == "Linear" else shapes(2) | shapes(3))
    last_kinds = ["Dropout", "Residual"] if kind == "Linear" else ["MaxPool", "AvgPool", "Residual"]
    stack, shape = [], sample_shape
    for kinds in [[kind], ["BatchNorm", "LayerNorm"], ACTIVATIONS, last_kinds] * 2:
        if kinds in ([kind], ACTIVATIONS) or data.draw(st.booleans()):
            stack.append(data.draw(layers(shape, kinds)))
            shape = get_output_shape(stack[-1], shape)
    x, loss = data.draw(inputs(sample_shape)), cynn.CrossEntropy()
    trainer = create_trainer(append_head(cynn.Sequential(*stack), sample_shape), loss)
    assert_matches_central_differences(trainer, create_batch(x, loss, weighted))


@given(data=st.data(), thread_count=THREAD_COUNTS)
def test_frozen_layers_pass_gradients_and_keep_their_state(data, thread_count):
    cynn.set_num_threads(thread_count)
    shape, loss = data.draw(shapes()), cynn.MeanSquaredError()
    kinds = ["Linear", "Conv", "BatchNorm", "LayerNorm", "Residual", "ReLU", "Tanh"]
    body = data.draw(networks(shape, kinds))
    trainer = create_trainer(append_head(body, shape), loss)
    frozen_indices = data.draw(st.sets(st.integers(0, len(body) - 1), min_size=1))
    for index in frozen_indices:
        trainer.network[0][index].trainable = False
    batch = create_batch(data.draw(inputs(shape)), loss, False)
    assert_matches_central_differences(trainer, batch, tuple(f"0.{i}." for i in frozen_indices))
    trainer.step(*batch)
    for index in frozen_indices:
        assert_same_state(trainer.network[0][index], body[index])


@pytest.mark.parametrize(
    ("build_output_layer", "loss_class"),
    [
        (cynn.Softmax, cynn.CrossEntropy),
        (cynn.LogSoftmax, cynn.CrossEntropy),
        (cynn.Sigmoid, cynn.BinaryCrossEntropy),
        (lambda: cynn.Standardize([1, 0, -2], [0.5, 1, 4]).inverse(), cynn.MeanSquaredError),
    ],
    ids=["Softmax", "LogSoftmax", "Sigmoid", "Standardize"],
)
@given(data=st.data(), weighted=st.booleans(), thread_count=THREAD_COUNTS)
def test_absorbed_output_layers(build_output_layer, loss_class, data, weighted, thread_count):
    cynn.set_num_threads(thread_count)
    shape, loss, output_layer = data.draw(shapes()), loss_class(), build_output_layer()
    network = append_head(data.draw(layers(shape, ["Linear", "Conv"])), shape, output_layer)
    trainer = create_trainer(network, loss)
    x, y, weights = batch = create_batch(data.draw(inputs(shape)), loss, weighted)
    assert_matches_central_differences(trainer, batch)
    if isinstance(output_layer, cynn.Standardize):
        y = (y - output_layer.mean) / output_layer.std
    expected, _ = loss.compute(trainer.network[:-1].predict(x), y, weights)
    assert compute_loss(trainer, batch) == pytest.approx(expected, rel=1e-9, abs=1e-12)


def build_dense_body():
    return [cynn.Linear(150, 270), cynn.BatchNorm(270), cynn.Tanh(), cynn.Linear(270, 131)]


def build_convolutional_body():
    return [
        cynn.Conv2d(3, 32, 3, padding=1), cynn.BatchNorm(32), cynn.Swish(),
        cynn.Residual(cynn.Conv2d(32, 32, 3, padding=1)), cynn.Tanh(), cynn.AvgPool2d(),
    ]  # fmt: skip


@pytest.mark.parametrize("thread_count", [1, 2, 5])
@pytest.mark.parametrize(
    ("build_body", "batch_shape"),
    [
        (build_dense_body, (5, 150)),
        (build_dense_body, (601, 150)),
        (build_convolutional_body, (21, 14, 14, 3)),
    ],
)
def test_large_networks_in_both_dtypes(build_body, batch_shape, thread_count, rng):
    """Sizes large enough for several partitions, packed weights and Winograd's method."""
    cynn.set_num_threads(thread_count)
    network = append_head(cynn.Sequential(*build_body()), batch_shape[1:])
    loss = cynn.CrossEntropy()
    batch = create_batch(rng.standard_normal(batch_shape, np.float32), loss, True)
    trainer = create_trainer(network, loss)
    assert_matches_central_differences(trainer, batch)
    expected = compute_gradients(trainer, batch)
    scale = max(abs(gradient).max() for gradient in expected.values())
    for name, actual in compute_gradients(create_trainer(network, loss, np.float32), batch).items():
        assert_close(actual, expected[name], 1e-4, scale)


def test_comparison_detects_a_gradient_that_is_off_by_a_thousandth():
    class WrongGradient(parts.Dense):
        def _backward(self, x, next_grad):
            grad, parameter_grads = super()._backward(x, next_grad)
            return 1.001 * grad, parameter_grads

    trainer = create_trainer(parts.mlp(WrongGradient(8, 8)), cynn.CrossEntropy())
    with pytest.raises(AssertionError, match=r"derivative along 0\.weight"):
        assert_matches_central_differences(trainer, parts.blobs())


@pytest.mark.parametrize("thread_count", [1, 2, 3])
@pytest.mark.parametrize("row_count", [70, 300, 1100])  # tensor parallel, then fused
def test_weight_gradient_of_a_wide_layer(row_count, thread_count, rng):
    cynn.set_num_threads(thread_count)
    layer = cynn.Linear(530, 515)
    x, y = rng.normal(size=(row_count, 530)), rng.normal(size=(row_count, 515))
    weight, loss = layer.weight.astype(np.float64), cynn.MeanSquaredError()
    expected = loss.gradient(x @ weight.T, y).T @ x / row_count
    cynn.Trainer(layer, loss, cynn.SGD(100)).step(x, y)
    np.testing.assert_allclose(
        (weight - layer.weight) / 100, expected, 0, 1e-5 * abs(expected).max()
    )
