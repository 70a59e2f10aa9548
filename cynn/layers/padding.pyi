from typing import final

from cynn.engine.operation import Operation
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.base import Layer

def trace_lengths(layer: Layer, tracer: Tracer, x: Tensor, lengths: Tensor) -> Tensor: ...

@final
class ZeroPadding(Operation): ...

@final
class MaskedMean(Operation): ...
