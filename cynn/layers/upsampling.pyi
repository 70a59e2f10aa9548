from typing import final

from cynn.layers.base import Layer
from cynn.layers.window import Sizes

@final
class Upsample(Layer):
    scale_factor: Sizes
    mode: str
    align_corners: bool
    def __init__(
        self, scale_factor: Sizes, *, mode: str = "nearest", align_corners: bool = False
    ) -> None: ...
    def _get_factors(self, shape: tuple[int, ...]) -> tuple[int, ...]: ...

@final
class PixelShuffle(Layer):
    upscale_factor: int
    def __init__(self, upscale_factor: int) -> None: ...
