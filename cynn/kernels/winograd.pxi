# The transforms of Winograd's F(4x4, 3x3), at the points 0, 1, -1, 2, -2 and infinity:
#
#     out = A' [(G filter G') * (B' input B)] A
#
# Each is a 1d linear map from d to r, applied to the columns and then the rows of a patch. Its
# backward pass is its transpose. Lanes run across channels.

ctypedef void (*Transform1d)(const vec* d, vec* r) noexcept nogil


cdef inline void transform_input(const vec* d, vec* r) noexcept nogil:
    cdef vec even_1 = d[4] - splat(4) * d[2], odd_1 = d[3] - splat(4) * d[1]
    cdef vec even_2 = d[4] - d[2], odd_2 = d[3] - d[1]
    r[0] = splat(4) * (d[0] - d[2]) + even_2
    r[1], r[2] = even_1 + odd_1, even_1 - odd_1
    r[3], r[4] = even_2 + splat(2) * odd_2, even_2 - splat(2) * odd_2
    r[5] = (d[5] - d[3]) - splat(4) * odd_2


cdef inline void transform_input_backward(const vec* d, vec* r) noexcept nogil:
    cdef vec even_1 = d[1] + d[2], odd_1 = d[1] - d[2]
    cdef vec even_2 = d[3] + d[4] + d[0], odd_2 = splat(2) * (d[3] - d[4]) - splat(4) * d[5]
    r[0] = splat(4) * d[0]
    r[1] = splat(-4) * odd_1 - odd_2
    r[2] = splat(-4) * (even_1 + d[0]) - even_2
    r[3] = odd_1 + odd_2 - d[5]
    r[4] = even_1 + even_2
    r[5] = d[5]


cdef inline void transform_output(const vec* d, vec* r) noexcept nogil:
    cdef vec even_1 = d[1] + d[2], odd_1 = d[1] - d[2]
    cdef vec even_2 = d[3] + d[4], odd_2 = d[3] - d[4]
    r[0] = d[0] + even_1 + even_2
    r[1] = odd_1 + splat(2) * odd_2
    r[2] = even_1 + splat(4) * even_2
    r[3] = odd_1 + splat(8) * odd_2 + d[5]


cdef inline void transform_output_backward(const vec* d, vec* r) noexcept nogil:
    cdef vec even_1 = d[0] + d[2], odd_1 = d[1] + d[3]
    cdef vec even_2 = d[0] + splat(4) * d[2], odd_2 = d[1] + splat(4) * d[3]
    r[0], r[5] = d[0], d[3]
    r[1], r[2] = even_1 + odd_1, even_1 - odd_1
    r[3], r[4] = even_2 + splat(2) * odd_2, even_2 - splat(2) * odd_2


cdef inline void transform_filter(const vec* d, vec* r) noexcept nogil:
    cdef vec even_1 = splat(-1 / 6.) * (d[0] + d[2]), odd_1 = splat(-1 / 6.) * d[1]
    cdef vec even_2 = splat(1 / 24.) * d[0] + splat(1 / 6.) * d[2]
    cdef vec odd_2 = splat(1 / 12.) * d[1]
    r[0], r[5] = splat(0.25) * d[0], d[2]
    r[1], r[2] = even_1 + odd_1, even_1 - odd_1
    r[3], r[4] = even_2 + odd_2, even_2 - odd_2


cdef inline void transform_filter_backward(const vec* d, vec* r) noexcept nogil:
    cdef vec even_1 = splat(-1 / 6.) * (d[1] + d[2]), even_2 = d[3] + d[4]
    r[0] = splat(0.25) * d[0] + even_1 + splat(1 / 24.) * even_2
    r[1] = splat(-1 / 6.) * (d[1] - d[2]) + splat(1 / 12.) * (d[3] - d[4])
    r[2] = even_1 + splat(1 / 6.) * even_2 + d[5]


cdef struct Patch:
    # size x size vectors. Element (i, j) is at data[offset + i * row_stride + j * column_stride] if
    # bit i of row_mask and bit j of column_mask are set; the others read as zero.
    real* data
    Py_ssize_t offset, row_stride, column_stride
    int size, row_mask, column_mask, lane_count


