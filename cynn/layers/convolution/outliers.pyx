"""Find the Winograd tiles that contain an outlier, and compute them by direct convolution.

The transforms mix all values of a tile, so the rounding error of a very large value, or a NaN,
would spread to results that do not depend on it. kernels/outliers.pxi defines what is too large.
"""

from libc.string cimport memcpy, memset

from cynn.kernels.table cimport GemmArgs, OutlierScan, Window, make_gemm_args

cdef enum:
    KERNEL_SIZE = 3
    TILE_SIZE = 4


cdef struct Region:
    # The pixels range(top, bottom) x range(left, right) of one of a batch's height x width images.
    Py_ssize_t image_index, height, width, top, bottom, left, right


cdef inline Py_ssize_t count_tiles(Py_ssize_t size) noexcept nogil:
    return (size + TILE_SIZE - 1) // TILE_SIZE


cdef inline Py_ssize_t get_pixel_index(Region region, Py_ssize_t y, Py_ssize_t x) noexcept nogil:
    return (region.image_index * region.height + y) * region.width + x


cdef Region get_tile_region(const Window* window, Py_ssize_t tile, bint is_input) noexcept nogil:
    """Return the input pixels that `tile` reads, without padding, or its output pixels."""
    cdef Py_ssize_t height = window.height.out_size, width = window.width.out_size
    cdef Py_ssize_t grid_row = tile // count_tiles(width), size = TILE_SIZE
    cdef Py_ssize_t image_index = grid_row // count_tiles(height)
    cdef Py_ssize_t top = grid_row % count_tiles(height) * TILE_SIZE
    cdef Py_ssize_t left = tile % count_tiles(width) * TILE_SIZE
    if is_input:
        height, width, size = window.height.size, window.width.size, TILE_SIZE + KERNEL_SIZE - 1
        top -= window.height.pad_before
        left -= window.width.pad_before
    return Region(image_index, height, width,
                  min(max(top, 0), height), min(max(top + size, 0), height),
                  min(max(left, 0), width), min(max(left + size, 0), width))


