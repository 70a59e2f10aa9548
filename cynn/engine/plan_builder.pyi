from collections.abc import Sequence
from typing import Any, final

from numpy.typing import NDArray

from cynn.engine import schedule
from cynn.engine.gradient_buffer import GradientBuffer
from cynn.engine.operation import Operation
from cynn.engine.plan import Plan
from cynn.engine.schedule import Location
from cynn.graph.ir import Graph

@final
class PlanBuilder:
    def retain(self, memory: NDArray[Any]) -> int: ...
    def __init__(
        self, graph: Graph, capacity: int, threads: int, flushes_subnormals: bool
    ) -> None: ...
    def add_stage(
        self,
        section: schedule.Section,
        kind: schedule.StageKind,
        partitions: Sequence[schedule.PartitionSpec],
        microbatch_rows: int,
    ) -> None: ...
    def finish(
        self,
        gradients: GradientBuffer,
        workspace_bytes: int,
        state_bytes: int,
        losses: list[tuple[Operation, NDArray[Any] | None]],
        index_checks: list[tuple[Operation, NDArray[Any] | None]],
        retained_locations: list[Location | None],
    ) -> Plan: ...

def prepare_once(plan: Plan) -> None: ...
