from typing import Any, final

from numpy.typing import NDArray

from cynn.engine.operation import Operation
from cynn.engine.parameter import Parameter
from cynn.layers.activations import Activation
from cynn.layers.base import Layer

@final
class Unary(Activation):
    function: str
    def __init__(self, function: str, a: float = 0, b: float = 0) -> None: ...

@final
class Binary(Operation):
    function: str
    constant: NDArray[Any] | None
    constant_first: bool
    def __init__(
        self, function: str, constant: NDArray[Any] | None = None, constant_first: bool = False
    ) -> None: ...

@final
class ParameterProduct(Operation):
    layer: Layer
    parameter: Parameter
    def __init__(self, layer: Layer, index: int) -> None: ...
