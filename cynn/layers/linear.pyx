"""The fully connected layer. With weights stored as W[in, out]:

    out = x W + b        grad = next_grad W'        grad_W = x' next_grad
"""

import math
from collections.abc import Hashable
from typing import Any

from cynn.arguments import validate_integer
from cynn.engine.requirements import OpContext, Requirements
from cynn.layers.initializers import Init, initialize
from cynn.seeding import Seed

cimport cython

from cynn.engine.operation cimport (
    AnyContext, Context32, Context64, KernelContext, Operation, Phase, RowRange,
)
from cynn.kernels.cpu cimport flush_subnormals, restore_subnormals
from cynn.kernels.dispatch cimport get_kernels
from cynn.kernels.table cimport GemmArgs, GemvArgs, GemvKernel, Kernels, make_gemm_args
from cynn.layers.base cimport Layer

cdef enum:
    WEIGHT, BIAS

cdef enum:
    # Indices of context.sizes.
    POSITIONS  # in one sample
    PACKING
    TRANSPOSES_INPUT

cdef enum:
    TRANSPOSE_BLOCK = 256  # rows and columns; with its padding, the block stays in L2
    TRANSPOSE_STRIDE = TRANSPOSE_BLOCK + 16

cdef enum Packing:
    UNPACKED, FOR_GEMM, FOR_GEMV

# With this many weights per row of the batch, partitioning each GEMM is faster than partitioning
# the batch: a thread reads only its partition of the weights. Measured on two Zen 5 cores.
cdef Py_ssize_t MIN_TENSOR_PARALLEL_WEIGHTS = 48 * 1024, MIN_TENSOR_PARALLEL_WEIGHTS_PER_ROW = 256
cdef Py_ssize_t MIN_PARALLEL_GEMV_WEIGHTS = 32 * 1024  # timed on Zen 3
cdef Py_ssize_t MIN_ROWS_TO_PREPACK = 256  # per thread; with fewer, each product packs by itself
cdef Py_ssize_t MIN_TRANSPOSED_ROWS = 64, MIN_TRANSPOSED_FEATURES = 512  # timed on Zen 3


cdef inline GemmArgs make_linear_gemm_args(Linear layer, AnyContext context, const void* a, void* c,
                                           RowRange rows, bint is_backward) noexcept nogil:
    """c = a W, or for backward c = a W'."""
    cdef Py_ssize_t depth = layer.out_features if is_backward else layer.in_features
    cdef Py_ssize_t columns = layer.in_features if is_backward else layer.out_features
    cdef GemmArgs args = make_gemm_args(
        a, context.get_parameter(WEIGHT), c, (rows.stop - rows.start) * context.sizes[POSITIONS],
        depth, columns)
    if context.sizes[PACKING]:
        args.b, args.packed = get_packed_weights(layer, context, is_backward), True
    elif is_backward != layer.is_transposed:
        args.b_row_stride, args.b_column_stride = 1, depth
    return args


cdef inline void run_gemv(Linear layer, AnyContext context, const void* x, void* out, RowRange rows,
                          bint is_backward) noexcept nogil:
    cdef const void* bias = NULL
    if not is_backward:
        bias = context.get_parameter(BIAS)
    cdef GemvArgs args = GemvArgs(
        x, get_packed_weights(layer, context, is_backward), bias, out,
        layer.out_features if is_backward else layer.in_features,
        layer.in_features if is_backward else layer.out_features, context.activation)
    if rows.partition_count > 1:
        context.kernels.gemv_partition(&args, rows.partition_index, rows.partition_count)
        return
    cdef GemvKernel kernel = context.row_kernel
    if not kernel:
        kernel = context.kernels.select_gemv(args.depth, args.columns, args.activation)
    if not is_backward:
        context.row_kernel, context.row_args = kernel, args
    kernel(&args)


cdef inline void forward(Linear layer, AnyContext context, RowRange rows) noexcept nogil:
    if context.sizes[PACKING] == FOR_GEMV:
        run_gemv(layer, context, &context.x[0, 0], &context.out[0, 0], rows, False)
    else:
        run_forward_gemm(layer, context, rows)


cdef void run_forward_gemm(Linear layer, AnyContext context, RowRange rows) noexcept nogil:
    cdef GemmArgs args = make_linear_gemm_args(layer, context, &context.x[rows.start, 0],
                                               &context.out[rows.start, 0], rows, False)
    args.bias, args.activation = context.get_parameter(BIAS), context.activation
    context.kernels.gemm_partition(&args, rows.partition_index, rows.partition_count)


cdef void backward(Linear layer, AnyContext context, RowRange rows) noexcept nogil:
    cdef unsigned long mode = flush_subnormals()
    cdef GemmArgs args
    if context.sizes[PACKING] == FOR_GEMV:
        run_gemv(layer, context, &context.next_grad[0, 0], &context.grad[0, 0], rows, True)
    elif context.requires_input_grad:
        args = make_linear_gemm_args(layer, context, &context.next_grad[rows.start, 0],
                                     &context.grad[rows.start, 0], rows, True)
        context.kernels.gemm_partition(&args, rows.partition_index, rows.partition_count)
    if context.requires_parameter_grads:
        add_parameter_grads(layer, context, rows)
    restore_subnormals(mode)


