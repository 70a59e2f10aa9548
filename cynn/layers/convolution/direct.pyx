"""A convolution's forward and backward passes, as the products of indirect_gemm.pyx."""

from cynn.engine.requirements import OpContext, Requirements
from cynn.layers.window import Axis

cimport cython

from cynn.engine.operation cimport (
    FORWARD, AnyContext, Context32, Context64, KernelContext, Operation, Phase, RowRange,
    split_rows,
)
from cynn.kernels.cpu cimport flush_subnormals, restore_subnormals
from cynn.layers.convolution.indirect_gemm cimport (
    BIAS, WEIGHT, Operands, accumulate_bias_grad, accumulate_weight_grad, convolve,
    convolve_transposed, make_operands, pack_weights,
)
from cynn.layers.convolution.tables cimport IndirectionTables


cdef void forward(IndirectionTables tables, AnyContext context, RowRange rows) noexcept nogil:
    cdef Operands operands = make_operands(context, rows, &context.x[rows.start, 0],
                                           &context.out[rows.start, 0])
    operands.bias, operands.activation = <char*>context.get_parameter(BIAS), context.activation
    convolve(tables, operands)


cdef void backward(IndirectionTables tables, AnyContext context, RowRange rows) noexcept nogil:
    cdef unsigned long float_mode = flush_subnormals()
    next_grad = &context.next_grad[rows.start, 0]
    if context.requires_parameter_grads:
        accumulate_weight_grad(
            tables, make_operands(context, rows, &context.x[rows.start, 0], next_grad),
            context.get_gradient(WEIGHT, rows.partition_index))
        accumulate_bias_grad(context, rows, tables.out_channels)
    if context.requires_input_grad:
        convolve_transposed(
            tables, make_operands(context, rows, &context.grad[rows.start, 0], next_grad))
    restore_subnormals(float_mode)


cdef void prepare(IndirectionTables tables, AnyContext context) noexcept nogil:
    pack_weights(tables, context.kernels, context.get_parameter(WEIGHT),
                 context.get_parameter(BIAS), &context.prepared[0])


@cython.final
cdef class DirectConvolution(Operation):
    cdef RowRange get_partition(self, KernelContext context, Phase phase, RowRange batch,
                                int partition_index) noexcept nogil:
        """With fewer images than partitions, each partition computes part of every image."""
        if phase == FORWARD and batch.stop - batch.start < batch.partition_count:
            return RowRange(batch.start, batch.stop, partition_index, batch.partition_count)
        return split_rows(batch, partition_index)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            forward(<IndirectionTables>context.layout, <Context64>context, rows)
        else:
            forward(<IndirectionTables>context.layout, <Context32>context, rows)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            backward(<IndirectionTables>context.layout, <Context64>context, rows)
        else:
            backward(<IndirectionTables>context.layout, <Context32>context, rows)

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        if context.is_double:
            prepare(<IndirectionTables>context.layout, <Context64>context)
        else:
            prepare(<IndirectionTables>context.layout, <Context32>context)


def get_requirements(op_context: OpContext, height: Axis, width: Axis, groups: int) -> Requirements:
    tables = IndirectionTables(op_context, height, width, groups)
    return tables.create_requirements(op_context)._replace(implementation=DirectConvolution())
