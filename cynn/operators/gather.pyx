"""Copy elements within each sample, or the adjoint of that. Each is the other's backward pass."""

import math
from collections.abc import Hashable

from cynn.engine.requirements import OpContext, Requirements
from cynn.operators.selection import Selection

cimport cython

from cynn.engine.operation cimport (
    AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)
from cynn.kernels.table cimport GatherArgs


@cython.final
cdef class RunTable:
    cdef GatherArgs args
    cdef const Py_ssize_t[::1] offsets

    def __init__(self, selection: Selection) -> None:
        self.offsets, length, stride = selection.compute_runs()
        self.args = GatherArgs(&self.offsets[0], self.offsets.shape[0], length, stride,
                               math.prod(selection.source_shape))


cdef void gather_or_scatter(Gather gather, AnyContext context, RowRange rows,
                            bint is_backward) noexcept nogil:
    cdef const GatherArgs* args = &(<RunTable>context.layout).args
    source = &context.next_grad[rows.start, 0] if is_backward else &context.x[rows.start, 0]
    target = &context.grad[rows.start, 0] if is_backward else &context.out[rows.start, 0]
    if gather.is_adjoint == is_backward:
        context.kernels.gather(args, source, target, rows.stop - rows.start)
    else:
        context.kernels.scatter_sum(args, source, target, rows.stop - rows.start)


@cython.final
cdef class Gather(Operation):
    """``out = selection(x)`` or, if `is_adjoint`, each element's sum over the copies made of it."""

    _accepts_float64 = True

    cdef readonly object selection
    cdef readonly bint is_adjoint

    def __init__(self, selection: Selection, is_adjoint: bool = False) -> None:
        self.selection, self.is_adjoint = selection, is_adjoint

    def create_adjoint(self) -> Gather:
        return Gather(self.selection, not self.is_adjoint)

    def _trace_inverse(self, tracer: Tracer, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tracer.apply(self.create_adjoint(), y, shape=shape)

    @property
    def _is_permutation(self) -> bool:
        return self.selection.kind == "transpose"

    @property
    def _expression_key(self) -> Hashable:
        return self.selection.key, self.is_adjoint

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return math.prod(shape) if self.is_adjoint else 0

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        cdef RunTable table = RunTable(self.selection)
        length = table.args.run_length
        run_cycles = op_context.count_vectors(length) if 0 <= table.args.stride <= 1 else length
        return Requirements(cycles=table.args.run_count * (2 + run_cycles), backward_reads=(),
                            layout=table)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            gather_or_scatter(self, <Context64>context, rows, False)
        else:
            gather_or_scatter(self, <Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            gather_or_scatter(self, <Context64>context, rows, True)
        else:
            gather_or_scatter(self, <Context32>context, rows, True)
