"""Elementwise functions. Each one's value and derivatives are in kernels/activation.pxi."""

from collections.abc import Hashable
from typing import Any

from cynn.arguments import validate_choice, validate_real
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer

cimport cython

from cynn.engine.operation cimport (
    OUTPUT, OUTPUT_GRAD, AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)
from cynn.kernels cimport table as kinds


cdef inline bint backward_reads_output(ActivationParams activation) noexcept nogil:
    # With a non-negative slope, a LeakyReLU's output has the sign of its input.
    return activation.kind <= kinds.TANH or (activation.kind == kinds.LEAKY_RELU
                                             and activation.parameter >= 0)


cdef inline double count_cycles_per_vector(ActivationParams activation) noexcept:
    return 2 if activation.kind <= kinds.RELU or activation.kind >= kinds.ABS else 10


cdef void forward(ActivationParams activation, AnyContext context, RowRange rows) noexcept nogil:
    context.kernels.activate(activation, &context.x[rows.start, 0], &context.out[rows.start, 0],
                             (rows.stop - rows.start) * context.x.shape[1])


cdef void backward(ActivationParams activation, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t row = rows.start
    saved = &context.out[row, 0] if backward_reads_output(activation) else &context.x[row, 0]
    context.kernels.activate_backward(activation, saved, &context.next_grad[row, 0],
                                      &context.grad[row, 0],
                                      (rows.stop - row) * context.grad.shape[1])


cdef class Activation(Layer):
    """The base of the elementwise layers."""

    @property
    def _activation_params(self) -> tuple[int, float, float]:
        return (<int>self.activation.kind, self.activation.parameter,
                self.activation.second_parameter)

    @property
    def _is_monotonic(self) -> bool:
        """It never decreases, and is constant only where its derivative is zero."""
        return self.activation.parameter >= 0 and (self.activation.kind <= kinds.ELU
                                                   or self.activation.kind == kinds.SOFTPLUS)

    @property
    def _expression_key(self) -> Hashable:
        return self._activation_params

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(
            cycles=op_context.vectors * count_cycles_per_vector(self.activation),
            backward_reads=("out",) if backward_reads_output(self.activation) else ("x",))

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            forward(self.activation, <Context64>context, rows)
        else:
            forward(self.activation, <Context32>context, rows)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            backward(self.activation, <Context64>context, rows)
        else:
            backward(self.activation, <Context32>context, rows)


cdef void compute_derivatives(ActivationDerivatives operation, AnyContext context, RowRange rows,
                              bint is_backward) noexcept nogil:
    cdef Py_ssize_t row = rows.start, count = (rows.stop - row) * context.x.shape[1]
    cdef void* arrays[3]
    cdef int order, index
    for order in range(3):
        index = operation.output_indices[order]
        arrays[order] = NULL if index < 0 else context.get_operand(
            OUTPUT_GRAD if is_backward else OUTPUT, index, row)
    if is_backward:
        context.kernels.activate_derivatives_backward(
            operation.activation.activation, &context.x[row, 0], <const void**>arrays,
            &context.grad[row, 0], count)
    else:
        context.kernels.activate_derivatives(operation.activation.activation, &context.x[row, 0],
                                             arrays, count)


@cython.final
cdef class ActivationDerivatives(Operation):
    """One output for each of `orders`, from 0 to 2: that derivative of `activation` at x."""

    cdef readonly Activation activation
    cdef readonly tuple orders
    cdef int output_indices[3]

    def __cinit__(self, Activation activation not None: Activation,
                  tuple orders not None: tuple[int, ...]) -> None:
        self.activation, self.orders = activation, orders
        self.output_indices = [orders.index(order) if order in orders else -1 for order in range(3)]

    @property
    def name(self) -> str:
        return f"derivative of {self.activation.name}"

    @property
    def _expression_key(self) -> Hashable:
        return self.activation._activation_params, self.orders

    def _merge_with(self, other: Operation) -> Operation | None:
        if isinstance(other, ActivationDerivatives):
            activation, orders = other.activation, other.orders
        else:
            activation, orders = other, (0,)
        if activation._activation_params != self.activation._activation_params:
            return None
        return ActivationDerivatives(self.activation, orders + self.orders)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        cycles = count_cycles_per_vector(self.activation.activation) + 2 * len(self.orders)
        return Requirements(cycles=op_context.vectors * cycles, backward_reads=("x",))

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_derivatives(self, <Context64>context, rows, False)
        else:
            compute_derivatives(self, <Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_derivatives(self, <Context64>context, rows, True)
        else:
            compute_derivatives(self, <Context32>context, rows, True)


@cython.final
cdef class Identity(Activation):
    """``x``."""

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor:
        return x


@cython.final
cdef class ReLU(Activation):
    """``max(x, 0)``. Its derivative at 0 is 0."""

    def __cinit__(self) -> None:
        self.activation.kind = kinds.RELU


@cython.final
cdef class Sigmoid(Activation):
    """``1 / (1 + exp(-x))``."""

    _outputs_probabilities = True

    def __cinit__(self) -> None:
        self.activation.kind = kinds.SIGMOID


@cython.final
cdef class Tanh(Activation):
    """``tanh(x)``."""

    def __cinit__(self) -> None:
        self.activation.kind = kinds.TANH


@cython.final
cdef class LeakyReLU(Activation):
    """``x`` above zero, ``negative_slope * x`` below.

    Parameters
    ----------
    negative_slope : float
    """

    def __init__(self, negative_slope: float = 0.01) -> None:
        Layer.__init__(self)
        self.activation.kind = kinds.LEAKY_RELU
        self.activation.parameter = validate_real("negative_slope", negative_slope)

    def config(self) -> dict[str, Any]:
        return {"negative_slope": self.activation.parameter}


@cython.final
cdef class ELU(Activation):
    """``x`` above zero, ``alpha * (exp(x) - 1)`` below.

    Parameters
    ----------
    alpha : float
    """

    def __init__(self, alpha: float = 1.0) -> None:
        Layer.__init__(self)
        self.activation = ActivationParams(kinds.ELU, validate_real("alpha", alpha), 0)

    def config(self) -> dict[str, Any]:
        return {"alpha": self.activation.parameter}


@cython.final
cdef class GELU(Activation):
    """``x`` times the standard normal distribution function of ``x``.

    Parameters
    ----------
    approximate : {"none", "tanh"}
    """

    def __init__(self, approximate: str = "none") -> None:
        Layer.__init__(self)
        exact = validate_choice("approximate", approximate, ["none", "tanh"]) == "none"
        self.activation.kind = kinds.GELU if exact else kinds.GELU_TANH

    def config(self) -> dict[str, Any]:
        return {"approximate": "none" if self.activation.kind == kinds.GELU else "tanh"}


@cython.final
cdef class Softplus(Activation):
    """``log(1 + exp(x))``."""

    def __cinit__(self) -> None:
        self.activation.kind = kinds.SOFTPLUS


@cython.final
cdef class Swish(Activation):
    """``x * sigmoid(x)``, also called SiLU."""

    def __cinit__(self) -> None:
        self.activation.kind = kinds.SWISH


@cython.final
cdef class HardSwish(Activation):
    """``x * clip((x + 3) / 6, 0, 1)``."""

    def __cinit__(self) -> None:
        self.activation.kind = kinds.HARD_SWISH


@cython.final
cdef class Mish(Activation):
    """``x * tanh(softplus(x))``."""

    def __cinit__(self) -> None:
        self.activation.kind = kinds.MISH
