import copy
import io
import pickle
from pathlib import Path

import numpy as np
import parts
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_same_state

import cynn
from cynn.testing import cases

VECTORS = np.load(Path(__file__).parents[1] / "data" / "microdnn.npz")
MICRODNN = {
    "linear": lambda: cynn.Linear(7, 3),
    "batchnorm": lambda: cynn.BatchNorm(6, eps=1e-8),
    "conv": lambda: cynn.Conv2d(2, 3, (3, 2)),
    "maxpool": cynn.MaxPool2d, "sigmoid": cynn.Sigmoid, "tanh": cynn.Tanh, "relu": cynn.ReLU,
    "hardswish": cynn.HardSwish, "swish": cynn.Swish, "mish": cynn.Mish,
}  # fmt: skip


def serialize(layer):
    stream = io.BytesIO()
    layer.write(stream)
    return stream.getvalue()


def assert_matches_vector(actual, key):
    np.testing.assert_allclose(actual, VECTORS[key], rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", MICRODNN)
def test_microdnn_layers(case):
    layer, x = MICRODNN[case](), VECTORS[f"{case}.x"]
    if layer.parameters():
        layer.read(io.BytesIO(VECTORS[f"{case}.before"].tobytes()))
    assert_matches_vector(layer.forward(x), f"{case}.out")
    assert_matches_vector(layer.backward(x, VECTORS[f"{case}.next_grad"]), f"{case}.grad")
    if layer.parameters():
        layer.update(cynn.SGD(lr=1))
        assert_matches_vector(np.frombuffer(serialize(layer), "<f4"), f"{case}.after")
        layer.set_train_mode(False)
        assert_matches_vector(layer.forward(x), f"{case}.eval_out")


def test_microdnn_network():
    net = cynn.Sequential(
        cynn.Conv2d(2, 4, (3, 2)), cynn.Sigmoid(), cynn.MaxPool2d(2), cynn.Flatten(),
        cynn.Linear(48, 8), cynn.BatchNorm(8, eps=1e-8), cynn.ReLU(), cynn.Linear(8, 3),
        cynn.Softmax(),
    )  # fmt: skip
    net.read(io.BytesIO(VECTORS["network.before"].tobytes()))
    trainer = parts.trainer(net, optimizer=cynn.SGD(lr=0.05, momentum=0.9, nesterov=True))
    for _ in range(10):
        trainer.step(VECTORS["network.x"], VECTORS["network.y"])
    assert_matches_vector(np.frombuffer(serialize(net), "<f4"), "network.after")
    assert_matches_vector(net.predict(VECTORS["network.x"]), "network.eval_out")


@given(cases(), st.floats(0, 1, exclude_max=True))
def test_stream_round_trip_and_truncated_read_is_atomic(case, fraction):
    network, _ = case
    data, other = serialize(network), copy.deepcopy(network)
    for value in other.state().values():
        value += 1
    before = serialize(other)
    if data:
        with pytest.raises(ValueError, match="bytes"):
            other.read(io.BytesIO(data[: int(fraction * len(data))]))
    assert serialize(other) == before
    other.read(io.BytesIO(data))
    assert_same_state(other, network)


def test_float64_layer_reads_but_cannot_write_streams():
    layer = cynn.Linear(3, 2)
    float64_layer = cynn.Linear(3, 2).astype(np.float64)
    float64_layer.read(io.BytesIO(serialize(layer)))
    assert_same_state(float64_layer, layer)
    with pytest.raises(ValueError, match="float32"):
        serialize(float64_layer)


@given(cases(), st.sampled_from([copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]))
def test_copies_are_equal_and_share_no_memory(case, duplicate):
    network, x = case
    clone = duplicate(network)
    np.testing.assert_array_equal(clone.forward(x), network.forward(x))
    for name, value in network.state().items():
        assert not np.shares_memory(value, clone.state()[name])


def test_layer_attributes(rng):
    net, x = parts.mlp(cynn.BatchNorm(8)), rng.normal(size=(5, 4))
    assert (net[0].name, len(net), net[-1], len(net[1:])) == ("linear 4 -> 8", 3, net[2], 2)
    assert (net.out, net.grad, net.batch_size, net.train_mode) == (None, None, 0, True)
    out = net.forward(x)
    grad = net.backward(x, np.ones((5, 3)))
    assert (net[1].batch_size, net[0].out.shape, net[2].grad.shape) == (5, (5, 8), (5, 8))
    net.predict(x[:2])
    parts.trainer(net).step(x[:3], [0, 1, 2])
    assert net.out is out and net.grad is grad and net.batch_size == 5
    np.testing.assert_array_equal(net[2].grad_bias, 1)
    net.backward(x, np.ones((5, 3)))
    np.testing.assert_array_equal(net.gradients()["2.bias"], 2)
    net.clear_grad()
    assert not any(value.any() for value in net.gradients().values())
    net.set_train_mode(False)
    assert not net[1].train_mode


def test_attributes_are_live_views():
    layer = cynn.Conv2d(1, 2, (1, 2))
    layer.weight[...] = 0
    layer.weight[1, 0, 0, 1] = 2
    layer.bias = [5, 6]
    np.testing.assert_array_equal(layer.predict([[[[1], [10]]]]).ravel(), [5, 26])
    with pytest.raises(ValueError, match="shape"):
        layer.bias = [1, 2, 3]


def test_weight_initializers():
    assert cynn.Conv2d(40, 200, 3, groups=2).weight.std() == pytest.approx((2 / 180) ** 0.5, 0.02)
    assert cynn.Linear(300, 100, init="glorot_uniform").weight.max() == pytest.approx(0.1225, 0.01)
    assert_same_state(cynn.Linear(3, 3, rng=5), cynn.Linear(3, 3, rng=np.random.default_rng(5)))


def test_predict_accepts_single_sample_and_empty_batch(rng):
    net, x = parts.mlp(), rng.normal(size=(4, 4))
    assert_close(net.predict(x[0]), net.predict(x)[0], 1e-6)
    assert net.predict(x[:0]).shape == (0, 3)
    assert cynn.Conv2d(1, 2, 3).predict(np.ones((4, 4, 1))).shape == (2, 2, 2)


def test_dropout_masks(rng):
    layer, x = cynn.Dropout(0.25), np.ones((400, 500))
    first, second = layer.forward(x), layer.forward(x)
    assert set(np.unique(first)) == {0, np.float32(4 / 3)}
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.005)
    for a, b in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01
    np.testing.assert_array_equal(layer.predict(x), x)


