"""A transposed convolution's passes: those of the convolution from its output to its input.

Forward is that convolution's input gradient, and the input gradient is its forward. `prepared`
holds the packed weights, then the bias once for each column of the kernel.
"""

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
    cdef Operands operands = make_operands(context, rows, &context.out[rows.start, 0],
                                           &context.x[rows.start, 0])
    operands.activation = context.activation
    if context.get_parameter(BIAS):
        operands.bias = <char*>&context.prepared[tables.packed_size]
    convolve_transposed(tables, operands)


cdef void backward(IndirectionTables tables, AnyContext context, RowRange rows) noexcept nogil:
    cdef unsigned long float_mode = flush_subnormals()
    next_grad = &context.next_grad[rows.start, 0]
    if context.requires_parameter_grads:
        accumulate_weight_grad(
            tables, make_operands(context, rows, next_grad, &context.x[rows.start, 0]),
            context.get_gradient(WEIGHT, rows.partition_index))
        accumulate_bias_grad(context, rows, tables.window.channels)
    if context.requires_input_grad:
        convolve(tables, make_operands(context, rows, next_grad, &context.grad[rows.start, 0]))
    restore_subnormals(float_mode)


cdef void prepare(IndirectionTables tables, AnyContext context) noexcept nogil:
    cdef Py_ssize_t channels = tables.window.channels
    pack_weights(tables, context.kernels, context.get_parameter(WEIGHT), NULL, &context.prepared[0])
    if context.get_parameter(BIAS):
        context.kernels.copy_matrix(context.get_parameter(BIAS), 0,
                                    &context.prepared[tables.packed_size], channels,
                                    tables.window.width.kernel, channels)


@cython.final
cdef class DirectTransposedConvolution(Operation):
    cdef RowRange get_partition(self, KernelContext context, Phase phase, RowRange batch,
                                int partition_index) noexcept nogil:
        """With fewer images than partitions, each partition writes part of every image."""
        if (phase == FORWARD and batch.stop - batch.start < batch.partition_count
                and can_partition_image(<IndirectionTables>context.layout)):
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


cdef inline bint can_partition_image(IndirectionTables tables) noexcept nogil:
    """Whether forward stores each output element once, instead of accumulating it."""
    return tables.is_tiled or tables.has_transposed_window


def get_requirements(op_context: OpContext, height: Axis, width: Axis, groups: int) -> Requirements:
    """`height` and `width` are the axes of the convolution from the output to the input."""
    reversed_context = op_context._replace(
        input_shapes=op_context.output_shapes, output_shapes=op_context.input_shapes,
        input_grads=(True,))
    cdef IndirectionTables tables = IndirectionTables(reversed_context, height, width, groups,
                                                      op_context.requires_input_grad)
    requirements = tables.create_requirements(op_context)
    is_partitioned = requirements.standalone and can_partition_image(tables)
    return requirements._replace(
        prepared_size=tables.packed_size + width.kernel * tables.window.channels, prepare_tasks=1,
        standalone=is_partitioned, partitions_within_rows=is_partitioned,
        implementation=DirectTransposedConvolution())
