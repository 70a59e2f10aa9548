/* One vector type, as wide as the instruction set that this file is compiled for.
   The build defines REAL_BITS as 32 or 64. */
#include <math.h>
#include <stdint.h>
#include <string.h>

/* Forced inlining makes a microkernel's shape constant, so its accumulators stay in registers. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#define PRIMITIVE static CYTHON_INLINE

#if REAL_BITS == 32
typedef float real;
typedef int32_t lane_bits;
enum { MANTISSA_BITS = 23, EXPONENT_BIAS = 127 };
#define BY_DTYPE(for_float32, for_float64) for_float32
#else
typedef double real;
typedef int64_t lane_bits;
enum { MANTISSA_BITS = 52, EXPONENT_BIAS = 1023 };
#define BY_DTYPE(for_float32, for_float64) for_float64
#endif

#if defined(__AVX512F__)
#include <immintrin.h>
enum { VECTOR_BYTES = 64, VECTOR_REGISTERS = 32 };
#define NATIVE(name) BY_DTYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#elif defined(__AVX2__)
#include <immintrin.h>
enum { VECTOR_BYTES = 32, VECTOR_REGISTERS = 16 };
#define NATIVE(name) BY_DTYPE(_mm256_##name##_ps, _mm256_##name##_pd)
#elif defined(__x86_64__)
#include <emmintrin.h>
enum { VECTOR_BYTES = 16, VECTOR_REGISTERS = 16 };
#define NATIVE(name) BY_DTYPE(_mm_##name##_ps, _mm_##name##_pd)
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { VECTOR_BYTES = 16, VECTOR_REGISTERS = 32 };
#define NATIVE(name) BY_DTYPE(v##name##q_f32, v##name##q_f64)
#else
#error "cynn runs on x86-64 and 64-bit Arm"
#endif

enum { LANES = VECTOR_BYTES / sizeof(real) };
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef lane_bits bits __attribute__((vector_size(VECTOR_BYTES)));
typedef BY_DTYPE(uint32_t, uint64_t) unsigned_bits __attribute__((vector_size(VECTOR_BYTES)));

PRIMITIVE bits get_lane_indices(void) {
    static const union { lane_bits values[16]; bits vector; } indices = {
        {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};
    return indices.vector;
}

/* Hides a value from the optimizer: it cannot hoist it, or unroll a loop that it counts. */
PRIMITIVE Py_ssize_t make_opaque(Py_ssize_t value) {
    __asm__("" : "+r"(value));
    return value;
}

/* The compiler computes the arguments of these calls in program order. */
PRIMITIVE vec keep_order(vec x) {
#ifdef __x86_64__
    __asm__ volatile("" : "+v"(x));
#endif
    return x;
}

PRIMITIVE vec splat(real x) { return x - (vec){0}; }
PRIMITIVE real get_first_lane(vec x) { return x[0]; }
PRIMITIVE vec vec_select(bits mask, vec if_true, vec if_false) {
    return (vec)((mask & (bits)if_true) | (~mask & (bits)if_false));
}

/* Lane i of the result is lane index[i] of the concatenation of a and b. */
PRIMITIVE vec shuffle(vec a, vec b, bits index) {
#ifdef __clang__
    vec result;
#pragma unroll
    for (int lane = 0; lane < LANES; lane++)
        result[lane] = index[lane] < LANES ? a[index[lane]] : b[index[lane] - LANES];
    return result;
#else
    return __builtin_shuffle(a, b, index);
#endif
}
PRIMITIVE vec swap_lanes(vec x, lane_bits distance) {
    return shuffle(x, x, get_lane_indices() ^ distance);
}
/* Lane i is from b if i & lane_bit is nonzero, and from a otherwise. */
PRIMITIVE vec blend_lanes(vec a, vec b, lane_bits lane_bit) {
    bits lane = get_lane_indices();
    return shuffle(a, b, lane + (((lane & lane_bit) != 0) & (lane_bits)LANES));
}
/* The lanes of a, then of b, whose index has lane_bit clear (half = 0) or set (half = 1). Lane i
   of the result is from b if i & lane_bit is nonzero. */
PRIMITIVE vec interleave(vec a, vec b, lane_bits lane_bit, lane_bits half) {
    bits lane = get_lane_indices();
    return shuffle(a, b, (lane & ~lane_bit) + half * lane_bit
                         + (((lane & lane_bit) != 0) & (lane_bits)LANES));
}

/* load and store access the first `count` lanes only; the others load as zero.
   AddressSanitizer cannot see masked instructions, so its build uses scalar accesses. */
#define IS_FULL(count) ((count) >= LANES)
#if defined(__AVX512F__) && !defined(CYNN_SANITIZE)
#undef IS_FULL
#define IS_FULL(count) (__builtin_constant_p(count) && (count) >= LANES)
#define LOAD_PARTIAL(p, count) NATIVE(maskz_loadu)((1u << (count)) - 1, p)
#define MASKED_LOAD(count) "vmovu" BY_DTYPE("ps", "pd") " (%1), %0 %{%2%}%{z%}" \
    : "=v"(partial) : "r"(p), "Yk"((__mmask16)((1u << (count)) - 1))
