"""From a forward graph to a plan: run the passes, group the stages, and bind every call."""

from typing import Any

from numpy.typing import NDArray

from cynn.engine.operation import Operation
from cynn.engine.parameter import Parameter
from cynn.engine.plan import Plan
from cynn.engine.plan_builder import PlanBuilder, prepare_once
from cynn.engine.primitives import CheckIndices
from cynn.engine.schedule import (
    CallSpec,
    Location,
    OperandSpec,
    PartitionSpec,
    Phase,
    Section,
    StageKind,
)
from cynn.engine.threads import get_partition_count
from cynn.graph import passes
from cynn.graph.autodiff import add_backward
from cynn.graph.instantiation import instantiate, instantiate_added_nodes
from cynn.graph.ir import Graph, Mode, Node, PlanOptions
from cynn.graph.layout import Layout, SharedArrays
from cynn.graph.memory import plan_memory
from cynn.graph.partitioning import choose_partitioning
from cynn.graph.stages import ROW_PHASES, Stage, group_into_stages

PREPARE_CYCLES = 3  # per vector of prepared data
_GRADIENT_PHASES = (Phase.GRADIENT_STATISTICS, Phase.BACKWARD, Phase.PARAMETER_BACKWARD)


def lower(graph: Graph, options: PlanOptions) -> Graph:
    """Return the nodes that a plan calls, in order."""
    forward_output_count = len(graph.outputs)
    if options.mode is not Mode.RECORD:  # there, each layer computes its own output
        graph = passes.pool_before_activation(passes.merge_sibling_nodes(graph))
    if options.mode in (Mode.PREDICT, Mode.TRAIN):
        graph = passes.fuse_max_pools(graph)
    graph = instantiate(graph, options)
    if options.mode not in (Mode.PREDICT, Mode.STREAM):
        graph = add_backward(graph, options)
    graph = passes.separate_outputs(passes.remove_views(graph), forward_output_count)
    graph = passes.fuse_activations(instantiate_added_nodes(graph, options))
    return passes.add_statistics_phases(graph)


def schedule_stages(graph: Graph, mode: Mode) -> list[Stage]:
    if mode is Mode.TRAIN:  # nothing waits between forward and backward, so a stage may span both
        return group_into_stages(graph.nodes, Section.FORWARD)
    return [
        *group_into_stages((node for node in graph.nodes if not node.in_backward), Section.FORWARD),
        *group_into_stages((node for node in graph.nodes if node.in_backward), Section.BACKWARD),
    ]


def make_plan(
    graph: Graph, options: PlanOptions, shared_arrays: SharedArrays | None = None
) -> Plan:
    """Plan a forward graph. Plans that get the same `shared_arrays` share what they can."""
    shared_arrays = {} if shared_arrays is None else shared_arrays
    return _Planner(lower(graph, options), options, shared_arrays).build()


