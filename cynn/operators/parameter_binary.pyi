from typing import final

from cynn.engine.operation import Operation
from cynn.engine.requirements import OpContext, Requirements

@final
class ParameterBinary(Operation): ...

def get_requirements(op_context: OpContext, function: str, parameter_size: int) -> Requirements: ...
