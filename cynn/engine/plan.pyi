from threading import RLock
from typing import final

from cynn.engine.gradient_buffer import GradientBuffer
from cynn.engine.schedule import Location
from cynn.graph.ir import Graph

@final
class Plan:
    gradients: GradientBuffer
    capacity: int
    min_rows: int
    workspace_bytes: int
    state_bytes: int
    nbytes: int
    threads: int
    cycles_per_row: float
    graph: Graph
    locks: tuple[RLock, ...]
    retained_locations: list[Location | None]
