"""Elementwise functions of one or two tensors of the same shape."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.arguments import validate_choice
from cynn.engine.parameter import Parameter
from cynn.engine.requirements import OpContext, Requirements
from cynn.operators import parameter_binary

cimport cython
cimport numpy as cnp

from cynn.engine.operation cimport (
    INPUT, INPUT_GRAD, AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)
from cynn.kernels cimport table as kinds
from cynn.kernels.table cimport ActivationParams, BinaryKind
from cynn.layers.activations cimport Activation
from cynn.layers.base cimport Layer

cnp.import_array()

cdef dict UNARY_KINDS = {
    "exp": kinds.EXP, "log": kinds.LOG, "sqrt": kinds.SQRT, "sin": kinds.SIN, "cos": kinds.COS,
    "tanh": kinds.TANH, "abs": kinds.ABS, "power": kinds.POWER, "clip": kinds.CLIP,
    "affine": kinds.AFFINE,
}
cdef dict BINARY_KINDS = {
    "add": kinds.ADD, "subtract": kinds.SUBTRACT, "multiply": kinds.MULTIPLY,
    "divide": kinds.DIVIDE, "power": kinds.POW, "maximum": kinds.MAXIMUM_OF,
    "minimum": kinds.MINIMUM_OF, "step": kinds.GREATER_STEP,
}
cdef Py_ssize_t CONSTANT_BLOCK_SIZE = 512  # a constant is repeated over rows up to this size


@cython.final
cdef class Unary(Activation):
    """A function of one tensor and up to two numbers.

    "power" is ``x**a``, "clip" limits to [a, b], and "affine" is ``a * x + b``.
    """

    cdef readonly str function

    def __init__(self, function: str, a: float = 0, b: float = 0) -> None:
        Layer.__init__(self)
        self.function = validate_choice("function", function, UNARY_KINDS)
        self.activation = ActivationParams(UNARY_KINDS[function], a, b)
        if function == "clip" and not a <= b:
            raise ValueError(f"clip needs min <= max, got {a} and {b}")

    @property
    def name(self) -> str:
        return self.function

    def config(self) -> dict[str, Any]:
        return {"function": self.function, "a": self.activation.parameter,
                "b": self.activation.second_parameter}

    @property
    def _accepts_float64(self) -> bool:
        return self.activation.kind == kinds.AFFINE or self.activation.kind == kinds.CLIP

    @property
    def _centers_input(self) -> bool:
        return self.activation.kind == kinds.AFFINE and self.activation.second_parameter != 0


cdef void compute_binary(Binary binary, AnyContext context, RowRange rows,
                         bint is_backward) noexcept nogil:
    cdef Py_ssize_t row = rows.start, count
    cdef Py_ssize_t width = context.next_grad.shape[1] if is_backward else context.out.shape[1]
    cdef Py_ssize_t block_rows = context.sizes[0] if binary.has_constant else rows.stop - row
    while row < rows.stop:
        count = min(block_rows, rows.stop - row) * width
        a, b = context.get_operand(INPUT, 0, row), context.get_operand(INPUT, 1, row)
        a_grad = context.get_operand(INPUT_GRAD, 0, row)
        b_grad = context.get_operand(INPUT_GRAD, 1, row)
        if binary.has_constant:
            if AnyContext is Context32:
                b = <float*>cnp.PyArray_DATA(<cnp.ndarray>context.layout)
            else:
                b = <double*>cnp.PyArray_DATA(<cnp.ndarray>context.layout)
        if binary.constant_first:
            a, b, a_grad, b_grad = b, a, b_grad, a_grad
        if is_backward:
            context.kernels.apply_binary_backward(binary.kind, a, b, &context.next_grad[row, 0],
                                                  a_grad, b_grad, count)
        else:
            context.kernels.apply_binary(binary.kind, a, b, &context.out[row, 0], count)
        row += block_rows


@cython.final
cdef class Binary(Operation):
    """A function of two tensors, or of one and a constant that broadcasts to its shape.

    "step" is 1 where the first operand is greater, 0.5 where they are equal, and otherwise 0.
    """

    cdef BinaryKind kind
    cdef readonly str function
    cdef readonly object constant
    cdef readonly bint constant_first
    cdef bint has_constant

    def __init__(self, function: str, constant: NDArray[Any] | None = None,
                 constant_first: bool = False) -> None:
        self.function, self.kind = function, BINARY_KINDS[function]
        self.constant, self.has_constant = constant, constant is not None
        self.constant_first = constant_first and self.has_constant

    @property
    def name(self) -> str:
        return self.function

    @property
    def _expression_key(self) -> Hashable:
        return self.function, id(self.constant), self.constant_first

    @property
    def _accepts_float64(self) -> bool:
        return self.kind <= kinds.DIVIDE

    @property
    def _centers_input(self) -> bool:
        return self.kind == kinds.SUBTRACT or (self.kind == kinds.ADD and self.has_constant)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        block_rows = min(max(CONSTANT_BLOCK_SIZE // op_context.width, 1), op_context.rows)
        block = None
        if self.has_constant:
            with np.errstate(over="ignore"):
                block = np.broadcast_to(self.constant, (block_rows, *op_context.shape)).astype(
                    op_context.dtype, order="C")
        return Requirements(cycles=op_context.vectors * (40 if self.kind == kinds.POW else 3),
                            backward_reads=() if self.kind <= kinds.SUBTRACT else ("x",),
                            sizes=(block_rows,), layout=block)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_binary(self, <Context64>context, rows, False)
        else:
            compute_binary(self, <Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_binary(self, <Context64>context, rows, True)
        else:
            compute_binary(self, <Context32>context, rows, True)


@cython.final
cdef class ParameterProduct(Operation):
    """``x * parameter`` over the last axis, for the parameter `index` of `layer`."""

    cdef readonly object layer, parameter

    def __init__(self, layer: Layer, index: int) -> None:
        self.layer, self.parameter = layer, layer._get_parameters()[index]

    @property
    def _parameter_owner(self) -> Operation:
        return self.layer

    @property
    def _expression_key(self) -> Hashable:
        return ParameterProduct, self.parameter

    def _get_parameters(self) -> tuple[Parameter, ...]:
        return (self.parameter,)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        size = self.parameter.storage.size
        return parameter_binary.get_requirements(op_context, "multiply", size)
