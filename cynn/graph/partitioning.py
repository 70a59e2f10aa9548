"""Choose how many partitions each stage has. The choice depends on sizes and the thread limit."""

from typing import NamedTuple

from cynn.engine.schedule import Phase, StageKind
from cynn.engine.threads import get_partition_count
from cynn.graph.ir import Instance, Node, PlanOptions
from cynn.graph.stages import Stage, estimate_cycles_per_row

# Each further partition loads the weights again, and may clear and reduce a copy of their
# gradients. Measured on Zen 3, with benchmarks/cost.py.
MAX_REPEATED_WORK = 0.25  # as a fraction of the stages' own
LOAD_CYCLES = 2  # per vector
GRADIENT_COPY_CYCLES = 8


class Partitioning(NamedTuple):
    fused_count: int  # all fused stages split the batch alike, so a thread keeps its rows
    deferred_count: int  # of the stage that computes deferred parameter gradients
    counts: dict[Instance | None, int]  # for each node's phases that run on rows


def _estimate_repeated_cycles(node: Node) -> float:
    if node.phase not in (Phase.FORWARD, Phase.BACKWARD):
        return 0
    op_context, requirements = node.op_context, node.requirements
    size = sum(parameter.storage.size for parameter in node.operation._get_parameters())
    vectors = op_context.count_vectors(max(size, requirements.prepared_size // 2))
    has_copy = (
        node.phase is Phase.BACKWARD
        and op_context.requires_parameter_grads
        and not requirements.defers_parameter_grads
    )
    return vectors * (LOAD_CYCLES + GRADIENT_COPY_CYCLES * has_copy)


def _count_row_partitions(nodes: list[Node], stage_count: int, limit: int) -> int:
    cycles = sum(node.op_context.rows * estimate_cycles_per_row(node) for node in nodes)
    repeated_cycles = sum(map(_estimate_repeated_cycles, nodes)) or 1
    limit = min(limit, max(2, int(1 + MAX_REPEATED_WORK * cycles / repeated_cycles)))
    return get_partition_count(cycles / max(stage_count, 1), limit)


def choose_partitioning(stages: list[Stage], options: PlanOptions) -> Partitioning:
    row_limit = min(options.threads, options.rows)
    fused_stages = [stage for stage in stages if stage.kind is StageKind.FUSED]
    fused_nodes = [node for stage in fused_stages for node in stage.nodes]
    fused_count = _count_row_partitions(fused_nodes, len(fused_stages), row_limit)

    counts: dict[Instance | None, int] = {}
    deferred_cycles, previous_count = 0.0, 1
    for node in (node for stage in stages for node in stage.nodes):
        requirements = node.requirements
        if node.phase is Phase.PARAMETER_BACKWARD:
            deferred_cycles += options.rows * requirements.cycles
        elif node.instance in counts:
            continue
        elif requirements.requires_gil:
            counts[node.instance] = 1
        elif requirements.standalone:
            limit = options.threads if requirements.partitions_within_rows else row_limit
            count = get_partition_count(options.rows * requirements.cycles, limit)
            min_count = min(previous_count, limit) if requirements.follows_producer else 1
            counts[node.instance] = max(count, min_count)
        else:
            counts[node.instance] = fused_count
        previous_count = counts[node.instance]
    return Partitioning(fused_count, get_partition_count(deferred_cycles, options.threads), counts)
