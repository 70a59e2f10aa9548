"""The base of everything that a plan calls. operation.pxd states the compiled contract."""

import math
from collections.abc import Hashable
from typing import Any

from cynn.engine.requirements import OpContext, Requirements

cimport cython
from cython.parallel cimport prange

from cynn.engine.team cimport try_run_in_team
from cynn.engine.threads cimport get_team_size


cdef class Layout3:
    pass


def __getattr__(name: str) -> Any:
    if name.startswith("Layout"):
        raise ImportError("this extension was compiled against an incompatible version of cynn: "
                          "rebuild it against the installed one")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


cdef class KernelContext:
    """One node's views of a plan's memory, for one thread."""


@cython.final
cdef class Context32(KernelContext):
    pass


@cython.final
cdef class Context64(KernelContext):
    pass


cdef inline void run_partition(Operation operation, KernelContext context, Phase phase,
                               RowRange batch, int partition_index) noexcept nogil:
    cdef RowRange rows = operation.get_partition(context, phase, batch, partition_index)
    if rows.start < rows.stop:
        run_phase(operation, context, phase, rows)


cdef struct PartitionTask:
    void* operation
    void* context
    Phase phase
    RowRange batch


cdef void run_partition_task(void* data, int index) noexcept nogil:
    cdef PartitionTask* task = <PartitionTask*>data
    run_partition(<Operation>task.operation, <KernelContext>task.context, task.phase, task.batch,
                  index)


cdef class Operation:
    """A computation on the rows of a batch. The graph passes read only what is declared here."""

    # (kind, parameter, second parameter) of an elementwise function that can be fused.
    _activation_params = None
    # An activation that never decreases commutes with a following max pool.
    _is_monotonic = False
    _is_max_pool = False
    # Every input's gradient is the output's gradient, so backward needs no node.
    _forwards_gradient = False
    _is_differentiable = True
    # It computes in whichever dtype its inputs have, so it can precede a centering in float64.
    _accepts_float64 = False
    # It subtracts something of the input's own magnitude, which must precede any narrowing.
    _centers_input = False
    # It only permutes each sample's elements, so an elementwise function commutes with it.
    _is_permutation = False
    # Its output is a probability, which a loss on logits must not be given.
    _outputs_probabilities = False
    # It maps standardised values back to the scale of the targets.
    _restores_scale = False
    # Its second input, if any, holds lengths, and it never reads its first input past them.
    _ignores_padding = False
    # For a loss: its factor in the total. Its output is then the gradient of its first input.
    _loss_weight = None
    # It applies one function to the last so many axes at every index of the axes before them, so
    # it can stream: 0 if it is elementwise, 1 for a function of the features. None is unknown.
    _core_axis_count = None

    @property
    def name(self) -> str:
        owner = self._parameter_owner
        return type(self).__name__.lower() if owner is self else owner.name

    @property
    def _parameter_owner(self) -> Operation:
        """The layer whose parameters this operation uses, and by default whose name it has."""
        return self

    @property
    def _is_trainable(self) -> bool:
        return True

    @property
    def _expression_key(self) -> Hashable:
        """Operations with equal keys, other than None, map equal inputs to equal outputs."""
        return None

    @property
    def _call_key(self) -> Hashable:
        """`OpContext.call_index` counts the nodes whose operations have equal keys."""
        return id(self)

    def _get_parameters(self) -> tuple[Parameter, ...]:
        """Return the parameters, in the order in which a context indexes them."""
        owner = self._parameter_owner
        return () if owner is self else owner._get_parameters()

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        """Return what a plan must provide to run this operation under `op_context`."""
        return Requirements(cycles=op_context.width)

    def _get_tiling(self, shape: tuple[int, ...]) -> tuple[Axis, Axis] | None:
        """For a max pool whose windows tile a sample of `shape`: their height and width axes."""
        return None

    def _merge_with(self, other: Operation) -> Operation | None:
        """Return an operation with `other`'s outputs and then this one's, on the same inputs."""
        return None

    def _fuse_with_max_pool(self, window_axes: tuple[Axis, Axis]) -> Operation | None:
        """Return an operation that also max-pools its output, over windows that tile it."""
        return None

    def _create_streaming_operation(self) -> Operation | None:
        """Return a stateful equivalent on samples of one step, whose rows are consecutive steps.

        Its `Requirements.state_size` must not depend on `OpContext.rows`. Raise ValueError with
        the reason if this configuration is not causal.
        """
        return None

    def _trace_inverse(self, tracer: Tracer, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        """For a permutation: add the nodes that map its output `y` back to its input's `shape`."""
        return tracer.view(y, shape)

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return math.prod(shape)

    cdef void run_parallel(self, KernelContext context, Phase phase, RowRange batch) noexcept nogil:
        cdef PartitionTask task = PartitionTask(<void*>self, <void*>context, phase, batch)
        if batch.partition_count > 1 and try_run_in_team(run_partition_task, &task,
                                                         batch.partition_count):
            return
        cdef int index, team_size = get_team_size(batch.partition_count)
        if team_size == 1:  # entering a parallel region costs a microsecond
            for index in range(batch.partition_count):
                run_partition(self, context, phase, batch, index)
        else:
            for index in prange(batch.partition_count, num_threads=team_size):
                run_partition(self, context, phase, batch, index)

    cdef RowRange get_partition(self, KernelContext context, Phase phase, RowRange batch,
                                int partition_index) noexcept nogil:
        return split_rows(batch, partition_index)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        pass

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        pass

    cdef void run_parameter_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        pass

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        pass

    cdef void accumulate_statistics(self, KernelContext context, RowRange rows) noexcept nogil:
        pass

    cdef void finalize_statistics(self, KernelContext context) noexcept nogil:
        pass

    cdef void accumulate_gradient_statistics(self, KernelContext context,
                                             RowRange rows) noexcept nogil:
        pass

    cdef void finalize_gradient_statistics(self, KernelContext context) noexcept nogil:
        pass

    cdef void run_commit(self, KernelContext context) noexcept nogil:
        pass