def test_standardize_from_data(rng):
    x = rng.normal([1e6, 0, 0.1], [1e3, 1e-3, 0], (500, 3))
    scale = cynn.Standardize.from_data(x)
    np.testing.assert_allclose(scale.predict(x).std(0), [1, 1, 0], atol=1e-4)
    np.testing.assert_allclose(scale.inverse().predict(scale.predict(x)), x, 1e-6, 1e-9)


def test_summary():
    net = cynn.Sequential(cynn.Conv2d(1, 4, 3), cynn.Flatten(), cynn.Linear(144, 10))
    summary = net.summary((8, 8, 1))
    assert (summary.parameters, summary.flops) == (40 + 1450, 2 * 9 * 144 + 2 * 1440)
    assert "conv2d 1 -> 4, 3x3  (6, 6, 4)" in str(summary)


def test_sequential_subclass_copies_and_loads(tmp_path):
    class Block(cynn.Sequential):
        def __init__(self, width):
            self.head = cynn.Linear(width, 2)
            super().__init__(cynn.Tanh(), self.head)

    block = Block(3)
    cynn.save(block, tmp_path / "block")
    for clone in block.astype(np.float64), cynn.load(tmp_path / "block", [Block]):
        assert clone.head is clone[1]
        assert_same_state(clone, block)
