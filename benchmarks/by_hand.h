/* What cynn is measured against, compiled with -O3 -march=native -ffast-math. */
#include <math.h>

/* The surrogate network, 8-64-64-4 with tanh, at fixed sizes. Weights are [in][out]. */
static struct {
    float w1[8][64], b1[64], w2[64][64], b2[64], w3[4][64], b3[4]; /* w3 is [out][in] */
} __attribute__((aligned(64))) net;

/* exp(-2|x|) by range reduction and a polynomial, in a form that the compiler vectorises. */
static inline float polynomial_tanh(float x) {
    float t = fmaxf(-2.885390082f * fabsf(x), -60), n = rintf(t), r = t - n;
    float p = 1 + r * (0.6931472f + r * (0.2402265f + r * (0.05550327f
              + r * (0.009618057f + r * (0.001340043f + r * 0.0001546145f)))));
    union { int bits; float value; } power = {((int)n + 127) << 23};
    float e = p * power.value;
    return copysignf((1 - e) / (1 + e), x);
}

#define DENSE(inputs, x, w, b, out) \
    for (int j = 0; j < 64; j++) out[j] = b[j]; \
    _Pragma("GCC unroll 64") \
    for (int i = 0; i < inputs; i++) for (int j = 0; j < 64; j++) out[j] += x[i] * w[i][j]; \
    for (int j = 0; j < 64; j++) out[j] = TANH(out[j]);

#define SURROGATE(name) \
    __attribute__((noinline)) static void name(const float *restrict x, float *restrict out) { \
        float first[64], second[64]; \
        DENSE(8, x, net.w1, net.b1, first) \
        DENSE(64, first, net.w2, net.b2, second) \
        for (int j = 0; j < 4; j++) { \
            float sum = net.b3[j]; \
            for (int i = 0; i < 64; i++) sum += second[i] * net.w3[j][i]; \
            out[j] = sum; \
        } \
    }

#define TANH tanhf
SURROGATE(predict_with_libm)
#undef TANH
#define TANH polynomial_tanh
SURROGATE(predict_with_polynomial_tanh)

/* Independent multiply-adds on the widest vectors. Returns the FLOPs done. */
static double run_fma_loop(long rounds) {
    typedef float vec __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
    static volatile float seed = 1, sink;
    enum { CHAINS = 12 };
    vec sums[CHAINS], factor = (vec){0} + seed * 0.5f;
    /* With `factor` as the addend, -ffast-math would compute (sum + 1) * factor without an FMA. */
    vec addend = (vec){0} + seed;
    for (int i = 0; i < CHAINS; i++) sums[i] = factor + (float)i;
    for (long round = 0; round < rounds; round++)
        _Pragma("GCC unroll 12")
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + addend;
    for (int i = 0; i < CHAINS; i++)
        for (unsigned lane = 0; lane < sizeof(vec) / 4; lane++) sink += sums[i][lane];
    return 2.0 * rounds * CHAINS * sizeof(vec) / 4;
}
