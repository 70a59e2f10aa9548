# The kernel table. There is one per instruction set and dtype, so data is passed as void*
# and scalars as double. Sizes, strides and offsets count elements, never bytes.

from libc.stdint cimport uint64_t


cdef enum ActivationKind:
    IDENTITY
    RELU
    SIGMOID
    TANH
    # The backward pass of the kinds above takes their outputs; that of those below, their inputs.
    LEAKY_RELU
    ELU
    GELU
    GELU_TANH
    SOFTPLUS
    SWISH
    HARD_SWISH
    MISH
    EXP
    LOG
    SQRT
    SIN
    COS
    ABS
    POWER   # x ** parameter
    CLIP    # to [parameter, second_parameter]; the derivative is 1 on that open interval
    AFFINE  # x * parameter + second_parameter


cdef struct ActivationParams:
    ActivationKind kind
    double parameter, second_parameter


cdef enum BinaryKind:
    ADD
    SUBTRACT
    # The backward pass of the kinds below reads both operands.
    MULTIPLY
    DIVIDE
    POW
    MAXIMUM_OF      # NaN propagates, and each operand gets half of the gradient at a tie
    MINIMUM_OF
    PRELU           # a where a > 0, else a * b
    GREATER_STEP    # 1 where a > b, 0.5 where a == b, else 0


cdef enum LossKind:
    SQUARED_ERROR
    ABSOLUTE_ERROR
    HUBER
    BINARY_CROSS_ENTROPY
    POISSON


cdef struct GemmArgs:
    # C[row, :] = activation(bias + sum of A[row, block, k] * B[block * depth + k, :])
    const void* a
    const void* b
    void* c
    const void* bias            # or NULL
    Py_ssize_t rows, columns, blocks, depth
    Py_ssize_t a_row_stride, a_column_stride
    const Py_ssize_t* a_row_offsets    # offset of each row of A, or NULL to use a_row_stride
    const Py_ssize_t* a_block_offsets  # offset of each block in a row, or NULL for one block
    Py_ssize_t b_row_stride, b_column_stride    # one of the two is 1
    Py_ssize_t c_row_stride
    const Py_ssize_t* c_row_offsets    # like a_row_offsets; rows may overlap when accumulating
    bint packed                 # B comes from `pack`, and its strides are ignored
    bint accumulate             # add to C
    bint lanewise               # A has columns too, each multiplied by the same column of B
    ActivationParams activation


