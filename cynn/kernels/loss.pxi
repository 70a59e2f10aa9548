# Elementwise losses. Each returns its value and its derivative with respect to x.

cdef struct ValueAndDerivative:
    vec value, derivative

ctypedef ValueAndDerivative (*LossFunction)(vec x, vec target, vec parameter) noexcept nogil

cdef enum:
    SUM_BLOCK = 1024  # elements summed in the dtype before the sum moves to a double


cdef inline ValueAndDerivative squared_error(vec x, vec target, vec _) noexcept nogil:
    cdef vec error = x - target
    return ValueAndDerivative(error * error, error + error)


cdef inline ValueAndDerivative absolute_error(vec x, vec target, vec _) noexcept nogil:
    cdef vec error = x - target
    return ValueAndDerivative(vec_abs(error),
                              select_if_equal(x, target, splat(0),
                                              multiply_by_sign(splat(1), error)))


cdef inline ValueAndDerivative huber(vec x, vec target, vec delta) noexcept nogil:
    # error**2 / 2 within delta, and linear beyond
    cdef vec error = x - target
    cdef vec clipped = vec_clip(error, -delta, delta)
    return ValueAndDerivative(clipped * (error - splat(0.5) * clipped), clipped)


cdef inline ValueAndDerivative binary_cross_entropy(vec x, vec target, vec max_loss) noexcept nogil:
    # softplus(x) - x target, and sigmoid(x) - target, each with its large terms cancelled first
    cdef vec odds = vec_exp_bounded(-vec_abs(x))
    cdef vec tail = odds / (splat(1) + odds)  # sigmoid(-|x|)
    return ValueAndDerivative(
        vec_min(vec_max(x, splat(0)) - x * target + vec_log1p(odds), max_loss),
        select_if_less(x, splat(0), tail - target, (splat(1) - target) - tail))


cdef inline ValueAndDerivative poisson(vec x, vec target, vec _) noexcept nogil:
    # exp(x) - x target
    cdef vec rate = vec_exp(x)
    return ValueAndDerivative(rate - x * target, rate - target)


cdef inline double accumulate_loss(LossFunction function, vec parameter, const real* x,
                                   const real* target, real* grad, vec scale,
                                   Py_ssize_t length) noexcept nogil:
    cdef double total = 0
    cdef vec partial_sum = splat(0)
    cdef ValueAndDerivative loss
    cdef Py_ssize_t offset
    cdef int count
    for offset from 0 <= offset < length by LANES:
        count = get_lane_count(length, offset)
        loss = function(load(x + offset, count), load(target + offset, count), parameter)
        store(grad + offset, loss.derivative * scale, count)
        partial_sum += fill_tail(loss.value, count, 0)
        if (offset + LANES) % SUM_BLOCK == 0:
            total += sum_lanes(partial_sum)
            partial_sum = splat(0)
    return total + sum_lanes(partial_sum)


cdef double compute_elementwise_loss(LossKind kind, double parameter, const void* x,
                                     const void* target, void* grad, double scale,
                                     Py_ssize_t count) noexcept nogil:
    """Return the summed loss, and write its derivatives times `scale` to `grad`."""
    cdef const real* a = <const real*>x
    cdef const real* b = <const real*>target
    cdef real* grad_values = <real*>grad
    cdef vec parameter_vector = splat(parameter), scale_vector = splat(scale)
    if kind == api.SQUARED_ERROR:
        return accumulate_loss(squared_error, parameter_vector, a, b, grad_values, scale_vector,
                               count)
    if kind == api.ABSOLUTE_ERROR:
        return accumulate_loss(absolute_error, parameter_vector, a, b, grad_values, scale_vector,
                               count)
    if kind == api.HUBER:
        return accumulate_loss(huber, parameter_vector, a, b, grad_values, scale_vector, count)
    if kind == api.POISSON:
        return accumulate_loss(poisson, parameter_vector, a, b, grad_values, scale_vector, count)
    return accumulate_loss(binary_cross_entropy, parameter_vector, a, b, grad_values, scale_vector,
                           count)
