from typing import Any, Self, final

from typing_extensions import disjoint_base

from cynn.engine.operation import Operation
from cynn.layers.base import Layer

@disjoint_base
class Activation(Layer): ...

@final
class ActivationDerivatives(Operation):
    activation: Activation
    orders: tuple[Any, ...]
    def __new__(cls, activation: Activation, orders: tuple[int, ...]) -> Self: ...

@final
class Identity(Activation): ...

@final
class ReLU(Activation): ...

@final
class Sigmoid(Activation): ...

@final
class Tanh(Activation): ...

@final
class LeakyReLU(Activation):
    def __init__(self, negative_slope: float = 0.01) -> None: ...

@final
class ELU(Activation):
    def __init__(self, alpha: float = 1.0) -> None: ...

@final
class GELU(Activation):
    def __init__(self, approximate: str = "none") -> None: ...

@final
class Softplus(Activation): ...

@final
class Swish(Activation): ...

@final
class HardSwish(Activation): ...

@final
class Mish(Activation): ...
