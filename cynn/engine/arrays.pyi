from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from cynn.graph.ir import OperationInfo
from cynn.tables import Columns

MAX_DIMENSIONS: int

EXACT_BUFFERS: bool

@final
class OutputTag: ...

def check_memory(size: float, description: str) -> None: ...
def allocate(shape: tuple[int, ...], dtype: Any, zeroed: bool = True) -> NDArray[Any]: ...
def find_output_operation(x: object) -> OperationInfo | None: ...
def as_numeric_array(
    x: object, name: str = "x", columns: Columns | None = None
) -> NDArray[Any]: ...
def as_contiguous_array(x: object, dtype: np.dtype[Any], name: str = "x") -> NDArray[Any]: ...
