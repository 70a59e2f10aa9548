"""The planner's description of a plan, which `PlanBuilder` turns into C structs."""

import enum
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cynn.engine.operation import Operation
from cynn.engine.requirements import OpContext, Requirements

# Indices of a plan's buffers, as in plan.pxd.
ABSOLUTE, WORKSPACE, STATE, FIRST_EXTERNAL = range(4)


class Phase(enum.Enum):
    """Which of an operation's methods a node calls."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    PARAMETER_BACKWARD = enum.auto()
    STATISTICS = enum.auto()
    GRADIENT_STATISTICS = enum.auto()
    PREPARE = enum.auto()
    FINALIZE_STATISTICS = enum.auto()
    FINALIZE_GRADIENT_STATISTICS = enum.auto()
    COMMIT = enum.auto()


class Role(enum.IntEnum):
    """Which of a context's views a tensor is bound to, as in operation.pxd."""

    INPUT = 0
    OUTPUT = 1
    OUTPUT_GRAD = 2
    INPUT_GRAD = 3
    SAVED = 4


class StageKind(enum.Enum):
    """How a stage's calls are distributed over threads: see plan.pxd."""

    FUSED = enum.auto()
    STANDALONE = enum.auto()
    CONCURRENT = enum.auto()


class Section(enum.IntEnum):
    """A range of stages that the caller runs at once, as in plan.pxd."""

    PREPARE = 0
    FORWARD = 1
    BACKWARD = 2
    COMMIT = 3


class Location(NamedTuple):
    buffer: int
    offset: int  # in bytes

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> Location:
        return cls(ABSOLUTE, array.ctypes.data)

    def advance(self, byte_count: int) -> Location:
        return Location(self.buffer, self.offset + byte_count)


class NodeMemory(NamedTuple):
    """The memory that all phases and partitions of one node share."""

    partition_count: int
    scratch: Location | None
    scratch_stride: int
    prepared: Location | None
    state: Location | None
    accumulators: NDArray[Any] | None
    parameter_locations: list[list[Location | None]]  # the values, then each partition's gradients


class OperandSpec(NamedTuple):
    role: Role
    position: int
    location: Location
    row_bytes: int
    moves_with_rows: bool  # it holds the full batch, of which the call sees one microbatch


class CallSpec(NamedTuple):
    operation: Operation
    phase: Phase
    op_context: OpContext
    requirements: Requirements
    memory: NodeMemory
    operands: list[OperandSpec]
    activation: tuple[int, float, float] | None
    uninitialized_gradients: int
    partition_index: int
    partition_count: int
    origin: int


class PartitionSpec(NamedTuple):
    calls: list[CallSpec]
    cleared_regions: list[tuple[Location, int]]
