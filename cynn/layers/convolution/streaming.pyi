from typing import Self, final

from cynn.engine.operation import Operation
from cynn.layers.convolution.layers import Conv1d

@final
class StreamingConvolution(Operation):
    def __new__(cls, layer: Conv1d) -> Self: ...
