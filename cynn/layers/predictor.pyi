from collections.abc import Callable
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

from cynn.engine.executor import CacheEntry, Executor
from cynn.engine.plan import Plan
from cynn.engine.requirements import Shape
from cynn.graph.ir import Graph, Mode

@final
class Signature(CacheEntry):
    graph: Graph
    input_shapes: tuple[Any, ...]
    output_shapes: tuple[Any, ...]
    input_dtypes: tuple[Any, ...]
    chunk_rows: int
    is_single: bool
    def __new__(cls, graph: Graph, is_wide: tuple[bool, ...], is_single: bool) -> Self: ...

@final
class Predictor:
    def get_signature(
        self, shapes: tuple[Shape, ...], is_wide: tuple[bool, ...], is_single: bool = False
    ) -> Signature: ...
    def create_plan(
        self, signature: Signature, mode: Mode, capacity: int, threads: int
    ) -> Plan: ...
    dtype: np.dtype[Any]
    executor: Executor
    def __new__(
        cls,
        trace: Callable[..., Graph],
        dtype: np.dtype[Any],
        frozen: bool = False,
        executor: Executor | None = None,
    ) -> Self: ...
    def run_batch(
        self, arrays: list[NDArray[Any]], first_row: int = 0
    ) -> tuple[list[NDArray[Any]], float]: ...

def find_wide_arrays(arrays: list[NDArray[Any]], dtype: np.dtype[Any]) -> tuple[bool, ...]: ...
