"""Transposed convolution, Upsample, PixelShuffle, PReLU and GroupNorm."""

import pickle

import numpy as np
import pytest
import reference
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import TOLERANCES, assert_close, assert_matches_reference

import cynn
from cynn.testing import check_gradients, inputs, layers, shapes

KINDS = ["ConvTranspose", "Upsample", "PixelShuffle", "PReLU", "GroupNorm"]
BUILDERS = [
    lambda: cynn.ConvTranspose2d(8, 3, 2, stride=2),
    lambda: cynn.ConvTranspose2d(
        8, 4, 3, stride=2, padding=((0, 1), 1), output_padding=1, groups=2
    ),
    lambda: cynn.ConvTranspose2d(8, 8, 3, padding=1, groups=8),
    lambda: cynn.Upsample(2),
    lambda: cynn.Upsample((3, 2), mode="linear", align_corners=True),
    lambda: cynn.PixelShuffle(2),
    lambda: cynn.PReLU(8, init=-0.5),
    lambda: cynn.GroupNorm(2, 8, eps=0.01),
]
SHAPE = (4, 5, 8)


def draw_case(data, kind):
    sample_shapes = shapes(3) if kind == "PixelShuffle" else shapes(2) | shapes(3)
    shape = data.draw(sample_shapes | shapes(1) if kind in KINDS[3:] else sample_shapes)
    return data.draw(layers(shape, [kind])), shape


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_layer_matches_pytorch(kind, data):
    torch = pytest.importorskip("torch")
    from torch_reference import ReferenceModel

    layer, shape = draw_case(data, kind)
    layer, x = layer.astype(np.float64), data.draw(inputs(shape))
    model, tensor = ReferenceModel(layer, shape), torch.tensor(x, requires_grad=True)
    expected = model.module(tensor)
    next_grad = np.random.default_rng(0).normal(size=expected.shape)
    expected.backward(torch.tensor(next_grad))
    assert_close(layer.forward(x), expected.detach().numpy(), 1e-11)
    assert_close(layer.backward(x, next_grad), tensor.grad.numpy(), 1e-10, 1)
    for name, mean in layer.gradients().items():
        assert_close(mean * len(x), model.tensors[name].grad.numpy(), 1e-10, 10)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), threads=st.integers(1, 5), rows=st.sampled_from([1, 2, 7, 60]))
def test_layer_matches_reference_with_fused_activation(kind, dtype, data, threads, rows):
    cynn.set_num_threads(threads)
    layer, shape = draw_case(data, kind)
    x = data.draw(inputs(shape, rows))
    activation = data.draw(st.sampled_from([cynn.Identity, cynn.ReLU, cynn.Softplus]))
    if activation is cynn.ReLU:  # its derivative must not depend on rounding
        assume(not (abs(abs(reference.run(layer, x)[0]) - 1e-6) < 1e-6).any())
    assert_matches_reference(cynn.Sequential(layer, activation()), x, dtype)


LARGE_LAYERS = [
    (lambda: cynn.ConvTranspose2d(32, 16, 2, stride=2), (33, 32, 32)),
    (lambda: cynn.ConvTranspose2d(24, 1, 4, stride=2, padding=1), (30, 26, 24)),
    (lambda: cynn.ConvTranspose2d(3, 20, 3, stride=(1, 2), output_padding=(0, 1)), (40, 36, 3)),
    (lambda: cynn.ConvTranspose2d(20, 20, 3, padding=(3, 0), groups=20), (40, 41, 20)),
    (lambda: cynn.ConvTranspose1d(40, 9, 8, stride=8), (300, 40)),
    (lambda: cynn.Conv2d(16, 1, 1), (64, 65, 16)),
    (lambda: cynn.Conv2d(24, 70, 1, groups=2), (37, 40, 24)),
    (lambda: cynn.Conv2d(8, 12, 2, stride=2), (90, 64, 8)),
    (lambda: cynn.Conv2d(1, 16, 3, padding=1), (77, 64, 1)),
    (lambda: cynn.Conv2d(9, 2, 5, padding=(9, 2), dilation=(2, 1)), (70, 64, 9)),
    (lambda: cynn.Conv2d(27, 27, 3, stride=2, padding=1, groups=27), (61, 50, 27)),
    (lambda: cynn.Conv2d(27, 27, 5, padding=(2, 40), groups=27), (31, 19, 27)),
    (lambda: cynn.Conv2d(27, 27, 3, padding=7, dilation=2, groups=27), (31, 29, 27)),
    (lambda: cynn.GroupNorm(3, 18), (40, 40, 18)),
    (lambda: cynn.PReLU(700), (3, 700)),
]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("threads", "rows"), [(1, 3), (2, 1), (5, 2)])
@pytest.mark.parametrize(("build", "shape"), LARGE_LAYERS)
def test_large_images_match_reference(build, shape, threads, rows, dtype, rng):
    cynn.set_num_threads(threads)
    network = cynn.Sequential(build(), cynn.Softplus())
    assert_matches_reference(network, rng.normal(size=(rows, *shape)), dtype)


@pytest.mark.parametrize("build", BUILDERS)
def test_shared_layer_trains_like_manual_protocol(build, rng):
    layer, image = build(), cynn.Input(SHAPE)
    model = cynn.Model(image, cynn.Tanh()(layer(cynn.Linear(8, 8)(image))) + layer(image * 2))
    manual, fused = model.astype(np.float64), model.astype(np.float64)
    x = rng.normal(size=(9, *SHAPE))
    check_gradients(model, x, samples=32)
    out, loss = manual.forward(x), cynn.MeanSquaredError()
    manual.backward(x, loss.gradient(out, np.cos(out)))
    manual.update(cynn.SGD(1))
    cynn.Trainer(fused, loss, cynn.SGD(1)).step(x, np.cos(out))
    for name, value in manual.state().items():
        assert_close(fused.state()[name], value, 1e-10)


