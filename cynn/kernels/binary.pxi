# Elementwise binary operators. Each function returns its value and both operands' gradients;
# the forward and backward loops eliminate what they do not use.

cdef struct BinaryResult:
    vec value, a_grad, b_grad

ctypedef BinaryResult (*BinaryFunction)(vec a, vec b, vec next_grad) noexcept nogil


cdef inline BinaryResult binary_add(vec a, vec b, vec next_grad) noexcept nogil:
    return BinaryResult(a + b, next_grad, next_grad)


cdef inline BinaryResult binary_subtract(vec a, vec b, vec next_grad) noexcept nogil:
    return BinaryResult(a - b, next_grad, -next_grad)


cdef inline BinaryResult binary_multiply(vec a, vec b, vec next_grad) noexcept nogil:
    return BinaryResult(a * b, next_grad * b, next_grad * a)


cdef inline BinaryResult binary_divide(vec a, vec b, vec next_grad) noexcept nogil:
    return BinaryResult(a / b, next_grad / b, -next_grad * (a / b / b))


cdef inline BinaryResult binary_pow(vec a, vec b, vec next_grad) noexcept nogil:
    # As in PyTorch, d/da is 0 where b == 0, and d/db is 0 where a == 0 and b >= 0.
    cdef vec zero = splat(0), value = vec_pow(a, b), b_derivative = value * vec_log(a)
    cdef vec at_zero_base = select_if_less_equal(zero, b, zero, b_derivative)
    return BinaryResult(value,
                        select_if_equal(b, zero, zero, next_grad * (b * vec_pow(a, b - splat(1)))),
                        next_grad * select_if_equal(a, zero, at_zero_base, b_derivative))


cdef inline vec compute_maximum_grad(vec operand, vec other, vec next_grad) noexcept nogil:
    return select_if_less(operand, other, splat(0),
                          select_if_equal(operand, other, splat(0.5) * next_grad, next_grad))


cdef inline BinaryResult binary_maximum(vec a, vec b, vec next_grad) noexcept nogil:
    return BinaryResult(select_if_equal(b, b, vec_max(a, b), b),
                        compute_maximum_grad(a, b, next_grad),
                        compute_maximum_grad(b, a, next_grad))


cdef inline BinaryResult binary_minimum(vec a, vec b, vec next_grad) noexcept nogil:
    return BinaryResult(select_if_equal(b, b, vec_min(a, b), b),
                        compute_maximum_grad(b, a, next_grad),
                        compute_maximum_grad(a, b, next_grad))


cdef inline BinaryResult binary_prelu(vec a, vec b, vec next_grad) noexcept nogil:
    cdef vec zero = splat(0)
    return BinaryResult(select_if_less(zero, a, a, a * b),
                        select_if_less(zero, a, next_grad, next_grad * b),
                        select_if_less(zero, a, zero, next_grad * a))


cdef inline BinaryResult binary_greater_step(vec a, vec b, vec _) noexcept nogil:
    return BinaryResult(select_if_less(b, a, splat(1), select_if_equal(a, b, splat(0.5), splat(0))),
                        splat(0), splat(0))


cdef struct BinaryArrays:
    # The forward pass sets `out`, and the backward pass the three gradients; the rest are NULL.
    const real* a
    const real* b
    real* out
    const real* next_grad
    real* a_grad
    real* b_grad


cdef inline void apply_binary_vector(BinaryFunction function, bint backward, BinaryArrays arrays,
                                     Py_ssize_t offset, int count) noexcept nogil:
    cdef bint has_operands = not backward or (arrays.a != NULL and arrays.b != NULL)
    cdef BinaryResult result = function(
        load(arrays.a + offset, count) if has_operands else splat(0),
        load(arrays.b + offset, count) if has_operands else splat(0),
        load(arrays.next_grad + offset, count) if backward else splat(0))
    if not backward:
        store(arrays.out + offset, result.value, count)
    if arrays.a_grad:
        store(arrays.a_grad + offset, result.a_grad, count)
    if arrays.b_grad:
        store(arrays.b_grad + offset, result.b_grad, count)


cdef inline void run_binary_loop(BinaryFunction function, bint backward, BinaryArrays arrays,
                                 Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t offset = 0
    while offset + LANES <= length:
        apply_binary_vector(function, backward, arrays, offset, LANES)
        offset += LANES
    if offset < length:
        apply_binary_vector(function, backward, arrays, offset, length - offset)


cdef inline void dispatch_binary(BinaryKind kind, bint backward, BinaryArrays arrays,
                                 Py_ssize_t length) noexcept nogil:
    if kind == api.ADD:
        run_binary_loop(binary_add, backward, arrays, length)
    elif kind == api.SUBTRACT:
        run_binary_loop(binary_subtract, backward, arrays, length)
    elif kind == api.MULTIPLY:
        run_binary_loop(binary_multiply, backward, arrays, length)
    elif kind == api.DIVIDE:
        run_binary_loop(binary_divide, backward, arrays, length)
    elif kind == api.POW:
        run_binary_loop(binary_pow, backward, arrays, length)
    elif kind == api.MAXIMUM_OF:
        run_binary_loop(binary_maximum, backward, arrays, length)
    elif kind == api.MINIMUM_OF:
        run_binary_loop(binary_minimum, backward, arrays, length)
    elif kind == api.PRELU:
        run_binary_loop(binary_prelu, backward, arrays, length)
    else:
        run_binary_loop(binary_greater_step, backward, arrays, length)


cdef void apply_binary(BinaryKind kind, const void* a, const void* b, void* out,
                       Py_ssize_t count) noexcept nogil:
    """`out` may be either operand."""
    dispatch_binary(kind, False,
                    BinaryArrays(<const real*>a, <const real*>b, <real*>out, NULL, NULL, NULL),
                    count)


cdef void apply_binary_backward(BinaryKind kind, const void* a, const void* b,
                                const void* next_grad, void* a_grad, void* b_grad,
                                Py_ssize_t count) noexcept nogil:
    """`a_grad` or `b_grad` may be the same array as an input."""
    dispatch_binary(kind, True,
                    BinaryArrays(<const real*>a, <const real*>b, NULL, <const real*>next_grad,
                                 <real*>a_grad, <real*>b_grad), count)
