# Normalisation of each row. Several rows advance together: they share one reduction across lanes,
# one square root and one division, whose latencies would dominate a short row.

cdef extern from *:
    enum: NORM_ROWS "(LANES < 4 ? LANES : 4)"  # four rows' statistics still fit in 16 registers


cdef struct NormGroup:
    # A normalised row is (x - center - remainder) * inverse_std.
    int rows  # a compile-time constant: NORM_ROWS or 1
    Py_ssize_t width
    const real* x
    const real* gamma
    const real* beta
    const real* next_grad
    real* out
    real* grad_gamma
    real* grad_beta
    vec center[NORM_ROWS]
    vec remainder[NORM_ROWS]
    vec inverse_std[NORM_ROWS]
    vec total[NORM_ROWS]
    vec product[NORM_ROWS]


cdef inline void accumulate_over_group(VectorFunction function, NormGroup* group) noexcept nogil:
    cdef int r
    for r in range(group.rows):
        group.total[r] = group.product[r] = splat(0)
    for_each_vector(function, group, group.width)


cdef inline vec compute_row_means(const NormGroup* group, vec* sums) noexcept nogil:
    """One row in each lane."""
    return fold_lanes(sums, group.rows) * splat(1. / group.width)


cdef inline void broadcast_to_rows(const NormGroup* group, vec x, vec* out) noexcept nogil:
    cdef real values[LANES]
    cdef int r
    store(values, x, LANES)
    for r in range(group.rows):
        out[r] = splat(values[r])


cdef inline void sum_rows_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef NormGroup* group = <NormGroup*>data
    cdef int r
    for r in range(group.rows):
        group.total[r] += load_constant(group.x + r * group.width + offset, count)


cdef inline vec load_centered(const NormGroup* group, int r, Py_ssize_t offset,
                              int count) noexcept nogil:
    return load_constant(group.x + r * group.width + offset, count) - group.center[r]


cdef inline void accumulate_row_moments_vector(void* data, Py_ssize_t offset,
                                               int count) noexcept nogil:
    cdef NormGroup* group = <NormGroup*>data
    cdef vec deviation
    cdef int r
    for r in range(group.rows):
        deviation = fill_tail(load_centered(group, r, offset, count), count, 0)
        group.total[r] += deviation
        group.product[r] += deviation * deviation


cdef inline void compute_row_statistics(NormGroup* group, double eps) noexcept nogil:
    accumulate_over_group(sum_rows_vector, group)
    broadcast_to_rows(group, compute_row_means(group, group.total), group.center)
    accumulate_over_group(accumulate_row_moments_vector, group)
    cdef vec remainder = compute_row_means(group, group.total)
    cdef vec variance = compute_row_means(group, group.product) - remainder * remainder
    broadcast_to_rows(group, remainder, group.remainder)
    broadcast_to_rows(group, splat(1) / vec_sqrt(vec_max(variance, splat(0)) + splat(eps)),
                      group.inverse_std)


cdef inline vec load_normalized(const NormGroup* group, int r, Py_ssize_t offset,
                                int count) noexcept nogil:
    return (load_centered(group, r, offset, count) - group.remainder[r]) * group.inverse_std[r]


cdef inline void normalize_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef NormGroup* group = <NormGroup*>data
    cdef vec gamma = load(group.gamma + offset, count), beta = load(group.beta + offset, count)
    cdef int r
    for r in range(group.rows):
        store(group.out + r * group.width + offset,
              load_normalized(group, r, offset, count) * gamma + beta, count)


cdef inline void accumulate_row_grads_vector(void* data, Py_ssize_t offset,
                                             int count) noexcept nogil:
    cdef NormGroup* group = <NormGroup*>data
    cdef vec gamma = load(group.gamma + offset, count), gamma_sum = splat(0), beta_sum = splat(0)
    cdef vec g, gamma_term
    cdef int r
    for r in range(group.rows):
        g = load_constant(group.next_grad + r * group.width + offset, count)
        gamma_term = fill_tail(g * load_normalized(group, r, offset, count), count, 0)
        group.total[r] += g * gamma
        group.product[r] += gamma_term * gamma
        gamma_sum += gamma_term
        beta_sum += g
    if group.grad_gamma:
        store(group.grad_gamma + offset, load(group.grad_gamma + offset, count) + gamma_sum, count)
        store(group.grad_beta + offset, load(group.grad_beta + offset, count) + beta_sum, count)


cdef inline void compute_row_grads_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef NormGroup* group = <NormGroup*>data
    cdef vec g, gamma = load(group.gamma + offset, count)
    cdef int r
    for r in range(group.rows):
        g = load_constant(group.next_grad + r * group.width + offset, count) * gamma
        g = g - group.total[r] - load_normalized(group, r, offset, count) * group.product[r]
        store(group.out + r * group.width + offset, g * group.inverse_std[r], count)


cdef inline Py_ssize_t normalize_groups(NormGroup* group, int group_rows, bint is_backward,
                                        Py_ssize_t rows, double eps) noexcept nogil:
    """Advance `group` through as many groups as fit in `rows`, and return the remaining rows."""
    group.rows = group_rows
    while rows >= group_rows:
        compute_row_statistics(group, eps)
        if is_backward:
            accumulate_over_group(accumulate_row_grads_vector, group)
            if group.out:
                broadcast_to_rows(group, compute_row_means(group, group.total), group.total)
                broadcast_to_rows(group, compute_row_means(group, group.product), group.product)
                for_each_vector(compute_row_grads_vector, group, group.width)
            group.next_grad += group_rows * group.width
        else:
            for_each_vector(normalize_vector, group, group.width)
        group.x += group_rows * group.width
        if group.out:
            group.out += group_rows * group.width
        rows -= group_rows
    return rows


cdef void normalize_rows(const void* x, const void* gamma, const void* beta, void* out,
                         Py_ssize_t rows, Py_ssize_t width, double eps) noexcept nogil:
    cdef NormGroup group
    group.x, group.out, group.width = <const real*>x, <real*>out, width
    group.gamma, group.beta = <const real*>gamma, <const real*>beta
    normalize_groups(&group, 1, False, normalize_groups(&group, NORM_ROWS, False, rows, eps), eps)


cdef void normalize_rows_backward(const void* x, const void* gamma, const void* next_grad,
                                  void* grad, void* grad_gamma, void* grad_beta, Py_ssize_t rows,
                                  Py_ssize_t width, double eps) noexcept nogil:
    """Skips `grad`, or the two parameter gradients, where NULL."""
    cdef NormGroup group
    group.x, group.out, group.width = <const real*>x, <real*>grad, width
    group.gamma, group.next_grad = <const real*>gamma, <const real*>next_grad
    group.grad_gamma, group.grad_beta = <real*>grad_gamma, <real*>grad_beta
    normalize_groups(&group, 1, True, normalize_groups(&group, NORM_ROWS, True, rows, eps), eps)
