# GEMM with few columns, where vectors along the columns would leave most lanes unused.
# The dot form puts the lanes along k, and the transposed form along the rows of C.

cdef extern from *:
    enum: DOT_TILE_SIZE "(LANES < 8 ? LANES : 8)"  # elements of C in one tile of the dot form

cdef enum:
    DOT_BUFFER_VECTORS = 16384 // (LANES * REAL_BITS // 8)  # B, packed on the stack
    MIN_DOT_ROWS = 8  # fewer rows of A do not amortise packing B
    MAX_TRANSPOSED_COLUMNS = 12
    TRANSPOSED_BUFFER_SIZE = 4 * MAX_TRANSPOSED_COLUMNS * NR


cdef inline void store_element(const GemmArgs* args, Py_ssize_t row, Py_ssize_t column,
                               real value) noexcept nogil:
    """The microkernel's epilogue, for one element of a dense C."""
    cdef real* c = <real*>args.c + row * args.c_row_stride + column
    if args.bias:
        value += (<const real*>args.bias)[column]
    if args.accumulate:
        value += c[0]
    c[0] = get_first_lane(vec_max(splat(value), get_lower_bound(args.activation)))


cdef inline bint is_dot_form_faster(const GemmArgs* args) noexcept nogil:
    if 2 * args.columns > DOT_TILE_SIZE or args.a_column_stride != 1 or args.rows < MIN_DOT_ROWS:
        return False
    cdef int padded_columns = get_dot_column_count(args.depth, args.columns)
    return (padded_columns and is_dense(args) and args.depth >= 8 * padded_columns
            and round_up_to_lanes(args.depth) * padded_columns <= DOT_BUFFER_VECTORS * LANES)


cdef inline void multiply_add_dot(int padded_columns, vec* accumulators, const real** a,
                                  const vec* b, size_t k, int count) noexcept nogil:
    cdef vec a_vector
    cdef int r, j
    for r in range(DOT_TILE_SIZE // padded_columns):
        a_vector = load_constant(a[r] + k, count)
        for j in range(padded_columns):
            accumulators[r * padded_columns + j] += a_vector * b[j]


cdef inline vec compute_dot_tile(int padded_columns, const GemmArgs* args, const vec* b,
                                 Py_ssize_t row) noexcept nogil:
    """Lane r * padded_columns + j of the result is A[row + r, :] @ B[:, j]."""
    cdef vec accumulators[DOT_TILE_SIZE]
    cdef const real* a[DOT_TILE_SIZE]
    cdef size_t k = 0, depth = args.depth
    cdef int i
    for i in range(DOT_TILE_SIZE):
        accumulators[i] = splat(0)
    for i in range(DOT_TILE_SIZE // padded_columns):
        a[i] = <const real*>args.a + (row + i) * args.a_row_stride
    while k + LANES <= depth:
        multiply_add_dot(padded_columns, accumulators, a, b, k, LANES)
        k, b = k + LANES, b + padded_columns
    if depth % LANES:
        multiply_add_dot(padded_columns, accumulators, a, b, k, depth % LANES)
    return fold_lanes(accumulators, DOT_TILE_SIZE)


cdef inline void compute_dot_tiles(int padded_columns, const GemmArgs* args,
                                   const vec* b) noexcept nogil:
    if 2 * padded_columns > DOT_TILE_SIZE:
        return
    cdef int mr = DOT_TILE_SIZE // padded_columns, i
    cdef bint is_contiguous = (args.columns == args.c_row_stride == padded_columns
                               and not args.accumulate)
    cdef real values[LANES]
    for i in range(LANES):
        values[i] = (<const real*>args.bias)[i % padded_columns] if (
            args.bias and is_contiguous) else 0
    cdef vec tile, bias = load(values, LANES), lower_bound = get_lower_bound(args.activation)
    cdef Py_ssize_t row, first_row, r, j
    for row from 0 <= row < args.rows by mr:
        first_row = min(row, args.rows - mr)  # the last tile overlaps the one before it
        tile = compute_dot_tile(padded_columns, args, b, first_row)
        if is_contiguous:
            store(<real*>args.c + first_row * padded_columns, vec_max(tile + bias, lower_bound),
                  DOT_TILE_SIZE)
        else:
            store(values, tile, LANES)
            for r in range(row - first_row, mr):
                for j in range(args.columns):
                    store_element(args, first_row + r, j, values[r * padded_columns + j])


cdef void gemm_dot(const GemmArgs* args) noexcept nogil:
    cdef vec b[DOT_BUFFER_VECTORS]
    cdef int padded_columns = get_dot_column_count(args.depth, args.columns)
    pack_dot_form(<const real*>args.b, args.depth, args.columns, get_b_row_stride(args),
                  1 if args.packed else args.b_column_stride, padded_columns, <real*>b)
    if padded_columns == 1:
        compute_dot_tiles(1, args, b)
    elif padded_columns == 2:
        compute_dot_tiles(2, args, b)
    else:
        compute_dot_tiles(4, args, b)


cdef inline bint is_transposed_form_faster(const GemmArgs* args) noexcept nogil:
    """This is the weight gradient of a layer with few outputs."""
    if args.columns > MAX_TRANSPOSED_COLUMNS or args.a_row_stride != 1 or args.packed:
        return False
    cdef Py_ssize_t saved_lanes = (args.rows * round_up_to_lanes(args.columns)
                                   - round_up_to_lanes(args.rows) * args.columns)
    # Copying one element of the result to C costs about as much as 12 vector FMAs.
    return is_dense(args) and saved_lanes * args.depth > 12 * LANES * args.rows * args.columns


cdef void gemm_transposed(const GemmArgs* args) noexcept nogil:
    """Compute C' = B' A' in a buffer, a block of rows of C at a time, and copy it to C."""
    cdef real buffer[TRANSPOSED_BUFFER_SIZE]
    cdef Py_ssize_t block_size = TRANSPOSED_BUFFER_SIZE // MAX_TRANSPOSED_COLUMNS, row, row_count
    cdef Py_ssize_t r, j
    cdef GemmArgs transposed
    for row from 0 <= row < args.rows by block_size:
        row_count = min(args.rows - row, block_size)
        transposed = api.make_gemm_args(args.b, <const real*>args.a + row, buffer, args.columns,
                                        args.depth, row_count)
        transposed.a_row_stride = args.b_column_stride
        transposed.a_column_stride = args.b_row_stride
        transposed.b_row_stride = args.a_column_stride
        gemm_panels(&transposed)
        for j in range(args.columns):
            for r in range(row_count):
                store_element(args, row + r, j, buffer[j * row_count + r])
