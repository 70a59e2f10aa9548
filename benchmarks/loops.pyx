# cython: language_level=3, boundscheck=False
# distutils: extra_compile_args = -O3 -march=native -ffast-math
# distutils: libraries = m
"""Loops in which each input depends on the last output."""

from libc.string cimport memcpy

from cynn cimport embed

cdef extern from "by_hand.h" nogil:
    char net
    void predict_with_libm(const float* x, float* out)
    void predict_with_polynomial_tanh(const float* x, float* out)
    double run_fma_loop(long rounds)


def run_peak_loop(long rounds):
    with nogil:
        flop_count = run_fma_loop(rounds)
    return flop_count


def load_weights(const float[::1] weights):
    memcpy(&net, &weights[0], 4 * weights.shape[0])


def run_chain(str method, owner, float[::1] x, float[::1] out, long calls):
    cdef embed.Workspace* workspace = <embed.Workspace*><size_t>owner.address
    cdef int method_index = ["pointers", "memoryviews", "libm", "polynomial"].index(method), i
    with nogil:
        for _ in range(calls):
            if method_index == 0:
                embed.predict_raw(workspace, 4, &x[0], 8, &out[0], 4)
            elif method_index == 1:
                embed.predict(workspace, x, out)
            elif method_index == 2:
                predict_with_libm(&x[0], &out[0])
            else:
                predict_with_polynomial_tanh(&x[0], &out[0])
            for i in range(8):
                x[i] = 0.3 + 0.1 * out[i % 4]
