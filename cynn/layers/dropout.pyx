"""Dropout. Its mask is a hash of the seed, the number of the batch and the position."""

from collections.abc import Hashable
from typing import Any

from cynn.arguments import validate_integer, validate_real
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.seeding import Seed, draw_seed

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from cynn.engine.operation cimport AnyContext, Context32, Context64, KernelContext, RowRange
from cynn.layers.base cimport Layer


cdef void apply_mask(Dropout layer, AnyContext context, RowRange rows,
                     bint is_backward) noexcept nogil:
    cdef Py_ssize_t row = rows.start
    cdef Py_ssize_t width = context.grad.shape[1] if is_backward else context.out.shape[1]
    cdef uint64_t key = layer.get_batch_key(context)
    # The kernel counts positions from the key's lower half.
    key = key >> 32 << 32 | <uint32_t>(key + (context.first_row + row) * width)
    context.kernels.dropout(&context.next_grad[row, 0] if is_backward else &context.x[row, 0],
                            &context.grad[row, 0] if is_backward else &context.out[row, 0],
                            (rows.stop - row) * width, key, layer.p)


@cython.final
cdef class Dropout(Layer):
    """In training, zero each value with probability `p` and scale the rest by ``1 / (1 - p)``.

    Parameters
    ----------
    p : float
    rng : int or numpy.random.Generator, optional
    """

    def __init__(self, p: float = 0.5, *, rng: Seed = None) -> None:
        Layer.__init__(self)
        self.p, self.seed = validate_real("p", p, 0, 1), draw_seed(rng)

    @property
    def name(self) -> str:
        return f"dropout {self.p:g}"

    def config(self) -> dict[str, Any]:
        return {"p": self.p}

    @property
    def _settings(self) -> dict[str, Any]:
        return super()._settings | {"seed": self.seed, "batches": self.batches}

    def _restore(self, settings: dict[str, Any]) -> None:
        Layer._restore(self, settings)
        self.seed = validate_integer("seed", settings["seed"], 0, 2**63)
        self.batches = validate_integer("batches", settings["batches"], 0, 2**53)

    @property
    def _call_key(self) -> Hashable:
        return Dropout, self.seed

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor:
        return tracer.apply(self, x) if tracer.training and self.p else x

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(cycles=6 * op_context.vectors, backward_reads=(), accumulator_size=1,
                            sizes=(op_context.call_index,), prepare_tasks=1, commits=True)

    cdef uint64_t get_batch_key(self, KernelContext context) noexcept nogil:
        # Copies of a layer, and repeated calls of one, have one seed but different call indices.
        return mix(mix(self.seed + mix(context.sizes[0])) + <uint64_t>context.accumulators[0, 0])

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        context.accumulators[0, 0] = self.batches  # backward may come after the commit

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            apply_mask(self, <Context64>context, rows, False)
        else:
            apply_mask(self, <Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            apply_mask(self, <Context64>context, rows, True)
        else:
            apply_mask(self, <Context32>context, rows, True)

    cdef void run_commit(self, KernelContext context) noexcept nogil:
        self.batches += 1