cdef inline Patch make_plane_patch(const void* planes, Py_ssize_t offset, Py_ssize_t stride,
                                   int size, int lane_count) noexcept nogil:
    return Patch(<real*>planes, offset, size * stride, stride, size, -1, -1, lane_count)


cdef inline real* get_element(Patch patch, int i, int j) noexcept nogil:
    return patch.data + (patch.offset + i * patch.row_stride + j * patch.column_stride)


cdef inline bint is_in_bounds(Patch patch, int i, int j) noexcept nogil:
    return patch.row_mask & patch.column_mask == -1 or (patch.row_mask >> i & 1
                                                        and patch.column_mask >> j & 1)


cdef inline void transform_patch(Transform1d transform, Patch source, Patch target, bint accumulate,
                                 const vec* bias_and_lower_bound) noexcept nogil:
    cdef vec intermediate[6][6]
    cdef vec column[6]
    cdef vec result[6]
    cdef int i, j = 0
    # Unrolled, the outer loops have more addresses than there are registers.
    while j < source.size:
        for i in range(source.size):
            column[i] = splat(0)
            if is_in_bounds(source, i, j):
                column[i] = load(get_element(source, i, j), source.lane_count)
        transform(column, result)
        for i in range(target.size):
            intermediate[i][j] = result[i]
        j = make_opaque(j + 1)
    i = 0
    while i < target.size:
        transform(intermediate[i], result)
        for j in range(target.size):
            if is_in_bounds(target, i, j):
                if accumulate:
                    result[j] += load(get_element(target, i, j), target.lane_count)
                if bias_and_lower_bound:
                    result[j] = vec_max(result[j] + bias_and_lower_bound[0],
                                        bias_and_lower_bound[1])
                store(get_element(target, i, j), result[j], target.lane_count)
        i = make_opaque(i + 1)


cdef void winograd_filters(const void* taps, void* planes, Py_ssize_t stride,
                           Py_ssize_t count) noexcept nogil:
    """Transform 9 arrays of `count` values to 36 arrays, all `stride` apart."""
    cdef Py_ssize_t offset
    cdef int lane_count
    for offset from 0 <= offset < count by LANES:
        lane_count = get_lane_count(count, offset)
        transform_patch(transform_filter, make_plane_patch(taps, offset, stride, 3, lane_count),
                        make_plane_patch(planes, offset, stride, 6, lane_count), False, NULL)


cdef void winograd_filters_backward(const void* planes, void* taps, Py_ssize_t stride,
                                    Py_ssize_t count) noexcept nogil:
    """Transform 36 arrays that are `stride` apart, and add the result to 9 contiguous arrays."""
    cdef Py_ssize_t offset
    cdef int lane_count
    for offset from 0 <= offset < count by LANES:
        lane_count = get_lane_count(count, offset)
        transform_patch(transform_filter_backward,
                        make_plane_patch(planes, offset, stride, 6, lane_count),
                        make_plane_patch(taps, offset, count, 3, lane_count), True, NULL)


cdef inline int get_bounds_mask(Py_ssize_t start, int count, Py_ssize_t size) noexcept nogil:
    """Return a mask whose bit i, for i < count, is set if 0 <= start + i < size."""
    cdef int low = min(max(-start, 0), count), high = min(max(size - start, 0), count)
    return (1 << high) - 1 >> low << low


cdef inline Patch select_vector(Patch pixels, Py_ssize_t channel, int lane_count,
                                bint is_interior) noexcept nogil:
    pixels.offset += channel
    pixels.lane_count = lane_count
    if is_interior:
        pixels.row_mask = pixels.column_mask = -1
    return pixels


cdef inline void transform_vector(Transform1d transform, Patch pixels, Patch transformed,
                                  Py_ssize_t channel, bint is_input, bint writes_images,
                                  const real* bias, vec lower_bound) noexcept nogil:
    """Transform one vector of channels of one tile."""
    cdef vec bias_and_lower_bound[2]
    transformed.offset += channel
    if not writes_images:
        transform_patch(transform, pixels, transformed, False, NULL)
    elif is_input:
        transform_patch(transform, transformed, pixels, True, NULL)
    else:
        bias_and_lower_bound[0] = load(bias + channel, pixels.lane_count) if bias else splat(0)
        bias_and_lower_bound[1] = lower_bound
        transform_patch(transform, transformed, pixels, False, bias_and_lower_bound)


