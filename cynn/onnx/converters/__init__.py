"""One function for each ONNX operator. Importing the modules fills `CONVERTERS`."""

from cynn.onnx.converters import (  # noqa: F401
    elementwise,
    indexing,
    linear,
    machine_learning,
    normalization,
    recurrent,
    reductions,
    reshaping,
    resizing,
    windows,
)
from cynn.onnx.converters.registry import CONVERTERS

__all__ = ["CONVERTERS"]
