"""An outlier must not affect the outputs and gradients that do not depend on it."""

import numpy as np
import pytest
import reference

import cynn

OUTLIERS = [30, 1e3, -1e4, 1e8, 9.97e36, np.inf, np.nan]
CONFIGURATIONS = [(np.float32, 1, 8), (np.float32, 3, 1), (np.float32, 2, 5), (np.float64, 2, 3)]
LAYERS = {
    "winograd": (lambda: cynn.Conv2d(64, 64, 3, padding=1), (16, 16, 64)),
    "winograd_uneven": (
        lambda: cynn.Conv2d(21, 35, 3, padding=((0, 2), (3, 1)), bias=False),
        (19, 17, 21),
    ),
    "blocks": (lambda: cynn.Conv2d(1, 4, 5, padding=2), (16, 16, 1)),
    "blocks_strided": (lambda: cynn.Conv2d(6, 1, 3, stride=2, padding=1), (16, 32, 6)),
}


def make_masks(shape):
    """Yield masks of one element, a corner pixel, scattered pixels and most of an image."""
    indices = [np.s_[0, 6, 5, 0], np.s_[-1, 0, 0], np.s_[:, 2::5, 1::6, -1], np.s_[-1, 5:]]
    for index in indices:
        mask = np.zeros(shape, bool)
        mask[index] = True
        yield mask


def make_dependency_layer(layer):
    """Return a copy of `layer` whose results for 0/1 masks count the masked dependencies."""
    layer = layer.astype(np.float64)
    for name, parameter in layer.parameters().items():
        parameter[...] = name == "weight"
    return layer


def assert_unaffected(actual, clean, dependency_counts):
    is_independent = dependency_counts == 0
    error = np.abs(actual[is_independent] - clean[is_independent])
    assert error.max(initial=0) <= 1e-4 * np.abs(clean).max()


@pytest.mark.parametrize(("dtype", "thread_count", "batch_size"), CONFIGURATIONS)
@pytest.mark.parametrize("activation", [None, cynn.ReLU, cynn.Tanh])
@pytest.mark.parametrize("name", LAYERS)
def test_forward(name, activation, dtype, thread_count, batch_size, rng):
    cynn.set_num_threads(thread_count)
    make_layer, shape = LAYERS[name]
    layer = make_layer()
    for bias in list(layer.parameters().values())[1:]:
        bias[...] = rng.normal(size=bias.shape)
    network = (cynn.Sequential(layer, activation()) if activation else layer).astype(dtype)
    x = rng.normal(size=(batch_size, *shape)).astype(dtype)
    clean, frozen = reference.run(network, x)[0], network.freeze(shape)
    for mask in make_masks(x.shape):
        dependency_counts = reference.run(make_dependency_layer(layer), 1.0 * mask)[0]
        for outlier in OUTLIERS:
            for model in network, frozen:
                out = model.predict(np.where(mask, outlier, x))
                assert_unaffected(out, clean, dependency_counts)
        assert np.isnan(out[dependency_counts > 0]).all()


@pytest.mark.parametrize(("dtype", "thread_count", "batch_size"), CONFIGURATIONS)
@pytest.mark.parametrize("name", LAYERS)
def test_backward(name, dtype, thread_count, batch_size, rng):
    cynn.set_num_threads(thread_count)
    make_layer, shape = LAYERS[name]
    layer = make_layer().astype(dtype)
    dependency_layer = make_dependency_layer(layer)

    def compute_gradients(x, next_grad):
        layer.clear_grad()
        layer.forward(x)
        return layer.backward(x, next_grad).copy(), layer.grad_weight * batch_size

    x = rng.normal(size=(batch_size, *shape)).astype(dtype)
    out, backward = reference.run(layer, x)
    next_grad = rng.normal(size=out.shape).astype(dtype)
    clean_grad, clean_sums = backward(next_grad)
    count_backward = reference.run(dependency_layer, np.ones(x.shape))[1]
    for mask in make_masks(out.shape):
        grad_counts = count_backward(1.0 * mask)[0]
        for outlier in OUTLIERS:
            grad, _ = compute_gradients(x, np.where(mask, outlier, next_grad))
            assert_unaffected(grad, clean_grad, grad_counts)
    for mask in make_masks(x.shape):
        out_counts, count_backward = reference.run(dependency_layer, 1.0 * mask)
        weight_counts = count_backward(np.ones(out.shape))[1]["weight"]
        for outlier in OUTLIERS:
            with np.errstate(all="ignore"):
                grad, grad_weight = compute_gradients(np.where(mask, outlier, x), next_grad)
            assert_unaffected(grad, clean_grad, np.zeros(x.shape))
            assert_unaffected(grad_weight, clean_sums["weight"], weight_counts)
        # A loss that ignores the affected outputs removes a finite fill value entirely.
        masked_grad = np.where(out_counts > 0, 0, next_grad)
        _, grad_weight = compute_gradients(np.where(mask, 1e8, x), masked_grad)
        reference.assert_close(grad_weight, backward(masked_grad)[1]["weight"], 1e-4)


@pytest.mark.parametrize("thread_count", [1, 4])
def test_graded_outliers_and_zero_backgrounds(thread_count, rng):
    cynn.set_num_threads(thread_count)
    layer = cynn.Conv2d(64, 64, 3, padding=1)
    x = np.zeros((2, 32, 32, 64), np.float32)
    x[:, :12] = rng.normal(size=x[:, :12].shape)
    corrupted = x.copy()
    corrupted[0, 26, 9, 3] = 1e8
    corrupted[1, 5, 1::4, 0] = 50 * 4.0 ** np.arange(8)
    dependency_counts = reference.run(make_dependency_layer(layer), 1.0 * (corrupted != x))[0]
    out = layer.freeze(x.shape[1:]).predict(corrupted)
    assert_unaffected(out, reference.run(layer, x)[0], dependency_counts)
    reference.assert_close(out, reference.run(layer, corrupted)[0], 1e-4)


def test_sparse_images_are_computed_by_winograd(rng):
    """Winograd leaves rounding errors in zero windows, where the direct method gives exactly 0."""
    layer = cynn.Conv2d(64, 64, 3, padding=1, bias=False)
    x = np.maximum(rng.normal(-1.5, size=(16, 16, 16, 64)), 0).astype(np.float32)
    x[:, :, 6:] = 0
    assert layer.predict(x)[:, :, 7].any(axis=(1, 2)).all()
