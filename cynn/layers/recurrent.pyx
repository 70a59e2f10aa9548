"""Recurrent layers. With the terms a = x W_ih' + b_ih and b = h W_hh' + b_hh, split by gate:

    LSTM    i, f, o = sigmoid(a + b)    g = tanh(a + b)      c = f c + i g    h = o tanh(c)
    GRU     r, z = sigmoid(a + b)       n = tanh(a + r b)    h = (1 - z) n + z h

kernels/recurrent.pxi has the loops over the steps, and kernels/recurrent_cells.pxi one step.
"""

import math
from typing import Any

from cynn.arguments import validate_integer
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.padding import trace_lengths
from cynn.seeding import Seed, get_generator, rebuilding

cimport cython
from libc.string cimport memset

from cynn.engine.operation cimport (
    INPUT, AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)
from cynn.kernels.cpu cimport flush_subnormals, restore_subnormals
from cynn.kernels.dispatch cimport get_kernels
from cynn.kernels.table cimport (
    GRU_CELL_KIND, LSTM_CELL_KIND, RECURRENT_PARAMETER_COUNT, CellKind, RecurrentArgs,
    RecurrentPlan,
)
from cynn.layers.base cimport Layer

cdef Py_ssize_t MAX_GEMV_ROWS = 2  # a GEMM tile of so few rows is limited by its loads
cdef Py_ssize_t CYCLES_PER_GATE_VECTOR = 12


@cython.final
cdef class RecurrentLayout:
    """What the kernels need to run one node."""

    cdef RecurrentPlan plan
    cdef Py_ssize_t steps, direction_count
    cdef bint returns_sequences


cdef inline RecurrentArgs make_args(AnyContext context, RowRange rows,
                                    Py_ssize_t direction) noexcept nogil:
    """The arguments that forward and backward share."""
    cdef const RecurrentPlan* plan = &(<RecurrentLayout>context.layout).plan
    cdef Py_ssize_t steps = (<RecurrentLayout>context.layout).steps
    cdef RecurrentArgs args = RecurrentArgs(
        plan=plan, rows=rows.stop - rows.start, steps=steps, is_reversed=direction,
        returns_sequences=(<RecurrentLayout>context.layout).returns_sequences,
        x=context.get_operand(INPUT, 0, rows.start),
        lengths=context.get_operand(INPUT, 1, rows.start), out=NULL,
        out_stride=plan.hidden_size * (<RecurrentLayout>context.layout).direction_count,
        saved=NULL, saved_row_stride=0, packed=&context.prepared[direction * plan.packed_size],
        scratch=&context.scratch[rows.partition_index, 0], state=NULL, next_grad=NULL, grad=NULL,
        parameter_grads=NULL)
    if plan.requires_backward:
        args.saved = &context.saved[rows.start, direction * steps * plan.saved_step_size]
        args.saved_row_stride = context.saved.shape[1]
    return args


cdef void forward(Recurrent layer, AnyContext context, RowRange rows) noexcept nogil:
    cdef unsigned long mode = flush_subnormals()
    cdef RecurrentArgs args
    cdef Py_ssize_t direction
    for direction in range(1 + layer.bidirectional):
        args = make_args(context, rows, direction)
        args.out = &context.out[rows.start, direction * layer.hidden_size]
        if args.lengths and layer.return_sequences and not direction:
            memset(args.out, 0, args.rows * context.out.shape[1] * context.kernels.itemsize)
        context.kernels.run_recurrent(&args)
    restore_subnormals(mode)


cdef void backward(Recurrent layer, AnyContext context, RowRange rows) noexcept nogil:
    cdef unsigned long mode = flush_subnormals()
    cdef void* parameter_grads[RECURRENT_PARAMETER_COUNT]
    cdef RecurrentArgs args
    cdef Py_ssize_t direction, index
    for direction in range(1 + layer.bidirectional):
        args = make_args(context, rows, direction)
        args.next_grad = &context.next_grad[rows.start, direction * layer.hidden_size]
        if args.plan.requires_input_grad:
            args.grad = &context.grad[rows.start, 0]
            if not direction:
                memset(args.grad, 0, args.rows * context.grad.shape[1] * context.kernels.itemsize)
        if context.requires_parameter_grads:
            for index in range(RECURRENT_PARAMETER_COUNT):
                parameter_grads[index] = context.get_gradient(
                    direction * RECURRENT_PARAMETER_COUNT + index, rows.partition_index)
            args.parameter_grads = parameter_grads
        context.kernels.run_recurrent_backward(&args)
    restore_subnormals(mode)


