# Each activation is one function that returns its value and its first three derivatives.
# They are inlined into the loops of activation_loops.pxi, where the unused results are eliminated.

cdef struct Derivatives:
    vec value, first, second, third

ctypedef Derivatives (*ActivationFunction)(vec x, const ActivationParams* params) noexcept nogil

cdef enum:
    MAX_MULTIPLIED_EXPONENT = 8  # each multiplication adds up to half an ulp of error


cdef inline Derivatives make_piecewise_linear(vec value, vec derivative) noexcept nogil:
    return Derivatives(value, derivative, splat(0), splat(0))


cdef inline vec clamp_input(vec x) noexcept nogil:
    """Clamp x to a range outside which every gate is saturated, to avoid inf * 0."""
    return vec_clip(x, splat(-1000), splat(1000))


cdef inline Derivatives apply_gate(vec x, Derivatives gate) noexcept nogil:
    # x gate(x), by the product rule
    cdef vec z = clamp_input(x)
    return Derivatives(vec_max(x, splat(-1000)) * gate.value, gate.value + z * gate.first,
                       splat(2) * gate.first + z * gate.second,
                       splat(3) * gate.second + z * gate.third)


cdef inline Derivatives identity(vec x, const ActivationParams* _) noexcept nogil:
    return make_piecewise_linear(x, splat(1))


cdef inline Derivatives relu(vec x, const ActivationParams* _) noexcept nogil:
    return make_piecewise_linear(vec_max(x, splat(0)),
                                 select_if_less_equal(x, splat(0), splat(0), splat(1)))


cdef inline Derivatives sigmoid(vec x, const ActivationParams* _) noexcept nogil:
    # 1 / (1 + exp(-x)), in terms of e = exp(-|x|), which cannot overflow
    cdef Exponential split = split_exp(-vec_abs(x))
    cdef vec e = split.power * split.fraction + split.power
    cdef vec one_plus_e = split.power * split.fraction + (split.power + splat(1))
    cdef vec e_minus_one = split.power * split.fraction + (split.power - splat(1))
    cdef vec first = e / (one_plus_e * one_plus_e)
    return Derivatives(select_if_less(x, splat(0), e, splat(1)) / one_plus_e, first,
                       first * multiply_by_sign(e_minus_one, x) / one_plus_e,
                       first * (splat(1) - splat(6) * first))


cdef inline Derivatives tanh(vec x, const ActivationParams* _) noexcept nogil:
    # The derivative is 4 e / (1 + e)**2 with e = exp(-2 |x|): 1 - value**2 cancels in the tails.
    cdef vec value = vec_tanh(x), e = vec_exp_bounded(splat(-2) * vec_abs(x))
    cdef vec first = splat(4) * e / ((splat(1) + e) * (splat(1) + e))
    return Derivatives(value, first, splat(-2) * value * first,
                       first * (splat(4) - splat(6) * first))


cdef inline Derivatives leaky_relu(vec x, const ActivationParams* params) noexcept nogil:
    cdef vec first = select_if_less_equal(x, splat(0), splat(params.parameter), splat(1))
    return make_piecewise_linear(select_if_equal(first, splat(0), splat(0), first * x), first)


cdef inline Derivatives elu(vec x, const ActivationParams* params) noexcept nogil:
    # x for x > 0, else alpha (exp(x) - 1)
    cdef vec alpha = splat(params.parameter), zero = splat(0), z = vec_min(x, zero)
    cdef vec scaled_exp = alpha * vec_exp_bounded(z)
    cdef vec second = select_if_less(zero, x, zero, scaled_exp)
    return Derivatives(select_if_less(zero, x, x, alpha * vec_expm1(z)),
                       select_if_less(zero, x, splat(1), scaled_exp), second, second)


cdef inline Derivatives gelu(vec x, const ActivationParams* _) noexcept nogil:
    # x P(Z < x)
    cdef vec z = clamp_input(x), gaussian = vec_exp_bounded(splat(-0.5) * x * x)
    cdef vec tail = compute_normal_tail(vec_abs(x), gaussian)
    cdef vec density = gaussian * splat(0.3989422804014327)
    return apply_gate(x, Derivatives(select_if_less(x, splat(0), tail, splat(1) - tail), density,
                                     -z * density, (z * z - splat(1)) * density))


cdef inline Derivatives gelu_tanh(vec x, const ActivationParams* _) noexcept nogil:
    # x sigmoid(u), with u = sqrt(8 / pi) (x + 0.044715 x**3); du, d2u and d3u are its derivatives
    cdef vec z = clamp_input(x), linear = splat(1.5957691216057308)
    cdef vec cubic = splat(1.5957691216057308 * 0.044715)
    cdef vec du = linear + splat(3) * cubic * z * z, d3u = splat(6) * cubic, d2u = d3u * z
    cdef Derivatives s = sigmoid(z * (linear + cubic * z * z), NULL)
    return apply_gate(x, Derivatives(
        s.value, s.first * du, s.second * du * du + s.first * d2u,
        (s.third * du * du + splat(3) * s.second * d2u) * du + s.first * d3u))


