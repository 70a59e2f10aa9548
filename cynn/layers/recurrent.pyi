from typing import Self, final

from typing_extensions import disjoint_base

from cynn.engine.operation import Operation
from cynn.layers.base import Layer
from cynn.seeding import Seed

@final
class RecurrentLayout: ...

@disjoint_base
class Recurrent(Layer):
    input_size: int
    hidden_size: int
    return_sequences: bool
    bidirectional: bool
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        return_sequences: bool = True,
        bidirectional: bool = False,
        rng: Seed = None,
    ) -> None: ...
    def _create_streaming_operation(self) -> Operation: ...

@final
class RecurrentStream(Operation):
    def __new__(cls, layer: Recurrent) -> Self: ...

@final
class LSTM(Recurrent): ...

@final
class GRU(Recurrent): ...
