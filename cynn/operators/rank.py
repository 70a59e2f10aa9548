"""Whether a converted chain of layers must check the rank of its input."""

from cynn.layers.base import Layer
from cynn.layers.convolution import Convolution
from cynn.layers.recurrent import Recurrent
from cynn.layers.shapes import Flatten, Reshape, Rotation
from cynn.operators.arithmetic import Arithmetic
from cynn.operators.axes import CheckShape, Max, ReshapeAxes
from cynn.operators.indexing import Index, Sum


def _uses_absolute_axes(layer: Layer) -> bool:
    """Whether `layer` accepts an input of the wrong rank, and then computes on other axes."""
    if isinstance(layer, Arithmetic):
        return layer.constant is not None and layer.constant.size > 1
    return isinstance(layer, Index | Max | ReshapeAxes | Rotation | Sum)


def needs_rank_check(layers: list[Layer], has_open_axes: bool) -> bool:
    """Whether `predict` could read a batch of the wrong shape as one sample of a higher rank."""
    for layer in layers:
        if isinstance(layer, Convolution | Recurrent | CheckShape):
            return False
        if has_open_axes and isinstance(layer, Flatten | Reshape):
            return True
    return any(map(_uses_absolute_axes, layers))