cdef inline Derivatives softplus(vec x, const ActivationParams* _) noexcept nogil:
    # log(1 + exp(x))
    cdef Derivatives s = sigmoid(x, NULL)
    return Derivatives(vec_max(x, splat(0)) + vec_log1p(vec_exp_bounded(-vec_abs(x))),
                       s.value, s.first, s.second)


cdef inline Derivatives swish(vec x, const ActivationParams* _) noexcept nogil:
    return apply_gate(x, sigmoid(x, NULL))


cdef inline Derivatives hard_swish(vec x, const ActivationParams* _) noexcept nogil:
    # x clip((x + 3) / 6, 0, 1)
    return apply_gate(x, make_piecewise_linear(
        vec_clip((x + splat(3)) * splat(1 / 6.), splat(0), splat(1)),
        select_if_less(vec_abs(x), splat(3), splat(1 / 6.), splat(0))))


cdef inline Derivatives mish(vec x, const ActivationParams* _) noexcept nogil:
    # x g, with g = tanh(softplus(x)). Write exp(x) = a / b, with a, b <= 1 so that none overflows.
    cdef vec e = vec_exp_bounded(-vec_abs(x)), one = splat(1), two = splat(2)
    cdef vec a = select_if_less(x, splat(0), e, one), b = select_if_less(x, splat(0), one, e)
    cdef vec numerator = a * (a + two * b), inverse = one / (numerator + two * b * b)
    cdef vec g = numerator * inverse, dg = splat(4) * a * (a + b) * (b * inverse) * (b * inverse)
    # h = g'' / g', and dh is its derivative.
    cdef Derivatives s = sigmoid(x, NULL)
    cdef vec h = one - s.value * (one + two * g)
    cdef vec dh = -s.first * (one + two * g) - two * s.value * dg
    return apply_gate(x, Derivatives(g, dg, dg * h, dg * (h * h + dh)))


cdef inline Derivatives exponential(vec x, const ActivationParams* _) noexcept nogil:
    cdef vec e = vec_exp(x)
    return Derivatives(e, e, e, e)


cdef inline Derivatives logarithm(vec x, const ActivationParams* _) noexcept nogil:
    cdef vec inverse = splat(1) / x
    return Derivatives(vec_log(x), inverse, -inverse * inverse,
                       splat(2) * inverse * inverse * inverse)


cdef inline Derivatives square_root(vec x, const ActivationParams* _) noexcept nogil:
    cdef vec value = vec_sqrt(x), first = splat(0.5) / value, second = splat(-0.5) * first / x
    return Derivatives(value, first, second, splat(-1.5) * second / x)


cdef inline Derivatives sine(vec x, const ActivationParams* _) noexcept nogil:
    cdef SineAndCosine pair = vec_sincos(x)
    return Derivatives(pair.sine, pair.cosine, -pair.sine, -pair.cosine)


cdef inline Derivatives cosine(vec x, const ActivationParams* _) noexcept nogil:
    cdef SineAndCosine pair = vec_sincos(x)
    return Derivatives(pair.cosine, -pair.sine, -pair.cosine, pair.sine)


cdef inline Derivatives absolute_value(vec x, const ActivationParams* _) noexcept nogil:
    return make_piecewise_linear(vec_abs(x), select_if_less(
        splat(0), vec_abs(x), multiply_by_sign(splat(1), x), splat(0)))


cdef inline Derivatives square(vec x, const ActivationParams* _) noexcept nogil:
    return Derivatives(x * x, x + x, splat(2), splat(0))


cdef inline vec compute_monomial(double coefficient, vec x, double exponent,
                                 bint use_multiplication) noexcept nogil:
    """coefficient * x**exponent. A zero coefficient gives 0 even where the power is infinite."""
    cdef vec result = splat(coefficient)
    if coefficient == 0:
        return splat(0)
    if not use_multiplication:
        return result * vec_pow(x, splat(exponent))
    if exponent < 0:
        x, exponent = splat(1) / x, -exponent
    for _ in range(<int>exponent):
        result *= x
    return result


cdef inline Derivatives power(vec x, const ActivationParams* params) noexcept nogil:
    cdef double p = params.parameter
    cdef bint is_small_integer = (abs(p) <= <int>MAX_MULTIPLIED_EXPONENT
                                  and p == <int>p)
    return Derivatives(compute_monomial(1, x, p, is_small_integer),
                       compute_monomial(p, x, p - 1, is_small_integer),
                       compute_monomial(p * (p - 1), x, p - 2, is_small_integer),
                       compute_monomial(p * (p - 1) * (p - 2), x, p - 3, is_small_integer))


cdef inline Derivatives clip(vec x, const ActivationParams* params) noexcept nogil:
    cdef vec lower_bound = splat(params.parameter), upper_bound = splat(params.second_parameter)
    cdef vec is_above_lower_bound = select_if_less(lower_bound, x, splat(1), splat(0))
    return make_piecewise_linear(
        vec_clip(x, lower_bound, upper_bound),
        select_if_less(x, upper_bound, is_above_lower_bound, splat(0)))


cdef inline Derivatives affine(vec x, const ActivationParams* params) noexcept nogil:
    cdef vec scale = splat(params.parameter)
    return make_piecewise_linear(x * scale + splat(params.second_parameter), scale)
