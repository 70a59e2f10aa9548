from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from cynn.engine.operation import Operation
from cynn.engine.parameter import Parameter
from cynn.engine.schedule import Location

@final
class GradientBuffer:
    flat: NDArray[Any]
    statistics: NDArray[Any]
    statistic_views: dict[Hashable, NDArray[Any]]
    entries: list[tuple[Operation, Parameter, NDArray[Any]]]
    def __init__(
        self,
        trained: list[tuple[Operation, Parameter, int]],
        statistics: dict[Hashable, int],
        dtype: np.dtype[Any],
        threads: int,
        stage_partition_count: int,
        reserve: Callable[[int], Location],
        shared_arrays: MutableMapping[Hashable, NDArray[Any]],
    ) -> None: ...
    def get_locations(self, key: Hashable) -> list[Location]: ...
