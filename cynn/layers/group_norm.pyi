from typing import final

from cynn.layers.base import Layer

@final
class GroupNorm(Layer):
    num_groups: int
    num_channels: int
    eps: float
    def __init__(self, num_groups: int, num_channels: int, *, eps: float = 1e-05) -> None: ...
