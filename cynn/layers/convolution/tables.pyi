from typing import final

from cynn.engine.requirements import OpContext, Requirements
from cynn.layers.geometry import Geometry
from cynn.layers.window import Axis

@final
class IndirectionTables(Geometry):
    packed_size: int
    def __init__(
        self,
        op_context: OpContext,
        height: Axis,
        width: Axis,
        groups: int,
        has_forward: bool = True,
    ) -> None: ...
    def create_requirements(self, op_context: OpContext) -> Requirements: ...
