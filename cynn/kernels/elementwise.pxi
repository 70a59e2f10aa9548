# Elementwise kernels over flat arrays. The compiler auto-vectorises the scalar loops.

cdef extern from *:
    """
    typedef uint64_t __attribute__((may_alias, aligned(4))) unaligned_uint64;
    """
    ctypedef uint64_t unaligned_uint64


cdef void axpby(const void* a, double a_scale, const void* b, double b_scale, void* out,
                Py_ssize_t count) noexcept nogil:
    """out = a_scale * a + b_scale * b. `out` may be either input."""
    cdef Py_ssize_t offset
    cdef int lane_count
    for offset from 0 <= offset < count by LANES:
        lane_count = get_lane_count(count, offset)
        store(<real*>out + offset, splat(a_scale) * load(<const real*>a + offset, lane_count)
              + splat(b_scale) * load(<const real*>b + offset, lane_count), lane_count)


cdef double sum_squares(const void* x, Py_ssize_t count) noexcept nogil:
    cdef const real* values = <const real*>x
    cdef vec accumulators[4]
    cdef vec value
    cdef double total = 0
    cdef Py_ssize_t start, stop, offset
    cdef int accumulator_index
    for start from 0 <= start < count by 4 * SUM_BLOCK:
        offset, stop = start, min(start + 4 * SUM_BLOCK, count)
        for accumulator_index in range(4):
            accumulators[accumulator_index] = splat(0)
        while offset + 4 * LANES <= stop:
            for accumulator_index in range(4):
                value = load(values + offset + accumulator_index * LANES, LANES)
                accumulators[accumulator_index] += value * value
            offset += 4 * LANES
        while offset < stop:
            value = load(values + offset, get_lane_count(stop, offset))
            accumulators[0] += value * value
            offset += LANES
        total += sum_lanes(accumulators[0] + accumulators[1] + accumulators[2] + accumulators[3])
    if total == INFINITY:  # perhaps only the squares overflowed
        total = 0
        for offset in range(count):
            total += <double>values[offset] * values[offset]
    return total


cdef inline uint32_t mix_bits(uint32_t word) noexcept nogil:
    """A bijective hash in which each input bit flips about half of the output bits."""
    word = (word ^ word >> 16) * 0x85EBCA6BU
    word = (word ^ word >> 13) * 0xC2B2AE35U
    return word ^ word >> 16


cdef inline void dropout(const void* x, void* out, Py_ssize_t count, uint64_t key,
                         double probability) noexcept nogil:
    """Zero each element with `probability`, and scale the rest by 1 / (1 - probability).

    The mask is a hash of `key` and the index: the backward pass recomputes it, and it is
    the same for every thread count, dtype and instruction set.
    """
    cdef uint32_t threshold = <uint32_t>(probability * 4294967295.)
    cdef uint32_t low = <uint32_t>key, high = key >> 32
    cdef real keep_scale = 1 / (1 - probability) if probability < 1 else 0
    cdef real factor
    cdef Py_ssize_t i
    for i in range(count):
        factor = keep_scale if mix_bits(mix_bits(<uint32_t>i + low) ^ high) >= threshold else 0
        (<real*>out)[i] = (<const real*>x)[i] * factor


cdef uint64_t compute_checksum(const void* x, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """A hash of a range of 8-byte words. The hashes of adjacent ranges add up."""
    cdef uint64_t step = 0x9E3779B97F4A7C15ULL
    cdef uint64_t total = 0, salt = (start + 1) * step, word
    cdef Py_ssize_t i
    for i in range(start, stop):
        word = (<const unaligned_uint64*>x)[i] ^ salt
        word = (word ^ word >> 41) * 0xD6E8FEB86659FD93ULL  # at 32, two sign bits would cancel
        # A term that is linear in the salt would give shifted sparse inputs the same sum.
        total += word ^ word >> 32
        salt += step
    return total
