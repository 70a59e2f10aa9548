from typing import Any, final

from typing_extensions import disjoint_base

from cynn.layers.base import Layer
from cynn.layers.window import Padding, Sizes, SlidingWindow

@disjoint_base
class Pool(Layer):
    _window: SlidingWindow
    @property
    def _is_max_pool(self) -> bool: ...
    def _get_axes(self, shape: tuple[int, ...]) -> Any: ...

@final
class MaxPool2d(Pool):
    def __init__(
        self, kernel_size: Sizes = 2, *, stride: Sizes | None = None, padding: Padding = 0
    ) -> None: ...

@final
class MaxPool1d(Pool):
    def __init__(
        self, kernel_size: Sizes = 2, *, stride: Sizes | None = None, padding: Padding = 0
    ) -> None: ...

@final
class AvgPool2d(Pool):
    def __init__(
        self,
        kernel_size: Sizes = 2,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        count_include_pad: bool = True,
    ) -> None: ...

@final
class AvgPool1d(Pool):
    def __init__(
        self,
        kernel_size: Sizes = 2,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        count_include_pad: bool = True,
    ) -> None: ...

@final
class GlobalAvgPool(Pool):
    def _get_axes(self, shape: tuple[int, ...]) -> Any: ...
