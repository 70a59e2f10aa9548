"""The convolution layers: their configuration and parameters, and the choice of algorithm."""

import math
from typing import Any

from numpy.typing import NDArray

from cynn.arguments import validate_integer
from cynn.engine.requirements import OpContext, Requirements
from cynn.layers.convolution import direct, transposed, winograd
from cynn.layers.convolution.streaming import StreamingConvolution
from cynn.layers.initializers import Init, initialize
from cynn.layers.window import Padding, Sizes, SlidingWindow, TransposedWindow
from cynn.seeding import Seed

cimport cython

from cynn.layers.base cimport Layer


cdef class ConvolutionBase(Layer):
    """The settings and parameters that convolutions and transposed convolutions share."""

    cdef readonly Py_ssize_t in_channels, out_channels, groups
    cdef readonly bint has_bias
    cdef readonly object _window

    cdef int configure(self, in_channels, out_channels, window, groups, bias, init, rng) except -1:
        Layer.__init__(self)
        self.in_channels = validate_integer("in_channels", in_channels)
        self.out_channels = validate_integer("out_channels", out_channels)
        self.groups, self.has_bias = validate_integer("groups", groups), bias
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(f"groups must divide in_channels and out_channels; got {groups=}, "
                             f"{in_channels=} and {out_channels=}")
        shape = (*self._get_channel_shape(), *window.kernel_size)
        weight = self._declare("weight", shape, order=(*range(2, len(shape)), 1, 0))
        initialize(weight, init, rng, self._compute_fans(window))
        if self.has_bias:
            self._declare("bias", (self.out_channels,))
        self._window = window
        return 0

    @property
    def name(self) -> str:
        return (f"{type(self).__name__.lower()} {self.in_channels} -> {self.out_channels}, "
                f"{self._window}")

    def config(self) -> dict[str, Any]:
        return {"in_channels": self.in_channels, "out_channels": self.out_channels,
                **self._window.config(), "dilation": self._window.dilation,
                "groups": self.groups, "bias": self.has_bias}

    def _get_stream_views(self) -> list[NDArray[Any]]:
        weight = self.weight.transpose(1, 0, *range(self.weight.ndim - 1, 1, -1))
        return [self.bias, weight] if self.has_bias else [weight]

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*self._window.get_output_sizes(self, shape, self.in_channels), self.out_channels)


cdef class Convolution(ConvolutionBase):
    """The base of `Conv1d` and `Conv2d`. Weights are stored as [height][width][in][out]."""

    def _get_channel_shape(self) -> tuple[int, int]:
        return self.out_channels, self.in_channels // self.groups

    def _compute_fans(self, window: SlidingWindow) -> None:
        """The weight's shape implies them."""

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return 2 * self.weight[0].size * math.prod(out_shape)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        height, width = self._window.get_axes(op_context.shape)
        if winograd.is_winograd_faster(op_context, height, width, self.groups):
            return winograd.get_requirements(op_context, height, width)
        return direct.get_requirements(op_context, height, width, self.groups)


@cython.final
cdef class Conv2d(Convolution):
    """Cross-correlation of ``(batch, height, width, channels)``, plus a bias per channel.

    Parameters
    ----------
    in_channels, out_channels : int
    kernel_size, stride, dilation : int or (height, width)
    padding : int, tuple, "valid" or "same"
        A tuple has a number or a (before, after) pair for each axis. "same" is TensorFlow's rule.
    groups : int
        Equal to `in_channels` for a depthwise convolution.
    bias, init, rng
        As for `Linear`.

    Attributes
    ----------
    weight : numpy.ndarray of shape (out_channels, in_channels / groups, height, width)
    bias : numpy.ndarray of shape (out_channels,)
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: Sizes, *,
                 stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1, groups: int = 1,
                 bias: bool = True, init: Init = "he_normal", rng: Seed = None) -> None:
        window = SlidingWindow(2, kernel_size, stride, padding, dilation)
        self.configure(in_channels, out_channels, window, groups, bias, init, rng)


@cython.final
cdef class Conv1d(Convolution):
    """`Conv2d` for ``(batch, length, channels)``.

    `padding` may also be "causal": ``dilation * (kernel_size - 1)`` zeros before the signal and
    none after it, so that no output depends on a later input.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: Sizes, *,
                 stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1, groups: int = 1,
                 bias: bool = True, init: Init = "he_normal", rng: Seed = None) -> None:
        window = SlidingWindow(1, kernel_size, stride, padding, dilation,
                               padding_names=("valid", "same", "causal"))
        self.configure(in_channels, out_channels, window, groups, bias, init, rng)

    def _create_streaming_operation(self) -> StreamingConvolution:
        return StreamingConvolution(self)


cdef class TransposedConvolution(ConvolutionBase):
    """The base of `ConvTranspose1d` and `2d`. Weights are stored as [height][width][out][in]."""

    def _get_channel_shape(self) -> tuple[int, int]:
        return self.in_channels, self.out_channels // self.groups

    def _compute_fans(self, window: SlidingWindow) -> tuple[float, float]:
        """On average, an output is a sum over 1 / stride of the taps along each axis."""
        tap_count = math.prod(window.kernel_size)
        return (self.in_channels // self.groups * max(1, tap_count / math.prod(window.stride)),
                self.out_channels // self.groups * tap_count)

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return 2 * self.weight[0].size * math.prod(shape)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        height, width = self._window.get_axes(op_context.shape)
        return transposed.get_requirements(op_context, height, width, self.groups)


@cython.final
cdef class ConvTranspose2d(TransposedConvolution):
    """The transpose of a `Conv2d` with these settings, plus a bias per channel.

    It takes ``(batch, height, width, channels)``. Along each axis, the output's size is
    ``(size - 1) * stride + dilation * (kernel_size - 1) + 1 + output_padding``, less the padding.

    Parameters
    ----------
    in_channels, out_channels : int
    kernel_size, stride, dilation : int or (height, width)
    padding : int or tuple
        Removed from the output. A tuple has a number or a (before, after) pair for each axis.
    output_padding : int or (height, width)
        Added to the end of the output. Smaller than `stride` or `dilation`.
    groups : int
    bias, init, rng
        As for `Linear`.

    Attributes
    ----------
    weight : numpy.ndarray of shape (in_channels, out_channels / groups, height, width)
    bias : numpy.ndarray of shape (out_channels,)
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: Sizes, *,
                 stride: Sizes = 1, padding: Padding = 0, output_padding: Sizes = 0,
                 dilation: Sizes = 1, groups: int = 1, bias: bool = True, init: Init = "he_normal",
                 rng: Seed = None) -> None:
        window = TransposedWindow(2, kernel_size, stride, padding, dilation, output_padding)
        self.configure(in_channels, out_channels, window, groups, bias, init, rng)


@cython.final
cdef class ConvTranspose1d(TransposedConvolution):
    """`ConvTranspose2d` for ``(batch, length, channels)``."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: Sizes, *,
                 stride: Sizes = 1, padding: Padding = 0, output_padding: Sizes = 0,
                 dilation: Sizes = 1, groups: int = 1, bias: bool = True, init: Init = "he_normal",
                 rng: Seed = None) -> None:
        window = TransposedWindow(1, kernel_size, stride, padding, dilation, output_padding)
        self.configure(in_channels, out_channels, window, groups, bias, init, rng)
