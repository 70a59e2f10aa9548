"""Self-attention: two Linear operations around softmax(Q K' / sqrt(head_dim)) V for each head."""

import math
from collections.abc import Hashable
from typing import Any

from cynn.arguments import validate_integer, validate_real
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.initializers import draw_fan_in_uniform
from cynn.layers.linear import Linear
from cynn.layers.padding import ZeroPadding, trace_lengths
from cynn.seeding import Seed, get_generator

cimport cython
from libc.string cimport memset

from cynn.engine.operation cimport (
    INPUT, AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)
from cynn.kernels.cpu cimport flush_subnormals, restore_subnormals
from cynn.kernels.dispatch cimport get_kernels
from cynn.kernels.table cimport AttentionArgs
from cynn.layers.base cimport Layer
from cynn.layers.containers cimport Container
from cynn.layers.dropout cimport Dropout, mix

cdef enum:
    # Indices of context.sizes.
    CALL_INDEX  # first, as for Dropout
    STEPS
    HEAD_DIM
    SAVED_PER_HEAD

# Up to this many steps, forward saves the attention weights: recomputing them adds a third to the
# backward kernel. Longer sequences recompute them, so that memory stays linear in the length.
cdef Py_ssize_t MAX_STEPS_TO_SAVE = 128


cdef void compute_attention(ScaledDotProductAttention operation, AnyContext context, RowRange rows,
                            bint is_backward) noexcept nogil:
    cdef Py_ssize_t steps = context.sizes[STEPS], head_dim = context.sizes[HEAD_DIM]
    cdef Py_ssize_t width = operation.num_heads * head_dim, row, head, column, row_stride
    cdef AttentionArgs args = AttentionArgs(
        query=NULL, key=NULL, value=NULL, row_stride=3 * width, out_row_stride=width, length=steps,
        head_dim=head_dim, causal=operation.causal, dropout=0, dropout_key=0, saved=NULL,
        scratch=&context.scratch[rows.partition_index, 0])
    cdef unsigned long mode = flush_subnormals()
    for row in range(rows.start, rows.stop):
        lengths = context.get_operand(INPUT, 1, row)
        if lengths:
            args.length = <Py_ssize_t>lengths[0]
        result = &context.grad[row, 0] if is_backward else &context.out[row, 0]
        for head in range(operation.num_heads):
            column = head * head_dim
            query = &context.x[row, column]
            args.query, args.key, args.value = query, query + width, query + 2 * width
            if context.sizes[SAVED_PER_HEAD]:
                args.saved = &context.saved[row, head * context.sizes[SAVED_PER_HEAD]]
            if operation.dropout is not None:
                args.dropout = operation.dropout.p
                args.dropout_key = mix(operation.dropout.get_batch_key(context)
                                       + (context.first_row + row) * operation.num_heads + head)
            if is_backward:
                context.kernels.attend_backward(&args, &context.next_grad[row, column],
                                                result + column, result + column + width,
                                                result + column + 2 * width)
            else:
                context.kernels.attend(&args, result + column)
        row_stride = args.row_stride if is_backward else args.out_row_stride
        memset(result + args.length * row_stride, 0,
               (steps - args.length) * row_stride * sizeof(result[0]))
    restore_subnormals(mode)


