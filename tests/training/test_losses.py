import numpy as np
import pytest
import reference
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import assert_close

import cynn
from cynn.testing import inputs, shapes


def huber(x, y):
    error = abs(x - y)
    return np.where(error < 0.7, error**2 / 2, 0.7 * (error - 0.35))


# Elementwise losses. Cross-entropy sums over classes, so it is scaled by the class count.
FORMULAS = {
    cynn.MeanSquaredError(): lambda x, y: (x - y) ** 2,
    cynn.MeanAbsoluteError(): lambda x, y: abs(x - y),
    cynn.Huber(0.7): huber,
    cynn.BinaryCrossEntropy(): lambda x, y: reference.softplus(x) - x * y,
    cynn.Poisson(): lambda x, y: np.exp(x) - x * y,
    cynn.CrossEntropy(): lambda x, y: -x.shape[-1] * y * reference.run(cynn.LogSoftmax(), x)[0],
}


@pytest.mark.parametrize("loss", FORMULAS, ids=lambda loss: loss.name)
@given(shapes().flatmap(inputs), st.booleans(), st.booleans())
def test_values_and_gradients(loss, x, weighted, labelled):
    rng = np.random.default_rng(1)
    x = x.astype(np.float32).astype(float)
    y = targets = rng.dirichlet(np.ones(x.shape[-1]), x.shape[:-1])
    if isinstance(loss, cynn.CrossEntropy):
        assume(x.shape[-1] > 1)
        if labelled:
            targets = y.argmax(-1)
            y = np.eye(x.shape[-1])[targets]
    assume(np.min([abs(x - y), abs(abs(x - y) - 0.7)]) > 1e-5)
    weights = rng.normal(size=len(x)) if weighted else None
    value, grad = loss.compute(x, targets, weights)
    row_losses = FORMULAS[loss](x, y).reshape(len(x), -1).mean(1) * (weights if weighted else 1)
    assert value == pytest.approx(row_losses.mean(), abs=1e-12 * abs(row_losses).max())
    for flat_index in [0, x.size - 1, *rng.integers(x.size, size=20)]:
        step = np.zeros(x.shape)
        step.flat[flat_index] = 1e-5
        change = (FORMULAS[loss](x + step, y) - FORMULAS[loss](x - step, y)).sum()
        derivative = (
            change / 2e-5 / x[0].size * (weights[flat_index // x[0].size] if weighted else 1)
        )
        assert grad.flat[flat_index] == pytest.approx(derivative, abs=1e-6 * abs(grad).max())
    float32_result = loss.compute(x.astype(np.float32), targets, weights)
    assert float32_result[0] == pytest.approx(value, abs=1e-5 * abs(row_losses).max())
    assert_close(float32_result[1], grad, 1e-5)
