from collections.abc import Callable
from typing import Any, final

from numpy.typing import ArrayLike, NDArray

from cynn.engine.operation import Operation

@final
class PythonContext:
    def read(self, role: int, shape: tuple[int, ...], index: int = 0) -> NDArray[Any]: ...
    def write(self, role: int, values: ArrayLike) -> None: ...
    def add_gradient(self, index: int, values: ArrayLike) -> None: ...
    def add_loss(self, value: float) -> None: ...

@final
class PythonOperation(Operation):
    def __init__(
        self,
        forward: Callable[[PythonContext], None],
        backward: Callable[[PythonContext], None] | None = None,
    ) -> None: ...
