"""Numerical edge cases. test_dispatch.py repeats these on each instruction set."""

import numpy as np
import parts
import pytest
from reference import assert_same_state

import cynn


def compute_outputs(layer, x):
    """Return the evaluation-mode outputs of `forward`, `predict` and `Frozen.predict`."""
    x = np.array(x, np.float32)
    layer.set_train_mode(False)
    return layer.forward(x), layer.predict(x), layer.freeze(x.shape[1:]).predict(x)


@pytest.mark.parametrize("features", [1, 17])
@pytest.mark.parametrize("repeats", [1, 5000])
def test_variance_avoids_catastrophic_cancellation(features, repeats):
    x = np.tile([[10000], [10001], [10002], [10003]], (repeats, features))
    expected = (x - 10001.5) / (1.25 + 1e-5) ** 0.5
    np.testing.assert_allclose(cynn.BatchNorm(features).forward(x), expected, atol=1e-4)
    np.testing.assert_allclose(cynn.LayerNorm(len(x)).forward(x.T), expected.T, atol=1e-4)


def test_batch_norm_rejects_one_value_per_feature():
    net = parts.mlp(cynn.BatchNorm(8))
    before = net.astype(np.float32)
    with pytest.raises(ValueError, match="batchnorm 8 needs more than one value"):
        net.forward(np.ones((1, 4)))
    with pytest.raises(ValueError, match="batchnorm 8 needs more than one value"):
        parts.trainer(net).step(np.ones((1, 4)), [0])
    assert_same_state(net, before)
    assert np.isfinite(cynn.BatchNorm(2).forward(np.ones((1, 3, 3, 2)))).all()
    trainer = parts.trainer(net)
    trainer.fit(*parts.blobs(17), batch_size=16, verbose=False)
    assert trainer.steps == 1


@pytest.mark.parametrize("rows", [1, 19])
def test_extreme_logits(rows):
    for out in compute_outputs(cynn.Softmax(), [[-1e4, -1e4]] * rows):
        np.testing.assert_array_equal(out, 0.5)
    huge = np.full((rows, 2), 1e8, np.float32)
    assert cynn.CrossEntropy()(huge, [0] * rows) == pytest.approx(0.693147)
    loss, grad = cynn.BinaryCrossEntropy().compute(np.full((rows, 1), 20, np.float32), [0] * rows)
    assert loss == pytest.approx(20) and (grad == 1).all()
    masked = np.array([[0, -np.inf, 0]] * rows, np.float32)
    assert cynn.CrossEntropy()(masked, [[1, 0, 0]] * rows) == pytest.approx(np.log(2))


def test_binary_cross_entropy_gradient_is_accurate_for_confident_logits():
    logits = np.array([[6.5], [30], [-6.5], [-30]], np.float32)
    expected = -np.sign(logits) / (1 + np.exp(abs(logits).astype(float)))
    actual = cynn.BinaryCrossEntropy().gradient(logits, [1, 1, 0, 0])
    np.testing.assert_allclose(actual, expected, 2e-6)


def test_activation_tails_are_accurate():
    for out in compute_outputs(cynn.Softplus(), [[100, -20]]):
        np.testing.assert_allclose(out, [[100, 2.0611536e-9]], 2e-6)
    mish = cynn.Mish()
    mish.forward([[30]])
    assert mish.backward([[30]], [[1]]) == 1


def test_nan_propagates():
    for out in compute_outputs(cynn.ReLU(), [[np.nan, -1, np.inf, -np.inf]]):
        np.testing.assert_array_equal(out, [[np.nan, 0, np.inf, 0]])
    net = cynn.Sequential(
        cynn.Conv2d(32, 32, 3, padding=1), cynn.BatchNorm(32), cynn.ReLU(), cynn.MaxPool2d()
    )
    x = np.ones((9, 8, 8, 32))
    x[4, 3, 3, 0] = np.nan
    for out in compute_outputs(net, x):
        assert np.isnan(out[4, 1, 1]).all() and np.isfinite(np.delete(out, 4, 0)).all()


def test_max_pool_never_selects_padding():
    pool, x = cynn.MaxPool2d(2, padding=1), np.full((1, 2, 2, 1), -np.inf)
    assert (pool.forward(x) == -np.inf).all()
    assert (pool.backward(x, np.ones((1, 2, 2, 1))) == 1).all()
    assert all((out == -1).all() for out in compute_outputs(pool, -np.ones((1, 3, 3, 1))))


@pytest.mark.parametrize(
    ("x", "size", "stride", "expected"),
    [([1, 2, 3, 4], 3, 2, [6, 7]), ([1, 2, 3], 2, 1, [3, 5, 3])],
)
def test_same_padding(x, size, stride, expected):
    conv = cynn.Conv1d(1, 1, size, stride=stride, padding="same")
    conv.weight = 1
    for out in compute_outputs(conv, np.reshape(x, (1, -1, 1))):
        np.testing.assert_array_equal(out.ravel(), expected)


def test_adam_counts_steps_per_parameter():
    optimizer = cynn.Adam(0.1)
    for layer in cynn.Linear(2, 2, init="zeros"), cynn.Linear(3, 1, init="zeros"):
        layer.grad_weight = layer.grad_bias = 1
        layer.update(optimizer)
        for value in layer.parameters().values():
            np.testing.assert_allclose(value, -0.1, 1e-6)


@pytest.mark.parametrize("optimizer", [cynn.Adam(), cynn.SGD(0.1, momentum=0.9)])
def test_optimizer_moments_flush_subnormals(optimizer):
    layer = cynn.Linear(19, 1)
    layer.grad_weight = 1
    for _ in range(2001):
        layer.update(optimizer)
        layer.clear_grad()
    for name in optimizer._moments:
        moment = abs(optimizer._state[layer, "weight"][name])
        assert ((moment == 0) | (moment >= np.finfo(np.float32).tiny)).all()
    parts.trainer().step(*parts.blobs())
    assert np.float32(1e-38) * np.float32(0.01) > 0  # the caller's flush-to-zero mode is restored


def test_divergence_reports_step_and_preserves_state():
    net, x = cynn.Sequential(cynn.Linear(1, 1)), [[1e10], [2e10]]
    trainer = cynn.Trainer(net, cynn.MeanSquaredError(), cynn.SGD(1))
    with pytest.raises(FloatingPointError, match=r"step \d"):
        trainer.fit(x, x, epochs=10, verbose=False)
    before = net.astype(np.float32)
    with pytest.raises(FloatingPointError, match=f"step {trainer.steps + 1}"):
        trainer.step(x, x)
    assert_same_state(net, before)
    assert np.isfinite(net[0].weight).all()


def test_folding_preserves_precision_with_large_mean(rng):
    x = rng.normal(1e6, 1, (50, 4)).astype(np.float32)
    net = cynn.Sequential(cynn.Standardize.from_data(x), parts.mlp())
    np.testing.assert_allclose(net.freeze(4).predict(x), net.predict(x), atol=1e-5)
