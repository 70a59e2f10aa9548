from typing import Any, Self, final

from cynn.engine.executor import Executor
from cynn.engine.locks import LockFlag, TryLock
from cynn.layers.base import Layer
from cynn.layers.predictor import Predictor
from cynn.layers.tape import Tape
from cynn.structure import Structure

@final
class LayerState(LockFlag):
    train_mode: bool
    trainable: bool
    lr_scale: float
    batch_size: int
    parameter_count: int
    tape: Tape | None
    def get_out(self) -> Any: ...
    def get_grad(self) -> Any: ...

@final
class Runtime:
    layers: tuple[Layer, ...]
    states: tuple[LayerState, ...]
    input_structure: Structure
    output_structure: Structure
    lock: TryLock
    executor: Executor
    predictor: Predictor
    def __new__(cls, network: Layer) -> Self: ...
