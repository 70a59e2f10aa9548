from typing import Any, final

from cynn.layers.base import Layer

@final
class Flatten(Layer): ...

@final
class Reshape(Layer):
    shape: tuple[Any, ...]
    def __init__(self, *shape: Any) -> None: ...

class Rotation(Layer):
    def _count_moved_axes(self, shape: tuple[int, ...]) -> int: ...
    def _get_matrix_shape(self, shape: tuple[int, ...]) -> tuple[int, int]: ...

@final
class ChannelsLast(Rotation): ...

@final
class ChannelsFirst(Rotation): ...
