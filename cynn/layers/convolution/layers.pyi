from typing import Any, final

from numpy.typing import NDArray
from typing_extensions import disjoint_base

from cynn.layers.base import Layer
from cynn.layers.initializers import Init
from cynn.layers.window import Padding, Sizes, SlidingWindow
from cynn.seeding import Seed

@disjoint_base
class ConvolutionBase(Layer):
    weight: NDArray[Any]
    bias: NDArray[Any]
    grad_weight: NDArray[Any]
    grad_bias: NDArray[Any]
    in_channels: int
    out_channels: int
    groups: int
    has_bias: bool
    _window: SlidingWindow

class Convolution(ConvolutionBase): ...
class TransposedConvolution(ConvolutionBase): ...

@final
class Conv2d(Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        init: Init = "he_normal",
        rng: Seed = None,
    ) -> None: ...

@final
class Conv1d(Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        init: Init = "he_normal",
        rng: Seed = None,
    ) -> None: ...

@final
class ConvTranspose2d(TransposedConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        init: Init = "he_normal",
        rng: Seed = None,
    ) -> None: ...

@final
class ConvTranspose1d(TransposedConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        init: Init = "he_normal",
        rng: Seed = None,
    ) -> None: ...
