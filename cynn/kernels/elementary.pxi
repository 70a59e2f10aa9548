# Vectorised elementary functions, accurate to a few ulp. NaN propagates. vec_exp, vec_log,
# vec_pow, vec_sin and vec_cos take any argument, with C's results for zeros and infinities.

cdef extern from "<math.h>" nogil:
    real real_sin "BY_DTYPE(sinf, sin)"(real x)
    real real_cos "BY_DTYPE(cosf, cos)"(real x)
    const double LN2 "M_LN2"
    const double LOG2_E "M_LOG2E"
    # LN2 = LN2_HIGH + LN2_LOW. LN2_HIGH has 9 bits, so its product with an exponent is exact.
    const double LN2_HIGH "0.693359375"
    const double LN2_LOW "(-2.1219444005469058e-4)"


cdef struct Exponential:
    # exp(x) = power * (1 + fraction), with power a power of two
    vec power, fraction


cdef struct DoubleWord:
    # The unevaluated sum high + low, which is more precise than one `vec`.
    vec high, low


cdef struct Decomposition:
    # x = mantissa * 2**exponent, with sqrt(1/2) <= mantissa <= sqrt(2)
    vec mantissa, exponent


cdef struct SineAndCosine:
    vec sine, cosine


cdef inline vec evaluate_polynomial(const double* coefficients, int count, vec x) noexcept nogil:
    """Lowest power first. Pairing the terms halves the length of the dependency chain."""
    cdef vec square = x * x, result = splat(coefficients[count - 1])
    cdef int i
    if count % 2 == 0:
        result = result * x + splat(coefficients[count - 2])
    for i in range((count - 1) // 2 * 2 - 2, -1, -2):
        result = result * square + (splat(coefficients[i + 1]) * x + splat(coefficients[i]))
    return result


cdef inline vec get_rounding_offset() noexcept nogil:
    """Adding this rounds to an integer n, and leaves n + EXPONENT_BIAS in the lowest bits."""
    return splat(1.5 * (1LL << MANTISSA_BITS) + EXPONENT_BIAS)


cdef inline vec round_bounded(vec x) noexcept nogil:
    """The nearest integer, for |x| < 2**(MANTISSA_BITS - 2)."""
    return (x + get_rounding_offset()) - get_rounding_offset()


cdef inline vec compute_power_of_two(vec n) noexcept nogil:
    return shift_into_exponent(n + get_rounding_offset())


cdef inline vec compute_reduced_expm1(vec r) noexcept nogil:
    """exp(r) - 1 for |r| <= log(2) / 2."""
    cdef double[12] taylor = [
        1 / 2., 1 / 6., 1 / 24., 1 / 120., 1 / 720., 1 / 5040., 1 / 40320., 1 / 362880.,
        1 / 3628800., 1 / 39916800., 1 / 479001600., 1 / 6227020800.,
    ]
    return r + r * r * evaluate_polynomial(taylor, 6 if REAL_BITS == 32 else 12, r)


cdef inline Exponential split_exp(vec x) noexcept nogil:
    """For x <= EXPONENT_BIAS * log(2). `power` is zero where it would be subnormal."""
    x = vec_max(x, splat(-LN2 * EXPONENT_BIAS))
    cdef vec biased = x * splat(LOG2_E) + get_rounding_offset()
    cdef vec n = biased - get_rounding_offset()
    return Exponential(shift_into_exponent(biased),
                       compute_reduced_expm1(x - n * splat(LN2_HIGH) - n * splat(LN2_LOW)))


cdef inline vec vec_exp_bounded(vec x) noexcept nogil:
    """A faster exp, for the range of `split_exp`."""
    cdef Exponential e = split_exp(x)
    return e.power * e.fraction + e.power


cdef inline vec vec_exp2_bounded(vec x) noexcept nogil:
    """2**x, for x <= EXPONENT_BIAS; zero where it would be subnormal. Its reduction is exact."""
    # Minimax for 2**r on |r| <= 1/2, with a relative error of 1.1e-7.
    cdef double[6] coefficients = [
        1, 0.6931469776, 0.2402224208, 0.05550733746, 0.009671512967, 0.001326472737,
    ]
    x = vec_max(x, splat(-EXPONENT_BIAS))
    cdef vec biased = x + get_rounding_offset()
    cdef vec power = shift_into_exponent(biased), r = x - (biased - get_rounding_offset())
    if REAL_BITS == 32:
        return power * evaluate_polynomial(coefficients, 6, r)
    return power * compute_reduced_expm1(r * splat(LN2)) + power


cdef inline vec vec_expm1(vec x) noexcept nogil:
    """For the range of `split_exp`."""
    cdef Exponential e = split_exp(x)
    return e.power * e.fraction + (e.power - splat(1))


cdef inline vec compute_double_word_exp(DoubleWord x) noexcept nogil:
    cdef vec limit = splat(LN2 * (EXPONENT_BIAS + MANTISSA_BITS + 4))  # beyond it: 0 or inf
    cdef vec high = vec_clip(x.high, -limit, limit)
    cdef vec low = select_if_less(vec_abs(x.high), limit, x.low, splat(0))
    cdef vec n = round_bounded((high + low) * splat(LOG2_E))
    cdef vec r = (high - n * splat(LN2_HIGH)) + (low - n * splat(LN2_LOW))
    # 2**n is applied as two normal factors, so that only the last product overflows or underflows.
    cdef vec half_n = round_bounded(n * splat(0.5)), factor = compute_power_of_two(half_n)
    return (factor * compute_reduced_expm1(r) + factor) * compute_power_of_two(n - half_n)


cdef inline vec vec_exp(vec x) noexcept nogil:
    return compute_double_word_exp(DoubleWord(x, splat(0)))


cdef inline vec evaluate_atanh_series(int first, int count, vec square) noexcept nogil:
    """`count` terms of 2 atanh(s) = sum of 2 s**(2 i + 1) / (2 i + 1), from i = `first`.

    The result is divided by s**(2 first + 1), and so depends on `square` = s**2 alone.
    """
    cdef double[16] coefficients = [
        2., 2 / 3., 2 / 5., 2 / 7., 2 / 9., 2 / 11., 2 / 13., 2 / 15., 2 / 17., 2 / 19., 2 / 21.,
        2 / 23., 2 / 25., 2 / 27., 2 / 29., 2 / 31.,
    ]
    return evaluate_polynomial(&coefficients[first], count, square)


cdef inline vec vec_log1p(vec x) noexcept nogil:
    """For 0 <= x <= 1, as 2 atanh(x / (2 + x))."""
    cdef vec s = x / (splat(2) + x)
    return s * evaluate_atanh_series(0, 8 if REAL_BITS == 32 else 16, s * s)


cdef inline Decomposition decompose_float(vec x) noexcept nogil:
    """For a finite x > 0."""
    # Scaling up every x < 1 makes subnormals normal.
    cdef vec shift = select_if_less(x, splat(1), splat(MANTISSA_BITS), splat(0))
    x *= compute_power_of_two(shift)
    cdef vec mantissa = get_mantissa(x)
    cdef vec increment = select_if_less(splat(1.4142135623730951), mantissa, splat(1), splat(0))
    return Decomposition(mantissa - splat(0.5) * increment * mantissa,
                         get_exponent(x) - shift + increment)


cdef inline vec fix_log_special_cases(vec x, vec result) noexcept nogil:
    """`result` where x is finite and positive, and log(x) elsewhere."""
    return select_if_less(splat(0), x, select_if_less(x, splat(INFINITY), result, x),
                          select_if_equal(x, splat(0), splat(-INFINITY), splat(NAN)))


cdef inline vec vec_log(vec x) noexcept nogil:
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f). Its first term is 2 s = f - s f, and f is exact.
    cdef Decomposition parts = decompose_float(x)
    cdef vec f = parts.mantissa - splat(1), s = f / (splat(2) + f)
    cdef vec series = s * s * evaluate_atanh_series(1, 4 if REAL_BITS == 32 else 10, s * s)
    cdef vec low = parts.exponent * splat(LN2_LOW) - s * (f - series)
    return fix_log_special_cases(x, parts.exponent * splat(LN2_HIGH) + (f + low))


