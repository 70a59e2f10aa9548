# GEMM: the choice of method, and the cache-blocking loops around the microkernel.

cdef enum:
    MAX_KC = 256  # the panel on the stack takes 64 KB with AVX-512
    MR_MULTIPLE = 24  # a multiple of every MR
    MIN_ROWS_TO_PACK = 24  # fewer rows of A do not amortise packing B (timed on Zen 5)
    MAX_UNPACKED_SIZE = 32768 // (REAL_BITS // 8)  # elements of B that stay in L1 at any stride
    STREAMING_KC = 32  # rows of a wide, unpacked B that the prefetcher follows at once
    CACHE_LINE_SIZE = 64 // (REAL_BITS // 8)
    MIN_PREFETCH_STRIDE = 32 * CACHE_LINE_SIZE  # at half this, prefetching cost 5% on Zen 3

cdef extern from *:
    """#define cynn_prefetch_to_l2(address) __builtin_prefetch(address, 0, 2)"""
    void prefetch_to_l2 "cynn_prefetch_to_l2"(const void* address) noexcept nogil

# KC is the depth of a packed panel of B, which fills half of L1 with AVX2. KC sets the order of
# summation; every L1 of 32 KB or more gives MAX_KC, so the cores of a hybrid CPU agree on it.
cdef Py_ssize_t KC = max(64, min(<long>MAX_KC, get_l1_data_cache_size() // 8192 * 64))
# MC is the number of rows of A that share that panel. The MC x KC block fills 3/4 of L2:
# B is packed again for every block, so a smaller one costs more.
cdef Py_ssize_t MC = MR_MULTIPLE * max(
    4, 3 * get_l2_cache_size() // (4 * KC * (REAL_BITS // 8) * MR_MULTIPLE))


cdef inline GemmArgs slice_rows(const GemmArgs* args, Py_ssize_t first,
                                Py_ssize_t count) noexcept nogil:
    cdef GemmArgs subproblem = args[0]
    subproblem.rows = count
    if args.a_row_offsets:
        subproblem.a_row_offsets += first
    else:
        subproblem.a = <const real*>args.a + first * args.a_row_stride
    if args.c_row_offsets:
        subproblem.c_row_offsets += first
    else:
        subproblem.c = <real*>args.c + first * args.c_row_stride
    return subproblem


cdef inline void prefetch_panel_rows(const GemmArgs* args, Py_ssize_t column, Py_ssize_t start,
                                     Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t k, offset
    for k in range(start, stop):
        for offset from 0 <= offset < NR by CACHE_LINE_SIZE:
            prefetch_to_l2(<const real*>args.b + k * args.b_row_stride + column + offset)


cdef void gemm_pack_and_multiply(const GemmArgs* args) noexcept nogil:
    """Pack each panel of B on the stack, then multiply. Requires blocks * depth <= KC."""
    cdef vec storage[MAX_KC * NR_VECTORS]
    cdef Py_ssize_t depth = args.blocks * args.depth, column, width, index
    # No hardware prefetcher follows a large stride, so the next panel is prefetched in slices
    # between groups of rows.
    cdef bint prefetches = args.b_column_stride == 1 and args.b_row_stride >= MIN_PREFETCH_STRIDE
    cdef Py_ssize_t group_count = max(1, args.rows // MR_MULTIPLE)
    cdef GemmArgs group
    cdef Panel panel
    for column from 0 <= column < args.columns by NR:
        width = min(args.columns - column, <Py_ssize_t>NR)
        pack(<const real*>args.b + column * args.b_column_stride, depth, width, args.b_row_stride,
             args.b_column_stride, storage)
        panel = Panel(<const real*>storage, get_packed_width(width), column)
        if not prefetches or column + NR >= args.columns:
            gemm_dispatch_panel(args, panel, True)
            continue
        for index in range(group_count):
            prefetch_panel_rows(args, column + NR, depth * index // group_count,
                                depth * (index + 1) // group_count)
            group = slice_rows(args, index * MR_MULTIPLE, MR_MULTIPLE if index < group_count - 1
                               else args.rows - index * MR_MULTIPLE)
            gemm_dispatch_panel(&group, panel, True)


cdef inline Py_ssize_t get_block_size(Py_ssize_t length, Py_ssize_t max_size,
                                      Py_ssize_t multiple) noexcept nogil:
    """The block size that splits `length` evenly into blocks of at most `max_size`."""
    if length <= max_size:
        return length
    cdef Py_ssize_t block_count = (length + max_size - 1) // max_size
    return ((length + block_count - 1) // block_count + multiple - 1) // multiple * multiple


cdef void gemm_blocked(const GemmArgs* args, bint repack, Py_ssize_t max_depth) noexcept nogil:
    if repack and args.rows <= MC and args.blocks * args.depth <= max_depth:
        gemm_pack_and_multiply(args)
        return
    cdef Py_ssize_t row_step = get_block_size(args.rows, MC, MR_MULTIPLE)
    cdef Py_ssize_t depth_step = get_block_size(args.depth, max_depth, LANES)
    cdef Py_ssize_t block_step = get_block_size(args.blocks, max(1, max_depth // args.depth), 1)
    cdef Py_ssize_t row = 0, block, k
    cdef GemmArgs rows, subproblem
    while row < args.rows:
        rows = slice_rows(args, row, min(row_step, args.rows - row))
        block = k = 0
        while block < args.blocks:
            subproblem = rows
            subproblem.blocks = min(block_step, args.blocks - block)
            subproblem.depth = min(depth_step, args.depth - k)
            subproblem.a = <const real*>rows.a + k * args.a_column_stride
            subproblem.b = <const real*>args.b + (block * args.depth + k) * args.b_row_stride
            if args.a_block_offsets:
                subproblem.a_block_offsets += block
            if block or k:
                subproblem.bias, subproblem.accumulate = NULL, True
            k += subproblem.depth
            if k == args.depth:
                block, k = block + subproblem.blocks, 0
            if block < args.blocks:
                subproblem.activation.kind = api.IDENTITY
            if repack:
                gemm_pack_and_multiply(&subproblem)
            else:
                gemm_panels(&subproblem)
        row += row_step


cdef void gemm(const GemmArgs* args) noexcept nogil:
    cdef Py_ssize_t row
    cdef bint is_b_strided = (args.b_row_stride > NR
                              and args.blocks * args.depth * args.b_row_stride > MAX_UNPACKED_SIZE)
    if args.lanewise:
        gemm_lanewise(args)
    elif is_dot_form_faster(args):
        gemm_dot(args)
    elif is_transposed_form_faster(args):
        gemm_transposed(args)
    elif args.packed or (args.b_column_stride == 1 and not is_b_strided):
        gemm_panels(args)
    elif args.b_column_stride != 1 or args.rows >= MIN_ROWS_TO_PACK:
        gemm_blocked(args, True, KC)
    else:
        gemm_blocked(args, False, STREAMING_KC)

    if needs_activation_pass(args.activation):
        if args.c_row_stride == args.columns or args.rows == 1:
            apply_activation_pass(args.activation, <real*>args.c, args.rows * args.columns)
        else:
            for row in range(args.rows):
                apply_activation_pass(args.activation, <real*>args.c + row * args.c_row_stride,
                                      args.columns)


cdef inline int count_column_partitions(const GemmArgs* args, int partition_count) noexcept nogil:
    """A divisor of `partition_count`, chosen so that the larger operand is read least often."""
    cdef Py_ssize_t panels = (args.columns + NR - 1) // NR, max_columns
    cdef bint is_balanced, is_divisible
    cdef int count
    for count in range(min(partition_count, panels), 1, -1):
        max_columns = (panels + count - 1) // count * NR
        is_balanced = 8 * max_columns * count <= 9 * args.columns
        # A packed B keeps its width only while a partition has more than one panel's columns.
        is_divisible = partition_count % count == 0 and (panels >= 2 * count
                                                         or args.columns % NR == 0)
        if is_divisible and (args.rows < MIN_ROWS_TO_PACK * partition_count
                             or (is_balanced and args.rows < args.columns)):
            return count
    return 1


cdef void gemm_partition(const GemmArgs* args, int partition_index,
                         int partition_count) noexcept nogil:
    """Compute one cell of a grid of `partition_count` ranges of rows and columns."""
    if partition_count == 1:
        gemm(args)
        return
    cdef int column_count = count_column_partitions(args, partition_count)
    cdef int row_count = partition_count // column_count, index = partition_index // column_count
    cdef Py_ssize_t start = args.rows * index // row_count
    cdef Py_ssize_t panels = (args.columns + NR - 1) // NR
    cdef GemmArgs partition = slice_rows(args, start, args.rows * (index + 1) // row_count - start)
    index = partition_index % column_count
    start = panels * index // column_count * NR
    partition.columns = min(panels * (index + 1) // column_count * NR, args.columns) - start
    partition.b = <const real*>args.b + start * (args.blocks * args.depth if args.packed
                                                 else args.b_column_stride)
    partition.c = <real*>partition.c + start
    if args.bias:
        partition.bias = <const real*>args.bias + start
    gemm(&partition)


cdef void reduce_sum_rows(const void* x, Py_ssize_t rows, Py_ssize_t columns,
                          Py_ssize_t x_row_stride, void* total, bint accumulate) noexcept nogil:
    """Sum the rows of x, as a product with a row of ones."""
    cdef real one = 1
    cdef GemmArgs args = api.make_gemm_args(&one, x, total, 1, rows, columns)
    args.a_column_stride, args.b_row_stride, args.accumulate = 0, x_row_stride, accumulate
    gemm(&args)