cdef void transpose_and_multiply(AnyContext context, const GemmArgs* args,
                                 RowRange rows) noexcept nogil:
    """One partition of c = a' b. In place, each step along a column of a wide `a` misses L1."""
    cdef Py_ssize_t itemsize = context.kernels.itemsize, k
    # In a fused stage the count is 1, and the index selects a partition of the batch instead.
    cdef int index = rows.partition_index % rows.partition_count
    cdef Py_ssize_t row = args.rows * index // rows.partition_count
    cdef Py_ssize_t stop = args.rows * (index + 1) // rows.partition_count
    cdef GemmArgs block = args[0]
    scratch = &context.scratch[rows.partition_index, 0]
    block.a, block.a_row_stride, block.a_column_stride = scratch, TRANSPOSE_STRIDE, 1
    while row < stop:
        block.rows = min(stop - row, <Py_ssize_t>TRANSPOSE_BLOCK)
        block.c = <char*>args.c + row * args.c_row_stride * itemsize
        for k from 0 <= k < args.depth by TRANSPOSE_BLOCK:
            block.depth = min(args.depth - k, <Py_ssize_t>TRANSPOSE_BLOCK)
            block.b = <const char*>args.b + k * args.b_row_stride * itemsize
            block.accumulate = args.accumulate or k
            context.kernels.transpose(
                <const char*>args.a + (k * args.a_column_stride + row) * itemsize, block.depth,
                block.rows, args.a_column_stride, scratch, TRANSPOSE_STRIDE)
            context.kernels.gemm(&block)
        row += block.rows