@cython.final
cdef class ScaledDotProductAttention(Operation):
    """From each step's queries, keys and values, concatenated, to the heads' outputs.

    A second input holds checked lengths. `dropout` supplies the masks of the attention weights.
    """

    cdef readonly Py_ssize_t num_heads
    cdef readonly bint causal
    cdef readonly Dropout dropout

    def __init__(self, num_heads: int, causal: bool, dropout: Dropout | None) -> None:
        self.num_heads, self.causal, self.dropout = num_heads, causal, dropout

    @property
    def name(self) -> str:
        return "attention"

    @property
    def _call_key(self) -> Hashable:
        return id(self) if self.dropout is None else self.dropout._call_key

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return (2 * (shape[0] + 1) if self.causal else 4 * shape[0]) * math.prod(out_shape)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        steps, width = op_context.out_shape
        head_dim, panel = width // self.num_heads, get_kernels(op_context.dtype).panel
        saves_weights = op_context.requires_backward and steps <= MAX_STEPS_TO_SAVE
        saved_per_head = saves_weights * -(-steps // panel) * panel * (steps + 1)
        score_vectors = self.num_heads * steps * op_context.count_vectors(steps)
        has_dropout = self.dropout is not None
        return Requirements(
            cycles=score_vectors * (head_dim + 8) * (0.6 if self.causal else 1),
            backward_reads=("x",), sizes=(op_context.call_index, steps, head_dim, saved_per_head),
            saved_size=self.num_heads * saved_per_head,
            scratch_size=(head_dim + (1 + op_context.requires_backward) * (steps + 1)) * panel,
            accumulator_size=int(has_dropout), prepare_tasks=int(has_dropout), commits=has_dropout,
        )

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        self.dropout.run_prepare(context, task_index)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_attention(self, <Context64>context, rows, False)
        else:
            compute_attention(self, <Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_attention(self, <Context64>context, rows, True)
        else:
            compute_attention(self, <Context32>context, rows, True)

    cdef void run_commit(self, KernelContext context) noexcept nogil:
        self.dropout.run_commit(context)


@cython.final
cdef class MultiheadAttention(Container):
    """Self-attention over ``(batch, steps, embed_dim)``.

    In a `Model`, ``layer(x, lengths)`` ignores each row's steps from its length on, and outputs
    zeros there.

    Parameters
    ----------
    embed_dim : int
    num_heads : int
        A divisor of `embed_dim`.
    causal : bool
        Each step attends only to itself and to earlier steps.
    dropout : float
        The probability of dropping an attention weight in training.
    rng : int or numpy.random.Generator, optional

    Attributes
    ----------
    in_proj_weight : numpy.ndarray of shape (3 * embed_dim, embed_dim)
        The projections of the queries, the keys and the values, in that order.
    in_proj_bias : numpy.ndarray of shape (3 * embed_dim,)
    out_proj : Linear
    dropout : Dropout
    """

    _input_counts = (1, 2)

    cdef readonly Py_ssize_t embed_dim, num_heads
    cdef readonly bint causal
    cdef object in_proj  # a Linear operation on this layer's own parameters

    def __init__(self, embed_dim: int, num_heads: int, *, causal: bool = False,
                 dropout: float = 0.0, rng: Seed = None) -> None:
        Layer.__init__(self)
        width = validate_integer("embed_dim", embed_dim)
        heads = validate_integer("num_heads", num_heads)
        if width % heads:
            raise ValueError(f"embed_dim must be divisible by num_heads; got {embed_dim=} and "
                             f"{num_heads=}")
        dropout, rng = validate_real("dropout", dropout, 0, 1), get_generator(rng)
        self.in_proj = Linear(width, 3 * width, init="glorot_uniform", rng=rng)
        self.in_proj._transfer_parameters(self, "in_proj_")
        self._set_children({"out_proj": Linear(width, width, init=draw_fan_in_uniform, rng=rng),
                            "dropout": Dropout(dropout, rng=rng)})
        self.embed_dim, self.num_heads, self.causal = width, heads, causal

    @property
    def out_proj(self) -> Linear:
        return self.children["out_proj"]

    @property
    def dropout(self) -> Dropout:
        return self.children["dropout"]

    @property
    def name(self) -> str:
        suffix = ", causal" if self.causal else ""
        return f"multiheadattention {self.embed_dim}, {self.num_heads} heads{suffix}"

    def config(self) -> dict[str, Any]:
        return {"embed_dim": self.embed_dim, "num_heads": self.num_heads, "causal": self.causal,
                "dropout": self.dropout.p}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[1:] != (self.embed_dim,):
            raise self._make_shape_error(f"(steps, {self.embed_dim})", shape)
        return shape

    def _trace(self, tracer: Tracer, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        shape = self._output_shape(x.shape)
        length_inputs = [] if lengths is None else [trace_lengths(self, tracer, x, lengths)]
        if length_inputs:
            x = tracer.apply(ZeroPadding(), x, *length_inputs)
        projected = self.in_proj._trace(tracer, x)
        dropout = self.dropout if tracer.is_training(self.dropout) and self.dropout.p else None
        attention = ScaledDotProductAttention(self.num_heads, self.causal, dropout)
        heads = tracer.apply(attention, projected, *length_inputs, shape=shape)
        (out,) = tracer.call(self.out_proj, [heads], "out_proj")
        return tracer.apply(ZeroPadding(), out, *length_inputs) if length_inputs else out
