"""Lookup tables: by index, and by position in a sequence."""

from typing import Any

from cynn.arguments import validate_integer
from cynn.engine.primitives import CheckIndices
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.initializers import initialize
from cynn.seeding import Seed

cimport cython
from libc.string cimport memcpy, memset

from cynn.engine.operation cimport AnyContext, Context32, Context64, KernelContext, RowRange
from cynn.layers.base cimport Layer

cdef enum:
    WEIGHT

cdef Py_ssize_t MAX_EMBEDDINGS = 1 << 24  # an index is stored in a float32


cdef void gather_embeddings(Embedding layer, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t i, width = layer.embedding_dim
    indices, out = &context.x[rows.start, 0], &context.out[rows.start, 0]
    weight = context.get_parameter(WEIGHT)
    for i in range((rows.stop - rows.start) * context.x.shape[1]):
        memcpy(out + i * width, weight + <Py_ssize_t>indices[i] * width, width * sizeof(out[0]))


cdef void accumulate_weight_grad(Embedding layer, AnyContext context, RowRange rows) noexcept nogil:
    """Each partition reads all indices, and sums the gradients of its own range of entries."""
    cdef Py_ssize_t i, index, width = layer.embedding_dim
    cdef Py_ssize_t start = layer.num_embeddings * rows.partition_index // rows.partition_count
    cdef Py_ssize_t stop = layer.num_embeddings * (rows.partition_index + 1) // rows.partition_count
    indices, next_grad = &context.x[rows.start, 0], &context.next_grad[rows.start, 0]
    grad = context.get_gradient(WEIGHT, 0)
    if context.uninitialized_gradients >> WEIGHT & 1:
        memset(grad + start * width, 0, (stop - start) * width * sizeof(grad[0]))
    for i in range((rows.stop - rows.start) * context.x.shape[1]):
        index = <Py_ssize_t>indices[i]
        if start <= index < stop and index != layer.padding_index:
            context.kernels.axpby(grad + index * width, 1, next_grad + i * width, 1,
                                  grad + index * width, width)


@cython.final
cdef class Embedding(Layer):
    """``weight[x]``: from indices of shape ``(batch, ...)`` to ``(batch, ..., embedding_dim)``.

    An index that is not an integer in ``range(num_embeddings)`` raises ValueError.

    Parameters
    ----------
    num_embeddings : int
        At most ``2**24``.
    embedding_dim : int
    padding_idx : int, optional
        This entry starts at zero, and gets no gradient.
    rng : int or numpy.random.Generator, optional

    Attributes
    ----------
    weight : numpy.ndarray of shape (num_embeddings, embedding_dim)
        Initially standard normal.
    """

    _core_axis_count = 0

    cdef readonly Py_ssize_t num_embeddings, embedding_dim
    cdef Py_ssize_t padding_index  # or -1

    def __init__(self, num_embeddings: int, embedding_dim: int, *, padding_idx: int | None = None,
                 rng: Seed = None) -> None:
        Layer.__init__(self)
        count = validate_integer("num_embeddings", num_embeddings, 1, MAX_EMBEDDINGS)
        shape = count, validate_integer("embedding_dim", embedding_dim)
        self.padding_index = -1 if padding_idx is None else validate_integer(
            "padding_idx", padding_idx, -count, count - 1) % count
        weight = self._declare("weight", shape)
        initialize(weight, lambda shape, rng: rng.standard_normal(shape, "float32"), rng)
        if padding_idx is not None:
            weight[self.padding_index] = 0
        self.num_embeddings, self.embedding_dim = shape

    @property
    def padding_idx(self) -> int | None:
        """The entry that gets no gradient, if any."""
        return None if self.padding_index < 0 else self.padding_index

    @property
    def name(self) -> str:
        return f"embedding {self.num_embeddings} -> {self.embedding_dim}"

    def config(self) -> dict[str, Any]:
        return {"num_embeddings": self.num_embeddings, "embedding_dim": self.embedding_dim,
                "padding_idx": self.padding_idx}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape, self.embedding_dim)

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return 0

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor:
        check = CheckIndices(0, self.num_embeddings - 1, f"the indices of {self.name}")
        return tracer.apply(self, tracer.apply(check, x), shape=self._output_shape(x.shape))

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(
            cycles=op_context.width * (10 + 2 * op_context.count_vectors(self.embedding_dim)),
            backward_reads=("x",), defers_parameter_grads=True,
        )

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            gather_embeddings(self, <Context64>context, rows)
        else:
            gather_embeddings(self, <Context32>context, rows)

    cdef void run_parameter_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            accumulate_weight_grad(self, <Context64>context, rows)
        else:
            accumulate_weight_grad(self, <Context32>context, rows)


cdef void add_positions(AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(rows.start, rows.stop):
        context.kernels.axpby(&context.x[row, 0], 1, context.get_parameter(WEIGHT), 1,
                              &context.out[row, 0], context.x.shape[1])


cdef void add_positions_backward(AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t count = rows.stop - rows.start, width = context.next_grad.shape[1]
    next_grad = &context.next_grad[rows.start, 0]
    if context.requires_input_grad:
        memcpy(&context.grad[rows.start, 0], next_grad, count * width * sizeof(next_grad[0]))
    if context.requires_parameter_grads:
        context.kernels.reduce_sum_rows(next_grad, count, width, width,
                                        context.get_gradient(WEIGHT, rows.partition_index), True)


@cython.final
cdef class PositionalEmbedding(Layer):
    """``x + weight[:steps]``, for `x` of shape ``(batch, steps, embedding_dim)``.

    Parameters
    ----------
    max_length : int
        The largest number of steps.
    embedding_dim : int
    rng : int or numpy.random.Generator, optional

    Attributes
    ----------
    weight : numpy.ndarray of shape (max_length, embedding_dim)
        Initially normal, with a standard deviation of 0.02.
    """

    cdef readonly Py_ssize_t max_length, embedding_dim

    def __init__(self, max_length: int, embedding_dim: int, *, rng: Seed = None) -> None:
        Layer.__init__(self)
        shape = (validate_integer("max_length", max_length),
                 validate_integer("embedding_dim", embedding_dim))
        initialize(self._declare("weight", shape),
                   lambda shape, rng: 0.02 * rng.standard_normal(shape, "float32"), rng)
        self.max_length, self.embedding_dim = shape

    @property
    def name(self) -> str:
        return f"positionalembedding {self.max_length} x {self.embedding_dim}"

    def config(self) -> dict[str, Any]:
        return {"max_length": self.max_length, "embedding_dim": self.embedding_dim}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[1:] != (self.embedding_dim,) or shape[0] > self.max_length:
            raise self._make_shape_error(
                f"(steps, {self.embedding_dim}) with at most {self.max_length} steps", shape)
        return shape

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(cycles=3 * op_context.vectors, backward_reads=())

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            add_positions(<Context64>context, rows)
        else:
            add_positions(<Context32>context, rows)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            add_positions_backward(<Context64>context, rows)
        else:
            add_positions_backward(<Context32>context, rows)
