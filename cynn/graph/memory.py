"""Give each value a range of memory, reusing what earlier values no longer need."""

import bisect
from typing import NamedTuple

from cynn.engine.schedule import Section, StageKind
from cynn.graph.ir import Graph, Value
from cynn.graph.stages import Stage

CACHE_LINE_BYTES = 64


def align(byte_count: int) -> int:
    return -(-byte_count // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


class Allocation(NamedTuple):
    start: int  # in bytes
    stop: int
    per_partition: bool  # it holds one microbatch in each partition's arena, not the full batch


class _Arena:
    """A first-fit allocator of offsets."""

    def __init__(self) -> None:
        self._gaps: list[tuple[int, int]] = []  # sorted, and never adjacent
        self._top = 0

    def allocate(self, size: int) -> int:
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[index : index + 1] = [(start + size, stop)] * (stop - start > size)
                return start
        self._top += size
        return self._top - size

    def free(self, start: int, stop: int) -> None:
        index = bisect.bisect(self._gaps, (start, stop))
        if index < len(self._gaps) and self._gaps[index][0] == stop:
            stop = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        if stop == self._top:
            self._top = start
        else:
            self._gaps.insert(index, (start, stop))


def plan_memory(graph: Graph, stages: list[Stage], rows: int) -> dict[Value, Allocation]:
    """Allocate the values that are not external. Those that are live at once never overlap."""
    first_stages: dict[Value, int] = {}
    last_uses: dict[Value, tuple[int, int]] = {}
    for stage_index, stage in enumerate(stages):
        for node_index, node in enumerate(stage.nodes):
            for value in node.values:
                first_stages.setdefault(value, stage_index)
                last_uses[value] = stage_index, node_index

    arenas = {False: _Arena(), True: _Arena()}
    allocations: dict[Value, Allocation] = {}

    def allocate(value: Value, row_count: int, per_partition: bool) -> None:
        size = value.row_bytes * row_count
        start = arenas[per_partition].allocate(align(size))
        allocations[value] = Allocation(start, start + size, per_partition)

    def free(allocation: Allocation) -> None:
        arenas[allocation.per_partition].free(allocation.start, align(allocation.stop))

    permanent = {tensor.value for tensor in graph.inputs + graph.outputs}
    for tensor in graph.retained:
        if tensor and tensor.value not in permanent:
            permanent.add(tensor.value)
            allocate(tensor.value, rows, False)

    for stage_index, stage in enumerate(stages):
        # The partitions of a stage are at different nodes, so the full batch is free only after it.
        free_after_stage = []
        for node_index, node in enumerate(stage.nodes):
            for value, _ in node.outputs:
                if value not in permanent:
                    is_local = stage.kind is StageKind.FUSED and last_uses[value][0] == stage_index
                    allocate(value, stage.get_microbatch_rows(rows) if is_local else rows, is_local)
            for value in dict.fromkeys(node.values):
                if value in permanent or last_uses[value] != (stage_index, node_index):
                    continue
                if stages[first_stages[value]].section < stage.section == Section.BACKWARD:
                    continue  # backward may run again on the same forward
                if allocations[value].per_partition or stage.kind is StageKind.STANDALONE:
                    free(allocations[value])
                else:
                    free_after_stage.append(allocations[value])
        for allocation in free_after_stage:
            free(allocation)
    return allocations
