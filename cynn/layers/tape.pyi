from typing import Any, Self, final

from numpy.typing import NDArray

from cynn.engine.executor import CacheEntry
from cynn.layers.base import Layer
from cynn.layers.runtime import LayerState, Runtime

@final
class Recording(CacheEntry):
    def __new__(
        cls,
        network: Layer,
        runtime: Runtime,
        shapes: tuple[Any, ...],
        is_wide: tuple[bool, ...],
        capacity: int,
        threads: int,
    ) -> Self: ...

@final
class Tape:
    def read_out(self, state: LayerState) -> Any: ...
    def read_grad(self, state: LayerState) -> Any: ...

def run_forward(network: Layer, runtime: Runtime, arrays: list[NDArray[Any]]) -> Any: ...
def run_backward(
    network: Layer, runtime: Runtime, arrays: list[NDArray[Any]], next_grad: Any
) -> Any: ...
