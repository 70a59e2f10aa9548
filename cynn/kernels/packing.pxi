# Transposition, and packing of B into the panels that the microkernel reads.

cdef enum:
    MAX_SCALAR_TRANSPOSE_SIZE = 3  # up to this dimension, vector shuffles cost more


cdef inline void transpose_block(const real* x, Py_ssize_t x_row_stride, int rows, int columns,
                                 real* out, Py_ssize_t out_row_stride) noexcept nogil:
    cdef vec block[LANES]
    cdef vec a, b
    cdef int level, i
    for i in range(LANES):
        block[i] = load(x + i * x_row_stride, columns) if i < rows else splat(0)
    # Each level exchanges one bit of the row index with the same bit of the lane index.
    for level in range(4):
        for i in range(LANES):
            if LANES > 1 << level and not i >> level & 1:
                a, b = block[i], block[i + (1 << level)]
                block[i] = interleave(a, b, 1 << level, 0)
                block[i + (1 << level)] = interleave(a, b, 1 << level, 1)
    for i in range(LANES):
        if i < columns:
            store(out + i * out_row_stride, block[i], rows)


cdef void transpose(const void* x, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t x_row_stride,
                    void* out, Py_ssize_t out_row_stride) noexcept nogil:
    cdef const real* source = <const real*>x
    cdef real* target = <real*>out
    cdef Py_ssize_t i, j
    if columns <= MAX_SCALAR_TRANSPOSE_SIZE:
        for j in range(columns):
            for i in range(rows):
                target[j * out_row_stride + i] = source[i * x_row_stride + j]
        return
    if rows <= MAX_SCALAR_TRANSPOSE_SIZE:
        for i in range(rows):
            for j in range(columns):
                target[j * out_row_stride + i] = source[i * x_row_stride + j]
        return
    for i from 0 <= i < rows by LANES:
        for j from 0 <= j < columns by LANES:
            if i + LANES <= rows and j + LANES <= columns:
                transpose_block(source + i * x_row_stride + j, x_row_stride, LANES, LANES,
                                target + j * out_row_stride + i, out_row_stride)
            else:
                transpose_block(source + i * x_row_stride + j, x_row_stride,
                                get_lane_count(rows, i), get_lane_count(columns, j),
                                target + j * out_row_stride + i, out_row_stride)


cdef Py_ssize_t get_packed_size(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    return (columns + NR - 1) // NR * depth * get_packed_width(columns)


cdef void pack_panel(const real* b, Py_ssize_t depth, Py_ssize_t width, Py_ssize_t b_row_stride,
                     Py_ssize_t b_column_stride, real* panel,
                     Py_ssize_t packed_width) noexcept nogil:
    """Copy `width` columns of B to panel[k][packed_width], and zero the remaining columns."""
    cdef Py_ssize_t k, offset
    cdef vec value
    if b_column_stride == 1 and width == NR:
        for k in range(depth):
            for offset from 0 <= offset < NR by LANES:
                store(panel + k * NR + offset, load(b + k * b_row_stride + offset, LANES), LANES)
        return
    for offset from width // LANES * LANES <= offset < packed_width by LANES:
        for k in range(depth):
            value = splat(0)
            if b_column_stride == 1 and offset < width:
                value = load(b + k * b_row_stride + offset, width - offset)
            store(panel + k * packed_width + offset, value, LANES)
    if b_column_stride != 1:
        transpose(b, width, depth, b_column_stride, panel, packed_width)
        return
    for offset from 0 <= offset <= width - LANES by LANES:
        for k in range(depth):
            store(panel + k * packed_width + offset, load(b + k * b_row_stride + offset, LANES),
                  LANES)


cdef void pack(const void* b, Py_ssize_t depth, Py_ssize_t columns, Py_ssize_t b_row_stride,
               Py_ssize_t b_column_stride, void* packed) noexcept nogil:
    """Lay B out as [panel][k][get_packed_width(columns)], with zeros as padding."""
    cdef Py_ssize_t column
    for column from 0 <= column < columns by NR:
        pack_panel(<const real*>b + column * b_column_stride, depth,
                   min(columns - column, <Py_ssize_t>NR), b_row_stride, b_column_stride,
                   <real*>packed + column * depth, get_packed_width(columns))


cdef void pack_dot_form(const real* b, Py_ssize_t depth, Py_ssize_t columns,
                        Py_ssize_t b_row_stride, Py_ssize_t b_column_stride,
                        Py_ssize_t padded_columns, real* packed) noexcept nogil:
    """Lay B out as [k // LANES][padded_columns][k % LANES], with zeros as padding."""
    cdef size_t k
    cdef Py_ssize_t column
    memset(packed, 0, round_up_to_lanes(depth) * padded_columns * sizeof(real))
    for column in range(columns):
        for k in range(<size_t>depth):
            packed[(k // LANES * padded_columns + column) * LANES + k % LANES] = (
                b[<Py_ssize_t>k * b_row_stride + column * b_column_stride])