cdef double find_threshold(const OutlierDetector* detector, const WinogradTiles* tiles,
                           Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Return the outlier threshold for the tiles in range(start, stop), all of one image."""
    cdef Region region = get_tile_region(tiles.window, start, detector.is_input)
    region.bottom = get_tile_region(tiles.window, stop - 1, detector.is_input).bottom
    cdef Py_ssize_t row_bytes = region.width * tiles.channels * detector.kernels.itemsize
    cdef const char* image = <const char*>detector.images
    image += region.image_index * region.height * row_bytes
    # Partitions that share an image scan only their own rows, unless a window there may be zero
    # or mostly padding, and so give no measure of the image's scale.
    cdef OutlierScan scan = detector.kernels.scan_outliers(
        image + region.top * row_bytes, region.bottom - region.top, region.width, tiles.channels)
    cdef const Window* window = tiles.window
    cdef bint has_wide_padding = max(window.height.pad_before, window.height.pad_after,
                                     window.width.pad_before, window.width.pad_after) > 1
    if (scan.has_zeros or has_wide_padding) and region.bottom - region.top < region.height:
        scan = detector.kernels.scan_outliers(image, region.height, region.width, tiles.channels)
    return scan.threshold


cdef double compute_tile_energy(const OutlierDetector* detector, const WinogradTiles* tiles,
                                Py_ssize_t tile) noexcept nogil:
    cdef Region region = get_tile_region(tiles.window, tile, detector.is_input)
    cdef Py_ssize_t pixel_bytes = tiles.channels * detector.kernels.itemsize, y
    cdef double energy = 0
    for y in range(region.top, region.bottom):
        energy += detector.kernels.sum_squares(
            <const char*>detector.images + get_pixel_index(region, y, region.left) * pixel_bytes,
            (region.right - region.left) * tiles.channels)
    return energy


cdef bint mark_outlier_tiles(OutlierDetector* detector, const WinogradTiles* tiles,
                             char* flags) noexcept nogil:
    """Set flags[i] if the i-th of `tiles` contains an outlier, and return whether any does."""
    cdef Py_ssize_t tiles_per_image = (count_tiles(tiles.window.height.out_size)
                                       * count_tiles(tiles.window.width.out_size))
    cdef Py_ssize_t start = tiles.start, stop = tiles.start + tiles.count
    cdef Py_ssize_t image_index, image_stop, tile
    cdef bint has_outliers = False
    while start < stop:
        image_index = start // tiles_per_image
        image_stop = min((image_index + 1) * tiles_per_image, detector.stop)
        if image_index != detector.image_index:
            detector.image_index = image_index
            detector.threshold = find_threshold(detector, tiles, start, image_stop)
        if detector.threshold:
            for tile in range(start, min(image_stop, stop)):
                if not compute_tile_energy(detector, tiles, tile) < detector.threshold:  # or NaN
                    flags[tile - tiles.start] = has_outliers = True
        start = image_stop
    return has_outliers


cdef struct TapOffsets:
    # The element offsets of the input and output pixels that one tap connects, in row-major order.
    Py_ssize_t count, row_length
    Py_ssize_t inputs[TILE_SIZE * TILE_SIZE]
    Py_ssize_t outputs[TILE_SIZE * TILE_SIZE]


cdef void fill_tap_offsets(const WinogradTiles* outputs, Region region, int tap,
                           TapOffsets* offsets) noexcept nogil:
    """List the pixels of the output `region` whose input under `tap` is not padding."""
    cdef const Window* window = outputs.window
    cdef Py_ssize_t height = window.height.size, width = window.width.size, y, x
    cdef Py_ssize_t y_shift = tap // KERNEL_SIZE - window.height.pad_before
    cdef Py_ssize_t x_shift = tap % KERNEL_SIZE - window.width.pad_before
    cdef Py_ssize_t left = max(region.left, -x_shift), right = min(region.right, width - x_shift)
    offsets.count, offsets.row_length = 0, right - left
    for y in range(max(region.top, -y_shift), min(region.bottom, height - y_shift)):
        for x in range(left, right):
            offsets.inputs[offsets.count] = window.channels * (
                (region.image_index * height + y + y_shift) * width + x + x_shift)
            offsets.outputs[offsets.count] = outputs.channels * get_pixel_index(region, y, x)
            offsets.count += 1


cdef void forward_tile(const Kernels* kernels, const WinogradTiles* outputs, Py_ssize_t index,
                       const void* x, const void* weights, const void* bias,
                       ActivationParams activation, void* out) noexcept nogil:
    """Overwrite one tile of `out`."""
    cdef Region region = get_tile_region(outputs.window, outputs.start + index, False)
    cdef Py_ssize_t in_channels = outputs.window.channels, row, column
    cdef Py_ssize_t pixel_bytes = outputs.channels * kernels.itemsize
    cdef TapOffsets offsets
    cdef GemmArgs args
    cdef char* pixel
    cdef int tap
    for row in range(region.top, region.bottom):
        for column in range(region.left, region.right):
            pixel = <char*>out + get_pixel_index(region, row, column) * pixel_bytes
            if bias:
                memcpy(pixel, bias, pixel_bytes)
            else:
                memset(pixel, 0, pixel_bytes)
    for tap in range(KERNEL_SIZE * KERNEL_SIZE):
        fill_tap_offsets(outputs, region, tap, &offsets)
        args = make_gemm_args(x, <const char*>weights + tap * in_channels * pixel_bytes, out,
                              offsets.count, in_channels, outputs.channels)
        args.a_row_offsets, args.c_row_offsets = offsets.inputs, offsets.outputs
        args.accumulate = True
        if offsets.count:
            kernels.gemm(&args)
    for row in range(region.top, region.bottom):
        pixel = <char*>out + get_pixel_index(region, row, region.left) * pixel_bytes
        kernels.activate(activation, pixel, pixel, (region.right - region.left) * outputs.channels)


cdef void backward_tile(const Kernels* kernels, const WinogradTiles* outputs, Py_ssize_t index,
                        const void* x, const void* weights, const void* next_grad, void* grad,
                        void* grad_weights) noexcept nogil:
    """Add one tile's contribution to `grad` and `grad_weights`, either of which may be NULL."""
    cdef Region region = get_tile_region(outputs.window, outputs.start + index, False)
    cdef Py_ssize_t in_channels = outputs.window.channels, out_channels = outputs.channels
    cdef Py_ssize_t tap_bytes = in_channels * out_channels * kernels.itemsize, start
    cdef TapOffsets offsets
    cdef GemmArgs args
    cdef int tap
    for tap in range(KERNEL_SIZE * KERNEL_SIZE):
        fill_tap_offsets(outputs, region, tap, &offsets)
        if grad and offsets.count:
            args = make_gemm_args(next_grad, <const char*>weights + tap * tap_bytes, grad,
                                  offsets.count, out_channels, in_channels)
            args.a_row_offsets, args.c_row_offsets = offsets.outputs, offsets.inputs
            args.b_row_stride, args.b_column_stride, args.accumulate = 1, out_channels, True
            kernels.gemm(&args)
        start = 0
        while grad_weights and start < offsets.count:
            args = make_gemm_args(
                <const char*>x + offsets.inputs[start] * kernels.itemsize,
                <const char*>next_grad + offsets.outputs[start] * kernels.itemsize,
                <char*>grad_weights + tap * tap_bytes,
                in_channels, offsets.row_length, out_channels)
            args.a_row_stride, args.a_column_stride, args.accumulate = 1, in_channels, True
            kernels.gemm(&args)
            start += offsets.row_length
