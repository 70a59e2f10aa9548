"""Group nodes into stages, so that barriers are few and data stays in cache between layers."""

from collections.abc import Iterable

from cynn.engine.schedule import Phase, Section, StageKind
from cynn.graph.ir import Node

# Measured on Zen 5, with 48 KB of L1 and 1 MB of L2.
MICROBATCH_BYTES = 16 * 1024  # of one value, where the operations have no preference
MAX_MICROBATCH_BYTES = 320 * 1024  # past this, an operation that prefers many rows starts a stage
MICROKERNEL_ROWS = 24  # a multiple of every microkernel's row count

ROW_PHASES = (Phase.FORWARD, Phase.BACKWARD, Phase.STATISTICS, Phase.GRADIENT_STATISTICS)


def estimate_cycles_per_row(node: Node) -> float:
    op_context, requirements = node.op_context, node.requirements
    if node.phase is Phase.BACKWARD:
        is_inline = op_context.requires_parameter_grads and not requirements.defers_parameter_grads
        return requirements.cycles * (op_context.requires_input_grad + is_inline)
    is_timed = node.phase in ROW_PHASES or node.phase is Phase.PARAMETER_BACKWARD
    return requirements.cycles if is_timed else 0


def _choose_kind(node: Node) -> StageKind:
    if node.phase is Phase.PARAMETER_BACKWARD:
        return StageKind.CONCURRENT
    is_separate = node.requirements.standalone or node.requirements.requires_gil
    return StageKind.FUSED if node.phase in ROW_PHASES and not is_separate else StageKind.STANDALONE


class Stage:
    """The nodes between two barriers. engine/plan.pxd describes the kinds."""

    def __init__(self, kind: StageKind, section: Section) -> None:
        self.kind, self.section = kind, section
        self.nodes: list[Node] = []
        self._rows = self._row_bytes = 1

    def try_add(self, node: Node) -> bool:
        """Append `node`, unless it belongs in a new stage."""
        op_context, preferred_rows = node.op_context, node.requirements.preferred_rows
        rows = max(self._rows, min(preferred_rows, -(-op_context.rows // op_context.threads)))
        node_row_bytes = max((value.row_bytes for value in node.values), default=0)
        row_bytes = max(self._row_bytes, node_row_bytes)
        max_bytes = max(
            MAX_MICROBATCH_BYTES,
            min(preferred_rows, rows) * node_row_bytes,
            self._rows * self._row_bytes,
        )
        if self.kind is not _choose_kind(node) or (
            self.kind is StageKind.FUSED and rows * row_bytes > max_bytes
        ):
            return False
        self.nodes.append(node)
        self._rows, self._row_bytes = rows, row_bytes
        return True

    def get_microbatch_rows(self, batch_rows: int) -> int:
        if self.kind is not StageKind.FUSED:
            return batch_rows
        rows = MICROBATCH_BYTES // self._row_bytes
        if rows > MICROKERNEL_ROWS:
            rows -= rows % MICROKERNEL_ROWS
        return min(max(self._rows, rows), batch_rows)


def group_into_stages(nodes: Iterable[Node], section: Section) -> list[Stage]:
    stages: list[Stage] = []
    for node in nodes:
        if not (stages and stages[-1].try_add(node)):
            stages.append(Stage(_choose_kind(node), section))
            stages[-1].try_add(node)
    return stages
