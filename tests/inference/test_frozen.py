import pickle

import numpy as np
import parts
import pytest
import reference
from hypothesis import given
from reference import assert_close

import cynn
from cynn.testing import cases

SMOOTH = (set(reference.ACTIVATIONS) | set(reference.LAYERS)) - {
    "ReLU",
    "LeakyReLU",
    "ELU",
    "HardSwish",
    "MaxPool",
}


@given(cases())
def test_frozen_matches_predict(case):
    net, x = case[0].astype(np.float64), case[1]
    expected, frozen = net.predict(x), net.freeze(x.shape[1:])
    scale = max(1, abs(expected).max())
    assert_close(frozen.predict(x), expected, 1e-10, scale)
    assert_close(frozen.predict(x[0]), expected[0], 1e-10, scale)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(frozen)).predict(x), frozen.predict(x))


@given(cases(SMOOTH))
def test_jacobians_equal_finite_differences(case):
    net, x = case[0].astype(np.float64), case[1][:3]
    jacobian = net.freeze(x.shape[1:]).jacobian(x)
    assert jacobian.shape == (len(x), net.predict(x)[0].size, x[0].size)
    for column in {0, x[0].size // 2, x[0].size - 1}:
        step = np.zeros(x.shape[1:])
        step.flat[column] = 1e-6
        derivatives = (net.predict(x + step) - net.predict(x - step)).reshape(len(x), -1) / 2e-6
        assert_close(jacobian[:, :, column], derivatives, 1e-6, max(1, abs(jacobian).max()))


def test_frozen_is_independent_of_later_training():
    net, (x, y) = parts.mlp(cynn.BatchNorm(8)), parts.blobs()
    frozen = net.freeze(4)
    before = frozen.predict(x)
    parts.trainer(net).step(x, y)
    np.testing.assert_array_equal(frozen.predict(x), before)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(frozen)).predict(x), before)


def test_folding_removes_scaling_and_dropout():
    scale = cynn.Standardize(np.ones(4), 2)
    net = cynn.Sequential(
        scale, parts.mlp(cynn.BatchNorm(8), cynn.ReLU(), cynn.Dropout(), outputs=4), scale.inverse()
    )
    assert [type(node.operation) for node in net.freeze(4)._snapshot.trace(((4,),)).nodes] == [
        cynn.Linear,
        cynn.ReLU,
        cynn.Linear,
    ]


def test_large_batches_and_out(rng):
    net, x = parts.mlp(cynn.Tanh(), outputs=4), rng.normal(size=(40_003, 4)).astype(np.float32)
    frozen, expected = net.freeze(4), reference.run(net, x)[0]
    assert_close(frozen.jacobian(x)[-1], frozen.jacobian(x[-1]), 1e-5)
    assert (frozen.predict(x[:0]).shape, frozen.jacobian(x[:0]).shape) == ((0, 4), (0, 4, 4))
    for invalid_out in (
        x[1:],
        x.astype(float),
        np.asfortranarray(x),
        np.broadcast_to(x, x.shape),
        [],
    ):
        with pytest.raises(ValueError, match="out must be"):
            frozen.predict(x, out=invalid_out)
    assert frozen.predict(x, out=x) is x
    assert_close(x, expected, 1e-5)


def test_freezing_python_layer_raises():
    with pytest.raises(ValueError, match=r"Dense.*GIL"):
        parts.mlp(parts.Dense(8, 8)).freeze(4)