cdef inline DoubleWord add_to_double_word(vec large, vec medium, vec small) noexcept nogil:
    """The sum, with a truncated high word. `large` is 0 or the largest term, and has few bits."""
    cdef vec high = truncate_mantissa(large + medium + small)
    return DoubleWord(high, small - ((high - large) - medium))


cdef inline DoubleWord compute_double_word_log(vec x) noexcept nogil:
    """log(x) for a finite x > 0, with about 10 extra bits and a truncated high word.

    Every product of two high words is exact, so the result does not depend on FMA contraction.
    """
    # With s = (m - 1) / (m + 1), log(m) = 2/3 s u, where u = 3 + s**2 + 3/5 s**4 + ...
    cdef Decomposition parts = decompose_float(x)
    cdef vec numerator = parts.mantissa - splat(1), inverse = splat(1) / (parts.mantissa + splat(1))
    cdef DoubleWord denominator = add_to_double_word(splat(1), parts.mantissa, splat(0))
    cdef vec s = numerator * inverse, s_high = truncate_mantissa(s), square = s * s
    cdef vec s_low = (numerator - s_high * denominator.high - s_high * denominator.low) * inverse
    cdef vec series = evaluate_atanh_series(2, 5 if REAL_BITS == 32 else 11, square)
    cdef DoubleWord u = add_to_double_word(
        splat(3), s_high * s_high, s_low * (s + s_high) + splat(1.5) * square * square * series)
    cdef DoubleWord product = add_to_double_word(
        splat(0), s_high * u.high, s_low * u.high + s * u.low)
    # 2/3 = 1365/2048 + 1/6144
    return add_to_double_word(
        parts.exponent * splat(LN2_HIGH), product.high * splat(1365 / 2048.),
        product.high * splat(1 / 6144.) + product.low * splat(2 / 3.)
        + parts.exponent * splat(LN2_LOW))


