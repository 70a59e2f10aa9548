# The GEMM microkernel, which computes an MR x NR tile of C, and its loop over one panel of B.

cdef enum:
    NR_VECTORS = VECTOR_REGISTERS // 8  # with MR = 6, accumulators fill 3/4 of the registers
    NR = NR_VECTORS * LANES
    MIN_ACCUMULATORS = 8  # hides an FMA latency of 4 cycles at two FMAs per cycle
    MAX_MR = 8  # more row pointers than this spill from the general registers


cdef enum EdgeKind:
    # How a tile's last vector of columns is accessed.
    FULL
    PADDED  # partial in C, and padded to a full vector in a packed B
    MASKED  # partial in both


cdef enum Addressing:
    # How the microkernel finds the elements of A and the rows of C.
    GENERAL
    DENSE    # `is_dense` holds
    GATHERED  # blocks of depth 1, so that k is one loop over their offsets


cdef struct TileShape:
    # Compile-time constants in every instance of the microkernel.
    int rows, vectors
    EdgeKind edge
    bint lanewise
    Addressing addressing


cdef inline bint is_dense(const GemmArgs* args) noexcept nogil:
    """Whether A and C are plain strided matrices, without offset tables."""
    return args.blocks == 1 and not (args.a_row_offsets or args.a_block_offsets
                                     or args.c_row_offsets)


cdef inline int get_tile_lane_count(TileShape shape, int vector, int last_count) noexcept nogil:
    return last_count if vector == shape.vectors - 1 else LANES


cdef inline void multiply_add(TileShape shape, vec* accumulators, const real** a, Py_ssize_t offset,
                              const real* b, int last_count) noexcept nogil:
    cdef int b_count = last_count if shape.edge == MASKED else LANES
    cdef vec b_row[MIN_ACCUMULATORS]
    cdef vec a_value
    cdef int r, v
    for v in range(shape.vectors):
        b_row[v] = load_constant(b + v * LANES, get_tile_lane_count(shape, v, b_count))
    for r in range(shape.rows):
        a_value = load_constant(a[r] + offset, b_count) if shape.lanewise else splat(a[r][offset])
        for v in range(shape.vectors):
            accumulators[r * shape.vectors + v] += a_value * b_row[v]


cdef inline void add_splits(vec* accumulators, int size, int splits) noexcept nogil:
    """Sum `splits` groups of `size` accumulators into the first group, pairwise."""
    cdef int level, split, i
    for level in range(3):
        for split in range(MIN_ACCUMULATORS):
            if split % (2 << level) == 0 and split + (1 << level) < splits:
                for i in range(size):
                    accumulators[split * size + i] += (
                        accumulators[(split + (1 << level)) * size + i])


cdef inline void store_tile(TileShape shape, const GemmArgs* args, Py_ssize_t row,
                            Py_ssize_t column, const vec* accumulators, bint accumulate,
                            int last_count) noexcept nogil:
    cdef const Py_ssize_t* row_offsets = args.c_row_offsets
    cdef Py_ssize_t row_stride = args.c_row_stride
    cdef real* c_panel = <real*>args.c + column
    cdef real* c = c_panel + row * row_stride
    cdef vec value, lower_bound = get_lower_bound(args.activation)
    cdef int r, v, count
    for r in range(shape.rows):
        if shape.addressing == GENERAL and row_offsets:
            c = c_panel + row_offsets[row + r]
        for v in range(shape.vectors):
            value = accumulators[r * shape.vectors + v]
            count = get_tile_lane_count(shape, v, last_count)
            if accumulate:
                value += load(c + v * LANES, count)
            store(c + v * LANES, vec_max(value, lower_bound), count)
        c += row_stride


cdef inline bint can_store_past_row_end(const GemmArgs* args, Py_ssize_t next_row) noexcept nogil:
    """Whether a vector of C that is still to be overwritten follows the rows before `next_row`."""
    return (args.columns < NR and args.c_row_stride == args.columns and not args.c_row_offsets
            and (args.rows - next_row) * args.columns >= LANES)