cdef inline void transform_tiles(Transform1d transform, const WinogradTiles* tiles,
                                 const void* images, const void* planes, bint is_input,
                                 bint writes_images, const real* bias,
                                 ActivationParams activation) noexcept nogil:
    """Transform between planes and the images' 6x6 input patches or 4x4 output patches."""
    cdef Axis y_axis = tiles.window.height, x_axis = tiles.window.width
    cdef Py_ssize_t height = y_axis.size if is_input else y_axis.out_size
    cdef Py_ssize_t width = x_axis.size if is_input else x_axis.out_size
    cdef Py_ssize_t grid_height = (y_axis.out_size + 3) // 4
    cdef Py_ssize_t grid_width = (x_axis.out_size + 3) // 4
    cdef Py_ssize_t x = tiles.start % grid_width, y = tiles.start // grid_width % grid_height
    cdef Py_ssize_t image = tiles.start // (grid_width * grid_height), channels = tiles.channels
    cdef Py_ssize_t tile_index, top, left, origin, channel, i
    cdef int size = 6 if is_input else 4
    cdef Patch pixels = Patch(<real*>images, 0, width * channels, channels, size, 0, 0, 0)
    cdef Patch transformed = make_plane_patch(planes, 0, tiles.plane_stride, 6, LANES)
    cdef vec lower_bound = get_lower_bound(activation)
    cdef bint is_interior
    for tile_index in range(tiles.count):
        top = 4 * y - (y_axis.pad_before if is_input else 0)
        left = 4 * x - (x_axis.pad_before if is_input else 0)
        origin = ((image * height + top) * width + left) * channels
        pixels.row_mask = get_bounds_mask(top, size, height)
        pixels.column_mask = get_bounds_mask(left, size, width)
        pixels.offset, transformed.offset = origin, tile_index * tiles.tile_stride
        is_interior = pixels.row_mask & pixels.column_mask == (1 << size) - 1
        channel = 0
        # The common cases have constant masks and lane counts.
        while is_interior and channel + LANES <= channels:
            transform_vector(transform, select_vector(pixels, channel, LANES, True), transformed,
                             channel, is_input, writes_images, bias, lower_bound)
            channel += LANES
        while channel + LANES <= channels:
            transform_vector(transform, select_vector(pixels, channel, LANES, False), transformed,
                             channel, is_input, writes_images, bias, lower_bound)
            channel += LANES
        if channel < channels:
            transform_vector(transform, select_vector(pixels, channel, channels - channel, False),
                             transformed, channel, is_input, writes_images, bias, lower_bound)
        if needs_activation_pass(activation):
            for i in range(min(4, height - top)):
                apply_activation_pass(activation, pixels.data + origin + i * pixels.row_stride,
                                      min(4, width - left) * channels)
        x += 1
        if x == grid_width:
            x, y = 0, y + 1
            if y == grid_height:
                y, image = 0, image + 1


cdef void winograd_input(const WinogradTiles* tiles, const void* x, void* planes) noexcept nogil:
    transform_tiles(transform_input, tiles, x, planes, True, False, NULL,
                    ActivationParams(api.IDENTITY, 0, 0))


cdef void winograd_input_backward(const WinogradTiles* tiles, const void* planes,
                                  void* grad) noexcept nogil:
    """Accumulate into `grad`, because input patches overlap."""
    transform_tiles(transform_input_backward, tiles, grad, planes, True, True, NULL,
                    ActivationParams(api.IDENTITY, 0, 0))


cdef void winograd_output(const WinogradTiles* tiles, const void* planes, const void* bias,
                          ActivationParams activation, void* out) noexcept nogil:
    transform_tiles(transform_output, tiles, out, planes, False, True, <const real*>bias,
                    activation)


cdef void winograd_output_backward(const WinogradTiles* tiles, const void* next_grad,
                                   void* planes) noexcept nogil:
    transform_tiles(transform_output_backward, tiles, next_grad, planes, False, False, NULL,
                    ActivationParams(api.IDENTITY, 0, 0))
