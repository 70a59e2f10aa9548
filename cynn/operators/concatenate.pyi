from typing import final

from cynn.layers.base import Layer

@final
class ColumnOffsets: ...

@final
class Concatenate(Layer):
    axis: int
    def __init__(self, axis: int) -> None: ...