cdef void add_parameter_grads(Linear layer, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t inputs = layer.in_features, outputs = layer.out_features
    cdef Py_ssize_t count = (rows.stop - rows.start) * context.sizes[POSITIONS]
    cdef int copy = rows.partition_index if rows.partition_count == 1 else 0
    x, next_grad = &context.x[rows.start, 0], &context.next_grad[rows.start, 0]
    if layer.is_transposed:
        x, next_grad, inputs, outputs = next_grad, x, outputs, inputs
    cdef GemmArgs args = make_gemm_args(x, next_grad, context.get_gradient(WEIGHT, copy), inputs,
                                        count, outputs)
    args.a_row_stride, args.a_column_stride = 1, inputs
    args.accumulate = not context.uninitialized_gradients >> WEIGHT & 1
    if context.sizes[TRANSPOSES_INPUT]:
        transpose_and_multiply(context, &args, rows)
    else:
        context.kernels.gemm_partition(&args, rows.partition_index, rows.partition_count)
    if layer.has_bias and rows.partition_index == copy:
        context.kernels.reduce_sum_rows(next_grad, count, outputs, outputs,
                                        context.get_gradient(BIAS, copy),
                                        not context.uninitialized_gradients >> BIAS & 1)


cdef inline Py_ssize_t count_packed(const Kernels* kernels, Packing packing, Py_ssize_t depth,
                                    Py_ssize_t columns) noexcept nogil:
    if packing == FOR_GEMV:
        return kernels.get_gemv_packed_size(depth, columns)
    return kernels.get_packed_size(depth, columns)


cdef inline void* get_packed_weights(Linear layer, AnyContext context,
                                     bint is_backward) noexcept nogil:
    if not is_backward:
        return &context.prepared[0]
    return &context.prepared[count_packed(context.kernels, <Packing>context.sizes[PACKING],
                                          layer.in_features, layer.out_features)]


cdef void pack(Linear layer, AnyContext context, bint is_backward) noexcept nogil:
    cdef Py_ssize_t depth = layer.out_features if is_backward else layer.in_features
    cdef Py_ssize_t columns = layer.in_features if is_backward else layer.out_features
    cdef bint transposes = is_backward != layer.is_transposed
    pack_matrix = (context.kernels.pack_gemv if context.sizes[PACKING] == FOR_GEMV
                   else context.kernels.pack)
    pack_matrix(context.get_parameter(WEIGHT), depth, columns, 1 if transposes else columns,
                depth if transposes else 1, get_packed_weights(layer, context, is_backward))


@cython.final
cdef class Linear(Layer):
    """``out = x @ weight.T + bias``, over the last axis.

    Parameters
    ----------
    in_features, out_features : int
    bias : bool
    init : str or callable
        "he_normal", "he_uniform", the same for "glorot" and "lecun", "orthogonal", "zeros", or
        ``f(shape, rng)``.
    rng : int or numpy.random.Generator, optional

    Attributes
    ----------
    weight : numpy.ndarray of shape (out_features, in_features)
    bias : numpy.ndarray of shape (out_features,)
    """

    cdef readonly Py_ssize_t in_features, out_features
    cdef readonly bint has_bias
    cdef readonly bint is_transposed  # see _get_transpose
    cdef Layer owner
    cdef Linear transpose

    def __init__(self, in_features: int, out_features: int, *, bias: bool = True,
                 init: Init = "he_normal", rng: Seed = None) -> None:
        Layer.__init__(self)
        shape = (validate_integer("out_features", out_features),
                 validate_integer("in_features", in_features))
        initialize(self._declare("weight", shape, order=(1, 0)), init, rng)
        if bias:
            self._declare("bias", shape[:1])
        self.has_bias = bias
        self.out_features, self.in_features = shape

    @property
    def name(self) -> str:
        return f"linear {self.in_features} -> {self.out_features}"

    def config(self) -> dict[str, Any]:
        return {"in_features": self.in_features, "out_features": self.out_features,
                "bias": self.has_bias}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *positions, _ = self._check_features(shape, self.in_features)
        return (*positions, self.out_features)

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return 2 * self.in_features * math.prod(out_shape)

    def _get_transpose(self) -> Linear:
        """``x @ weight`` on the same parameter, for `cynn.gradient`."""
        cdef Linear result
        if self.transpose is None:
            result = Linear.__new__(Linear)
            result.owner, result.is_transposed = self._parameter_owner, not self.is_transposed
            result.in_features, result.out_features = self.out_features, self.in_features
            result.declared = {"weight": self.declared["weight"]}
            self.transpose = result
        return self.transpose

    def _transfer_parameters(self, Layer owner not None, prefix: str) -> None:
        """Make the parameters `owner`'s, under prefixed names. This layer still uses them."""
        self.owner = owner
        for name, parameter in self.declared.items():
            parameter.name = prefix + name
            owner._register_parameter(parameter)

    @property
    def _parameter_owner(self) -> Operation:
        return self if self.owner is None else self.owner

    @property
    def _expression_key(self) -> Hashable:
        return id(self)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        inputs, outputs, threads = self.in_features, self.out_features, op_context.threads
        positions = op_context.width // inputs
        rows, weights = op_context.rows * positions, inputs * outputs
        use_tensor_parallelism = weights >= max(MIN_TENSOR_PARALLEL_WEIGHTS,
                                                MIN_TENSOR_PARALLEL_WEIGHTS_PER_ROW * rows)
        cdef Packing packing = UNPACKED
        if op_context.frozen and rows == 1:
            packing = FOR_GEMV
            use_tensor_parallelism = threads > 1 and weights >= MIN_PARALLEL_GEMV_WEIGHTS
        elif op_context.frozen or (not use_tensor_parallelism
                                   and rows > MIN_ROWS_TO_PREPACK * min(threads, 2)):
            packing = FOR_GEMM
        cdef const Kernels* kernels = get_kernels(op_context.dtype)
        packed_sizes = [count_packed(kernels, packing, inputs, outputs),
                        count_packed(kernels, packing, outputs, inputs)]
        prepare_tasks = (packing != UNPACKED) * (1 + op_context.requires_input_grad)
        # Copies of the gradient for each thread would move more data than the rows themselves.
        defers = use_tensor_parallelism or (threads - 1) * weights >= rows * (inputs + outputs)
        transposes_input = (op_context.requires_parameter_grads and rows >= MIN_TRANSPOSED_ROWS
                            and min(inputs, outputs) >= MIN_TRANSPOSED_FEATURES
                            and inputs >= MIN_TRANSPOSED_ROWS * threads)
        # Two multiply-adds a cycle, plus weight loads, which dominate for small batches.
        cycles = inputs * op_context.count_vectors(outputs) * (0.5 + 2. / op_context.rows)
        return Requirements(
            cycles=positions * cycles, sizes=(positions, <int>packing, transposes_input),
            scratch_size=transposes_input * <int>TRANSPOSE_BLOCK * <int>TRANSPOSE_STRIDE,
            prepared_format=<int>packing, preferred_rows=math.ceil(96. / positions),
            backward_reads=("x",) if op_context.requires_parameter_grads else (),
            standalone=use_tensor_parallelism, partitions_within_rows=use_tensor_parallelism,
            follows_producer=packing == FOR_GEMV, defers_parameter_grads=defers,
            supports_fused_activation=True,
            prepare_tasks=prepare_tasks, prepared_size=sum(packed_sizes[:prepare_tasks]),
        )

    cdef RowRange get_partition(self, KernelContext context, Phase phase, RowRange batch,
                                int partition_index) noexcept nogil:
        """As a stage of its own, each thread gets all rows and computes part of each product."""
        return RowRange(batch.start, batch.stop, partition_index, batch.partition_count)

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

    cdef void run_parameter_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            add_parameter_grads(self, <Context64>context, rows)
        else:
            add_parameter_grads(self, <Context32>context, rows)

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        if context.is_double:
            pack(self, <Context64>context, task_index)
        else:
            pack(self, <Context32>context, task_index)