@pytest.mark.parametrize("build", BUILDERS)
def test_layer_saves_pickles_and_freezes(build, rng, tmp_path):
    network = cynn.Sequential(build())
    network.load_state({name: rng.normal(size=v.shape) for name, v in network.state().items()})
    x = rng.normal(size=(3, *SHAPE))
    cynn.save(network, tmp_path / "network.cynn")
    copies = [cynn.load(tmp_path / "network.cynn"), pickle.loads(pickle.dumps(network))]
    for copy in [*copies, network.freeze((None, None, 8))]:
        assert_close(copy.predict(x), network.predict(x), 1e-6)


@pytest.mark.parametrize("build", [*BUILDERS[3:7], cynn.PReLU])
def test_gradient_passes_through_layer_twice(build, rng):
    image = cynn.Input(SHAPE)
    energy = cynn.Tanh()(build()(cynn.Linear(8, 8)(image)))
    first = cynn.gradient(energy, image)
    x = rng.normal(size=(3, *SHAPE))
    for output, derivative in (energy, first), (first, cynn.gradient(first, image)):
        model = cynn.Model(image, output).astype(np.float64)
        expected = model.backward(x, np.ones_like(model.forward(x)))
        assert_close(cynn.Model(image, derivative).astype(np.float64).predict(x), expected, 1e-10)
        check_gradients(cynn.Model(image, derivative), x, samples=32)


def test_prelu_derivative_at_zero_is_the_slope():
    x = cynn.Input(3)
    layer, values = cynn.PReLU(init=0.5), np.array([[-1.0, 0, 1]])
    derivative = cynn.Model(x, cynn.gradient(layer(x), x)).predict(values)
    layer.forward(values)
    assert (
        derivative.tolist() == layer.backward(values, np.ones((1, 3))).tolist() == [[0.5, 0.5, 1]]
    )


@pytest.mark.parametrize("mean", [1e3, -1e6])
def test_group_norm_is_accurate_for_large_means(mean, rng):
    x = rng.normal(mean, 1, (2, 30, 30, 6))
    x[:, 0, 0] += 40
    assert_matches_reference(cynn.GroupNorm(2, 6), x, np.float32)


@pytest.mark.parametrize(("kernel_size", "stride"), [(2, 2), (4, 2), (3, 1)])
def test_transposed_convolution_initialisation_preserves_variance(kernel_size, stride, rng):
    layer = cynn.ConvTranspose2d(64, 16, kernel_size, stride=stride, init="lecun_normal", rng=0)
    out = layer.predict(rng.normal(size=(4, 12, 12, 64)))
    assert out[:, 3:-3, 3:-3].var() == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (lambda: cynn.ConvTranspose1d(2, 2, 3, stride=2, output_padding=2), (4, 2), "output_padd"),
        (lambda: cynn.ConvTranspose1d(2, 2, 3, padding="same"), (4, 2), "padding"),
        (lambda: cynn.ConvTranspose1d(2, 2, 3, padding=3), (4, 2), "larger than the padding"),
        (lambda: cynn.ConvTranspose2d(2, 3, 3, groups=2), (4, 4, 2), "groups"),
        (lambda: cynn.ConvTranspose2d(2, 2, 3), (2, 4, 4), "ChannelsLast"),
        (lambda: cynn.Upsample(1.5), (4, 2), "scale_factor"),
        (lambda: cynn.Upsample((2, 2, 2)), (4, 2), "scale_factor"),
        (lambda: cynn.Upsample((2, 2)), (4,), "height, width"),
        (lambda: cynn.Upsample(2, mode="cubic"), (4, 2), "mode"),
        (lambda: cynn.Upsample(2, align_corners=True), (4, 2), "align_corners"),
        (lambda: cynn.PixelShuffle(2), (4, 4, 6), "multiple of 4"),
        (lambda: cynn.PReLU(3), (4, 2), "3 features"),
        (lambda: cynn.GroupNorm(4, 6), (4, 6), "num_groups"),
        (lambda: cynn.GroupNorm(2, 6), (6, 4), "6 features"),
    ],
)
def test_invalid_arguments_raise(build, shape, message):
    with pytest.raises(ValueError, match=message):
        build().predict(np.zeros((2, *shape)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: cynn.ConvTranspose2d(4, 4, 2, stride=2**31 - 1),
        lambda: cynn.ConvTranspose2d(4, 4, 1, stride=2**30, padding=2**29),
        lambda: cynn.ConvTranspose2d(4, 4, 2, dilation=2**31 - 1),
        lambda: cynn.Upsample(2**31 - 1),
        lambda: cynn.Upsample(2**31 - 1, mode="linear"),
        lambda: cynn.PixelShuffle(2**31 - 1),
        *[
            lambda kind=kind: kind.__new__(kind)
            for kind in (cynn.ConvTranspose2d, cynn.Upsample, cynn.PixelShuffle, cynn.PReLU)
        ],
        lambda: cynn.GroupNorm.__new__(cynn.GroupNorm),
    ],
)
def test_huge_sizes_and_uninitialised_layers_raise(build):
    with pytest.raises((ValueError, MemoryError, AttributeError, ZeroDivisionError)):
        build().predict(np.zeros((2, 2, 2, 4)))
