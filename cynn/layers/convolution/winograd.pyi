from typing import final

from cynn.engine.operation import Operation
from cynn.engine.requirements import OpContext, Requirements
from cynn.layers.geometry import Geometry
from cynn.layers.window import Axis

@final
class WinogradLayout(Geometry):
    def __init__(self, op_context: OpContext, height: Axis, width: Axis) -> None: ...

@final
class WinogradConvolution(Operation): ...

def is_winograd_faster(op_context: OpContext, height: Axis, width: Axis, groups: int) -> bool: ...
def get_requirements(op_context: OpContext, height: Axis, width: Axis) -> Requirements: ...