cdef inline vec select_if_integer(vec x, vec if_true, vec if_false) noexcept nogil:
    cdef vec offset = splat(1LL << MANTISSA_BITS)  # every number from here on is an integer
    x = vec_min(vec_abs(x), offset)
    return select_if_equal((x + offset) - offset, x, if_true, if_false)


cdef vec vec_pow(vec base, vec exponent) noexcept nogil:
    # exp(y log|base|). exp amplifies the error of its argument, which is therefore a double word.
    cdef vec abs_base = vec_abs(base), one = splat(1)
    cdef vec y = vec_clip(exponent, splat(-1e30), splat(1e30))  # even, and y * log(1) is 0
    cdef vec y_high = truncate_mantissa(y)
    cdef DoubleWord logarithm = compute_double_word_log(abs_base)
    cdef vec log_high = fix_log_special_cases(abs_base, logarithm.high)
    cdef vec result = compute_double_word_exp(DoubleWord(
        select_if_less(vec_abs(log_high), splat(INFINITY), y_high, y) * log_high,
        (y - y_high) * logarithm.high + y * logarithm.low))

    cdef vec if_integer = select_if_integer(y * splat(0.5), result, multiply_by_sign(result, base))
    cdef vec finite_base = select_if_less(abs_base, splat(INFINITY), base, one)
    result = select_if_integer(y, if_integer,
                               select_if_less(finite_base, splat(0), splat(NAN), result))
    return select_if_equal(base, one, one, select_if_equal(y, splat(0), one, result))


cdef SineAndCosine replace_large_lanes(vec x, real limit, SineAndCosine result) noexcept nogil:
    """Recompute with libm the lanes where |x| > `limit`."""
    cdef real arguments[LANES]
    cdef real sines[LANES]
    cdef real cosines[LANES]
    cdef int lane
    store(arguments, x, LANES)
    store(sines, result.sine, LANES)
    store(cosines, result.cosine, LANES)
    for lane in range(LANES):
        if arguments[lane] > limit or arguments[lane] < -limit:
            sines[lane], cosines[lane] = real_sin(arguments[lane]), real_cos(arguments[lane])
    return SineAndCosine(load(sines, LANES), load(cosines, LANES))


