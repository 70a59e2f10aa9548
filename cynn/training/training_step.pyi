from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, Self, final

from numpy.typing import NDArray

from cynn.engine.executor import CacheEntry
from cynn.graph.ir import Graph
from cynn.training.step_runner import StepRunner

@final
class TrainingOptions:
    steps: int
    clip_norm: float
    l2: float
    divide_by_weights: bool
    all_reduce: Callable[[NDArray[Any]], None] | None

@final
class TrainingStep(CacheEntry):
    dtypes: tuple[Any, ...]
    output_shapes: list[Any]
    def __new__(
        cls,
        trainer: StepRunner,
        graph: Graph,
        output_shapes: list[Any],
        is_weighted: bool,
        capacity: int,
        threads: int,
        shared_arrays: MutableMapping[Hashable, Any] | None = None,
    ) -> Self: ...
