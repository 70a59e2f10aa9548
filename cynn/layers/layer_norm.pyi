from typing import Any, final

from numpy.typing import NDArray

from cynn.layers.base import Layer

@final
class LayerNorm(Layer):
    gamma: NDArray[Any]
    beta: NDArray[Any]
    grad_gamma: NDArray[Any]
    grad_beta: NDArray[Any]
    features: int
    eps: float
    def __init__(self, features: int, *, eps: float = 1e-05) -> None: ...
