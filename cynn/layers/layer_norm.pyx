"""Layer normalisation. Backward recomputes the statistics, which is cheaper than saving them."""

from typing import Any

from cynn.arguments import validate_integer, validate_real
from cynn.engine.requirements import OpContext, Requirements

cimport cython

from cynn.engine.operation cimport AnyContext, Context32, Context64, KernelContext, RowRange
from cynn.layers.base cimport Layer

cdef enum:
    GAMMA, BETA


cdef void forward(LayerNorm layer, AnyContext context, RowRange rows) noexcept nogil:
    context.kernels.normalize_rows(
        &context.x[rows.start, 0], context.get_parameter(GAMMA), context.get_parameter(BETA),
        &context.out[rows.start, 0], (rows.stop - rows.start) * context.sizes[0], layer.features,
        layer.eps)


cdef void backward(LayerNorm layer, AnyContext context, RowRange rows) noexcept nogil:
    context.kernels.normalize_rows_backward(
        &context.x[rows.start, 0], context.get_parameter(GAMMA), &context.next_grad[rows.start, 0],
        &context.grad[rows.start, 0] if context.requires_input_grad else NULL,
        context.get_gradient(GAMMA, rows.partition_index),
        context.get_gradient(BETA, rows.partition_index),
        (rows.stop - rows.start) * context.sizes[0], layer.features, layer.eps)


@cython.final
cdef class LayerNorm(Layer):
    """Normalise over the last axis, then scale by `gamma` and shift by `beta`.

    Parameters
    ----------
    features : int
    eps : float
    """

    cdef readonly Py_ssize_t features
    cdef readonly double eps

    def __init__(self, features: int, *, eps: float = 1e-5) -> None:
        Layer.__init__(self)
        shape, self.eps = (validate_integer("features", features),), validate_real("eps", eps, 0)
        self._declare("gamma", shape).fill(1)
        self._declare("beta", shape)
        self.features = shape[0]

    @property
    def name(self) -> str:
        return f"layernorm {self.features}"

    def config(self) -> dict[str, Any]:
        return {"features": self.features, "eps": self.eps}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._check_features(shape, self.features)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        position_count = op_context.width // self.features
        return Requirements(
            cycles=position_count * (20 + 4 * op_context.count_vectors(self.features)),
            backward_reads=("x",), sizes=(position_count,),
        )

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
