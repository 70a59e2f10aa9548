# One row times a packed matrix, tuned for latency. Every weight is used once, so the limits are
# the load ports and the FMA latency: each kernel has at least MIN_ACCUMULATORS accumulators.
#
# Panel form: lanes along the columns. Weights are [panel][k][column], GEMV_NR columns to a panel.
# Dot form, for few columns: lanes along k. Weights are [k // LANES][column][k % LANES].

cdef enum:
    # Halved for 16 lanes: threads divide the panels, so a layer of 128 columns must have two.
    GEMV_NR = MIN_ACCUMULATORS * LANES // (1 + LANES // 16)


cdef inline int get_dot_column_count(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    """`columns` rounded up to a power of two if the dot form is faster, and 0 otherwise."""
    cdef int padded_columns = 1 if columns <= 1 else 2 if columns == 2 else 4 if columns <= 4 else 8
    # The reduction across lanes costs about as much as 4 steps along k for each column.
    if 0 < columns <= padded_columns <= LANES and depth >= max(<int>LANES, 4 * padded_columns):
        return padded_columns
    return 0


cdef Py_ssize_t get_gemv_packed_size(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    cdef int dot_columns = get_dot_column_count(depth, columns)
    if dot_columns:
        return round_up_to_lanes(depth) * dot_columns
    return depth * round_up_to_lanes(columns)


cdef void pack_gemv(const void* b, Py_ssize_t depth, Py_ssize_t columns, Py_ssize_t b_row_stride,
                    Py_ssize_t b_column_stride, void* packed) noexcept nogil:
    """One of the two strides is 1. Writes all of `packed`, with zeros as padding."""
    cdef int dot_columns = get_dot_column_count(depth, columns)
    cdef Py_ssize_t column, width
    if dot_columns:
        pack_dot_form(<const real*>b, depth, columns, b_row_stride, b_column_stride, dot_columns,
                      <real*>packed)
        return
    for column from 0 <= column < columns by GEMV_NR:
        width = min(columns - column, <Py_ssize_t>GEMV_NR)
        pack_panel(<const real*>b + column * b_column_stride, depth, width, b_row_stride,
                   b_column_stride, <real*>packed + column * depth, round_up_to_lanes(width))


cdef inline void store_activated_with(ActivationFunction function, const vec* values, int vectors,
                                      real* out, int last_count) noexcept nogil:
    cdef int v
    for v in range(vectors):
        store(out + v * LANES, function(values[v], NULL).value,
              last_count if v == vectors - 1 else LANES)


cdef inline void store_activated(ActivationKind kind, const vec* values, int vectors, real* out,
                                 int last_count) noexcept nogil:
    """Applies the kinds up to TANH in registers, and stores `values` unchanged for the others."""
    if kind == api.TANH:
        store_activated_with(tanh, values, vectors, out, last_count)
    elif kind == api.RELU:
        store_activated_with(relu, values, vectors, out, last_count)
    elif kind == api.SIGMOID:
        store_activated_with(sigmoid, values, vectors, out, last_count)
    else:
        store_activated_with(identity, values, vectors, out, last_count)


cdef inline void multiply_add_row(vec* accumulators, int vectors, const real* x,
                                  const real* weights) noexcept nogil:
    # Loading the weights in address order is 3% faster on Zen 3 than the order that GCC picks.
    cdef vec value = splat(x[0])
    cdef int v
    for v in range(vectors):
        accumulators[v] = keep_order(accumulators[v] + value * load(weights + v * LANES, LANES))


cdef inline void gemv_panel(int vectors, const GemvArgs* args, Py_ssize_t column,
                            int last_count) noexcept nogil:
    """Compute `vectors` vectors of outputs from `column` on; the last has `last_count` lanes."""
    cdef int splits = (MIN_ACCUMULATORS + vectors - 1) // vectors, step, v
    cdef int unrolling = splits if splits > 2 else 4
    cdef vec accumulators[2 * MIN_ACCUMULATORS]
    cdef const real* x = <const real*>args.x
    cdef const real* weights = <const real*>args.weights + column * args.depth
    cdef Py_ssize_t remaining = args.depth
    for v in range(splits * vectors):
        accumulators[v] = splat(0)
    if args.bias:
        for v in range(vectors):
            accumulators[v] = load(<const real*>args.bias + column + v * LANES,
                                   last_count if v == vectors - 1 else LANES)
    while remaining >= unrolling:
        for step in range(unrolling):
            multiply_add_row(&accumulators[step % splits * vectors], vectors, x, weights)
            x, weights = x + 1, weights + vectors * LANES
        remaining -= unrolling
    for step in range(unrolling - 1):
        if step < remaining:
            multiply_add_row(&accumulators[step % splits * vectors], vectors, x, weights)
            x, weights = x + 1, weights + vectors * LANES
    add_splits(accumulators, vectors, splits)
    store_activated(args.activation.kind, accumulators, vectors, <real*>args.out + column,
                    last_count)


cdef inline void gemv_last_panel(int vectors, const GemvArgs* args) noexcept nogil:
    if vectors * LANES > GEMV_NR:
        return
    cdef size_t last_column = args.columns - 1
    gemv_panel(vectors, args, last_column // GEMV_NR * GEMV_NR, last_column % LANES + 1)


cdef void gemv_last_panel_1(const GemvArgs* args) noexcept nogil:
    gemv_last_panel(1, args)


cdef void gemv_last_panel_2(const GemvArgs* args) noexcept nogil:
    gemv_last_panel(2, args)


cdef void gemv_last_panel_3(const GemvArgs* args) noexcept nogil:
    gemv_last_panel(3, args)


cdef void gemv_last_panel_4(const GemvArgs* args) noexcept nogil:
    gemv_last_panel(4, args)


cdef void gemv_last_panel_5(const GemvArgs* args) noexcept nogil:
    gemv_last_panel(5, args)


cdef void gemv_last_panel_6(const GemvArgs* args) noexcept nogil:
    gemv_last_panel(6, args)


cdef void gemv_last_panel_7(const GemvArgs* args) noexcept nogil:
    gemv_last_panel(7, args)


cdef void gemv_last_panel_8(const GemvArgs* args) noexcept nogil:
    gemv_last_panel(8, args)


cdef GemvKernel[8] last_panel_kernels = [
    gemv_last_panel_1, gemv_last_panel_2, gemv_last_panel_3, gemv_last_panel_4,
    gemv_last_panel_5, gemv_last_panel_6, gemv_last_panel_7, gemv_last_panel_8,
]


cdef inline GemvKernel select_last_panel_kernel(size_t columns) noexcept nogil:
    return last_panel_kernels[(columns - 1) % GEMV_NR // LANES]


cdef void gemv_panels(const GemvArgs* args) noexcept nogil:
    cdef Py_ssize_t column
    for column from 0 <= column <= args.columns - GEMV_NR by GEMV_NR:
        gemv_panel(GEMV_NR // LANES, args, column, LANES)
    if args.columns % GEMV_NR:
        select_last_panel_kernel(args.columns)(args)


cdef inline void gemv_dot(int padded_columns, const GemvArgs* args) noexcept nogil:
    cdef int splits = MIN_ACCUMULATORS // padded_columns, split, j
    cdef vec accumulators[MIN_ACCUMULATORS]
    cdef vec x_vector, result
    cdef const real* x = <const real*>args.x
    cdef const real* weights = <const real*>args.weights
    cdef Py_ssize_t remaining = args.depth
    for j in range(MIN_ACCUMULATORS):
        accumulators[j] = splat(0)
    while remaining >= splits * LANES:
        for split in range(splits):
            x_vector = load(x, LANES)
            for j in range(padded_columns):
                accumulators[split * padded_columns + j] += (
                    x_vector * load(weights + j * LANES, LANES))
            x, weights = x + LANES, weights + padded_columns * LANES
        remaining -= splits * LANES
    add_splits(accumulators, padded_columns, splits)
    while remaining > 0:
        x_vector = load_constant(x, get_lane_count(remaining, 0))
        for j in range(padded_columns):
            accumulators[j] += x_vector * load(weights + j * LANES, LANES)
        x, weights = x + LANES, weights + padded_columns * LANES
        remaining -= LANES
    result = fold_lanes(accumulators, padded_columns)
    if args.bias:
        result += load(<const real*>args.bias, args.columns)
    store_activated(args.activation.kind, &result, 1, <real*>args.out, args.columns)


cdef void gemv_dot_1(const GemvArgs* args) noexcept nogil:
    gemv_dot(1, args)


cdef void gemv_dot_2(const GemvArgs* args) noexcept nogil:
    gemv_dot(2, args)


cdef void gemv_dot_4(const GemvArgs* args) noexcept nogil:
    if LANES >= 4:
        gemv_dot(4, args)


cdef void gemv_dot_8(const GemvArgs* args) noexcept nogil:
    if LANES >= 8:
        gemv_dot(8, args)


cdef GemvKernel select_gemv_for_shape(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    cdef int dot_columns = get_dot_column_count(depth, columns)
    if dot_columns == 1:
        return gemv_dot_1
    if dot_columns == 2:
        return gemv_dot_2
    if dot_columns == 4:
        return gemv_dot_4
    if dot_columns == 8:
        return gemv_dot_8
    if 0 < columns < GEMV_NR:
        return select_last_panel_kernel(columns)
    return gemv_panels


cdef void gemv_then_activate(const GemvArgs* args) noexcept nogil:
    select_gemv_for_shape(args.depth, args.columns)(args)
    activate(args.activation, args.out, args.out, args.columns)


cdef GemvKernel select_gemv(Py_ssize_t depth, Py_ssize_t columns,
                            ActivationParams activation) noexcept nogil:
    if activation.kind > api.TANH:
        return gemv_then_activate
    return select_gemv_for_shape(depth, columns)


cdef void gemv_partition(const GemvArgs* args, int partition_index,
                         int partition_count) noexcept nogil:
    """Compute one of `partition_count` near-equal ranges of the panels."""
    cdef Py_ssize_t panels = (args.columns + GEMV_NR - 1) // GEMV_NR
    cdef Py_ssize_t start = panels * partition_index // partition_count * GEMV_NR
    cdef Py_ssize_t stop = panels * (partition_index + 1) // partition_count * GEMV_NR
    cdef GemvArgs partition = args[0]
    if start == stop:
        return
    if panels == 1:
        select_gemv(args.depth, args.columns, args.activation)(args)
        return
    partition.weights = <const real*>args.weights + start * args.depth
    partition.bias = <const real*>args.bias + start if args.bias else NULL
    partition.out, partition.columns = <real*>args.out + start, min(stop, args.columns) - start
    gemv_panels(&partition)
    if args.activation.kind > api.TANH:
        activate(args.activation, partition.out, partition.out, partition.columns)
