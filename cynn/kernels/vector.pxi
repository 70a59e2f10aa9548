# The vector type. Cython treats `vec` as a float and leaves its arithmetic to the C compiler.
# Loops that step by LANES are written `for ... from`: range() needs a step that Cython knows.

cdef extern from "cynn/kernels/simd.h" nogil:
    ctypedef float real
    ctypedef float vec
    enum: LANES, VECTOR_REGISTERS, REAL_BITS, MANTISSA_BITS, EXPONENT_BIAS

    Py_ssize_t make_opaque(Py_ssize_t value)
    vec keep_order(vec x)
    vec splat(real x)
    real get_first_lane(vec x)
    vec load(const real* p, int count)
    vec load_constant(const real* p, int count)
    void store(real* p, vec x, int count)
    vec fill_tail(vec x, int count, real fill_value)
    vec vec_max(vec x, vec lower_bound)
    vec vec_min(vec x, vec upper_bound)
    vec vec_sqrt(vec x)
    vec select_if_less(vec a, vec b, vec if_true, vec if_false)
    vec select_if_less_equal(vec a, vec b, vec if_true, vec if_false)
    vec select_if_equal(vec a, vec b, vec if_true, vec if_false)
    vec propagate_nan(vec x, vec other)
    vec vec_abs(vec x)
    vec multiply_by_sign(vec x, vec sign)
    vec shift_into_exponent(vec x)
    vec get_exponent(vec x)
    vec get_mantissa(vec x)
    vec truncate_mantissa(vec x)
    vec blend_lanes(vec a, vec b, int lane_bit)
    vec swap_lanes(vec x, int distance)
    vec interleave(vec a, vec b, int lane_bit, int half)
    void prefetch "__builtin_prefetch"(const void* address)


# Processes `count` lanes at `offset` in the arrays of `context`, a struct defined by the caller.
# These functions are inlined, so the struct's fields stay in registers.
ctypedef void (*VectorFunction)(void* context, Py_ssize_t offset, int count) noexcept nogil


cdef inline void for_each_vector(VectorFunction function, void* context,
                                 Py_ssize_t length) noexcept nogil:
    """Apply `function` to `length` elements: full vectors, then one partial vector."""
    cdef Py_ssize_t offset = 0
    while offset + LANES <= length:
        function(context, offset, LANES)
        offset += LANES
    if offset < length:
        function(context, offset, length - offset)


cdef inline int get_lane_count(Py_ssize_t length, Py_ssize_t offset) noexcept nogil:
    return min(length - offset, <Py_ssize_t>LANES)


cdef inline Py_ssize_t round_up_to_lanes(size_t count) noexcept nogil:
    return (count + LANES - 1) // LANES * LANES


cdef inline vec vec_clip(vec x, vec lower_bound, vec upper_bound) noexcept nogil:
    return vec_min(vec_max(x, lower_bound), upper_bound)


cdef inline vec reduce_lanes(vec x, bint use_maximum) noexcept nogil:
    """The sum or the maximum of the lanes, in every lane."""
    cdef int level
    for level in range(4):
        if LANES > 1 << level:
            if use_maximum:
                x = vec_max(x, swap_lanes(x, 1 << level))
            else:
                x = x + swap_lanes(x, 1 << level)
    return x


cdef inline real sum_lanes(vec x) noexcept nogil:
    return get_first_lane(reduce_lanes(x, False))


cdef inline vec fold_lanes(vec* accumulators, int count) noexcept nogil:
    """Lane i < count of the result is the sum of the lanes of accumulators[i].

    `count` is a power of two, at most LANES and 8. Overwrites `accumulators`.
    """
    cdef vec a, b
    cdef int level, i
    for level in range(4):
        if count > 1 << level:
            for i in range(4):
                if i < count >> level + 1:
                    a, b = accumulators[2 * i], accumulators[2 * i + 1]
                    accumulators[i] = (blend_lanes(a, b, 1 << level)
                                       + swap_lanes(blend_lanes(b, a, 1 << level), 1 << level))
        elif LANES > 1 << level:
            accumulators[0] += swap_lanes(accumulators[0], 1 << level)
    return accumulators[0]
