"""The geometry of a window that slides over an image. A 1d signal is an image of height 1."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cynn.arguments import is_sequence, validate_choice, validate_integers
from cynn.engine.requirements import Shape

Sizes = int | tuple[int, ...]
Padding = str | int | tuple[int | tuple[int, int], ...]


class Axis(NamedTuple):
    size: int
    out_size: int
    kernel: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int

    @property
    def padded_size(self) -> int:
        return self.pad_before + self.size + self.pad_after

    @property
    def effective_kernel_size(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def is_tiled(self) -> bool:
        """Whether the windows contain every position exactly once, and no padding."""
        return (
            self.size == self.padded_size == self.out_size * self.kernel
            and self.effective_kernel_size == self.kernel == self.stride
        )

    def transpose(self) -> Axis:
        """For stride 1, return the axis from output to input. Its padding may be negative."""
        full_padding = self.effective_kernel_size - 1
        padding = full_padding - self.pad_before, full_padding - self.pad_after
        return Axis(self.out_size, self.size, self.kernel, 1, self.dilation, *padding)


def _parse_padding(padding: Any, axis_count: int) -> tuple[tuple[int, ...], ...]:
    amounts = tuple(padding) if is_sequence(padding) else (padding,) * axis_count
    if axis_count == 1 and len(amounts) == 2:
        amounts = (amounts,)
    if len(amounts) != axis_count:
        raise ValueError(
            "padding must be an integer, or an integer or (before, after) pair per axis; "
            f"got {padding!r}"
        )
    return tuple(validate_integers("padding", amount, 2, minimum=0) for amount in amounts)


class SlidingWindow:
    """A layer's window configuration over `axis_count` spatial axes."""

    def __init__(
        self,
        axis_count: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes = 1,
        *,
        padding_names: Sequence[str] = ("valid", "same"),
    ) -> None:
        self.kernel_size = validate_integers("kernel_size", kernel_size, axis_count)
        self.stride = validate_integers("stride", stride, axis_count)
        self.dilation = validate_integers("dilation", dilation, axis_count)
        name = isinstance(padding, str) and validate_choice("padding", padding, [*padding_names])
        self.is_same_padding = name == "same"
        self.padding_pairs = _parse_padding(0 if name else padding, axis_count)
        if name == "causal":
            self.padding_pairs = ((self.dilation[0] * (self.kernel_size[0] - 1), 0),)

    def __str__(self) -> str:
        return "x".join(map(str, self.kernel_size))

    def config(self) -> dict[str, Any]:
        padding = "same" if self.is_same_padding else self.padding_pairs
        return {"kernel_size": self.kernel_size, "stride": self.stride, "padding": padding}

    def _make_axis(self, index: int, size: int) -> Axis:
        kernel, stride, dilation = self.kernel_size[index], self.stride[index], self.dilation[index]
        effective_kernel_size = dilation * (kernel - 1) + 1
        pad_before, pad_after = self.padding_pairs[index]
        if self.is_same_padding:  # TensorFlow's rule: an odd total pads one more at the end
            total_padding = max(
                (math.ceil(size / stride) - 1) * stride + effective_kernel_size - size, 0
            )
            pad_before, pad_after = total_padding // 2, total_padding - total_padding // 2
        out_size = (pad_before + size + pad_after - effective_kernel_size) // stride + 1
        return Axis(size, out_size, kernel, stride, dilation, pad_before, pad_after)

    def get_axes(self, shape: Shape) -> tuple[Axis, Axis]:
        """Return the height and width axes, for a shape that `get_output_sizes` accepts."""
        axes = [self._make_axis(index, size) for index, size in enumerate(shape[:-1])]
        return axes[0] if len(axes) == 2 else Axis(1, 1, 1, 1, 1, 0, 0), axes[-1]

    def get_output_sizes(self, layer: Any, shape: Shape, channels: int | None = None) -> Shape:
        axis_count = len(self.kernel_size)
        if len(shape) != axis_count + 1 or channels not in (None, shape[-1]):
            expected = (
                f"({'height, width' if axis_count == 2 else 'length'}, {channels or 'channels'})"
            )
            hint = "; put ChannelsLast before it" if shape[:1] == (channels,) else ""
            raise layer._make_shape_error(f"channels-last samples of shape {expected}", shape, hint)
        return self._compute_output_sizes(layer, shape, self.get_axes(shape)[2 - axis_count :])

    def _compute_output_sizes(self, layer: Any, shape: Shape, axes: Sequence[Axis]) -> Shape:
        if any(axis.out_size < 1 for axis in axes):
            min_sizes = tuple(axis.effective_kernel_size for axis in axes)
            raise layer._make_shape_error(
                f"padded sizes of at least the effective kernel size {min_sizes}", shape
            )
        return tuple(axis.out_size for axis in axes)


class TransposedWindow(SlidingWindow):
    """A window that slides over a layer's output. In its axes, `out_size` is the input's size."""

    def __init__(
        self,
        axis_count: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        output_padding: Sizes,
    ) -> None:
        super().__init__(
            axis_count, kernel_size, stride, padding, dilation, padding_names=["valid"]
        )
        self.output_padding = validate_integers("output_padding", output_padding, axis_count, 0)
        limits = map(max, self.stride, self.dilation, strict=True)
        if any(amount >= limit for amount, limit in zip(self.output_padding, limits, strict=True)):
            raise ValueError(
                "output_padding must be smaller than stride or dilation; "
                f"got {output_padding=}, {stride=} and {dilation=}"
            )

    def config(self) -> dict[str, Any]:
        return super().config() | {"output_padding": self.output_padding}

    def _make_axis(self, index: int, size: int) -> Axis:
        kernel, stride, dilation = self.kernel_size[index], self.stride[index], self.dilation[index]
        padded_size = (size - 1) * stride + dilation * (kernel - 1) + 1 + self.output_padding[index]
        padding = self.padding_pairs[index]
        return Axis(padded_size - sum(padding), size, kernel, stride, dilation, *padding)

    def _compute_output_sizes(self, layer: Any, shape: Shape, axes: Sequence[Axis]) -> Shape:
        if any(axis.size < 1 for axis in axes):
            raise layer._make_shape_error(
                f"sizes whose output is larger than the padding {self.padding_pairs}", shape
            )
        return tuple(axis.size for axis in axes)