cdef void advance_stream(AnyContext context, RowRange rows) noexcept nogil:
    cdef unsigned long mode = flush_subnormals()
    cdef RecurrentArgs args = make_args(context, rows, 0)
    args.rows, args.steps = 1, args.rows
    args.out, args.state = &context.out[rows.start, 0], &context.state[0]
    context.kernels.run_recurrent(&args)
    restore_subnormals(mode)


cdef void pack(AnyContext context, int task_index) noexcept nogil:
    """The tasks are [forward, backward][direction]."""
    cdef const RecurrentPlan* plan = &(<RecurrentLayout>context.layout).plan
    cdef Py_ssize_t direction_count = (<RecurrentLayout>context.layout).direction_count
    cdef Py_ssize_t direction = task_index % direction_count, index
    cdef const void* parameters[RECURRENT_PARAMETER_COUNT]
    for index in range(RECURRENT_PARAMETER_COUNT):
        parameters[index] = context.get_parameter(direction * RECURRENT_PARAMETER_COUNT + index)
    context.kernels.pack_recurrent(plan, parameters, task_index >= direction_count,
                                   &context.prepared[direction * plan.packed_size])


cdef class Recurrent(Layer):
    """The base of `LSTM` and `GRU`."""

    _input_counts = (1, 2)
    _ignores_padding = True

    cdef readonly Py_ssize_t input_size, hidden_size
    cdef readonly bint return_sequences, bidirectional
    cdef CellKind kind

    def __init__(self, input_size: int, hidden_size: int, *, return_sequences: bool = True,
                 bidirectional: bool = False, rng: Seed = None) -> None:
        Layer.__init__(self)
        input_size = validate_integer("input_size", input_size)
        hidden_size = validate_integer("hidden_size", hidden_size)
        self.return_sequences, self.bidirectional = return_sequences, bidirectional
        gate_units = self._gate_count * hidden_size
        for suffix in ("", "_reverse")[:1 + self.bidirectional]:
            self._declare(f"weight_ih{suffix}", (gate_units, input_size), order=(1, 0))
            self._declare(f"weight_hh{suffix}", (gate_units, hidden_size), order=(1, 0))
            self._declare(f"bias_ih{suffix}", (gate_units,))
            self._declare(f"bias_hh{suffix}", (gate_units,))
        if not rebuilding.get():
            rng, bound = get_generator(rng), 1 / math.sqrt(hidden_size)
            for parameter in self._get_parameters():
                parameter.value[...] = rng.uniform(-bound, bound, parameter.value.shape)
        self.input_size, self.hidden_size = input_size, hidden_size

    @property
    def _gate_count(self) -> int:
        return 4 if self.kind == LSTM_CELL_KIND else 3

    @property
    def name(self) -> str:
        return (f"{'bidirectional ' * self.bidirectional}{type(self).__name__.lower()} "
                f"{self.input_size} -> {self.hidden_size}")

    def config(self) -> dict[str, Any]:
        return {"input_size": self.input_size, "hidden_size": self.hidden_size,
                "return_sequences": self.return_sequences, "bidirectional": self.bidirectional}

    def _check_built(self) -> None:
        if not self.hidden_size:
            raise ValueError(f"the constructor of this {type(self).__name__} has not run")

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        self._check_built()
        if len(shape) != 2 or shape[1] != self.input_size:
            raise self._make_shape_error(f"samples of shape (steps, {self.input_size})", shape)
        features = self.hidden_size * (1 + self.bidirectional)
        return (shape[0], features) if self.return_sequences else (features,)

    def _trace(self, tracer: Tracer, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        shape = self._output_shape(x.shape)
        if lengths is None:
            return tracer.apply(self, x, shape=shape)
        return tracer.apply(self, x, trace_lengths(self, tracer, x, lengths), shape=shape)

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        gate_units = self._gate_count * self.hidden_size * (1 + self.bidirectional)
        return 2 * shape[0] * gate_units * (self.input_size + self.hidden_size)

    def _create_streaming_operation(self) -> Operation:
        """Return an operation on the same parameters whose rows are the steps of one stream."""
        return RecurrentStream(self)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return get_requirements(self, op_context, op_context.rows <= MAX_GEMV_ROWS)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            forward(self, <Context64>context, rows)
        else:
            forward(self, <Context32>context, rows)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            backward(self, <Context64>context, rows)
        else:
            backward(self, <Context32>context, rows)

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        if context.is_double:
            pack(<Context64>context, task_index)
        else:
            pack(<Context32>context, task_index)


cdef object get_requirements(Recurrent layer, object op_context, bint uses_gemv):
    cdef RecurrentLayout layout = RecurrentLayout()
    cdef RecurrentPlan* plan = &layout.plan
    plan.kind, plan.input_size, plan.hidden_size = layer.kind, layer.input_size, layer.hidden_size
    plan.uses_gemv, plan.requires_backward = uses_gemv, op_context.requires_backward
    plan.requires_input_grad = any(op_context.input_grads[:1])
    get_kernels(op_context.dtype).plan_recurrent(plan)
    layout.steps, layout.direction_count = op_context.shape[0], 1 + layer.bidirectional
    layout.returns_sequences = layer.return_sequences

    step_count = op_context.shape[0] * layout.direction_count
    # An odd number of cache lines per row spreads the rows of a group over the cache's sets.
    line_size = 64 // op_context.dtype.itemsize
    saved_size = ((step_count * plan.saved_step_size + line_size - 1) // line_size | 1) * line_size
    return Requirements(
        cycles=step_count * op_context.count_vectors(plan.columns) * (
            0.5 * (layer.input_size + layer.hidden_size) + CYCLES_PER_GATE_VECTOR),
        backward_reads=("x",), preferred_rows=plan.group_rows, layout=layout,
        saved_size=saved_size if plan.requires_backward else 0, scratch_size=plan.scratch_size,
        prepare_tasks=layout.direction_count * (1 + plan.requires_backward),
        prepared_size=layout.direction_count * plan.packed_size,
        prepared_format=(uses_gemv, plan.requires_backward, plan.requires_input_grad),
    )


@cython.final
cdef class RecurrentStream(Operation):
    """Runs a causal `LSTM` or `GRU` with the rows as consecutive steps, on one thread."""

    cdef Recurrent layer

    def __cinit__(self, Recurrent layer not None) -> None:
        layer._check_built()
        if layer.bidirectional or not layer.return_sequences:
            reason = ("its reverse direction reads later steps" if layer.bidirectional
                      else "with return_sequences=False it has no output for each step")
            raise ValueError(f"{layer.name} is not causal: {reason}")
        self.layer = layer

    @property
    def _parameter_owner(self) -> Operation:
        return self.layer

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        requirements = get_requirements(self.layer, op_context, True)
        return requirements._replace(
            state_size=2 * (<RecurrentLayout>requirements.layout).plan.padded_size)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            advance_stream(<Context64>context, rows)
        else:
            advance_stream(<Context32>context, rows)

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        self.layer.run_prepare(context, task_index)


@cython.final
cdef class LSTM(Recurrent):
    """Long short-term memory over ``(batch, steps, input_size)``, from a zero state.

    In a `Model`, ``layer(x, lengths)`` also takes each row's length, from 1 to ``steps``. Later
    steps are ignored, and their outputs are 0.

    Parameters
    ----------
    input_size, hidden_size : int
    return_sequences : bool
        Return the hidden state of every step. Otherwise, only the final one.
    bidirectional : bool
        Also run from the last step to the first, and append that direction's features.
    rng : int or numpy.random.Generator, optional

    Attributes
    ----------
    weight_ih : numpy.ndarray of shape (4 * hidden_size, input_size)
        The gates are in PyTorch's order: input, forget, cell, output.
    weight_hh : numpy.ndarray of shape (4 * hidden_size, hidden_size)
    bias_ih, bias_hh : numpy.ndarray of shape (4 * hidden_size,)
        The reverse direction's four parameters end in ``_reverse``.
    """

    def __cinit__(self, *args: Any, **kwargs: Any) -> None:
        self.kind = LSTM_CELL_KIND


@cython.final
cdef class GRU(Recurrent):
    """Gated recurrent units over ``(batch, steps, input_size)``, from a zero state.

    In a `Model`, ``layer(x, lengths)`` also takes each row's length, from 1 to ``steps``. Later
    steps are ignored, and their outputs are 0.

    Parameters
    ----------
    input_size, hidden_size : int
    return_sequences : bool
        Return the hidden state of every step. Otherwise, only the final one.
    bidirectional : bool
        Also run from the last step to the first, and append that direction's features.
    rng : int or numpy.random.Generator, optional

    Attributes
    ----------
    weight_ih : numpy.ndarray of shape (3 * hidden_size, input_size)
        The gates are in PyTorch's order: reset, update, new.
    weight_hh : numpy.ndarray of shape (3 * hidden_size, hidden_size)
    bias_ih, bias_hh : numpy.ndarray of shape (3 * hidden_size,)
        The reverse direction's four parameters end in ``_reverse``.
    """

    def __cinit__(self, *args: Any, **kwargs: Any) -> None:
        self.kind = GRU_CELL_KIND
