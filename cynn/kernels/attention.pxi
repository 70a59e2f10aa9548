# Scaled dot-product attention for one head of one sequence:
#
#     P = softmax(Q K' / sqrt(head_dim))        out = dropout(P) V
#
# Queries are processed NR at a time, one in each lane, so every block of scores is stored as
# [key][query]. The softmax then needs no reduction across lanes, the block is already a packed
# panel for the next product, and memory is linear in the length.

from cynn.kernels.table cimport AttentionArgs

cdef enum:
    DIAGONAL_FEATURES = 8  # accumulators in `add_diagonal_product`


cdef struct QueryBlock:
    Py_ssize_t start, count
    Py_ssize_t width        # `count` rounded up to whole vectors: the row stride of every panel
    Py_ssize_t key_count    # the keys that any of these queries attends to


cdef struct AttentionScratch:
    real* features          # [head_dim][width]
    real* weights           # [key_count + 1][width]
    real* score_grads       # [key_count][width]


cdef inline QueryBlock get_query_block(const AttentionArgs* args, Py_ssize_t start) noexcept nogil:
    cdef Py_ssize_t count = min(args.length - start, <Py_ssize_t>NR)
    return QueryBlock(start, count, round_up_to_lanes(count),
                      start + count if args.causal else args.length)


cdef inline AttentionScratch split_attention_scratch(const AttentionArgs* args) noexcept nogil:
    cdef real* weights = <real*>args.scratch + args.head_dim * NR
    return AttentionScratch(<real*>args.scratch, weights, weights + (args.length + 1) * NR)


cdef inline real* get_saved_weights(const AttentionArgs* args, QueryBlock block) noexcept nogil:
    return <real*>args.saved + block.start * (args.length + 1)


cdef inline real get_score_scale(const AttentionArgs* args) noexcept nogil:
    return 1 / get_first_lane(vec_sqrt(splat(args.head_dim)))


cdef inline vec get_block_positions(Py_ssize_t offset) noexcept nogil:
    """The positions, within their block, of the queries in the vector at `offset`."""
    cdef real positions[LANES]
    cdef int lane
    for lane in range(LANES):
        positions[lane] = lane
    return load(positions, LANES) + splat(offset)


cdef inline void pack_queries(const AttentionArgs* args, QueryBlock block, const void* x,
                              Py_ssize_t row_stride, real* panel) noexcept nogil:
    """panel[feature][query] = x[query][feature]"""
    pack_panel(<const real*>x + block.start * row_stride, args.head_dim, block.count, 1, row_stride,
               panel, block.width)


cdef inline void unpack_queries(const AttentionArgs* args, QueryBlock block, const real* panel,
                                void* out, Py_ssize_t row_stride) noexcept nogil:
    transpose(panel, args.head_dim, block.count, block.width, <real*>out + block.start * row_stride,
              row_stride)


cdef inline void sum_over_features(const AttentionArgs* args, QueryBlock block, const void* x,
                                   const real* panel, real* out) noexcept nogil:
    """out[key][query] = sum of x[key][feature] * panel[feature][query]"""
    cdef GemmArgs gemm_args = api.make_gemm_args(x, panel, out, block.key_count, args.head_dim,
                                                 block.width)
    gemm_args.a_row_stride = args.row_stride
    gemm_dispatch_panel(&gemm_args, Panel(panel, block.width, 0), True)


cdef inline void sum_over_keys(const AttentionArgs* args, QueryBlock block, Py_ssize_t key_count,
                               const void* x, const real* panel, real* out) noexcept nogil:
    """out[feature][query] = sum of x[key][feature] * panel[key][query]"""
    cdef GemmArgs gemm_args = api.make_gemm_args(x, panel, out, args.head_dim, key_count,
                                                 block.width)
    gemm_args.a_row_stride, gemm_args.a_column_stride = 1, args.row_stride
    gemm_dispatch_panel(&gemm_args, Panel(panel, block.width, 0), True)


cdef inline void sum_over_queries(const AttentionArgs* args, QueryBlock block, const real* panel,
                                  const void* x, Py_ssize_t x_row_stride, void* out) noexcept nogil:
    """out[key][feature] += sum of panel[key][query] * x[query][feature]. The last block stores."""
    cdef GemmArgs gemm_args = api.make_gemm_args(panel, <const real*>x + block.start * x_row_stride,
                                                 out, block.key_count, block.count, args.head_dim)
    gemm_args.a_row_stride, gemm_args.b_row_stride = block.width, x_row_stride
    gemm_args.c_row_stride = args.row_stride
    gemm_args.accumulate = block.start + block.count < args.length
    gemm(&gemm_args)


cdef void mask_later_keys(QueryBlock block, real* scores) noexcept nogil:
    cdef Py_ssize_t offset, key
    cdef real* row
    for offset from 0 <= offset < block.width by LANES:
        for key in range(offset + 1, block.count):
            row = scores + (block.start + key) * block.width + offset
            store(row, select_if_less(get_block_positions(offset), splat(key), splat(-INFINITY),
                                      load(row, LANES)), LANES)


cdef void compute_attention_weights(const AttentionArgs* args, QueryBlock block, real* queries,
                                    real* weights) noexcept nogil:
    """Write the softmax's numerators and, in the row after them, its reciprocal denominators."""
    cdef vec scale = splat(get_score_scale(args) * LOG2_E)
    cdef Normalizer normalizer
    cdef Py_ssize_t offset
    pack_queries(args, block, args.query, args.row_stride, queries)
    for offset from 0 <= offset < args.head_dim * block.width by LANES:
        store(queries + offset, load(queries + offset, LANES) * scale, LANES)
    sum_over_features(args, block, args.key, queries, weights)
    if args.causal:
        mask_later_keys(block, weights)
    for offset from 0 <= offset < block.width by LANES:
        normalizer = exponentiate_columns(weights + offset, block.key_count, block.width, True)
        store(weights + block.key_count * block.width + offset, splat(1) / normalizer.total, LANES)


