# Find the values that are too large, relative to the rest of an image, for Winograd's transforms.
#
# The *energy* of an aligned block of 2x2 pixels is its sum of squares over all channels. Every 3x3
# window contains such a block, so a window without outliers leaves a low-energy block. Outliers
# appear as a gap in the histogram of the energies' exponents, however much of the image they cover.
# Zero blocks are excluded, because they say nothing about the image's scale.

cdef enum:
    BIN_COUNT = 256  # the top 8 exponent bits: a bin spans a factor of 2 in float32, 8 in float64
    BIN_SHIFT = REAL_BITS - 9
    NONFINITE_BIN = BIN_COUNT - 1
    # A smaller gap means an amplitude ratio below 12, which keeps the float32 error under 1e-4.
    MIN_GAP_BINS = 6
    # In a sparse image, a few blocks can fall far below the others by chance.
    MIN_SAMPLE_BLOCKS = 4
    MIN_UNDERSAMPLED_GAP_BINS = 14
    # Outliers of graded sizes leave no gap, but lie this far above the energies' 7/8 quantile.
    MIN_TAIL_BINS = 8


cdef inline int get_energy_bin(const real* upper, const real* lower,
                               Py_ssize_t length) noexcept nogil:
    """Return the histogram bin of the sum of squares of two rows of `length` values."""
    cdef vec totals[4]
    cdef vec value
    cdef Py_ssize_t offset = 0
    cdef int i
    for i in range(4):
        totals[i] = splat(0)
    while offset + 2 * LANES <= length:
        for i in range(4):
            value = load((lower if i & 1 else upper) + offset + i // 2 * LANES, LANES)
            totals[i] += value * value
        offset += 2 * LANES
    while offset < length:
        for i in range(2):
            value = load((lower if i else upper) + offset, get_lane_count(length, offset))
            totals[i] += value * value
        offset += LANES
    cdef real energy = sum_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]))
    cdef uint64_t energy_bits = 0
    memcpy(&energy_bits, &energy, sizeof(real))  # every supported target is little-endian
    return energy_bits >> BIN_SHIFT & NONFINITE_BIN


cdef inline int find_outlier_bin(const Py_ssize_t* histogram, int max_bin,
                                 Py_ssize_t nonzero_count) noexcept nogil:
    """Return the lowest bin that counts as an outlier; it is above `max_bin` if there is none."""
    if nonzero_count == 1 and histogram[0]:  # an isolated value in a zero image
        return 1
    cdef int outlier_bin = NONFINITE_BIN, index = max_bin, previous_index = max_bin, min_gap
    cdef Py_ssize_t remaining_count = nonzero_count  # in bins 1 to index
    cdef Py_ssize_t min_sample_count = min(<Py_ssize_t>MIN_SAMPLE_BLOCKS, nonzero_count // 4)
    while remaining_count:
        if histogram[index]:
            min_gap = (<int>MIN_GAP_BINS if remaining_count >= min_sample_count
                       else <int>MIN_UNDERSAMPLED_GAP_BINS)
            if previous_index > index + min_gap:
                outlier_bin = index + min_gap + 1
            elif 8 * remaining_count >= 7 * nonzero_count:
                outlier_bin = min(outlier_bin, index + MIN_TAIL_BINS + 1)
            remaining_count -= histogram[index]
            previous_index = index
        index -= 1
    return outlier_bin


cdef OutlierScan scan_outliers(const void* image, Py_ssize_t height, Py_ssize_t width,
                               Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t histogram[BIN_COUNT]
    cdef Py_ssize_t row_size = width * channels, y, x
    cdef const real* upper
    cdef const real* lower
    cdef int index, max_bin = 0
    memset(histogram, 0, sizeof(histogram))
    for y in range(0, height, 2):
        upper = <const real*>image + y * row_size
        lower = upper + row_size if y + 1 < height else upper
        for x in range(width // 2):
            index = get_energy_bin(upper + 2 * x * channels, lower + 2 * x * channels, 2 * channels)
            histogram[index] += 1
            max_bin = max(max_bin, index)
        if width % 2:
            index = get_energy_bin(upper + row_size - channels, lower + row_size - channels,
                                   channels)
            histogram[index] += 1
            max_bin = max(max_bin, index)
    cdef Py_ssize_t block_count = ((height + 1) // 2) * ((width + 1) // 2)
    index = find_outlier_bin(histogram, max_bin, block_count - histogram[0])
    cdef int exponent = (index << BIN_SHIFT - MANTISSA_BITS) - EXPONENT_BIAS
    cdef double threshold = ldexp(1, exponent) if index <= max_bin else 0
    return OutlierScan(threshold, histogram[0] > 0)
