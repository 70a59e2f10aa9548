"""Layers against NumPy, per dtype and thread count. test_dispatch.py repeats these per ISA."""

import numpy as np
import pytest
import reference
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import TOLERANCES, assert_close, assert_matches_reference

import cynn
from cynn.testing import cases, inputs, layers, shapes

THREADS = st.sampled_from([1, 2, 3, 5])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kinds", [None, ["Conv"], ["MaxPool", "AvgPool"], ["Linear", "BatchNorm"]])
@given(data=st.data(), threads=THREADS, rows=st.sampled_from([4, 7, 33, 300]))
def test_layers_match_reference(dtype, kinds, data, threads, rows):
    cynn.set_num_threads(threads)
    shape = data.draw(shapes(2) | shapes(3))
    layer = data.draw(layers(shape, kinds))
    assume(not (isinstance(layer, cynn.LayerNorm) and shape[-1] < 3))  # ill-conditioned in float32
    assert_matches_reference(layer, data.draw(inputs(shape, rows)), dtype)


LARGE_LAYERS = [
    (lambda: cynn.Linear(531, 277), (531,)),
    (lambda: cynn.Linear(1024, 1024), (1024,)),
    (lambda: cynn.Linear(7000, 9), (7000,)),
    (lambda: cynn.Linear(5, 11000), (5,)),
    (lambda: cynn.Conv2d(32, 64, 3, padding=1), (14, 14, 32)),
    (lambda: cynn.Conv2d(70, 81, 3, padding=((0, 2), (3, 1))), (11, 18, 70)),
    (lambda: cynn.Conv2d(24, 24, 3), (41, 23, 24)),
    (lambda: cynn.Conv2d(3, 130, 7, stride=2, padding=3), (30, 33, 3)),
    (lambda: cynn.Conv2d(1, 6, 5, padding=2), (28, 28, 1)),
    (lambda: cynn.Conv2d(150, 140, 1), (5, 5, 150)),
    (lambda: cynn.Conv2d(40, 40, 3, padding=1, groups=40), (20, 20, 40)),
    (lambda: cynn.Conv2d(64, 160, 3, groups=2, dilation=2), (12, 12, 64)),
    (lambda: cynn.Conv1d(20, 75, 9, padding="same"), (400, 20)),
    (lambda: cynn.BatchNorm(3), (64, 64, 3)),
    (lambda: cynn.BatchNorm(1300), (2, 1300)),
    (lambda: cynn.LayerNorm(300), (30, 300)),
    (lambda: cynn.MaxPool2d(2), (33, 32, 20)),
    (cynn.GlobalAvgPool, (30, 30, 20)),
    (cynn.Softmax, (5000,)),
    (cynn.ChannelsLast, (37, 20, 21)),
    (cynn.Mish, (9001,)),
    (cynn.Dropout, (9001,)),
]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("threads", "rows"), [(1, 29), (2, 1), (2, 67), (3, 2), (4, 26)])
@pytest.mark.parametrize(("build", "shape"), LARGE_LAYERS)
def test_large_layers_match_reference(build, shape, threads, rows, dtype, rng):
    cynn.set_num_threads(threads)
    layer = build()
    if isinstance(layer, cynn.BatchNorm):
        rows += 2
    assert_matches_reference(layer, rng.normal(size=(rows, *shape)), dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("negative_slope", [-0.3, 0, 0.3])
def test_prepacked_weights_match_reference(negative_slope, dtype, rng):
    cynn.set_num_threads(2)
    network = cynn.Sequential(
        cynn.Linear(37, 83), cynn.LeakyReLU(negative_slope), cynn.Linear(83, 5)
    )
    assert_matches_reference(network, rng.normal(size=(601, 37)), dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_dropouts_with_equal_seeds_match_reference(dtype, rng):
    first, body, shortcut = (cynn.Dropout(p, rng=0) for p in (0.2, 0.5, 0.5))
    network = cynn.Sequential(first, cynn.Linear(6, 6), cynn.Residual(body, shortcut))
    assert_matches_reference(network, rng.normal(size=(9, 6)), dtype)


@given(cases(), THREADS, st.sampled_from([1, 20]))
def test_fused_step_matches_eager_step(case, threads, repeats):
    cynn.set_num_threads(threads)
    network, x = case
    x = np.concatenate([x * (1 + i / 10) for i in range(repeats)])
    eager, fused = network.astype(np.float64), network.astype(np.float64)
    assume(eager.parameters())
    eager, fused = (cynn.Sequential(body, cynn.Tanh()) for body in (eager, fused))
    expected, _ = reference.run(eager, x)
    out = eager.forward(x)
    assert_close(out, expected, 1e-7, 1)
    y, loss = np.cos(out + 1), cynn.MeanSquaredError()
    eager.backward(x, loss.gradient(out, y))
    scale = max(1, *(abs(array).max() for array in eager.gradients().values()))
    eager.update(cynn.SGD(1))
    assert cynn.Trainer(fused, loss, cynn.SGD(1)).step(x, y) == pytest.approx(loss(out, y), 1e-9)
    for name, value in eager.state().items():
        assert_close(fused.state()[name], value, 1e-7, scale)


@pytest.mark.parametrize("kind", reference.ACTIVATIONS)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_activation_accuracy_over_full_range(kind, dtype):
    tiny = np.logspace(-20, 0, 301)
    x = np.concatenate([np.linspace(-80, 80, 20001), tiny, -tiny, [-1e4, 1e4, -1e30, 1e30]])
    x = x.astype(np.float32)[None]
    layer = getattr(cynn, kind)().astype(dtype)
    with np.errstate(over="ignore"):
        value, derivative = reference.ACTIVATIONS[kind](x.astype(float), **layer.config())
    relative, absolute = (2e-6, 1e-6) if dtype == np.float32 else (1e-13, 1e-13)
    uses_absolute_tolerance = (
        (x < 0) if kind == "GELU" else (abs(x + 3) < 0.1) & (kind == "HardSwish")
    )
    assert (
        abs(layer.forward(x) - value) <= relative * abs(value) + absolute * uses_absolute_tolerance
    ).all()
    assert (abs(layer.backward(x, np.ones_like(x)) - derivative) <= absolute).all()
    assert np.isnan(layer.predict(np.full((2, 19), np.nan))).all()
    assert not np.isnan(layer.predict([[np.inf, -np.inf]])).any()
