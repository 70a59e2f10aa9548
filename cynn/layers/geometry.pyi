from typing_extensions import disjoint_base

from cynn.layers.window import Axis

@disjoint_base
class Geometry:
    def __init__(self, height: Axis, width: Axis, channels: int) -> None: ...
