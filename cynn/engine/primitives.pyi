from typing import Any, final

from cynn.engine.operation import Operation

class Primitive(Operation): ...

@final
class View(Primitive): ...

@final
class Copy(Primitive): ...

@final
class Narrow(Primitive): ...

@final
class Fill(Primitive):
    value: float
    def __init__(self, value: float) -> None: ...

@final
class Scale(Primitive):
    def __init__(self, factor: float) -> None: ...

@final
class Add(Primitive): ...

@final
class CheckIndices(Primitive):
    minimum: int
    maximum: int
    description: str
    def __init__(self, minimum: int, maximum: int, description: str) -> None: ...
    def make_error(self, row: int, value: Any) -> ValueError: ...
