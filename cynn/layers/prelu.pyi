from typing import final

from cynn.layers.base import Layer

@final
class PReLU(Layer):
    num_parameters: int
    init: float
    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None: ...