cdef inline GemmArgs make_gemm_args(const void* a, const void* b, void* c, Py_ssize_t rows,
                                    Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    """C = A @ B on contiguous matrices. Change the result's fields for anything else."""
    return GemmArgs(
        a=a, b=b, c=c, bias=NULL, rows=rows, columns=columns, blocks=1, depth=depth,
        a_row_stride=depth, a_column_stride=1, a_row_offsets=NULL, a_block_offsets=NULL,
        b_row_stride=columns, b_column_stride=1, c_row_stride=columns, c_row_offsets=NULL,
        packed=False, accumulate=False, lanewise=False,
        activation=ActivationParams(IDENTITY, 0, 0),
    )


cdef struct GemvArgs:
    # out = activation(x @ weights + bias), for one row x
    const void* x               # must not overlap `out`
    const void* weights         # from `pack_gemv`
    const void* bias            # or NULL; may equal `out`
    void* out
    Py_ssize_t depth, columns
    ActivationParams activation


ctypedef void (*GemvKernel)(const GemvArgs* args) noexcept nogil


cdef struct GatherArgs:
    # Run i of an output sample is x[offsets[i] + stride * k], for k in range(run_length).
    const Py_ssize_t* offsets
    Py_ssize_t run_count, run_length, stride
    Py_ssize_t source_width     # of one sample of x


cdef struct AttentionArgs:
    # One head of one sequence. Each matrix is [length][head_dim].
    const void* query
    const void* key
    const void* value
    Py_ssize_t row_stride       # of those three, and of their gradients
    Py_ssize_t out_row_stride   # of the output, and of its gradient
    Py_ssize_t length, head_dim
    bint causal
    double dropout
    uint64_t dropout_key
    void* saved                 # (length + 1) * round_up(length, panel), or NULL to recompute it
    void* scratch               # (head_dim + length + 1) * panel; backward adds length * panel


cdef struct Axis:
    # A window sliding along one axis of an image.
    Py_ssize_t size, out_size, kernel, stride, dilation, pad_before, pad_after


cdef struct Window:
    Axis height, width
    Py_ssize_t channels


cdef struct DepthwiseArgs:
    # out = activation(bias + the sum over each window of x * weights), for one unpadded image
    const Window* window
    const void* x
    const void* weights         # [tap][channel]
    const void* bias            # or NULL
    void* out
    Py_ssize_t tap_stride       # of the weights; a negative one flips the kernel
    ActivationParams activation


cdef enum PoolKind:
    MAXIMUM
    MEAN_WITH_PADDING
    MEAN_WITHOUT_PADDING


cdef struct WinogradTiles:
    # A range of Winograd's 4x4 output tiles, numbered through consecutive images.
    const Window* window
    Py_ssize_t start, count
    Py_ssize_t channels
    Py_ssize_t plane_stride, tile_stride  # of the transformed data, [36][tile][channel]


cdef enum CellKind:
    LSTM_CELL_KIND
    GRU_CELL_KIND


cdef enum:
    # One direction's parameters. The weights are stored as [input][gate][unit].
    WEIGHT_IH, WEIGHT_HH, BIAS_IH, BIAS_HH, RECURRENT_PARAMETER_COUNT


cdef struct RecurrentPlan:
    CellKind kind
    Py_ssize_t input_size, hidden_size
    bint uses_gemv              # advance one row at a time
    bint requires_backward, requires_input_grad
    # `plan_recurrent` derives the rest.
    Py_ssize_t padded_size      # hidden_size, rounded up to whole vectors
    Py_ssize_t columns          # padded_size for each gate
    Py_ssize_t tile_units, group_rows
    Py_ssize_t fused_depth      # input_size if each step projects its own input, and 0 otherwise
    # Offsets in the packed data.
    Py_ssize_t input_weights, hidden_weights, transposed_hidden_weights, transposed_input_weights
    Py_ssize_t packed_size, scratch_size, saved_step_size


cdef struct RecurrentArgs:
    # One direction of an LSTM or GRU. Steps beyond a row's length are neither read nor written.
    const RecurrentPlan* plan
    Py_ssize_t rows, steps
    bint is_reversed, returns_sequences
    const void* x               # [row][step][input]
    const void* lengths         # [row], from 1 to steps; or NULL
    void* out                   # [row][step][out_stride], or [row][out_stride]
    Py_ssize_t out_stride
    void* saved                 # [row][step][saved_step_size], or NULL
    Py_ssize_t saved_row_stride
    const void* packed          # from `pack_recurrent`
    void* scratch
    void* state                 # [2][padded_size], continued by a single row; or NULL for zeros
    const void* next_grad       # laid out like `out`
    void* grad                  # added to; or NULL
    void** parameter_grads      # added to; or NULL


cdef struct OutlierScan:
    double threshold            # a sum of squares at or above it indicates an outlier; 0 for none
    bint has_zeros              # some block of 2x2 pixels is zero


cdef struct AffineParams:
    # out = activation((x - center) * scale + shift + other * gain), per feature.
    const void* center
    const void* scale
    const void* shift
    const void* other           # shaped like x, or NULL
    const void* gain
    ActivationParams activation


cdef struct OptimizerParams:
    # One optimizer step on gradient = scale * grad + decay * value.
    double scale, decay, rate
    double momentum             # Adam's first beta
    double square_momentum, eps, decay_factor  # Adam only; value *= decay_factor comes first
    bint nesterov               # SGD only


cdef struct Kernels:
    Py_ssize_t itemsize, lanes
    Py_ssize_t panel            # columns in a panel of packed weights

    void (*gemm)(const GemmArgs* args) noexcept nogil
    void (*gemm_partition)(const GemmArgs* args, int partition_index,
                           int partition_count) noexcept nogil
    Py_ssize_t (*get_packed_size)(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil
    void (*pack)(const void* b, Py_ssize_t depth, Py_ssize_t columns, Py_ssize_t b_row_stride,
                 Py_ssize_t b_column_stride, void* packed) noexcept nogil
    void (*transpose)(const void* x, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t x_row_stride,
                      void* out, Py_ssize_t out_row_stride) noexcept nogil
    void (*reduce_sum_rows)(const void* x, Py_ssize_t rows, Py_ssize_t columns,
                            Py_ssize_t x_row_stride, void* total, bint accumulate) noexcept nogil

    Py_ssize_t (*get_gemv_packed_size)(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil
    void (*pack_gemv)(const void* b, Py_ssize_t depth, Py_ssize_t columns, Py_ssize_t b_row_stride,
                      Py_ssize_t b_column_stride, void* packed) noexcept nogil
    # The kernel is valid for GemvArgs with this depth, these columns and this activation.
    GemvKernel (*select_gemv)(Py_ssize_t depth, Py_ssize_t columns,
                              ActivationParams activation) noexcept nogil
    void (*gemv_partition)(const GemvArgs* args, int partition_index,
                           int partition_count) noexcept nogil

    void (*activate)(ActivationParams activation, const void* x, void* out,
                     Py_ssize_t count) noexcept nogil
    void (*activate_backward)(ActivationParams activation, const void* saved, const void* next_grad,
                              void* grad, Py_ssize_t count) noexcept nogil
    # outputs[k] = derivative k at x, for k in 0..2. NULL entries are skipped.
    void (*activate_derivatives)(ActivationParams activation, const void* x, void** outputs,
                                 Py_ssize_t count) noexcept nogil
    # grad = sum of next_grads[k] * derivative k + 1 at x, for k in 0..2. NULL entries are skipped.
    void (*activate_derivatives_backward)(ActivationParams activation, const void* x,
                                          const void** next_grads, void* grad,
                                          Py_ssize_t count) noexcept nogil
    void (*apply_binary)(BinaryKind kind, const void* a, const void* b, void* out,
                         Py_ssize_t count) noexcept nogil
    # Overwrites a_grad and b_grad; either may be NULL.
    void (*apply_binary_backward)(BinaryKind kind, const void* a, const void* b,
                                  const void* next_grad, void* a_grad, void* b_grad,
                                  Py_ssize_t count) noexcept nogil
    double (*compute_elementwise_loss)(LossKind kind, double parameter, const void* x,
                                       const void* target, void* grad, double scale,
                                       Py_ssize_t count) noexcept nogil
    void (*softmax)(const void* x, void* out, Py_ssize_t rows, Py_ssize_t width,
                    bint logarithm, void* row_maxima, void* log_sums) noexcept nogil
    void (*softmax_backward)(const void* out, const void* next_grad, void* grad,
                             Py_ssize_t rows, Py_ssize_t width, bint logarithm) noexcept nogil

    void (*affine_transform)(const AffineParams* params, const void* x, void* out, Py_ssize_t rows,
                             Py_ssize_t features) noexcept nogil
    void (*accumulate_moments)(const void* a, const void* a_center, const void* b,
                               const void* b_center, Py_ssize_t rows, Py_ssize_t features,
                               double* sums, double* products) noexcept nogil
    void (*normalize_rows)(const void* x, const void* gamma, const void* beta, void* out,
                           Py_ssize_t rows, Py_ssize_t width, double eps) noexcept nogil
    void (*normalize_rows_backward)(const void* x, const void* gamma, const void* next_grad,
                                    void* grad, void* grad_gamma, void* grad_beta, Py_ssize_t rows,
                                    Py_ssize_t width, double eps) noexcept nogil

    void (*attend)(const AttentionArgs* args, void* out) noexcept nogil
    void (*attend_backward)(const AttentionArgs* args, const void* next_grad, void* query_grad,
                            void* key_grad, void* value_grad) noexcept nogil

    void (*pool)(PoolKind kind, const Window* window, const void* x, void* out,
                 void* argmax_indices) noexcept nogil
    void (*pool_backward)(PoolKind kind, const Window* window, const void* next_grad,
                          const void* argmax_indices, void* grad) noexcept nogil
    # Max pooling of the affine transform of x, whose windows must tile the image. Unless
    # `argmax_indices` is NULL, `selected` receives x at each argmax.
    void (*pool_affine)(const AffineParams* params, const Window* window, const void* x, void* out,
                        void* argmax_indices, void* selected) noexcept nogil
    # grad = (other - center) * scale + shift, plus next_grad * gain at each argmax
    void (*pool_affine_backward)(const AffineParams* params, const Window* window,
                                 const void* next_grad, const void* argmax_indices,
                                 void* grad) noexcept nogil

    void (*plan_recurrent)(RecurrentPlan* plan) noexcept nogil
    void (*pack_recurrent)(const RecurrentPlan* plan, const void** parameters, bint is_backward,
                           void* packed) noexcept nogil
    void (*run_recurrent)(const RecurrentArgs* args) noexcept nogil
    void (*run_recurrent_backward)(const RecurrentArgs* args) noexcept nogil

    # Computes the output rows from `start` to `stop`.
    void (*convolve_depthwise)(const DepthwiseArgs* args, Py_ssize_t start,
                               Py_ssize_t stop) noexcept nogil
    OutlierScan (*scan_outliers)(const void* image, Py_ssize_t height, Py_ssize_t width,
                                 Py_ssize_t channels) noexcept nogil
    void (*winograd_filters)(const void* taps, void* planes, Py_ssize_t stride,
                             Py_ssize_t count) noexcept nogil
    void (*winograd_filters_backward)(const void* planes, void* taps, Py_ssize_t stride,
                                      Py_ssize_t count) noexcept nogil
    void (*winograd_input)(const WinogradTiles* tiles, const void* x, void* planes) noexcept nogil
    void (*winograd_input_backward)(const WinogradTiles* tiles, const void* planes,
                                    void* grad) noexcept nogil
    void (*winograd_output)(const WinogradTiles* tiles, const void* planes, const void* bias,
                            ActivationParams activation, void* out) noexcept nogil
    void (*winograd_output_backward)(const WinogradTiles* tiles, const void* next_grad,
                                     void* planes) noexcept nogil

    void (*copy_matrix)(const void* source, Py_ssize_t source_row_stride, void* target,
                        Py_ssize_t target_row_stride, Py_ssize_t rows,
                        Py_ssize_t columns) noexcept nogil
    void (*gather)(const GatherArgs* args, const void* x, void* out, Py_ssize_t rows) noexcept nogil
    # The adjoint of `gather`: x has the runs, and `out` the source's shape.
    void (*scatter_sum)(const GatherArgs* args, const void* x, void* out,
                        Py_ssize_t rows) noexcept nogil

    void (*axpby)(const void* a, double a_scale, const void* b, double b_scale, void* out,
                  Py_ssize_t count) noexcept nogil
    double (*sum_squares)(const void* x, Py_ssize_t count) noexcept nogil
    void (*dropout)(const void* x, void* out, Py_ssize_t count, uint64_t key,
                    double probability) noexcept nogil
    uint64_t (*compute_checksum)(const void* x, Py_ssize_t start, Py_ssize_t stop) noexcept nogil

    void (*sgd)(const OptimizerParams* params, void* value, const void* grad, void* velocity,
                Py_ssize_t count) noexcept nogil
    void (*adam)(const OptimizerParams* params, void* value, const void* grad, void* mean,
                 void* square, Py_ssize_t count) noexcept nogil