class _Planner:
    def __init__(self, graph: Graph, options: PlanOptions, shared_arrays: SharedArrays) -> None:
        self.graph, self.options, self.shared_arrays = graph, options, shared_arrays
        self.forward_nodes = [node for node in graph.nodes if node.phase is Phase.FORWARD]
        self.stages = schedule_stages(graph, options.mode)
        self.partitioning = choose_partitioning(self.stages, options)
        allocations = plan_memory(graph, self.stages, options.rows)
        self.layout = Layout(graph, options, self.partitioning, allocations, shared_arrays)
        self.initialized_gradients: set[Parameter] = set()
        flushes_subnormals = options.mode in (Mode.TRAIN, Mode.STREAM)
        self.builder = PlanBuilder(graph, options.rows, options.threads, flushes_subnormals)

    def build(self) -> Plan:
        layout = self.layout
        self._add_prepare_stage()
        for stage in self.stages:
            self._add_stage(stage)
        commits = [
            self._describe_serial_call(node, Phase.COMMIT)
            for node in self.forward_nodes
            if node.requirements.commits
        ]
        self._add_concurrent_stage(Section.COMMIT, [commits])
        for array in layout.arrays:
            self.builder.retain(array)
        nodes = self.forward_nodes
        plan = self.builder.finish(
            layout.gradients,
            layout.workspace_bytes,
            layout.state_bytes,
            self._list_accumulators([n for n in nodes if n.operation._loss_weight is not None]),
            self._list_accumulators([n for n in nodes if isinstance(n.operation, CheckIndices)]),
            [tensor and layout.locate(tensor.value) for tensor in self.graph.retained],
        )
        if self.options.frozen:
            prepare_once(plan)
            self.shared_arrays.update(filter(None, layout.unprepared.values()))
        return plan

    def _list_accumulators(self, nodes: list[Node]) -> list[tuple[Operation, NDArray[Any] | None]]:
        return [(n.operation, self.layout.node_memory[n.instance].accumulators) for n in nodes]

    def _describe_call(
        self,
        node: Node,
        partition_index: int,
        partition_count: int,
        is_microbatched: bool = False,
        uninitialized_gradients: int = 0,
    ) -> CallSpec:
        operands = [
            OperandSpec(
                role,
                position,
                self.layout.locate(value, partition_index),
                value.row_bytes,
                is_microbatched and self.layout.holds_full_batch(value),
            )
            for (role, position), (value, _) in node.list_operands()
        ]
        return CallSpec(
            node.requirements.implementation or node.operation,
            node.phase,
            node.op_context,
            node.requirements,
            self.layout.node_memory[node.instance],
            operands,
            node.activation._activation_params if node.activation is not None else None,
            uninitialized_gradients,
            partition_index,
            partition_count,
            node.origin,
        )

    def _describe_serial_call(self, node: Node, phase: Phase, task_index: int = 0) -> CallSpec:
        node = node._replace(phase=phase, inputs=(), outputs=(), roles=None)
        return self._describe_call(node, task_index, 1)

    def _add_concurrent_stage(self, section: Section, partitions: list[list[CallSpec]]) -> None:
        if specs := [PartitionSpec(calls, []) for calls in partitions if calls]:
            self.builder.add_stage(section, StageKind.CONCURRENT, specs, self.options.rows)

    def _add_prepare_stage(self) -> None:
        tasks = []
        for node in self.forward_nodes:
            task_count = node.requirements.prepare_tasks
            for index in range(task_count if node.instance in self.layout.unprepared else 0):
                vectors = node.op_context.count_vectors(node.requirements.prepared_size)
                call = self._describe_serial_call(node, Phase.PREPARE, index)
                tasks.append((PREPARE_CYCLES * vectors / task_count, call))
        count = get_partition_count(sum(cycles for cycles, _ in tasks), self.options.threads)
        partitions: list[list[CallSpec]] = [[] for _ in range(count)]
        loads = [0.0] * count
        for cycles, call in sorted(tasks, key=lambda task: -task[0]):
            index = loads.index(min(loads))
            partitions[index].append(call)
            loads[index] += cycles
        self._add_concurrent_stage(Section.PREPARE, partitions)

    def _take_uninitialized_gradients(self, node: Node) -> dict[int, Parameter]:
        """The parameters whose gradients `node` is the first to write, by index."""
        is_deferred_phase = node.phase is Phase.PARAMETER_BACKWARD
        if not (
            node.phase in _GRADIENT_PHASES
            and node.op_context.requires_parameter_grads
            and node.requirements.defers_parameter_grads == is_deferred_phase
        ):
            return {}
        result = {
            index: parameter
            for index, parameter in enumerate(node.operation._get_parameters())
            if parameter.trained and parameter not in self.initialized_gradients
        }
        self.initialized_gradients.update(result.values())
        return result

    def _add_stage(self, stage: Stage) -> None:
        count = {
            StageKind.FUSED: self.partitioning.fused_count,
            StageKind.STANDALONE: 1,
            StageKind.CONCURRENT: self.partitioning.deferred_count,
        }[stage.kind]
        microbatch_rows = stage.get_microbatch_rows(self.options.rows)
        is_microbatched = count > 1 or microbatch_rows < self.options.rows
        partitions = [PartitionSpec([], []) for _ in range(count)]
        for node in stage.nodes:
            uninitialized = self._take_uninitialized_gradients(node)
            for index, (calls, cleared_regions) in enumerate(partitions):
                if stage.kind is StageKind.CONCURRENT:
                    mask = sum(1 << position for position in uninitialized)
                    calls.append(self._describe_call(node, index, count, False, mask))
                    continue
                if stage.kind is StageKind.FUSED:
                    calls.append(self._describe_call(node, index, 1, is_microbatched))
                else:
                    is_parallel = node.phase in ROW_PHASES
                    own_count = self.partitioning.counts[node.instance] if is_parallel else 1
                    calls.append(self._describe_call(node, 0, own_count))
                cleared_regions += self._list_copies(list(uninitialized.values()), index, count)
        self.builder.add_stage(stage.section, stage.kind, partitions, microbatch_rows)

    def _list_copies(
        self, parameters: list[Parameter], partition_index: int, partition_count: int
    ) -> list[tuple[Location, int]]:
        """The copies of these parameters' gradients that one partition clears."""
        return [
            (location, parameter.storage.nbytes)
            for parameter in parameters
            for location in self.layout.gradients.get_locations(parameter)[
                partition_index::partition_count
            ]
        ]
