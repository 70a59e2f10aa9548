from typing import Any, final

from numpy.typing import NDArray

from cynn.engine.operation import Operation
from cynn.layers.rescaling import Rescaling
from cynn.layers.window import Axis

@final
class BatchNorm(Rescaling):
    gamma: NDArray[Any]
    beta: NDArray[Any]
    running_mean: NDArray[Any]
    running_var: NDArray[Any]
    grad_gamma: NDArray[Any]
    grad_beta: NDArray[Any]
    momentum: float
    eps: float
    def __init__(self, features: int, *, momentum: float = 0.9, eps: float = 1e-05) -> None: ...

class PooledBatchNorm(Operation):
    def __init__(self, layer: BatchNorm, window_axes: tuple[Axis, Axis]) -> None: ...
