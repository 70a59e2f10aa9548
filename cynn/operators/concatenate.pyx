"""Concatenation. Each input is a matrix whose rows are copied into a range of the output's."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from cynn.arguments import validate_integer
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer

cimport cython

from cynn.engine.operation cimport (
    INPUT, INPUT_GRAD, AnyContext, Context32, Context64, KernelContext, RowRange,
)
from cynn.layers.base cimport Layer

cdef enum:
    BLOCK_COUNT  # in one sample: the product of the sizes before the axis


@cython.final
cdef class ColumnOffsets:
    cdef const Py_ssize_t[::1] offsets  # of each input in a block of the output, and then its size


cdef void copy_columns(AnyContext context, RowRange rows, bint is_backward) noexcept nogil:
    cdef const Py_ssize_t* offsets = &(<ColumnOffsets>context.layout).offsets[0]
    cdef Py_ssize_t index, width, count = (<ColumnOffsets>context.layout).offsets.shape[0] - 1
    cdef Py_ssize_t block_count = (rows.stop - rows.start) * context.sizes[BLOCK_COUNT]
    for index in range(count):
        width = offsets[index + 1] - offsets[index]
        operand = context.get_operand(INPUT_GRAD if is_backward else INPUT, index, rows.start)
        if not is_backward:
            context.kernels.copy_matrix(operand, width, &context.out[rows.start, offsets[index]],
                                        offsets[count], block_count, width)
        elif operand:
            context.kernels.copy_matrix(&context.next_grad[rows.start, offsets[index]],
                                        offsets[count], operand, width, block_count, width)


@cython.final
cdef class Concatenate(Layer):
    """Join tensors along `axis`, which counts the batch axis."""

    _input_counts = None
    _accepts_float64 = True

    cdef readonly Py_ssize_t axis

    def __init__(self, axis: int) -> None:
        Layer.__init__(self)
        self.axis = validate_integer("axis", axis)

    def config(self) -> dict[str, Any]:
        return {"axis": self.axis}

    @property
    def _expression_key(self) -> Hashable:
        return Concatenate, self.axis

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return 0

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> Tensor:
        shapes, axis = [x.shape for x in inputs], self.axis - 1
        other_sizes = {(shape[:axis], shape[axis + 1:]) for shape in shapes}
        if len(other_sizes) != 1 or min(map(len, shapes)) <= axis:
            raise ValueError(f"concatenate along axis {self.axis} expects all other sizes to be "
                             f"equal, got the shapes {[(None, *shape) for shape in shapes]}")
        before, after = other_sizes.pop()
        size = sum([shape[axis] for shape in shapes])
        return tracer.apply(self, *inputs, shape=(*before, size, *after))

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        block_count = math.prod(op_context.shape[:self.axis - 1])
        widths = [math.prod(shape) // block_count for shape in op_context.input_shapes]
        cdef ColumnOffsets layout = ColumnOffsets()
        layout.offsets = np.cumsum([0, *widths], dtype=np.intp)
        vectors = sum([op_context.count_vectors(width) for width in widths])
        return Requirements(cycles=2 * block_count * vectors, backward_reads=(),
                            sizes=(block_count,), layout=layout)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            copy_columns(<Context64>context, rows, False)
        else:
            copy_columns(<Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            copy_columns(<Context64>context, rows, True)
        else:
            copy_columns(<Context32>context, rows, True)
