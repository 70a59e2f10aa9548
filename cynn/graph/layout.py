"""Lay out a plan's workspace: values, scratch, prepared data and copies of the gradients."""

from collections.abc import Hashable, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.engine.arrays import EXACT_BUFFERS, allocate, check_memory
from cynn.engine.gradient_buffer import GradientBuffer
from cynn.engine.operation import Operation
from cynn.engine.parameter import Parameter
from cynn.engine.schedule import FIRST_EXTERNAL, STATE, WORKSPACE, Location, NodeMemory
from cynn.graph.ir import Graph, Instance, Node, PlanOptions, Value
from cynn.graph.memory import Allocation, align
from cynn.graph.partitioning import Partitioning

SharedArrays = MutableMapping[Hashable, NDArray[Any]]


class Layout:
    """The location of everything that a plan's calls read or write.

    Attributes
    ----------
    arrays : list of numpy.ndarray
        Memory outside the workspace, which the plan must keep alive.
    unprepared : dict
        For each instance whose `run_prepare` must run, its frozen data and that data's key.
    """

    def __init__(
        self,
        graph: Graph,
        options: PlanOptions,
        partitioning: Partitioning,
        allocations: dict[Value, Allocation],
        shared_arrays: SharedArrays,
    ) -> None:
        self._options, self._partitioning = options, partitioning
        self._allocations, self._shared_arrays = allocations, shared_arrays
        self.workspace_bytes = self.state_bytes = 0
        self.arrays: list[NDArray[Any]] = []
        self.unprepared: dict[Instance | None, tuple[Hashable, NDArray[Any]] | None] = {}

        nodes = list({node.instance: node for node in graph.nodes}.values())  # one per instance
        self._value_locations = self._reserve_values(graph)
        self._max_count = max(partitioning.deferred_count, *partitioning.counts.values())
        # Scratch is dead between calls, so all operations share it.
        self._scratch_stride = align(max(map(_count_scratch_bytes, nodes)))
        self._scratch = self._reserve(self._max_count * self._scratch_stride)
        self.gradients = self._create_gradient_buffer(nodes)
        self.node_memory = {node.instance: self._reserve_node(node) for node in nodes}

    def locate(self, value: Value, partition_index: int = 0) -> Location:
        locations = self._value_locations[value]
        return locations[partition_index % len(locations)]

    def holds_full_batch(self, value: Value) -> bool:
        return value not in self._allocations or not self._allocations[value].per_partition

    def _reserve(self, byte_count: int) -> Location:
        self.workspace_bytes += align(byte_count)
        check_memory(self.workspace_bytes, f"a batch of up to {self._options.rows} rows")
        if EXACT_BUFFERS:
            self.arrays.append(allocate((byte_count,), np.uint8))
            self.arrays[-1].fill(255)  # NaN, so that a read of uninitialised memory is detected
            return Location.from_array(self.arrays[-1])
        return Location(WORKSPACE, self.workspace_bytes - align(byte_count))

    def _reserve_values(self, graph: Graph) -> dict[Value, list[Location]]:
        arenas = {}
        for per_partition, count in (False, 1), (True, self._partitioning.fused_count):
            stops = [a.stop for a in self._allocations.values() if a.per_partition == per_partition]
            arenas[per_partition] = [self._reserve(max(stops, default=0)) for _ in range(count)]
        locations = {
            value: [
                self._reserve(stop - start) if EXACT_BUFFERS else arena.advance(start)
                for arena in arenas[per_partition]
            ]
            for value, (start, stop, per_partition) in self._allocations.items()
        }
        for index, tensor in enumerate(graph.inputs + graph.outputs):
            locations[tensor.value] = [Location(FIRST_EXTERNAL + index, 0)]
        return locations

    def _create_gradient_buffer(self, nodes: list[Node]) -> GradientBuffer:
        owners: dict[Parameter, Operation] = {}
        copy_counts: dict[Parameter, int] = {}
        statistics: dict[Hashable, int] = {}
        for node in nodes:
            is_deferred = node.requirements.defers_parameter_grads
            copy_count = 1 if is_deferred else self._partitioning.counts[node.instance]
            for parameter in node.operation._get_parameters():
                if parameter.trained and node.op_context.requires_parameter_grads:
                    owners[parameter] = node.operation._parameter_owner
                    copy_counts[parameter] = max(copy_count, copy_counts.get(parameter, 1))
                elif parameter.statistic and node.requirements.commits:
                    statistics[node.instance, parameter] = parameter.storage.size
        return GradientBuffer(
            [(owners[parameter], parameter, count) for parameter, count in copy_counts.items()],
            statistics,
            self._options.dtype,
            self._options.threads,
            self._max_count,
            self._reserve,
            self._shared_arrays,
        )

    def _reserve_prepared(self, node: Node) -> Location:
        requirements, dtype = node.requirements, node.op_context.dtype
        if not (self._options.frozen and requirements.prepare_tasks):
            self.unprepared[node.instance] = None
            return self._reserve(requirements.prepared_size * dtype.itemsize)
        key: Any = (
            id(node.operation),  # the plans that keep the array alive keep the operation too
            type(requirements.implementation),
            requirements.prepared_size,
            requirements.prepared_format,
            node.op_context.requires_input_grad,
            dtype,
        )
        array = self._shared_arrays.get(key)
        if array is None:
            array = allocate((requirements.prepared_size,), dtype)
            self.unprepared[node.instance] = key, array
        self.arrays.append(array)
        return Location.from_array(array)

    def _locate_parameters(self, node: Node, partition_count: int) -> list[list[Location | None]]:
        parameters = node.operation._get_parameters()
        table: list[list[Location | None]] = [[Location.from_array(p.storage) for p in parameters]]
        copies = [
            self.gradients.get_locations(
                parameter if node.op_context.requires_parameter_grads and parameter.trained
                else (node.instance, parameter)
            )
            for parameter in parameters
        ]  # fmt: skip
        for index in range(partition_count):
            table.append([entry[index % len(entry)] if entry else None for entry in copies])
        return table

    def _reserve_node(self, node: Node) -> NodeMemory:
        requirements, row_count = node.requirements, self._partitioning.counts[node.instance]
        partition_count = row_count
        if requirements.defers_parameter_grads:
            partition_count = max(row_count, self._partitioning.deferred_count)
        scratch, scratch_stride = self._scratch, self._scratch_stride
        if EXACT_BUFFERS:
            scratch_stride = _count_scratch_bytes(node)
            scratch = self._reserve(partition_count * scratch_stride)
        accumulators = None
        if requirements.accumulator_size:
            row_size = align(8 * requirements.accumulator_size) // 8
            accumulators = allocate((row_count, row_size), np.float64)
            self.arrays.append(accumulators)
        state = Location(STATE, self.state_bytes) if requirements.state_size else None
        self.state_bytes += align(requirements.state_size * node.op_context.dtype.itemsize)
        return NodeMemory(
            partition_count,
            scratch if requirements.scratch_size else None,
            scratch_stride,
            self._reserve_prepared(node)
            if requirements.prepared_size or requirements.prepare_tasks
            else None,
            state,
            accumulators,
            self._locate_parameters(node, partition_count),
        )


def _count_scratch_bytes(node: Node) -> int:
    return node.requirements.scratch_size * node.op_context.dtype.itemsize
