"""Hypothesis strategies. Sizes straddle the SIMD widths and microkernel tile sizes."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

import cynn

Shape = tuple[int, ...]
Draw = Callable[[st.SearchStrategy[Any]], Any]

_WIDTHS = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 48, 63, 64, 65, 70])
_CHANNELS = st.sampled_from([1, 2, 3, 4, 6, 8, 9, 16, 17, 33])
_BATCH_SIZES = st.sampled_from([2, 3, 4, 5, 6, 7, 8, 9, 13, 17, 25])
_SEEDS = st.integers(0, 2**32 - 1)
_PARAMETERLESS_ACTIVATIONS = [
    "Sigmoid",
    "Tanh",
    "ReLU",
    "Softplus",
    "Swish",
    "HardSwish",
    "Mish",
    "Identity",
]
_ANY_SHAPE = [
    *_PARAMETERLESS_ACTIVATIONS,
    "LeakyReLU",
    "ELU",
    "GELU",
    "Softmax",
    "LogSoftmax",
    "Dropout",
    "Linear",
]
_ANY_SHAPE += ["BatchNorm", "LayerNorm", "Standardize", "Residual", "Flatten", "Reshape"]
_SPATIAL = ["Conv", "MaxPool", "AvgPool", "GlobalAvgPool", "ChannelsLast", "ChannelsFirst"]
_ANY_SHAPE += ["PReLU", "GroupNorm"]
_SPATIAL += ["ConvTranspose", "Upsample"]


def shapes(axes: int | None = None) -> st.SearchStrategy[Shape]:
    """Shapes of one sample: features, a signal or an image.

    Parameters
    ----------
    axes : {1, 2, 3}, optional
    """
    by_axes: list[st.SearchStrategy[Shape]] = [
        st.tuples(_WIDTHS),
        st.tuples(st.integers(1, 19), _CHANNELS),
        st.tuples(st.integers(1, 9), st.integers(1, 9), _CHANNELS),
    ]
    return st.one_of(by_axes) if axes is None else by_axes[axes - 1]


@st.composite
def inputs(draw: Draw, sample_shape: Shape, rows: int | None = None) -> NDArray[np.float64]:
    """Batches of normal values at several scales, without ties or exact zeros.

    Parameters
    ----------
    sample_shape : tuple of int
    rows : int, optional
        By default, from 2 to 25.
    """
    shape = (draw(_BATCH_SIZES) if rows is None else rows, *sample_shape)
    scale = draw(st.sampled_from([1, 0.3, 3]))
    return np.random.default_rng(draw(_SEEDS)).normal(0, scale, shape)


def _draw_window(draw: Draw, sizes: Shape, is_pooling: bool) -> dict[str, Any]:
    axis_options = []
    for size in sizes:
        kernel, dilation = (
            draw(st.integers(1, 4)),
            1 if is_pooling else draw(st.sampled_from([1, 1, 2])),
        )
        padding = [draw(st.integers(0, kernel - 1 if is_pooling else 2)) for _ in range(2)]
        if dilation * (kernel - 1) >= size + sum(padding):
            kernel, padding = min(kernel, size), [0, 0]
            dilation = 1
        axis_options.append((kernel, draw(st.sampled_from([1, 1, 2, 3])), tuple(padding), dilation))
    kernels, strides, paddings, dilations = zip(*axis_options, strict=True)
    options = {"kernel_size": kernels, "stride": strides}
    options["padding"] = draw(st.sampled_from([paddings, paddings, "same"]))
    return options if is_pooling else options | {"dilation": dilations}


def _draw_convolution(draw: Draw, shape: Shape) -> Any:
    channels, kind = shape[-1], getattr(cynn, f"Conv{len(shape) - 1}d")
    if draw(st.integers(0, 3)) == 0:  # 3x3 with padding 1 can select Winograd
        return kind(channels, draw(_CHANNELS), 3, padding=1, rng=0)
    groups = draw(st.sampled_from([1] + [n for n in range(1, channels + 1) if channels % n == 0]))
    outputs = draw(_CHANNELS) if groups == 1 else groups * draw(st.integers(1, 3))
    window = _draw_window(draw, shape[:-1], False)
    return kind(channels, outputs, **window, groups=groups, bias=draw(st.booleans()), rng=0)


def _draw_divisor(draw: Draw, number: int) -> int:
    divisor: int = draw(st.sampled_from([n for n in range(1, number + 1) if number % n == 0]))
    return divisor


def _draw_transposed_convolution(draw: Draw, shape: Shape) -> Any:
    is_tiled, axis_options = draw(st.integers(0, 2)) == 0, []  # kernel_size == stride
    for size in shape[:-1]:
        stride = draw(st.integers(1, _get_max_factor(shape)))
        if is_tiled:
            axis_options.append((stride, stride, (0, 0), 0, 1))
            continue
        kernel, dilation = draw(st.integers(1, 4)), draw(st.sampled_from([1, 1, 2]))
        output_padding = draw(st.integers(0, max(stride, dilation) - 1))
        max_padding = (size - 1) * stride + dilation * (kernel - 1) + output_padding
        before = draw(st.integers(0, min(2, max_padding)))
        after = draw(st.integers(0, min(2, max_padding - before)))
        axis_options.append((kernel, stride, (before, after), output_padding, dilation))
    names = ["kernel_size", "stride", "padding", "output_padding", "dilation"]
    window = dict(zip(names, zip(*axis_options, strict=True), strict=True))
    groups = 1 if draw(st.booleans()) else _draw_divisor(draw, shape[-1])
    outputs = draw(_CHANNELS) if groups == 1 else groups * draw(st.integers(1, 3))
    kind = getattr(cynn, f"ConvTranspose{len(shape) - 1}d")
    return kind(shape[-1], outputs, **window, groups=groups, bias=draw(st.booleans()), rng=0)


def _get_max_factor(shape: Shape) -> int:
    """Limit upsampling, so that the samples of a deep network stay small."""
    return 3 if max(shape[:-1]) < 20 else 1


def _draw_upsample(draw: Draw, shape: Shape) -> cynn.Upsample:
    factors = st.integers(1, _get_max_factor(shape))
    mode = draw(st.sampled_from(["nearest", "linear"]))
    return cynn.Upsample(
        draw(factors | st.tuples(*[factors] * (len(shape) - 1))),
        mode=mode,
        align_corners=mode == "linear" and draw(st.booleans()),
    )


def _draw_group_norm(draw: Draw, shape: Shape) -> cynn.GroupNorm:
    groups = _draw_divisor(draw, shape[-1])
    # With a small eps, a group of a few elements is ill-conditioned.
    eps = draw(st.sampled_from([1e-5, 0.1])) if math.prod(shape) // groups > 4 else 0.1
    return cynn.GroupNorm(groups, shape[-1], eps=eps)


def _draw_recurrent(draw: Draw, kind: type[cynn.LSTM | cynn.GRU], features: int) -> cynn.Layer:
    return kind(
        features,
        draw(_CHANNELS),
        return_sequences=draw(st.booleans()),
        bidirectional=draw(st.booleans()),
        rng=0,
    )


def _draw_residual(draw: Draw, shape: Shape, kinds: Collection[str] | None) -> Any:
    features = draw(st.sampled_from([shape[-1], 3]))
    allowed = [
        k
        for k in [*_PARAMETERLESS_ACTIVATIONS, "BatchNorm", "Dropout"]
        if kinds is None or k in kinds
    ]
    inner = _draw_layer(draw, shape, allowed or ["Tanh"])
    body = cynn.Sequential(inner, cynn.Linear(shape[-1], features, rng=0))
    return cynn.Residual(body, None if features == shape[-1] else cynn.Linear(shape[-1], 3, rng=0))


def _draw_layer(draw: Draw, shape: Shape, kinds: Collection[str] | None) -> Any:
    candidates = (
        _ANY_SHAPE + ["Linear"] * 3 + (_SPATIAL + ["Conv"] * 5 if 2 <= len(shape) <= 3 else [])
    )
    candidates += ["PixelShuffle"] if len(shape) == 3 else []
    candidates += ["LSTM", "GRU"] if len(shape) == 2 else []
    kind = draw(st.sampled_from([name for name in candidates if kinds is None or name in kinds]))
    features, axes = shape[-1], f"{len(shape) - 1}d"
    builders: dict[str, Callable[[], Any]] = {
        "LeakyReLU": lambda: cynn.LeakyReLU(draw(st.sampled_from([0.01, 0.3, -0.5]))),
        "ELU": lambda: cynn.ELU(draw(st.sampled_from([1.0, 0.5]))),
        "GELU": lambda: cynn.GELU(draw(st.sampled_from(["none", "tanh"]))),
        "Dropout": lambda: cynn.Dropout(draw(st.sampled_from([0.2, 0.5])), rng=draw(_SEEDS)),
        "Linear": lambda: cynn.Linear(features, draw(_WIDTHS), bias=draw(st.booleans()), rng=0),
        "BatchNorm": lambda: cynn.BatchNorm(features, eps=draw(st.sampled_from([1e-5, 0.1]))),
        "LayerNorm": lambda: cynn.LayerNorm(features, eps=draw(st.sampled_from([1e-5, 0.1]))),
        "Standardize": lambda: cynn.Standardize(
            np.zeros(features), 1, inverted=draw(st.booleans())
        ),
        "Residual": lambda: _draw_residual(draw, shape, kinds),
        "Reshape": lambda: cynn.Reshape(-1, shape[0]),
        "Conv": lambda: _draw_convolution(draw, shape),
        "ConvTranspose": lambda: _draw_transposed_convolution(draw, shape),
        "Upsample": lambda: _draw_upsample(draw, shape),
        "PixelShuffle": lambda: cynn.PixelShuffle(
            draw(st.sampled_from([n for n in (4, 3, 2) if features % n**2 == 0] or [1]))
        ),
        "PReLU": lambda: cynn.PReLU(draw(st.sampled_from([1, features]))),
        "GroupNorm": lambda: _draw_group_norm(draw, shape),
        "LSTM": lambda: _draw_recurrent(draw, cynn.LSTM, features),
        "GRU": lambda: _draw_recurrent(draw, cynn.GRU, features),
        "MaxPool": lambda: getattr(cynn, kind + axes)(**_draw_window(draw, shape[:-1], True)),
        "AvgPool": lambda: getattr(cynn, kind + axes)(
            **_draw_window(draw, shape[:-1], True), count_include_pad=draw(st.booleans())
        ),
    }
    return (builders.get(kind) or getattr(cynn, kind))()


@st.composite
def layers(draw: Draw, sample_shape: Shape, kinds: Collection[str] | None = None) -> cynn.Layer:
    """Built-in layers that accept `sample_shape`, with random options and parameters.

    Parameters
    ----------
    sample_shape : tuple of int
    kinds : collection of str, optional
        Names of classes to choose from, without any "1d" or "2d".
    """
    layer: cynn.Layer = _draw_layer(draw, sample_shape, kinds)
    rng = np.random.default_rng(draw(_SEEDS))
    for name, value in layer.state().items():
        if name.endswith(("var", "std", "gamma")):
            value[...] = rng.uniform(0.5, 2, value.shape).astype(np.float32)
        else:
            std = (len(value) / value.size) ** 0.5
            value[...] = rng.normal(0, std, value.shape).astype(np.float32)
    return layer


@st.composite
def networks(
    draw: Draw, sample_shape: Shape, kinds: Collection[str] | None = None, most_layers: int = 5
) -> cynn.Sequential:
    """Sequential networks of `layers`.

    Parameters
    ----------
    sample_shape, kinds
        As for `layers`. The kinds must include one that takes any shape.
    most_layers : int
    """
    stack, shape = [], sample_shape
    for _ in range(draw(st.integers(2, most_layers))):
        stack.append(draw(layers(shape, kinds)))
        shape = stack[-1].predict(np.zeros((1, *shape))).shape[1:]
    return cynn.Sequential(*stack)


@st.composite
def cases(
    draw: Draw, kinds: Collection[str] | None = None
) -> tuple[cynn.Sequential, NDArray[np.float64]]:
    """Pairs of a network and a batch for it.

    Parameters
    ----------
    kinds
        As for `networks`.
    """
    shape = draw(shapes())
    return draw(networks(shape, kinds)), draw(inputs(shape))
