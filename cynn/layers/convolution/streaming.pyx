"""A causal `Conv1d` whose rows are consecutive time steps.

The state is a ring buffer of the last ``dilation * (kernel_size - 1)`` inputs. A step copies only
its `kernel_size` taps out of it, so its cost does not depend on the dilation.
"""

from cynn.engine.requirements import OpContext, Requirements

cimport cython

from cynn.engine.operation cimport (
    AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)
from cynn.kernels.dispatch cimport get_kernels
from cynn.kernels.table cimport GemmArgs, GemvArgs, GemvKernel, Kernels, make_gemm_args

cdef enum:
    WEIGHT, BIAS

cdef enum:
    # Indices of context.sizes.
    USES_GEMV
    PACKED_SIZE  # of one group
    GEMV_KERNEL  # selected on the first call

cdef enum:
    HEADER_SIZE = 16  # elements before the ring buffer; they hold the index of its oldest row


cdef inline void gather_taps(StreamingConvolution conv, AnyContext context, RowRange rows,
                             Py_ssize_t channel) noexcept nogil:
    """scratch[row, tap, :] = the input at that tap's delay, for one group from `channel` on."""
    cdef Py_ssize_t oldest_index = (<Py_ssize_t*>&context.state[0])[0], width = conv.group_inputs
    cdef Py_ssize_t row_count = rows.stop - rows.start, depth = conv.kernel_size * width
    cdef Py_ssize_t tap, row, count, position
    for tap in range(conv.kernel_size):
        row = 0
        while row < row_count:  # at most two ranges of the ring buffer, and then one of x
            position = tap * conv.dilation + row - conv.history_size
            if position >= 0:
                source, count = &context.x[rows.start + position, channel], row_count - row
            else:
                count = min(-position, row_count - row)
                position += oldest_index
                if position < 0:
                    count, position = min(count, -position), position + conv.history_size
                source = &context.state[HEADER_SIZE + position * conv.in_channels + channel]
            context.kernels.copy_matrix(source, conv.in_channels,
                                        &context.scratch[0, row * depth + tap * width], depth,
                                        count, width)
            row += count


cdef inline void append_history(StreamingConvolution conv, AnyContext context,
                                RowRange rows) noexcept nogil:
    cdef Py_ssize_t* oldest_index = <Py_ssize_t*>&context.state[0]
    cdef Py_ssize_t row = max(rows.start, rows.stop - conv.history_size), count, size
    while row < rows.stop:
        count = min(rows.stop - row, conv.history_size - oldest_index[0])
        size = count * conv.in_channels
        context.kernels.copy_matrix(&context.x[row, 0], size,
                                    &context.state[HEADER_SIZE
                                                   + oldest_index[0] * conv.in_channels], size, 1,
                                    size)
        oldest_index[0] = (oldest_index[0] + count
                           if oldest_index[0] + count < conv.history_size else 0)
        row += count


cdef inline void multiply_taps(StreamingConvolution conv, AnyContext context, RowRange rows,
                               Py_ssize_t group) noexcept nogil:
    cdef Py_ssize_t column = group * conv.group_outputs
    cdef GemvArgs gemv
    cdef GemmArgs args = make_gemm_args(
        &context.scratch[0, 0], context.get_parameter(WEIGHT), &context.out[rows.start, column],
        rows.stop - rows.start, conv.kernel_size * conv.group_inputs, conv.group_outputs)
    if context.get_parameter(BIAS):
        args.bias = context.get_parameter(BIAS) + column
    args.c_row_stride, args.activation = conv.out_channels, context.activation
    if conv.is_depthwise:
        args.lanewise, args.depth, args.a_column_stride = True, conv.kernel_size, conv.in_channels
    else:
        args.b, args.packed = &context.prepared[group * context.sizes[PACKED_SIZE]], True
    if not context.sizes[USES_GEMV]:
        context.kernels.gemm(&args)
        return
    gemv = GemvArgs(args.a, args.b, args.bias, args.c, args.depth, args.columns, args.activation)
    if not context.sizes[GEMV_KERNEL]:
        context.sizes[GEMV_KERNEL] = <Py_ssize_t>context.kernels.select_gemv(
            gemv.depth, gemv.columns, gemv.activation)
    (<GemvKernel>context.sizes[GEMV_KERNEL])(&gemv)


cdef void forward(StreamingConvolution conv, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t group
    for group in range(conv.group_count):
        gather_taps(conv, context, rows, group * conv.group_inputs)
        multiply_taps(conv, context, rows, group)
    append_history(conv, context, rows)


cdef void pack(StreamingConvolution conv, AnyContext context, int group) noexcept nogil:
    pack_matrix = context.kernels.pack_gemv if context.sizes[USES_GEMV] else context.kernels.pack
    pack_matrix(context.get_parameter(WEIGHT) + group * conv.group_outputs,
                conv.kernel_size * conv.group_inputs, conv.group_outputs, conv.out_channels, 1,
                &context.prepared[group * context.sizes[PACKED_SIZE]])


@cython.final
cdef class StreamingConvolution(Operation):
    """Runs on the parameters of `layer`. It raises ValueError unless that is causal."""

    cdef object layer
    cdef Py_ssize_t in_channels, out_channels, kernel_size, dilation, history_size
    cdef Py_ssize_t group_count, group_inputs, group_outputs
    cdef bint is_depthwise  # all channels then form one group, with a lanewise product

    def __cinit__(self, layer: Conv1d) -> None:
        _, axis = layer._window.get_axes((1, layer.in_channels))
        self.history_size = axis.effective_kernel_size - 1
        if axis.stride != 1:
            raise ValueError(f"its stride must be 1, got {axis.stride}")
        if (axis.pad_before, axis.pad_after) != (self.history_size, 0):
            raise ValueError(f'it is not causal: it needs padding="causal", which is '
                             f"{(self.history_size, 0)}, got {(axis.pad_before, axis.pad_after)}")
        self.layer, self.kernel_size, self.dilation = layer, axis.kernel, axis.dilation
        self.in_channels, self.out_channels = layer.in_channels, layer.out_channels
        self.is_depthwise = 1 < layer.groups == self.in_channels == self.out_channels
        self.group_count = 1 if self.is_depthwise else layer.groups
        self.group_inputs = self.in_channels // self.group_count
        self.group_outputs = self.out_channels // self.group_count

    @property
    def _parameter_owner(self) -> Operation:
        return self.layer

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        cdef const Kernels* kernels = get_kernels(op_context.dtype)
        depth = self.kernel_size * self.group_inputs
        uses_gemv = op_context.rows == 1 and not self.is_depthwise
        packed_size = (kernels.get_gemv_packed_size(depth, self.group_outputs) if uses_gemv
                       else kernels.get_packed_size(depth, self.group_outputs))
        prepare_tasks = 0 if self.is_depthwise else self.group_count
        return Requirements(
            cycles=10 * self.kernel_size + op_context.count_vectors(self.layer.weight.size) / 2,
            sizes=(int(uses_gemv), packed_size), preferred_rows=96,
            scratch_size=op_context.rows * depth, supports_fused_activation=True,
            state_size=HEADER_SIZE + <object>self.history_size * self.in_channels,
            prepare_tasks=prepare_tasks, prepared_size=prepare_tasks * packed_size,
            prepared_format=uses_gemv)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            forward(self, <Context64>context, rows)
        else:
            forward(self, <Context32>context, rows)

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        if context.is_double:
            pack(self, <Context64>context, task_index)
        else:
            pack(self, <Context32>context, task_index)
