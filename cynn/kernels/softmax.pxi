# Softmax along rows, and along the columns of a panel, where each lane is its own distribution.

cdef enum:
    MAX_NARROW_WIDTH = 12  # up to this width, one row per lane is faster (timed on AVX-512)


cdef struct Normalizer:
    # log(softmax(x)) = (x - row_max) - log(total)
    vec row_max, total


cdef struct SoftmaxContext:
    const real* x       # in backward, the output
    const real* next_grad
    real* out
    vec row_max, total
    bint logarithm


cdef inline void accumulate_max_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef SoftmaxContext* row = <SoftmaxContext*>data
    row.row_max = vec_max(fill_tail(load(row.x + offset, count), count, -INFINITY), row.row_max)


cdef inline void exponentiate_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef SoftmaxContext* row = <SoftmaxContext*>data
    cdef vec e = fill_tail(vec_exp_bounded(load(row.x + offset, count) - row.row_max), count, 0)
    store(row.out + offset, e, count)
    row.total += e


cdef inline void divide_by_sum_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef SoftmaxContext* row = <SoftmaxContext*>data
    store(row.out + offset, load(row.out + offset, count) * (splat(1) / row.total), count)


cdef inline Normalizer softmax_row(const real* x, real* out, Py_ssize_t width) noexcept nogil:
    cdef SoftmaxContext row = SoftmaxContext(x, NULL, out, splat(-INFINITY), splat(0), False)
    for_each_vector(accumulate_max_vector, &row, width)
    row.row_max = reduce_lanes(row.row_max, True)
    for_each_vector(exponentiate_vector, &row, width)
    row.total = reduce_lanes(row.total, False)
    for_each_vector(divide_by_sum_vector, &row, width)
    return Normalizer(row.row_max, row.total)


cdef inline Normalizer exponentiate_columns(real* x, Py_ssize_t rows, Py_ssize_t row_stride,
                                            bint is_base_two) noexcept nogil:
    """Replace one vector of columns by exp(x - maximum), or by the faster 2**(x - maximum)."""
    cdef real* last = x + (rows - 1) * row_stride
    cdef vec maximum = load(last, LANES), second_maximum = maximum, total = splat(0), e
    cdef real* row = x
    while row < last:
        maximum = vec_max(load(row, LANES), maximum)
        second_maximum = vec_max(load(row + row_stride, LANES), second_maximum)
        row += 2 * row_stride
    maximum = vec_max(second_maximum, maximum)
    while x <= last:
        e = load(x, LANES) - maximum
        e = vec_exp2_bounded(e) if is_base_two else vec_exp_bounded(e)
        store(x, e, LANES)
        total += e
        x += row_stride
    return Normalizer(maximum, total)


cdef inline void softmax_columns_backward(const real* numerators, vec reciprocal, vec scale,
                                          real* out, real* grad, Py_ssize_t rows,
                                          Py_ssize_t row_stride) noexcept nogil:
    """out = numerators * reciprocal, and then grad = scale * out (grad - sum(grad out))."""
    cdef vec totals[4]
    cdef vec probability, mean
    cdef Py_ssize_t offset = 0, stop = rows * row_stride
    cdef int i
    for i in range(4):
        totals[i] = splat(0)
    while offset + 3 * row_stride < stop:
        for i in range(4):
            totals[i] += load(numerators + offset, LANES) * load(grad + offset, LANES)
            offset += row_stride
    while offset < stop:
        totals[0] += load(numerators + offset, LANES) * load(grad + offset, LANES)
        offset += row_stride
    mean = ((totals[0] + totals[1]) + (totals[2] + totals[3])) * reciprocal
    for offset from 0 <= offset < stop by row_stride:
        probability = load(numerators + offset, LANES) * reciprocal
        store(out + offset, probability, LANES)
        store(grad + offset, probability * (load(grad + offset, LANES) - mean) * scale, LANES)


cdef inline Normalizer softmax_narrow_rows(const real* x, real* out, int rows,
                                           Py_ssize_t width) noexcept nogil:
    """Up to LANES rows at once, one in each lane."""
    cdef vec columns[MAX_NARROW_WIDTH]
    cdef Py_ssize_t j
    transpose(x, rows, width, width, columns, LANES)
    for j in range(width):
        columns[j] = fill_tail(columns[j], rows, 0)
    cdef Normalizer normalizer = exponentiate_columns(<real*>columns, width, LANES, False)
    cdef vec inverse = splat(1) / normalizer.total
    for j in range(width):
        columns[j] *= inverse
    transpose(columns, width, rows, LANES, out, width)
    return normalizer


cdef void softmax(const void* x, void* out, Py_ssize_t rows, Py_ssize_t width, bint logarithm,
                  void* row_maxima, void* log_sums) noexcept nogil:
    """Also writes each row's maximum and log(total), unless `row_maxima` is NULL."""
    cdef Py_ssize_t step = LANES if width <= MAX_NARROW_WIDTH and rows > 2 else 1
    cdef Py_ssize_t first = 0, row, j
    cdef real row_max[LANES]
    cdef real log_sum[LANES]
    cdef int count
    cdef const real* source
    cdef real* target
    cdef Normalizer normalizer
    while first < rows:
        source, target = <const real*>x + first * width, <real*>out + first * width
        if step == 1:
            normalizer = softmax_row(source, target, width)
        else:
            normalizer = softmax_narrow_rows(source, target, get_lane_count(rows, first), width)
        count = min(step, rows - first)
        if logarithm or row_maxima:
            normalizer.total = vec_log(normalizer.total)
        if row_maxima:
            store(<real*>row_maxima + first, normalizer.row_max, count)
            store(<real*>log_sums + first, normalizer.total, count)
        if logarithm:
            store(row_max, normalizer.row_max, LANES)
            store(log_sum, normalizer.total, LANES)
            for row in range(count):
                for j in range(row * width, (row + 1) * width):
                    target[j] = (source[j] - row_max[row]) - log_sum[row]
        first += step


cdef inline void accumulate_grad_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef SoftmaxContext* row = <SoftmaxContext*>data
    cdef vec g = load(row.next_grad + offset, count)
    row.total += g if row.logarithm else g * load(row.x + offset, count)


cdef inline void compute_softmax_grad_vector(void* data, Py_ssize_t offset,
                                             int count) noexcept nogil:
    # out (g - sum(g out)), or g - exp(out) sum(g) after the logarithm
    cdef SoftmaxContext* row = <SoftmaxContext*>data
    cdef vec g = load(row.next_grad + offset, count), out = load(row.x + offset, count)
    store(row.out + offset,
          g - vec_exp_bounded(out) * row.total if row.logarithm else out * (g - row.total), count)


cdef void softmax_backward(const void* out, const void* next_grad, void* grad, Py_ssize_t rows,
                           Py_ssize_t width, bint logarithm) noexcept nogil:
    cdef SoftmaxContext row
    cdef Py_ssize_t offset
    for offset from 0 <= offset < rows * width by width:
        row = SoftmaxContext(<const real*>out + offset, <const real*>next_grad + offset,
                             <real*>grad + offset, splat(0), splat(0), logarithm)
        for_each_vector(accumulate_grad_vector, &row, width)
        row.total = reduce_lanes(row.total, False)
        for_each_vector(compute_softmax_grad_vector, &row, width)