cdef inline void microkernel(TileShape shape, const GemmArgs* args, Py_ssize_t row,
                             Py_ssize_t column, const real* b,
                             Py_ssize_t b_row_stride) noexcept nogil:
    cdef int size = shape.rows * shape.vectors
    # A small tile splits each sum along k, to have enough independent accumulators.
    cdef int splits = max(1, min(4, MIN_ACCUMULATORS // size))
    cdef int last_count = LANES if shape.edge == FULL else <size_t>args.columns % LANES
    cdef vec accumulators[6 * NR_VECTORS + MIN_ACCUMULATORS]
    cdef const real* a[MAX_MR]
    cdef vec bias
    cdef Py_ssize_t block, offset, remaining, a_column_stride = args.a_column_stride
    cdef int r, v, s

    for v in range(shape.vectors):
        bias = splat(0)
        if args.bias:
            bias = load_constant(<const real*>args.bias + column + v * LANES,
                                 get_tile_lane_count(shape, v, last_count))
        for s in range(splits):
            for r in range(shape.rows):
                accumulators[s * size + r * shape.vectors + v] = splat(0) if s else bias
    if shape.addressing != DENSE and args.a_row_offsets:
        for r in range(shape.rows):
            a[r] = <const real*>args.a + args.a_row_offsets[row + r]
    else:
        a[0] = <const real*>args.a + row * args.a_row_stride
        for r in range(1, shape.rows):
            a[r] = a[r - 1] + args.a_row_stride

    if shape.addressing == GATHERED:
        for block in range(args.blocks):
            multiply_add(shape, accumulators, a, args.a_block_offsets[block], b, last_count)
            b += b_row_stride
    for block in range(args.blocks if shape.addressing == GENERAL else shape.addressing == DENSE):
        offset = column if shape.lanewise else 0
        if shape.addressing == GENERAL and args.a_block_offsets:
            offset += args.a_block_offsets[block]
        remaining = args.depth
        while remaining >= splits:
            for s in range(splits):
                multiply_add(shape, &accumulators[s * size], a, offset, b, last_count)
                offset += a_column_stride
                b += b_row_stride
            remaining -= splits
            # GCC spills loop invariants first, and reloading one can take an FMA port.
            a_column_stride = make_opaque(a_column_stride)
            b_row_stride = make_opaque(b_row_stride)
        while splits > 1 and remaining:
            multiply_add(shape, accumulators, a, offset, b, last_count)
            offset += a_column_stride
            b += b_row_stride
            remaining -= 1

    if splits > 1:
        add_splits(accumulators, size, splits)
    if args.accumulate:
        store_tile(shape, args, row, column, accumulators, True, last_count)
    elif (shape.edge != FULL and not shape.lanewise and shape.rows > 4
          and can_store_past_row_end(args, row + shape.rows)):
        store_tile(shape, args, row, column, accumulators, False, LANES)
    else:
        store_tile(shape, args, row, column, accumulators, False, last_count)


cdef struct Panel:
    # Up to NR columns of B, from `column` on. `data` points at the first.
    const real* data
    Py_ssize_t row_stride, column


cdef inline Py_ssize_t compute_tiles(TileShape shape, const GemmArgs* args, const Panel* panel,
                                     Py_ssize_t row, Py_ssize_t stop) noexcept nogil:
    """Compute the tiles that fit between `row` and `stop`, and return the first row after them."""
    while row + shape.rows <= stop:
        row = make_opaque(row)  # or every row of A and C gets an induction variable
        microkernel(shape, args, row, panel.column, panel.data, panel.row_stride)
        row += shape.rows
    return row


cdef inline void gemm_panel(int vectors, EdgeKind edge, bint lanewise, const GemmArgs* args,
                            const Panel* panel) noexcept nogil:
    """Compute all rows of C for one panel."""
    if vectors > NR_VECTORS:
        return
    cdef int mr = min(<int>MAX_MR, 6 * NR_VECTORS // vectors)
    cdef Py_ssize_t row, rows = args.rows
    # The last eight rows go as 4 + 4, not 6 + 2: a tile of two rows is limited by its loads.
    cdef Py_ssize_t stop = rows - 8 if mr == 6 and rows % 6 == 2 else rows
    if edge == FULL and not lanewise and is_dense(args):
        row = compute_tiles(TileShape(mr, vectors, edge, False, DENSE), args, panel, 0, stop)
    elif (edge != MASKED and not lanewise and args.depth == 1 and args.a_block_offsets
          and not args.c_row_offsets):
        row = compute_tiles(TileShape(mr, vectors, edge, False, GATHERED), args, panel, 0, stop)
    else:
        row = compute_tiles(TileShape(mr, vectors, edge, lanewise, GENERAL), args, panel, 0, stop)
    row = compute_tiles(TileShape(4, vectors, edge, lanewise, GENERAL), args, panel, row, rows)
    row = compute_tiles(TileShape(2, vectors, edge, lanewise, GENERAL), args, panel, row, rows)
    compute_tiles(TileShape(1, vectors, edge, lanewise, GENERAL), args, panel, row, rows)


cdef void gemm_panel_1(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(1, FULL, False, args, panel)


cdef void gemm_panel_padded_1(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(1, PADDED, False, args, panel)


cdef void gemm_panel_masked_1(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(1, MASKED, False, args, panel)


cdef void gemm_panel_2(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(2, FULL, False, args, panel)


cdef void gemm_panel_padded_2(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(2, PADDED, False, args, panel)


cdef void gemm_panel_masked_2(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(2, MASKED, False, args, panel)


cdef void gemm_panel_3(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(3, FULL, False, args, panel)


cdef void gemm_panel_padded_3(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(3, PADDED, False, args, panel)


cdef void gemm_panel_masked_3(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(3, MASKED, False, args, panel)


cdef void gemm_panel_4(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(4, FULL, False, args, panel)


cdef void gemm_panel_padded_4(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(4, PADDED, False, args, panel)


cdef void gemm_panel_masked_4(const GemmArgs* args, const Panel* panel) noexcept nogil:
    gemm_panel(4, MASKED, False, args, panel)


ctypedef void (*PanelKernel)(const GemmArgs* args, const Panel* panel) noexcept nogil

# Indexed by [vectors - 1][EdgeKind]. Calling through a table keeps register allocation separate
# for each kernel.
cdef PanelKernel[12] panel_kernels = [
    gemm_panel_1, gemm_panel_padded_1, gemm_panel_masked_1,
    gemm_panel_2, gemm_panel_padded_2, gemm_panel_masked_2,
    gemm_panel_3, gemm_panel_padded_3, gemm_panel_masked_3,
    gemm_panel_4, gemm_panel_padded_4, gemm_panel_masked_4,
]


cdef inline void gemm_dispatch_panel(const GemmArgs* args, Panel panel,
                                     bint is_packed) noexcept nogil:
    cdef size_t width = min(args.columns - panel.column, <Py_ssize_t>NR)
    cdef EdgeKind edge = FULL if width % LANES == 0 else PADDED if is_packed else MASKED
    panel_kernels[(width - 1) // LANES * 3 + edge](args, &panel)


cdef void gemm_lanewise(const GemmArgs* args) noexcept nogil:
    cdef Panel panel
    cdef Py_ssize_t column
    for column from 0 <= column < args.columns by LANES:
        panel = Panel(<const real*>args.b + column, args.b_row_stride, column)
        if column + LANES <= args.columns:
            gemm_panel(1, FULL, True, args, &panel)
        else:
            gemm_panel(1, MASKED, True, args, &panel)


cdef Py_ssize_t gemm_single_row(const GemmArgs* args) noexcept nogil:
    """One row of A times a row-major B, in wide tiles. Returns how many columns they covered."""
    cdef Py_ssize_t column = 0
    while column + MIN_ACCUMULATORS * LANES <= args.columns:
        microkernel(TileShape(1, MIN_ACCUMULATORS, FULL, False, GENERAL), args, 0, column,
                    <const real*>args.b + column, args.b_row_stride)
        column += MIN_ACCUMULATORS * LANES
    return column


cdef inline Py_ssize_t get_packed_width(size_t columns) noexcept nogil:
    return min(round_up_to_lanes(columns), <Py_ssize_t>NR)


cdef inline Py_ssize_t get_b_row_stride(const GemmArgs* args) noexcept nogil:
    return get_packed_width(args.columns) if args.packed else args.b_row_stride


cdef inline void gemm_panels(const GemmArgs* args) noexcept nogil:
    """Read B in place, whether packed or row-major."""
    cdef Py_ssize_t column = gemm_single_row(args) if args.rows == 1 and not args.packed else 0
    cdef Py_ssize_t b_column_stride = args.blocks * args.depth if args.packed else 1
    cdef const real* b = <const real*>args.b
    while column < args.columns:
        gemm_dispatch_panel(
            args, Panel(b + column * b_column_stride, get_b_row_stride(args), column), args.packed)
        column += NR
