"""Import and export ONNX models. It needs the extra ``onnx``."""

from cynn.extras import require

require("onnx", "onnx")

from cynn.onnx.exporting import to_onnx  # noqa: E402
from cynn.onnx.importing import from_onnx  # noqa: E402

__all__ = ["from_onnx", "to_onnx"]
