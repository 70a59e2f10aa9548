# Depthwise convolution, with the lanes along the channels. Taps in the padding are skipped, so
# the image needs no padded copy.

cdef enum:
    DEPTHWISE_TILE = 8  # adjacent output pixels; their accumulators hide the FMA latency
    MAX_UNROLLED_TAPS = 5


cdef struct DepthwiseTile:
    # The pointers are at the first kernel row that lies in the image, and at channel 0.
    const real* x               # at the tile's first tap, which may be in the padding
    const real* weights
    const real* bias
    real* out
    Py_ssize_t channels, x_row_stride, tap_stride, kernel_row_count, pixel_count
    Py_ssize_t first_column     # of `x` in the image
    size_t column_mask          # bit i: column `first_column + i` is in the image
    const Axis* width
    vec lower_bound


cdef inline void accumulate_unrolled_row(int kernel, int stride, const DepthwiseTile* tile,
                                         const real* x, const real* weights, vec* sums,
                                         int count) noexcept nogil:
    """Load each input once, for all the windows that contain it."""
    cdef vec taps[MAX_UNROLLED_TAPS]
    cdef vec value
    cdef int tap, column, step, phase
    for tap in range(kernel):
        taps[tap] = load(weights + tap * tile.tap_stride, count)
    # Two loops, because GCC unrolls at most 16 iterations completely.
    for step in range(DEPTHWISE_TILE + (kernel - 1) // stride):
        for phase in range(stride):
            column = step * stride + phase
            if column < (DEPTHWISE_TILE - 1) * stride + kernel and tile.column_mask >> column & 1:
                value = load(x, count)
                for tap in range(kernel):
                    if tap % stride == phase and 0 <= step - tap // stride < DEPTHWISE_TILE:
                        sums[step - tap // stride] += value * taps[tap]
            x += tile.channels


cdef inline void accumulate_general_row(const DepthwiseTile* tile, const real* x,
                                        const real* weights, vec* sums, int count) noexcept nogil:
    cdef Py_ssize_t tap, column
    cdef vec weight
    cdef int pixel
    for tap in range(tile.width.kernel):
        weight, column = load(weights + tap * tile.tap_stride, count), tap * tile.width.dilation
        for pixel in range(DEPTHWISE_TILE):
            if <size_t>(tile.first_column + column) < <size_t>tile.width.size:
                sums[pixel] += load(x + column * tile.channels, count) * weight
            column += tile.width.stride


cdef inline void compute_depthwise_vector(int kernel, int stride, const DepthwiseTile* tile,
                                          Py_ssize_t channel, int count) noexcept nogil:
    """`kernel` and `stride` are constants, or 0 to read them from the tile."""
    cdef const real* x = tile.x + channel
    cdef const real* weights = tile.weights + channel
    cdef real* out = tile.out + channel
    cdef vec sums[DEPTHWISE_TILE]
    cdef vec bias = load(tile.bias + channel, count) if tile.bias else splat(0)
    cdef int pixel
    for pixel in range(DEPTHWISE_TILE):
        sums[pixel] = bias
    for _ in range(tile.kernel_row_count):
        if kernel:
            accumulate_unrolled_row(kernel, stride, tile, x, weights, sums, count)
        else:
            accumulate_general_row(tile, x, weights, sums, count)
        x += tile.x_row_stride
        weights += (kernel if kernel else tile.width.kernel) * tile.tap_stride
    for pixel in range(DEPTHWISE_TILE):
        if pixel < tile.pixel_count:
            store(out, vec_max(sums[pixel], tile.lower_bound), count)
        out += tile.channels


cdef inline void compute_depthwise_tile(int kernel, int stride, DepthwiseTile tile) noexcept nogil:
    cdef Py_ssize_t channel = 0
    while channel + LANES <= tile.channels:
        compute_depthwise_vector(kernel, stride, &tile, channel, LANES)
        channel += LANES
    if channel < tile.channels:
        compute_depthwise_vector(kernel, stride, &tile, channel, tile.channels - channel)


cdef void compute_depthwise_tile_3_1(const DepthwiseTile* tile) noexcept nogil:
    compute_depthwise_tile(3, 1, tile[0])


cdef void compute_depthwise_tile_3_2(const DepthwiseTile* tile) noexcept nogil:
    compute_depthwise_tile(3, 2, tile[0])


cdef void compute_depthwise_tile_5_1(const DepthwiseTile* tile) noexcept nogil:
    compute_depthwise_tile(5, 1, tile[0])


cdef void compute_depthwise_tile_general(const DepthwiseTile* tile) noexcept nogil:
    compute_depthwise_tile(0, 0, tile[0])


ctypedef void (*DepthwiseTileKernel)(const DepthwiseTile* tile) noexcept nogil


cdef inline DepthwiseTileKernel select_depthwise_kernel(const Axis* width) noexcept nogil:
    if width.dilation == 1 and width.kernel == 3 and width.stride <= 2:
        return compute_depthwise_tile_3_1 if width.stride == 1 else compute_depthwise_tile_3_2
    if width.dilation == 1 and width.kernel == 5 and width.stride == 1:
        return compute_depthwise_tile_5_1
    return compute_depthwise_tile_general


cdef inline size_t get_low_bits(Py_ssize_t count) noexcept nogil:
    return (<size_t>1 << max(0, min(count, 31))) - 1


cdef void convolve_depthwise(const api.DepthwiseArgs* args, Py_ssize_t start,
                             Py_ssize_t stop) noexcept nogil:
    cdef const Axis* height = &args.window.height
    cdef const Axis* width = &args.window.width
    cdef DepthwiseTileKernel compute_tile = select_depthwise_kernel(width)
    cdef Py_ssize_t channels = args.window.channels, row_size = width.size * channels
    cdef Py_ssize_t y, pixel, first_row, first_tap, stop_tap
    cdef real* out
    cdef DepthwiseTile tile
    tile.bias, tile.channels, tile.width = <const real*>args.bias, channels, width
    tile.x_row_stride, tile.tap_stride = height.dilation * row_size, args.tap_stride
    tile.lower_bound = get_lower_bound(args.activation)
    for y in range(start, stop):
        first_row = y * height.stride - height.pad_before
        first_tap = (max(0, -first_row) + height.dilation - 1) // height.dilation
        stop_tap = (height.size - first_row + height.dilation - 1) // height.dilation
        tile.kernel_row_count = max(0, min(stop_tap, height.kernel) - first_tap)
        tile.weights = <const real*>args.weights + first_tap * width.kernel * args.tap_stride
        first_row += first_tap * height.dilation
        out = <real*>args.out + y * width.out_size * channels
        for pixel from 0 <= pixel < width.out_size by DEPTHWISE_TILE:
            tile.first_column = pixel * width.stride - width.pad_before
            tile.column_mask = (get_low_bits(width.size - tile.first_column)
                                & ~get_low_bits(-tile.first_column))
            tile.x = <const real*>args.x + first_row * row_size + tile.first_column * channels
            tile.out, tile.pixel_count = out + pixel * channels, width.out_size - pixel
            compute_tile(&tile)
        apply_activation_pass(args.activation, out, width.out_size * channels)