#define STORE_PARTIAL(p, x, count) NATIVE(mask_storeu)(p, (1u << (count)) - 1, x)
#elif defined(__AVX2__) && !defined(CYNN_SANITIZE)
#define LOAD_PARTIAL(p, count) \
    NATIVE(maskload)(p, (__m256i)(get_lane_indices() < (lane_bits)(count)))
#define MASKED_LOAD(count) "vmaskmov" BY_DTYPE("ps", "pd") " (%1), %2, %0" \
    : "=x"(partial) : "r"(p), "x"(get_lane_indices() < (lane_bits)(count))
#else
#define LOAD_PARTIAL(p, count) ({ \
    vec partial = {0}; \
    for (int lane = 0; lane < LANES - 1; lane++) if (lane < (count)) partial[lane] = (p)[lane]; \
    partial; })
#endif
/* Half a vector, then a quarter and so on: AVX2's masked store is slow on AMD's Zen 3. */
#ifndef STORE_PARTIAL
#define STORE_SUBVECTOR(lanes) \
    if ((lanes) < LANES && count & (lanes)) { \
        memcpy(p, &x, (lanes) % LANES * sizeof(real)); \
        x = swap_lanes(x, (lanes) % LANES), p += (lanes); \
    }
#define STORE_PARTIAL(p, x, count) \
    { STORE_SUBVECTOR(8) STORE_SUBVECTOR(4) STORE_SUBVECTOR(2) STORE_SUBVECTOR(1) }
#endif
PRIMITIVE vec load(const real *p, int count) {
    return IS_FULL(count) ? (vec)*(const unaligned_vec *)p : (vec)LOAD_PARTIAL(p, count);
}
/* For memory that the calling function never writes. GCC assumes that a masked load reads all
   memory, and spills a microkernel's accumulators; inline assembly hides the access from it. */
PRIMITIVE vec load_constant(const real *p, int count) {
#ifdef MASKED_LOAD
    if (!IS_FULL(count)) {
        vec partial;
        __asm__(MASKED_LOAD(count));
        return partial;
    }
#endif
    return load(p, count);
}
PRIMITIVE void store(real *p, vec x, int count) {
    if (IS_FULL(count)) *(unaligned_vec *)p = x;
    else STORE_PARTIAL(p, x, count);
}
PRIMITIVE vec fill_tail(vec x, int count, real fill_value) {
    if (IS_FULL(count)) return x;
    return vec_select(get_lane_indices() < (lane_bits)count, x, splat(fill_value));
}

/* A NaN in x propagates: x86 returns the second operand, and Arm whichever is NaN. */
PRIMITIVE vec vec_max(vec x, vec lower_bound) { return NATIVE(max)(lower_bound, x); }
PRIMITIVE vec vec_min(vec x, vec upper_bound) { return NATIVE(min)(upper_bound, x); }
PRIMITIVE vec vec_sqrt(vec x) { return NATIVE(sqrt)(x); }
PRIMITIVE vec select_if_less(vec a, vec b, vec if_true, vec if_false) {
    return vec_select(a < b, if_true, if_false);
}
PRIMITIVE vec select_if_less_equal(vec a, vec b, vec if_true, vec if_false) {
    return vec_select(a <= b, if_true, if_false);
}
PRIMITIVE vec select_if_equal(vec a, vec b, vec if_true, vec if_false) {
    return vec_select(a == b, if_true, if_false);
}
/* x, but NaN wherever `other` is. */
PRIMITIVE vec propagate_nan(vec x, vec other) { return (vec)((bits)x | (other != other)); }
PRIMITIVE vec vec_abs(vec x) { return (vec)((bits)x & ~(bits)splat(-0.0)); }
PRIMITIVE vec multiply_by_sign(vec x, vec sign) {
    return (vec)((bits)x ^ ((bits)sign & (bits)splat(-0.0)));
}

/* 2**n, given a number whose lowest mantissa bits hold n + EXPONENT_BIAS. */
PRIMITIVE vec shift_into_exponent(vec x) { return (vec)((unsigned_bits)x << MANTISSA_BITS); }
/* For a positive normal x = mantissa * 2**exponent, with 1 <= mantissa < 2. */
PRIMITIVE vec get_exponent(vec x) {
    vec offset = splat(1LL << MANTISSA_BITS);
    vec biased = (vec)((unsigned_bits)x >> MANTISSA_BITS | (unsigned_bits)offset);
    return biased - (offset + splat(EXPONENT_BIAS));
}
PRIMITIVE vec get_mantissa(vec x) {
    return (vec)(((bits)x & (((lane_bits)1 << MANTISSA_BITS) - 1)) | (bits)splat(1));
}
/* Clears the lower half of the mantissa, so that the product of two results is exact. */
PRIMITIVE vec truncate_mantissa(vec x) {
    return (vec)((bits)x & -((lane_bits)1 << (MANTISSA_BITS / 2 + 1)));
}
