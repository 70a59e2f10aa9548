from typing import final

from cynn.engine.operation import Operation

@final
class InterpolationTable:
    def __init__(
        self, coarse_shape: tuple[int, ...], axis: int, factor: int, align_corners: bool
    ) -> None: ...

@final
class Interpolate(Operation):
    axis: int
    factor: int
    align_corners: bool
    is_adjoint: bool
    def __init__(
        self, axis: int, factor: int, align_corners: bool, is_adjoint: bool = False
    ) -> None: ...
    def create_adjoint(self) -> Interpolate: ...
