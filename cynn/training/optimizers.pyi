from typing import Any, Self, final

from numpy.typing import NDArray
from typing_extensions import disjoint_base

from cynn.engine.locks import LockFlag
from cynn.layers.base import Layer

@disjoint_base
class Optimizer:
    _state: dict[tuple[Layer, str], dict[str, Any]]
    _flag: LockFlag
    def __init__(self, lr: float = 1e-3) -> None: ...
    @property
    def lr(self) -> float: ...
    @lr.setter
    def lr(self, value: float) -> None: ...
    @property
    def name(self) -> str: ...
    def config(self) -> dict[str, Any]: ...
    def __setstate__(self, state: tuple[Any, ...]) -> None: ...
    def _copy_state(self, state: dict[str, Any]) -> dict[str, Any]: ...
    @property
    def _moments(self) -> tuple[str, ...] | None: ...
    def _update(self, value: NDArray[Any], grad: NDArray[Any], state: dict[str, Any]) -> None: ...
    def _update_network(self, network: Layer) -> None: ...

@final
class SGD(Optimizer):
    momentum: float
    nesterov: bool
    def __init__(
        self, lr: float, *, momentum: float = 0, nesterov: bool = False, weight_decay: float = 0
    ) -> None: ...

@disjoint_base
class Adaptive(Optimizer):
    eps: float
    _raw_eps: bool

@final
class Adam(Adaptive):
    def __init__(
        self,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None: ...

@final
class AdamW(Adaptive):
    def __init__(
        self,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None: ...

@final
class Update:
    def __new__(
        cls,
        optimizer: Optimizer,
        entries: list[Any],
        dtype: Any,
        partition_count: int | None = None,
    ) -> Self: ...
