"""Resize and Upsample: an `Upsample` layer for integer factors, and otherwise index tables."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cynn
from cynn.onnx.converters.elementwise import apply_binary
from cynn.onnx.converters.indexing import check_target_shape, take_indices
from cynn.onnx.converters.registry import register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import Value, check_sample_size

_MAX_AXIS_SIZE = 1 << 22  # float32 coordinates are exact up to here
_ROUNDING: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TRANSFORMATIONS = (
    "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric",
    "tf_half_pixel_for_nn",
)  # fmt: skip


class Interpolation(NamedTuple):
    mode: str
    transformation: str = "asymmetric"
    rounding: str = "floor"

    def matches_upsample(self) -> bool:
        """Whether `cynn.Upsample` computes the same for an integer factor."""
        is_centered = "half_pixel" in self.transformation and "tf" not in self.transformation
        if self.mode == "linear":
            return is_centered or self.transformation == "align_corners"
        if is_centered:
            return self.rounding.startswith("round")
        return self.rounding == "floor" and self.transformation != "align_corners"

    def compute_coordinates(self, size: int, new_size: int, scale: float) -> Array:
        """Each output's position in the input. Runtimes use float32, which decides the ties."""
        indices, factor = np.arange(new_size, dtype=np.float32), np.float32(scale)
        match self.transformation:
            case "asymmetric":
                return indices / factor
            case "tf_half_pixel_for_nn":
                return (indices + 0.5) / factor
            case "align_corners":
                return indices * (size - 1) / max(new_size - 1, 1)
            case "pytorch_half_pixel" if new_size == 1:
                return indices
            case "half_pixel_symmetric":
                return size / 2 * (1 - new_size / (scale * size)) + (indices + 0.5) / factor - 0.5
        return (indices + 0.5) / factor - 0.5

    def resize_axis(self, x: Value, axis: int, new_size: int, scale: float) -> Value:
        size = x.shape[axis]
        if new_size > _MAX_AXIS_SIZE:
            raise ValueError(f"an axis may be resized to at most {_MAX_AXIS_SIZE}, got {new_size}")
        coordinates = self.compute_coordinates(size, new_size, scale).clip(0, size - 1)
        if self.mode == "nearest":
            return take_indices(x, axis, _ROUNDING[self.rounding](coordinates).astype(np.intp))
        lower = coordinates.astype(np.intp)
        fractions = (coordinates - lower).reshape(-1, *[1] * (x.rank - 1 - axis))
        terms = [
            apply_binary("multiply", take_indices(x, axis, indices), weights)
            for indices, weights in [
                (lower, 1 - fractions),
                ((lower + 1).clip(0, size - 1), fractions),
            ]
        ]
        return apply_binary("add", *terms)


def _resize(x: Value, interpolation: Interpolation, shape: list[int], scales: list[float]) -> Value:
    axes = [x.normalize_axis(axis) for axis, scale in enumerate(scales) if scale != 1]
    check_sample_size(shape[axis] for axis in x.layout)
    if not axes:
        return x
    is_integer = all(scale >= 1 and float(scale).is_integer() for scale in scales)
    channel_axes = [axis for axis in (x.layout[-1], 1) if axis in x.layout and axis not in axes]
    if is_integer and interpolation.matches_upsample() and x.rank in (3, 4) and channel_axes:
        x = x.store_last(channel_axes[0])
        factors = tuple(int(scales[axis]) for axis in x.layout[:-1])
        align_corners = interpolation.transformation == "align_corners"
        return x.apply(cynn.Upsample(factors, mode=interpolation.mode, align_corners=align_corners))
    x = x.check_sizes(axes)
    for axis in axes:
        x = interpolation.resize_axis(x, axis, shape[axis], scales[axis])
    return x


def _resize_by_scales(x: Value, interpolation: Interpolation, scales: list[float]) -> Value:
    shape = [
        math.floor(np.float32(size) * np.float32(scale))
        for size, scale in zip(x.shape, scales, strict=True)
    ]
    return _resize(x, interpolation, shape, scales)


@register_converter("Upsample")
def convert_upsample(node: Node, x: Value, scales: Array | None = None) -> Value:
    """Also Resize in opset 10."""
    mode, factors = node.pop_choice("mode", "nearest", "linear"), node.pop_list("scales", scales)
    if mode == "nearest" and min(factors) < 1:
        raise ValueError("before opset 11, the rounding for a scale below 1 is not specified")
    return _resize_by_scales(x, Interpolation(mode), factors)


@register_converter("Resize", shape_inputs=(3,))
def convert_resize(
    node: Node,
    x: Value,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
) -> Value:
    if node.opset < 11:
        return convert_upsample(node, x, roi)
    interpolation = Interpolation(
        node.pop_choice("mode", "nearest", "linear"),
        node.pop_choice("coordinate_transformation_mode", *_TRANSFORMATIONS),
        node.pop_choice("nearest_mode", *_ROUNDING),
    )
    node.pop_choice("antialias", 0)
    node.pop_choice("keep_aspect_ratio_policy", "stretch")
    for name in "cubic_coeff_a", "exclude_outside", "extrapolation_value":  # for the other modes
        node.pop_attribute(name)
    axes = [range(x.rank)[axis] for axis in node.pop_attribute("axes", range(x.rank))]
    if sizes is None or not sizes.size:
        factors = dict(zip(axes, node.pop_list("scales", scales), strict=True))
        return _resize_by_scales(x, interpolation, [factors.get(i, 1) for i in range(x.rank)])
    check_target_shape(node, 3, x, axes)
    new_sizes = dict(zip(axes, sizes.tolist(), strict=True))
    shape = [new_sizes.get(axis, size) for axis, size in enumerate(x.shape)]
    ratios = [new / old for new, old in zip(shape, x.shape, strict=True)]
    return _resize(x.check_sizes(axes), interpolation, shape, ratios)
