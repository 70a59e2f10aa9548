"""Data far from zero keeps its precision in a float32 network."""

import io

import numpy as np
import pytest

import cynn

SECONDS = 1.7e9 + np.arange(60.0)[:, None]
STANDARDIZED = (SECONDS - SECONDS.mean()) / SECONDS.std()


@pytest.mark.parametrize(
    "times",
    [SECONDS, SECONDS.astype(np.int64), SECONDS.astype(np.uint32), SECONDS.tolist(), 1e9 * SECONDS],
)
def test_inputs_are_centered_before_narrowing(times, tmp_path):
    layer = cynn.Standardize.from_data(times)
    cynn.save(layer, tmp_path / "layer")
    for network in (
        layer,
        layer.astype(np.float64),
        layer.freeze(1),
        cynn.load(tmp_path / "layer"),
        cynn.Sequential(cynn.Flatten(), cynn.Sequential(layer), cynn.Identity()),
    ):
        np.testing.assert_allclose(network.predict(times), STANDARDIZED, atol=1e-5)
    np.testing.assert_allclose(layer.forward(times), STANDARDIZED, atol=1e-5)
    assert layer.predict(times).dtype == layer.backward(times, STANDARDIZED).dtype == np.float32


def test_float32_inputs_use_the_float64_mean():
    x = np.float32(2**20) + np.arange(3, dtype=np.float32)[:, None]
    layer = cynn.Standardize(2**20 + 1.06, 0.5)
    np.testing.assert_allclose(layer.predict(x), (x - np.float64(2**20 + 1.06)) / 0.5, atol=1e-6)


def test_centering_follows_slices_and_arithmetic():
    x, table = cynn.Input(2), np.hstack([SECONDS, SECONDS[::-1]])
    outputs = [cynn.Standardize.from_data(SECONDS)(x[:, :1]), x - 1.7e9, x[:, 0] - x[:, 1], x * x]
    standardized, shifted, difference, squares = cynn.Model(x, outputs).predict(table)
    np.testing.assert_allclose(standardized, STANDARDIZED, atol=1e-5)
    np.testing.assert_array_equal(shifted, table - 1.7e9)
    np.testing.assert_array_equal(difference, table[:, 0] - table[:, 1])
    np.testing.assert_allclose(squares, table**2, 1e-6)


def test_derivatives_are_taken_at_the_centered_input():
    frozen = cynn.Sequential(cynn.Standardize.from_data(SECONDS), cynn.Tanh()).freeze(1)
    expected = (1 - np.tanh(STANDARDIZED) ** 2) / SECONDS.std()
    np.testing.assert_allclose(frozen.jacobian(SECONDS)[:, 0], expected, 1e-4)
    np.testing.assert_allclose(frozen.vjp(SECONDS, np.ones((60, 1))), expected, 1e-4)


@pytest.mark.parametrize("method", ["step", "fit", "evaluate"])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_training_centers_inputs_and_targets(method, dtype):
    times, scaling = SECONDS.astype(dtype), cynn.Standardize.from_data(SECONDS)

    def compute_loss(x, y, *ends):
        network = cynn.Sequential(*ends[:1], cynn.Linear(1, 1, rng=0), *ends[1:])
        trainer = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.SGD(0.1), rng=0)
        result = getattr(trainer, method)(x, y)
        return result if method == "step" else result["loss"]

    expected = compute_loss(STANDARDIZED, -STANDARDIZED)
    assert compute_loss(times, times[::-1], scaling, scaling.inverse()) == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.parametrize("rows", [1, 500])
def test_folding_does_not_round_against_a_large_offset(rows, rng):
    network = cynn.Sequential(
        cynn.Linear(8, 256), cynn.Tanh(), cynn.Linear(256, 1),
        cynn.Standardize([5.4e6], [10]).inverse()
    )  # fmt: skip
    x = rng.normal(size=(rows, 8))
    np.testing.assert_array_max_ulp(network.freeze(8).predict(x), network.predict(x), 2)


def test_a_stream_refuses_a_mean_that_float32_cannot_hold():
    with pytest.raises(ValueError, match=r"cynn\.save"):
        cynn.Standardize.from_data(SECONDS).write(io.BytesIO())
