"""Rules for dense, normalization and spatial layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import cynn
from cynn.operators.elementwise import Unary
from cynn.torch.graph import RankError, Symbol, require_known
from cynn.torch.parameters import torch
from cynn.torch.rules.arithmetic import (
    apply_binary,
    as_symbol,
    check_settings,
    find_graph,
    is_variable,
    reduce_axes,
)
from cynn.torch.rules.shapes import ALL, index, index_axis, transpose, unpack_sizes, unsqueeze

nn = torch.nn


def _linear(x: Symbol, weight: Any, bias: Any = None, layout: str = "") -> Symbol:
    sizes = weight.shape if layout else weight.shape[::-1]
    tensors = {"weight": weight, "bias": bias}
    layer = x.graph.layers.get_layer(
        cynn.Linear, tensors, *sizes, bias=bias is not None, layout=layout
    )
    return x.store_last(-1).apply(layer)


def _matmul(a: Any, other: Any) -> Symbol:
    graph = find_graph(a, other)
    a = as_symbol(graph, a)
    if other.ndim == 2:
        if not isinstance(other, Symbol):
            return _linear(a, other, layout="transposed")
        if other.step in graph.parameters and other.batch_axis is None:
            layout = "transposed" if other.order == (0, 1) else ""
            return _linear(a, graph.parameters[other.step], layout=layout)
    b = as_symbol(graph, other)
    if b.ndim == 1:
        return reduce_axes(False, apply_binary("multiply", a, b), -1)
    if a.ndim == 1:
        return _matmul(transpose(b, -2, -1), a)
    return reduce_axes(False, apply_binary("multiply", unsqueeze(a, -1), unsqueeze(b, -3)), -2)


def dropout(x: Symbol, p: float = 0.5, training: bool = True) -> Symbol:
    if not training or not p:
        return x
    if not x.graph.training:
        raise ValueError("it is active in evaluation mode: pass training=self.training")
    if x.batch_axis is None:
        raise ValueError("cynn draws a mask for each row, but this tensor has no batch axis")
    return x.apply(cynn.Dropout(p, rng=x.graph.layers.rng))


def _drop_channels(rank: int, x: Symbol, p: float = 0.5, training: bool = True) -> Symbol:
    x = x.store_channels_last(rank)
    ones = index(x, (ALL, ALL, *[slice(1)] * rank)).apply(Unary("power", 0))
    return apply_binary("multiply", x, dropout(ones, p, training))


def layer_norm(
    x: Symbol,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Symbol:
    sizes = require_known(normalized_shape)
    check_settings(normalized_shape=(sizes, [sizes[-1:]]))
    layer = x.graph.layers.get_layer(
        cynn.LayerNorm, {"gamma": weight, "beta": bias}, *sizes, eps=eps
    )
    return x.store_last(-1).apply(layer)


def _group_norm(
    x: Symbol, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Symbol:
    (channels,) = require_known(x.shape[1:2] if weight is None else weight.shape)
    tensors = {"gamma": weight, "beta": bias}
    layer = x.graph.layers.get_layer(cynn.GroupNorm, tensors, num_groups, channels, eps=eps)
    return x.store_channels_last().apply(layer)


def _instance_norm(rank: int, module: Any, x: Symbol) -> Symbol:
    check_settings(track_running_stats=(module.track_running_stats, [False]))
    x = x.store_channels_last(rank)
    return _group_norm(x, module.num_features, module.weight, module.bias, module.eps)


def _prelu(x: Symbol, weight: Any) -> Symbol:
    layer = x.graph.layers.get_layer(cynn.PReLU, {"weight": weight}, weight.numel())
    return (x if weight.numel() == 1 else x.store_last(1)).apply(layer)


def _batch_norm(ranks: Sequence[int], module: Any, x: Symbol) -> Symbol:
    check_settings(
        affine=(module.affine, [True]), track_running_stats=(module.track_running_stats, [True])
    )
    if module.momentum is None:
        raise ValueError("momentum=None is not supported")
    # A cynn BatchNorm uses the batch's statistics exactly when it is trainable.
    if not is_variable(module.weight) and x.graph.train_mode:
        raise ValueError(
            "with requires_grad=False it still uses batch statistics, which cynn's does not: call "
            "its eval() to fix the statistics too"
        )
    if is_variable(module.weight) and x.graph.training and not module.training:
        raise ValueError(
            "it is in evaluation mode while the module trains, but its parameters require grad: "
            "call its requires_grad_(False) or its train()"
        )
    if x.ndim not in ranks:
        raise RankError(f"expected {' or '.join(map(str, ranks))} axes, got {x.ndim}")
    tensors = {"gamma": module.weight, "beta": module.bias}
    tensors |= {"running_mean": module.running_mean, "running_var": module.running_var}
    layer = x.graph.layers.get_layer(
        cynn.BatchNorm, tensors, module.num_features, momentum=1 - module.momentum, eps=module.eps
    )
    return x.store_last(1).apply(layer)


def repeat_sizes(sizes: Any, count: int) -> tuple[int, ...]:
    """One size for each of `count` spatial axes."""
    entries = require_known(unpack_sizes([sizes]))
    return tuple(entries * count if len(entries) == 1 else entries)


def _convolve(
    rank: int,
    x: Symbol,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Symbol:
    out_channels, group_channels, *kernel_size = weight.shape
    layer = x.graph.layers.get_layer(
        cynn.Conv1d if rank == 1 else cynn.Conv2d,
        {"weight": weight, "bias": bias},
        group_channels * groups,
        out_channels,
        tuple(kernel_size),
        stride=repeat_sizes(stride, rank),
        padding=padding if isinstance(padding, str) else repeat_sizes(padding, rank),
        dilation=repeat_sizes(dilation, rank),
        groups=groups,
        bias=bias is not None,
    )
    return x.store_channels_last(rank).apply(layer)


def _convolve_transposed(
    rank: int,
    x: Symbol,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Symbol:
    in_channels, group_channels, *kernel_size = weight.shape
    layer = x.graph.layers.get_layer(
        cynn.ConvTranspose1d if rank == 1 else cynn.ConvTranspose2d,
        {"weight": weight, "bias": bias},
        in_channels,
        group_channels * groups,
        tuple(kernel_size),
        stride=repeat_sizes(stride, rank),
        padding=repeat_sizes(padding, rank),
        output_padding=repeat_sizes(output_padding, rank),
        dilation=repeat_sizes(dilation, rank),
        groups=groups,
        bias=bias is not None,
    )
    return x.store_channels_last(rank).apply(layer)


def _interpolate(
    x: Symbol,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Symbol:
    ranks = {"nearest": (1, 2), "nearest-exact": (1, 2), "linear": (1,), "bilinear": (2,)}
    check_settings(mode=(mode, list(ranks)), antialias=(antialias, [False]))
    if (rank := x.ndim - 2) not in ranks[mode]:
        raise RankError(f"{mode=} does not take {x.ndim} axes")
    if size is None:
        factors = require_known(unpack_sizes([scale_factor]))
    else:
        factors = list(np.divide(repeat_sizes(size, rank), require_known(x.shape[2:])))
    if any(factor % 1 for factor in factors):
        raise ValueError(f"the scale factors must be integers, got {list(map(float, factors))}")
    layer = cynn.Upsample(
        int(factors[0]) if len(factors) == 1 else tuple(map(int, factors)),
        mode="linear" if mode.endswith("linear") else "nearest",
        align_corners=bool(align_corners),
    )
    return x.store_channels_last(rank).apply(layer)


def _shuffle_pixels(x: Symbol, upscale_factor: int) -> Symbol:
    return x.store_channels_last(2).apply(cynn.PixelShuffle(upscale_factor))


def _pool(
    rank: int, x: Symbol, kind: str, kernel_size: Any, stride: Any, padding: Any, **options: Any
) -> Symbol:
    layer = getattr(cynn, f"{kind}Pool{rank}d")(
        repeat_sizes(kernel_size, rank),
        stride=repeat_sizes(stride or kernel_size, rank),
        padding=repeat_sizes(padding, rank),
        **options,
    )
    if x.ndim == rank + 1:  # PyTorch takes the rows for the channels of one sample
        return index_axis(unsqueeze(x, 1).store_channels_last(rank).apply(layer), 1, 0)
    return x.store_channels_last(rank).apply(layer)


def _max_pool(
    rank: int,
    x: Symbol,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Symbol:
    check_settings(
        dilation=(max(repeat_sizes(dilation, rank)), [1]),
        ceil_mode=(ceil_mode, [False]),
        return_indices=(return_indices, [False]),
    )
    return _pool(rank, x, "Max", kernel_size, stride, padding)


def _average_pool(
    rank: int,
    x: Symbol,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Symbol:
    check_settings(ceil_mode=(ceil_mode, [False]), divisor_override=(divisor_override, [None]))
    return _pool(rank, x, "Avg", kernel_size, stride, padding, count_include_pad=count_include_pad)


def _adaptive_pool(
    kind: str, rank: int, x: Symbol, output_size: Any, return_indices: bool = False
) -> Symbol:
    check_settings(return_indices=(return_indices, [False]))
    if x.ndim not in (rank + 1, rank + 2):
        raise RankError(f"expected {rank + 1} or {rank + 2} axes, got {x.ndim}")
    targets = repeat_sizes(output_size, rank)
    if kind == "Avg" and set(targets) == {1}:
        return reduce_axes(True, x, list(range(-rank, 0)), keepdim=True)
    sizes = require_known(x.shape[-rank:])
    windows = [divmod(size, target or size) for size, target in zip(sizes, targets, strict=True)]
    if any(remainder for _, remainder in windows):
        raise ValueError(f"{output_size=} must divide the input's sizes {sizes}")
    return _pool(rank, x, kind, [size for size, _ in windows], None, 0)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["matmul", "mm", "bmm"], _matmul),
    "linear": _linear,
    "dropout": dropout,
    "layer_norm": layer_norm,
    "group_norm": _group_norm,
    "prelu": _prelu,
    "interpolate": _interpolate,
    "pixel_shuffle": _shuffle_pixels,
}
for _rank in 1, 2:
    RULES |= {
        f"conv{_rank}d": partial(_convolve, _rank),
        f"conv_transpose{_rank}d": partial(_convolve_transposed, _rank),
        f"dropout{_rank}d": partial(_drop_channels, _rank),
        f"max_pool{_rank}d": partial(_max_pool, _rank),
        f"avg_pool{_rank}d": partial(_average_pool, _rank),
        f"adaptive_max_pool{_rank}d": partial(_adaptive_pool, "Max", _rank),
        f"adaptive_avg_pool{_rank}d": partial(_adaptive_pool, "Avg", _rank),
    }
MODULE_RULES: dict[type, Callable[..., Any]] = {
    nn.BatchNorm1d: partial(_batch_norm, (2, 3)),
    nn.BatchNorm2d: partial(_batch_norm, (4,)),
    nn.InstanceNorm1d: partial(_instance_norm, 1),
    nn.InstanceNorm2d: partial(_instance_norm, 2),
    nn.BatchNorm3d: partial(_batch_norm, (5,)),
}
