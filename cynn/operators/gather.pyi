from typing import final

from cynn.engine.operation import Operation
from cynn.operators.selection import Selection

@final
class RunTable:
    def __init__(self, selection: Selection) -> None: ...

@final
class Gather(Operation):
    selection: Selection
    is_adjoint: bool
    def __init__(self, selection: Selection, is_adjoint: bool = False) -> None: ...
    def create_adjoint(self) -> Gather: ...