cdef void drop_attention_weights(const AttentionArgs* args, QueryBlock block, const real* x,
                                 real* out) noexcept nogil:
    """The mask depends on key * length + query, and so not on the block size."""
    cdef uint64_t high = args.dropout_key >> 32 << 32, position = args.dropout_key + block.start
    cdef double probability = args.dropout
    cdef real values[LANES]
    cdef Py_ssize_t key, offset, length = args.length
    for key in range(block.key_count):
        for offset from 0 <= offset < block.width by LANES:
            store(values, load(x + key * block.width + offset, LANES), LANES)
            dropout(values, values, LANES, high | <uint32_t>(position + key * length + offset),
                    probability)
            store(out + key * block.width + offset, load(values, LANES), LANES)


cdef void add_diagonal_product(const AttentionArgs* args, QueryBlock block, const real* weights,
                               real* out) noexcept nogil:
    """`sum_over_keys` on the block's own steps. A zero weight would not mask a later step's NaN."""
    cdef vec accumulators[DIAGONAL_FEATURES]
    cdef Py_ssize_t features[DIAGONAL_FEATURES]
    cdef vec positions, weight
    cdef const real* values
    cdef Py_ssize_t offset, first, key
    cdef int i
    for first from 0 <= first < args.head_dim by DIAGONAL_FEATURES:
        for i in range(DIAGONAL_FEATURES):
            features[i] = min(first + i, args.head_dim - 1)  # the last one repeats
        for offset from 0 <= offset < block.width by LANES:
            positions = get_block_positions(offset)
            for i in range(DIAGONAL_FEATURES):
                accumulators[i] = load(out + features[i] * block.width + offset, LANES)
            for key in range(min(offset + LANES, block.count)):
                values = <const real*>args.value + (block.start + key) * args.row_stride
                weight = load(weights + (block.start + key) * block.width + offset, LANES)
                for i in range(DIAGONAL_FEATURES):
                    accumulators[i] += weight * select_if_less_equal(
                        splat(key), positions, splat(values[features[i]]), splat(0))
            for i in range(DIAGONAL_FEATURES):
                store(out + features[i] * block.width + offset, accumulators[i], LANES)


cdef void attend(const AttentionArgs* args, void* out) noexcept nogil:
    cdef AttentionScratch scratch = split_attention_scratch(args)
    cdef QueryBlock block
    cdef real* weights
    cdef const real* reciprocals
    cdef vec reciprocal
    cdef Py_ssize_t start, offset, index
    for start from 0 <= start < args.length by NR:
        block = get_query_block(args, start)
        weights = get_saved_weights(args, block) if args.saved else scratch.weights
        compute_attention_weights(args, block, scratch.features, weights)
        reciprocals = weights + block.key_count * block.width
        if args.dropout:
            drop_attention_weights(args, block, weights, scratch.weights)
            weights = scratch.weights
        sum_over_keys(args, block, start if args.causal else block.key_count, args.value, weights,
                      scratch.features)
        if args.causal:
            add_diagonal_product(args, block, weights, scratch.features)
        for offset from 0 <= offset < block.width by LANES:
            reciprocal = load(reciprocals + offset, LANES)
            for index from offset <= index < args.head_dim * block.width by block.width:
                store(scratch.features + index, load(scratch.features + index, LANES) * reciprocal,
                      LANES)
        unpack_queries(args, block, scratch.features, out, args.out_row_stride)


cdef void attend_backward(const AttentionArgs* args, const void* next_grad, void* query_grad,
                          void* key_grad, void* value_grad) noexcept nogil:
    cdef AttentionScratch scratch = split_attention_scratch(args)
    cdef vec scale = splat(get_score_scale(args))
    cdef QueryBlock block
    cdef const real* weights = scratch.weights
    cdef Py_ssize_t start = (args.length - 1) // NR * NR, offset
    while start >= 0:  # the last block attends to every key, so it initialises their gradients
        block = get_query_block(args, start)
        if args.saved:
            weights = get_saved_weights(args, block)
        else:
            compute_attention_weights(args, block, scratch.features, scratch.weights)
        pack_queries(args, block, next_grad, args.out_row_stride, scratch.features)
        sum_over_features(args, block, args.value, scratch.features, scratch.score_grads)
        if args.dropout:
            drop_attention_weights(args, block, scratch.score_grads, scratch.score_grads)
        for offset from 0 <= offset < block.width by LANES:
            softmax_columns_backward(
                weights + offset, load(weights + block.key_count * block.width + offset, LANES),
                scale, scratch.weights + offset, scratch.score_grads + offset, block.key_count,
                block.width)
        if args.dropout:
            drop_attention_weights(args, block, scratch.weights, scratch.weights)
        sum_over_queries(args, block, scratch.weights, next_grad, args.out_row_stride, value_grad)
        sum_over_queries(args, block, scratch.score_grads, args.query, args.row_stride, key_grad)
        sum_over_keys(args, block, block.key_count, args.key, scratch.score_grads, scratch.features)
        unpack_queries(args, block, scratch.features, query_grad, args.row_stride)
        start -= NR
