"""Random graphs with shared layers, against PyTorch and central differences."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import assert_close

import cynn
from cynn.testing import check_gradients, graphs

DIFFERENTIABLE_KINDS = [
    "Linear", "Sigmoid", "Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "Softplus", "Swish",
    "HardSwish", "Mish", "Identity", "Softmax", "LogSoftmax", "LayerNorm", "Standardize",
    "Residual", "Flatten", "Reshape", "ChannelsLast", "ChannelsFirst",
]  # fmt: skip
THREADS = st.sampled_from([1, 2, 3])


def assert_all_close(actual, expected, tolerance):
    scale = max(1, *(abs(array).max() for array in expected))
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, tolerance, scale)


def compare_with_pytorch(model, x):
    torch = pytest.importorskip("torch")
    from torch_graph import TorchGraph

    model = model.astype(np.float64)
    reference, inputs = TorchGraph(model), [torch.tensor(a, requires_grad=True) for a in x]
    outputs = reference(inputs)
    expected = [y.detach().numpy() for y in outputs]
    assert_all_close(model.predict(x), expected, 1e-9)
    assert_all_close(model.freeze().predict(x), expected, 1e-9)
    assert_all_close(model.forward(x), expected, 1e-9)

    next_grads = [np.cos(np.arange(y.size)).reshape(y.shape) for y in expected]
    total = sum((y * torch.tensor(g)).sum() for y, g in zip(outputs, next_grads, strict=True))
    variables = [*inputs, *(reference.parameters[name] for name in model.parameters())]
    gradients = [g.numpy() for g in torch.autograd.grad(total, variables, materialize_grads=True)]
    input_grads = model.backward(x, next_grads)
    sums = [len(x[0]) * mean for mean in model.gradients().values()]
    assert_all_close([*input_grads, *sums], gradients, 1e-8)
    assert_all_close(model.freeze().vjp(x, next_grads), gradients[: len(x)], 1e-8)


@settings(max_examples=5 * settings.default.max_examples)
@given(graphs(DIFFERENTIABLE_KINDS), THREADS)
def test_outputs_and_gradients_match_pytorch(case, threads):
    cynn.set_num_threads(threads)
    compare_with_pytorch(*case)


@pytest.mark.parametrize("order", [1, 2])
@given(data=st.data())
def test_derivatives_match_pytorch_double_backward(order, data):
    compare_with_pytorch(*data.draw(graphs(DIFFERENTIABLE_KINDS, derivative_order=order)))


@given(graphs([*DIFFERENTIABLE_KINDS, "BatchNorm", "Dropout", "Conv", "AvgPool"]))
def test_gradients_match_central_differences(case):
    check_gradients(*case, samples=24)


@pytest.mark.parametrize("kind", DIFFERENTIABLE_KINDS)
@settings(max_examples=settings.default.max_examples // 5 + 1)
@given(data=st.data())
def test_first_and_second_derivatives_of_each_layer(kind, data):
    shape = data.draw(st.sampled_from([(3, 4), (2, 9)]))
    layer, x = data.draw(cynn.testing.layers(shape, [kind])), cynn.Input(shape)
    y = cynn.Flatten()(layer(cynn.Linear(shape[1], shape[1])(x)))
    value = np.sin(cynn.Linear(y.shape[1], 1)(y))
    first = cynn.gradient(value, x)
    model = cynn.Model(x, [value, first, cynn.gradient(first[:, 0, 1], x)]).astype(np.float64)
    batch = data.draw(cynn.testing.inputs(shape, 3)) / 3
    check_gradients(model, batch, samples=16)  # it rejects a batch at a kink
    _, first, second = model.predict(batch)
    jacobian = model.freeze().jacobian(batch)  # from backward, which the check has just verified
    assert_all_close(
        [first.reshape(3, -1), second.reshape(3, -1)], jacobian[:, [0, 2]].swapaxes(0, 1), 1e-9
    )


@given(st.data(), THREADS, st.sampled_from([1, 40]), st.integers(0, 2))
def test_training_plan_matches_the_layer_protocol(data, threads, repeats, order):
    cynn.set_num_threads(threads)
    kinds = DIFFERENTIABLE_KINDS + ([] if order else ["BatchNorm", "Dropout"])
    model, x = data.draw(graphs(kinds, derivative_order=order))
    x = [np.concatenate([array * (1 + i / 50) for i in range(repeats)]) for array in x]
    inputs = [cynn.Input(array.shape[1:]) for array in x]
    model = cynn.Model(inputs, [np.sin(y) for y in model(inputs)]).astype(np.float64)
    assume(model.parameters())
    fused, loss = copy.deepcopy(model), cynn.MeanSquaredError()
    outputs = model.forward(x)
    targets, weights = [np.cos(y + 1) for y in outputs], np.linspace(1, 0.5, len(outputs)).tolist()
    results = list(map(loss.compute, outputs, targets, strict=True))
    model.backward(x, [w * gradient for w, (_, gradient) in zip(weights, results, strict=True)])
    model.update(cynn.SGD(1))
    actual = cynn.Trainer(fused, loss, cynn.SGD(1), loss_weights=weights).step(x, targets)
    assert actual == pytest.approx(np.dot(weights, [value for value, _ in results]), 1e-9)
    assert_all_close(fused.state().values(), model.state().values(), 1e-7)


@given(st.data(), st.integers(0, 1))
def test_float32_saving_and_pickling(tmp_path, data, order):
    model, x = data.draw(graphs(["Linear", "Tanh", "Softmax", "Residual"], derivative_order=order))
    x = [array.astype(np.float32) for array in x]
    outputs = model.predict(x)
    assert_all_close(outputs, model.astype(np.float64).predict(x), 1e-4)
    assert_all_close(model.freeze().predict([a[0] for a in x]), [y[0] for y in outputs], 1e-4)
    cynn.save(model, tmp_path / "model")
    for duplicate in cynn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert duplicate.state().keys() == model.state().keys()
        np.testing.assert_equal(duplicate.predict(x), outputs)


@pytest.mark.parametrize("seed", range(5))
def test_constant_output_passes_the_gradient_check(seed):
    x = cynn.Input((2,))
    model = cynn.Model(x, cynn.Softmax()(cynn.Sigmoid()(x)).mean(1, keepdims=True))
    check_gradients(model, np.random.default_rng(seed).normal(size=(2, 2)))
