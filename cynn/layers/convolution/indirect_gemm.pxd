from cynn.engine.operation cimport AnyContext, RowRange
from cynn.kernels.table cimport IDENTITY, ActivationParams, Kernels
from cynn.layers.convolution.tables cimport IndirectionTables

cdef enum:
    WEIGHT, BIAS


cdef struct Operands:
    # `images` is the convolution's input or its gradient, and `outputs` likewise its output.
    const Kernels* kernels
    char* images
    char* outputs
    Py_ssize_t image_count
    int partition_index, partition_count  # that many calls divide the work on these images
    const char* weights
    char* packed                # from `pack_weights`
    char* scratch
    const char* bias            # added to the result, or NULL
    ActivationParams activation  # applied to the result


cdef inline Operands make_operands(AnyContext context, RowRange rows, void* images,
                                   void* outputs) noexcept nogil:
    """The operands of `rows`, without a bias or an activation."""
    cdef char* packed = NULL
    cdef char* scratch = NULL
    if context.prepared.shape[0]:
        packed = <char*>&context.prepared[0]
    if context.scratch.shape[1]:
        scratch = <char*>&context.scratch[rows.partition_index, 0]
    return Operands(
        kernels=context.kernels, images=<char*>images, outputs=<char*>outputs,
        image_count=rows.stop - rows.start, partition_count=rows.partition_count,
        partition_index=rows.partition_index if rows.partition_count > 1 else 0,
        weights=<char*>context.get_parameter(WEIGHT), packed=packed, scratch=scratch, bias=NULL,
        activation=ActivationParams(IDENTITY, 0, 0))


cdef inline void accumulate_bias_grad(AnyContext context, RowRange rows,
                                      Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t pixel_count = (rows.stop - rows.start) * context.next_grad.shape[1] // channels
    if context.get_parameter(BIAS):
        context.kernels.reduce_sum_rows(&context.next_grad[rows.start, 0], pixel_count, channels,
                                        channels, context.get_gradient(BIAS, rows.partition_index),
                                        True)


cdef void pack_weights(IndirectionTables tables, const Kernels* kernels, const void* weights,
                       const void* bias, void* packed) noexcept nogil
cdef void convolve(IndirectionTables tables, Operands operands) noexcept nogil
cdef void accumulate_weight_grad(IndirectionTables tables, Operands operands,
                                 void* weight_grad) noexcept nogil
# `operands.bias` must be repeated for each column of the kernel. Several partitions require
# `tables.is_tiled` or `tables.has_transposed_window`.
cdef void convolve_transposed(IndirectionTables tables, Operands operands) noexcept nogil
