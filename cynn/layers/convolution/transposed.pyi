from typing import final

from cynn.engine.operation import Operation
from cynn.engine.requirements import OpContext, Requirements
from cynn.layers.window import Axis

@final
class DirectTransposedConvolution(Operation): ...

def get_requirements(
    op_context: OpContext, height: Axis, width: Axis, groups: int
) -> Requirements: ...