cdef SineAndCosine vec_sincos(vec x) noexcept nogil:
    # Cody-Waite reduction: pi / 2 as a sum of terms whose products with n are exact up to `limit`.
    cdef double[5] float32_terms = [
        1.5703125, 0.0004837512969970703, 7.549533620476723e-08, 2.5579538487363607e-12,
        5.390302858158119e-15,
    ]
    cdef double[4] float64_terms = [
        1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32,
    ]
    cdef double[8] sine_taylor = [
        -1 / 6., 1 / 120., -1 / 5040., 1 / 362880., -1 / 39916800., 1 / 6227020800.,
        -1 / 1307674368000., 1 / 355687428096000.,
    ]
    cdef double[8] cosine_taylor = [
        -1 / 2., 1 / 24., -1 / 720., 1 / 40320., -1 / 3628800., 1 / 479001600., -1 / 87178291200.,
        1 / 20922789888000.,
    ]
    cdef real limit = 6e3 if REAL_BITS == 32 else 1e6
    cdef vec r = vec_abs(x), n = round_bounded(r * splat(0.6366197723675814)), one = splat(1)
    cdef int i
    for i in range(5 if REAL_BITS == 32 else 4):
        r -= n * splat(float32_terms[i] if REAL_BITS == 32 else float64_terms[i])
    cdef vec square = r * r
    cdef vec sine = r + r * square * evaluate_polynomial(
        sine_taylor, 4 if REAL_BITS == 32 else 8, square)
    cdef vec cosine = one + square * evaluate_polynomial(
        cosine_taylor, 5 if REAL_BITS == 32 else 8, square)

    # Rotate by n pi / 2, whose sine and cosine are 0, 1 or -1. The quadrant is in -2..2.
    cdef vec quadrant = n - splat(4) * round_bounded(n * splat(0.25))
    cdef vec rotation_cosine = one - vec_abs(quadrant)
    cdef vec rotation_sine = select_if_equal(rotation_cosine, splat(0), quadrant, splat(0))
    cdef SineAndCosine result = SineAndCosine(
        multiply_by_sign(sine * rotation_cosine + cosine * rotation_sine, x),
        cosine * rotation_cosine - sine * rotation_sine)
    if sum_lanes(select_if_less(splat(limit), vec_abs(x), one, splat(0))) > 0:
        return replace_large_lanes(x, limit, result)
    return result


cdef inline vec vec_sin(vec x) noexcept nogil:
    return vec_sincos(x).sine


cdef inline vec vec_cos(vec x) noexcept nogil:
    return vec_sincos(x).cosine


cdef inline vec vec_tanh(vec x) noexcept nogil:
    # float32: x P(x**2) / Q(x**2), a minimax fit on |x| <= 8.25, whose dependency chain is half as
    # long as the exponential's. Beyond that the ratio is constant, so the product is clipped to 1.
    cdef double[5] numerator = [1, 0.134314518, 3.55581144e-3, 2.1619256e-5, 1.48071022e-8]
    cdef double[5] denominator = [1, 0.467647797, 2.61051754e-2, 3.38486231e-4, 8.35881714e-7]
    cdef vec square = vec_min(x * x, splat(8.25 * 8.25))
    if REAL_BITS == 32:
        return vec_clip(x * evaluate_polynomial(numerator, 5, square)
                        / evaluate_polynomial(denominator, 5, square), splat(-1), splat(1))
    # float64: (1 - exp(-2 x)) / (1 + exp(-2 x))
    cdef Exponential e = split_exp(splat(-2) * vec_abs(x))
    return (multiply_by_sign(splat(1) - e.power - e.power * e.fraction, x)
            / (e.power * e.fraction + (e.power + splat(1))))


cdef inline vec compute_normal_tail(vec z, vec gaussian) noexcept nogil:
    """P(Z > z) for a standard normal Z, given z >= 0 and gaussian = exp(-z**2 / 2).

    With t = 4 / (z + 4), the tail over gaussian * t is smooth in 2 t - 1. These are its Chebyshev
    fits, accurate to 3e-9 and 7e-16.
    """
    cdef double[10] float32_coefficients = [
        0.18882128458069306, 0.1519741545705673, 0.09678417102144314, 0.04663067122749698,
        0.015101672182451318, 0.0018823126757746566, -0.0008815459250975092,
        -0.00039307946986064075, 5.0315432571011686e-05, 3.0046100275360904e-05,
    ]
    cdef double[20] float64_coefficients = [
        0.18882128260393813, 0.15197416049296134, 0.09678435018549807, 0.04663046449088406,
        0.015099143724716664, 0.0018850472178297453, -0.0008699231168907165,
        -0.00040770434481433203, 3.333621086405613e-05, 5.7772066910800666e-05,
        -4.772600577135124e-07, -8.780064787330664e-06, 1.7817357723815196e-07,
        1.4664289668284926e-06, -1.521333467713395e-07, -2.3728904976287005e-07,
        5.724461676943059e-08, 2.5685245906697045e-08, -1.0621503780785347e-08,
        3.0444043668010185e-10,
    ]
    cdef vec t = splat(4) / (z + splat(4))
    cdef vec u = t + t - splat(1)
    return gaussian * t * (evaluate_polynomial(float32_coefficients, 10, u) if REAL_BITS == 32
                           else evaluate_polynomial(float64_coefficients, 20, u))
