"""Layers reject invalid shapes, arguments and call orders."""

import itertools

import numpy as np
import parts
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import cynn


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (cynn.Linear(4, 2), (3, 5), r"linear 4 -> 2 expects 4 features.*\(5,\)"),
        (cynn.Conv2d(3, 2, 3), (1, 3, 8, 8), r"conv2d 3 -> 2.*channels-last.*\(3, 8, 8\)"),
        (cynn.Conv2d(1, 2, 5), (1, 4, 9, 1), r"conv2d.*\(5, 5\).*\(4, 9, 1\)"),
        (cynn.MaxPool2d(3), (1, 2, 2, 1), "maxpool2d"),
        (cynn.Reshape(3, -1), (2, 4), "reshape.*multiple of 3"),
        (cynn.Residual(cynn.Linear(2, 3)), (2, 2), r"residual.*\(3,\).*\(2,\)"),
    ],
)
def test_shape_errors_name_the_layer(layer, shape, message):
    for call in layer.forward, layer.predict, lambda x: layer.freeze(x.shape[1:]):
        with pytest.raises(ValueError, match=message):
            call(np.ones(shape))


@pytest.mark.parametrize(
    "build",
    [
        lambda: cynn.Conv2d(1, 1, 3, stride=0),
        lambda: cynn.Conv2d(3, 4, 3, groups=2),
        lambda: cynn.Conv2d(1, 1, 3, padding="full"),
        lambda: cynn.MaxPool2d(2, padding=2),
        lambda: cynn.Linear(2.5, 1),
        lambda: cynn.Dropout(1.5),
        lambda: cynn.Standardize(0, 0),
        lambda: cynn.Sequential(cynn.ReLU),
        lambda: cynn.Sequential(*[cynn.ReLU()] * 2),
        lambda: cynn.Residual(*[cynn.Linear(2, 2)] * 2),
        lambda: cynn.Sequential(cynn.Linear(1, 1), cynn.Linear(1, 1).astype(np.float64)),
        lambda: cynn.Adam(-1),
        lambda: cynn.SGD(np.nan),
        lambda: cynn.set_num_threads(0),
    ],
)
def test_invalid_arguments_raise(build):
    with pytest.raises(ValueError):
        build()


def test_batch_norm_warns_on_pytorch_momentum():
    with pytest.warns(UserWarning, match="opposite of PyTorch"):
        cynn.BatchNorm(2, momentum=0.1)


def test_returned_arrays_are_not_reused(rng):
    net, (u, v) = parts.mlp(), rng.normal(size=(2, 5, 4))
    for call in net.predict, net.forward, net.freeze(4).predict:
        first = call(u)
        snapshot = first.copy()
        call(v)
        np.testing.assert_array_equal(first, snapshot)


def test_backward_rejects_stale_forward_state(rng):
    net, g = parts.mlp(cynn.Tanh()), np.ones((5, 3))
    u, v = rng.normal(size=(2, 5, 4)).astype(np.float32)
    with pytest.raises(ValueError, match="forward call before backward"):
        net.backward(u, g)
    net.forward(u)
    out = net.forward(v)
    with pytest.raises(ValueError, match="read-only"):
        out -= 1
    for x, next_grad in (u, g), (v[:2], g[:2]):
        with pytest.raises(ValueError, match="predict"):
            net.backward(x, next_grad)
    with pytest.raises(ValueError, match="next_grad"):
        net.backward(v, g[:2])
    v[2, 1] += 1
    with pytest.raises(ValueError, match="predict"):
        net.backward(v, g)
    net.forward(u)
    net[1].forward(np.ones((5, 8)))
    with pytest.raises(ValueError, match="predict"):
        net.backward(u, g)


@given(arrays.arrays(np.float32, (3, 3), elements=st.sampled_from([0, 1, 2])), st.data())
def test_backward_detects_mutated_input(x, data):
    layer, before = cynn.Linear(3, 3), x.copy()
    out = layer.forward(x)
    x[...] = data.draw(st.sampled_from([-x, x[::-1].copy(), x.T.copy(), x + np.eye(3)[-1]]))
    if x.tobytes() != before.tobytes():
        with pytest.raises(ValueError, match="predict"):
            layer.backward(x, out)
    assert layer.backward(before, out).shape == x.shape


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("values", [(0, 2), (1, -1)])
def test_backward_distinguishes_inputs_of_two_values(dtype, values):
    layer = cynn.Linear(8, 1).astype(dtype)
    inputs = np.array(list(itertools.product(values, repeat=8)), dtype)[:, None]
    balanced = [x for x in inputs if (x == values[0]).sum() == 4]
    for before, after in itertools.combinations(balanced, 2):
        x = before.copy()
        out = layer.forward(x)
        x[...] = after
        with pytest.raises(ValueError, match="predict"):
            layer.backward(x, out)


def test_failed_forward_preserves_running_statistics(rng):
    net = cynn.Sequential(cynn.BatchNorm(4), cynn.Linear(5, 1))
    with pytest.raises(ValueError):
        net.forward(rng.normal(size=(3, 4)))
    assert not net[0].running_mean.any()


def test_oversized_allocations_raise():
    huge = np.broadcast_to(np.float32(1), (2**40, 4))
    for call in (
        lambda: cynn.Linear(2**30, 2**30),
        lambda: parts.mlp().predict(huge),
        lambda: parts.mlp().forward(huge),
        lambda: cynn.Conv2d(1, 1, 1, padding=2**30).predict(np.ones((1, 1, 1, 1))),
        lambda: cynn.Conv2d(1, 1, 1, padding=2**30, stride=2**30).predict(np.ones((1, 1, 1, 1))),
        lambda: cynn.ReLU().freeze((2**30, 2**30)),
    ):
        with pytest.raises((MemoryError, ValueError)):
            call()


def test_second_init_call_raises():
    with pytest.raises(RuntimeError, match="already built"):
        cynn.Linear(2, 2).__init__(900, 900)
