"""Convolution as indirect GEMM: matrix products that read the images through offset tables.

With pixel[p] the offset of output p's window, and tap[t] the offset of weight row t in a window:

    convolve                output[p, :] = sum over t of image[pixel[p] + tap[t]] W[t, :]
    accumulate_weight_grad  grad_W[t, :] += sum over p of image[pixel[p] + tap[t]] output[p, :]
    convolve_transposed     image[pixel[p] + tap[t]] += output[p, :] . W[t, :]

Taps that are contiguous in memory form a *segment*, usually one row of the kernel.

Few output channels would leave most lanes unused. `convolve` then computes a *block* of adjacent
pixels as one pixel of a wider kernel, which holds a shifted copy of the weights for each, and
`accumulate_weight_grad` computes that kernel's gradient.
"""

from libc.math cimport isfinite
from libc.string cimport memcpy, memset

from cynn.engine.operation cimport split_rows
from cynn.kernels.table cimport RELU, DepthwiseArgs, GemmArgs, Window, make_gemm_args

cdef enum:
    MIN_PARTITION_ROWS = 6  # of output; an uneven split of fewer leaves threads idle


cdef inline RowRange split_range(Py_ssize_t count, const Operands* operands) noexcept nogil:
    return split_rows(RowRange(0, count, 0, operands.partition_count), operands.partition_index)


cdef inline Py_ssize_t get_image_bytes(const Window* window, Py_ssize_t itemsize) noexcept nogil:
    return window.height.size * window.width.size * window.channels * itemsize


cdef inline void skip_images(IndirectionTables tables, Operands* operands,
                             Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t itemsize = operands.kernels.itemsize
    operands.images += count * get_image_bytes(&tables.window, itemsize)
    operands.outputs += count * tables.out_pixels * tables.out_channels * itemsize
    operands.image_count -= count


cdef void copy_padded(const Window* window, const Operands* operands, Py_ssize_t image_count,
                      Py_ssize_t start, Py_ssize_t stop, bint add_padding) noexcept nogil:
    """Write padded rows `start` to `stop` of each image to the scratch buffer, or copy back."""
    cdef Py_ssize_t pixel_bytes = window.channels * operands.kernels.itemsize
    cdef Py_ssize_t row_bytes = window.width.size * pixel_bytes
    cdef Py_ssize_t left_bytes = window.width.pad_before * pixel_bytes
    cdef Py_ssize_t padded_row_bytes = left_bytes + row_bytes + window.width.pad_after * pixel_bytes
    cdef Py_ssize_t first = window.height.pad_before, image, y
    cdef char* unwritten = operands.scratch
    cdef char* padded_row
    cdef char* row
    for image in range(image_count):
        for y in range(max(start, first), min(stop, first + window.height.size)):
            row = operands.images + (image * window.height.size + y - first) * row_bytes
            padded_row = (operands.scratch + left_bytes
                          + (image * (stop - start) + y - start) * padded_row_bytes)
            if add_padding:
                memset(unwritten, 0, padded_row - unwritten)
                memcpy(padded_row, row, row_bytes)
                unwritten = padded_row + row_bytes
            else:
                memcpy(row, padded_row, row_bytes)
    if add_padding:
        memset(unwritten, 0,
               operands.scratch + image_count * (stop - start) * padded_row_bytes - unwritten)


cdef inline Py_ssize_t get_padded_height(const Window* window) noexcept nogil:
    return window.height.pad_before + window.height.size + window.height.pad_after


cdef struct Band:
    # The padded input of a range of output rows. It starts at the first one's window.
    const char* data
    Py_ssize_t size


cdef Band load_band(IndirectionTables tables, const Operands* operands, Py_ssize_t image_count,
                    Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Pad the input of output rows `start` to `stop`, which are all rows for several images."""
    cdef const Window* window = &tables.window
    cdef Py_ssize_t row_size = tables.image_size // get_padded_height(window)
    cdef Py_ssize_t first = start * window.height.stride
    cdef Py_ssize_t end = get_padded_height(window) if image_count > 1 else (
        (stop - 1) * window.height.stride + (window.height.kernel - 1) * window.height.dilation + 1)
    cdef Py_ssize_t size = image_count * (end - first) * row_size
    if not tables.is_padded:
        return Band(operands.images + first * row_size * operands.kernels.itemsize, size)
    copy_padded(window, operands, image_count, first, end, True)
    return Band(operands.scratch, size)


cdef void convolve_depthwise(const Window* window, const Operands* operands,
                             bint is_transposed) noexcept nogil:
    cdef Py_ssize_t pixel_bytes = window.channels * operands.kernels.itemsize
    cdef RowRange rows = split_range(window.height.out_size, operands)
    cdef DepthwiseArgs args = DepthwiseArgs(
        window, operands.images, operands.weights, operands.bias, operands.outputs,
        window.channels, operands.activation)
    if is_transposed:
        args.x, args.out, args.tap_stride = operands.outputs, operands.images, -window.channels
        args.weights = (operands.weights
                        + (window.height.kernel * window.width.kernel - 1) * pixel_bytes)
    for _ in range(operands.image_count):
        operands.kernels.convolve_depthwise(&args, rows.start, rows.stop)
        args.x = <char*>args.x + get_image_bytes(window, operands.kernels.itemsize)
        args.out = <char*>args.out + window.height.out_size * window.width.out_size * pixel_bytes


cdef void convolve(IndirectionTables tables, Operands operands) noexcept nogil:
    if tables.is_depthwise:
        convolve_depthwise(&tables.window, &operands, False)
        return
    cdef Py_ssize_t height = tables.window.height.out_size, image_count, start, stop
    cdef RowRange rows = RowRange(0, height, 0, 1)
    # Where the image is the larger operand, each partition reads and pads only its own rows.
    if tables.images_per_gemm == 1 and tables.out_pixels >= tables.out_channels and (
            height % operands.partition_count == 0
            or height >= MIN_PARTITION_ROWS * operands.partition_count):
        rows = split_range(height, &operands)
        operands.partition_index, operands.partition_count = 0, 1
    while operands.image_count:
        image_count, start = min(tables.images_per_gemm, operands.image_count), rows.start
        while start < rows.stop:
            stop = get_band_stop(tables, start, rows.stop)
            convolve_band(tables, &operands, image_count, start, stop)
            start = stop
        skip_images(tables, &operands, image_count)


cdef inline Py_ssize_t get_band_stop(IndirectionTables tables, Py_ssize_t start,
                                     Py_ssize_t stop) noexcept nogil:
    """The end of the first of the near-equal bands that cover the rows `start` to `stop`."""
    return start + (stop - start) // max(1, (stop - start) // tables.rows_per_band)


cdef void convolve_band(IndirectionTables tables, const Operands* operands, Py_ssize_t image_count,
                        Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t itemsize = operands.kernels.itemsize, width = tables.window.width.out_size
    cdef Band band = load_band(tables, operands, image_count, start, stop)
    cdef char* outputs = operands.outputs + start * width * tables.out_channels * itemsize
    cdef Py_ssize_t group, offset
    cdef GemmArgs args
    for group in range(tables.groups):
        offset = group * tables.group_out_channels * itemsize
        args = make_gemm_args(
            band.data + group * tables.group_in_channels * itemsize, operands.weights + offset,
            outputs + offset, image_count * (stop - start) * width, tables.segment_size,
            tables.group_out_channels)
        if tables.is_pointwise:
            args.a_row_stride = tables.window.channels
        else:
            args.a_row_offsets = &tables.pixels[0]
            args.a_block_offsets = &tables.forward_offsets[0]
            args.blocks, args.depth = tables.forward_offsets.shape[0], tables.forward_depth
        args.b_row_stride = args.c_row_stride = tables.out_channels
        args.activation = operands.activation
        if operands.bias:
            args.bias = operands.bias + offset
        if tables.pixels_per_block > 1:
            convolve_blocks(tables, operands, &args, band.size)
            continue
        if tables.forward_size:
            args.b, args.packed = operands.packed + group * tables.forward_size * itemsize, True
        operands.kernels.gemm_partition(&args, operands.partition_index, operands.partition_count)


cdef void convolve_blocks(IndirectionTables tables, const Operands* operands,
                          const GemmArgs* pixel_args, Py_ssize_t input_size) noexcept nogil:
    """Compute this partition of `pixel_args` with the widened weights, one block per GEMM row."""
    cdef const Kernels* kernels = operands.kernels
    cdef RowRange blocks = split_range(pixel_args.rows // tables.pixels_per_block, operands)
    cdef GemmArgs args = pixel_args[0]
    args.rows = blocks.stop - blocks.start
    if not args.rows:
        return
    args.columns = args.c_row_stride = tables.pixels_per_block * tables.out_channels
    args.a_row_offsets = &tables.blocks[blocks.start]
    args.b, args.packed = operands.packed, True
    args.c = <char*>args.c + blocks.start * args.columns * kernels.itemsize
    args.bias = operands.packed + (tables.forward_size - tables.wide_row_stride) * kernels.itemsize
    kernels.gemm(&args)

    # A zero of the widened weights times an infinite or NaN input is NaN, in a pixel whose window
    # excludes that input. The input and the output both reveal it, so check the smaller.
    cdef Py_ssize_t output_size = args.rows * args.columns
    if isfinite(kernels.sum_squares(args.a, input_size) if input_size < output_size
                else kernels.sum_squares(args.c, output_size)):
        return
    cdef GemmArgs fallback = pixel_args[0]
    fallback.rows, fallback.c = args.rows * tables.pixels_per_block, args.c
    fallback.a_block_offsets = &tables.segments[0]
    fallback.blocks, fallback.depth = tables.segments.shape[0], tables.segment_size
    fallback.a_row_offsets += blocks.start * tables.pixels_per_block
    kernels.gemm(&fallback)


cdef void accumulate_weight_grad(IndirectionTables tables, Operands operands,
                                 void* weight_grad) noexcept nogil:
    cdef Py_ssize_t height = tables.window.height.out_size, image_count, start, stop
    cdef char* total = <char*>weight_grad
    if tables.pixels_per_block > 1:
        total = operands.scratch + tables.padded_size * operands.kernels.itemsize
        memset(total, 0, tables.forward_size * operands.kernels.itemsize)
    while operands.image_count:
        image_count, start = min(tables.images_per_gemm, operands.image_count), 0
        while start < height:
            stop = get_band_stop(tables, start, height)
            accumulate_band_weight_grad(tables, &operands, image_count, start, stop, total)
            start = stop
        skip_images(tables, &operands, image_count)
    if tables.pixels_per_block > 1:
        fold_wide_grad(tables, operands.kernels, total, <char*>weight_grad)


cdef void fold_wide_grad(IndirectionTables tables, const Kernels* kernels, const char* wide_grad,
                         char* weight_grad) noexcept nogil:
    """The adjoint of `widen_weights`: add each pixel's shifted copy to the weights' gradient."""
    cdef Py_ssize_t row_bytes = tables.out_channels * kernels.itemsize, tap
    cdef Py_ssize_t shift = tables.window.width.stride * tables.window.channels
    cdef Py_ssize_t wide_row
    for tap in range(tables.taps.shape[0]):
        wide_row = tap // tables.segment_size * tables.wide_segment_size + tap % tables.segment_size
        kernels.reduce_sum_rows(
            wide_grad + wide_row * tables.wide_row_stride * kernels.itemsize,
            tables.pixels_per_block, tables.out_channels,
            shift * tables.wide_row_stride + tables.out_channels, weight_grad + tap * row_bytes,
            True)


cdef void accumulate_band_weight_grad(IndirectionTables tables, const Operands* operands,
                                      Py_ssize_t image_count, Py_ssize_t start, Py_ssize_t stop,
                                      char* weight_grad) noexcept nogil:
    cdef Py_ssize_t itemsize = operands.kernels.itemsize, width = tables.window.width.out_size
    cdef Band band = load_band(tables, operands, image_count, start, stop)
    cdef char* outputs = operands.outputs + start * width * tables.out_channels * itemsize
    cdef Py_ssize_t group, offset, row_count = image_count * (stop - start)
    cdef Py_ssize_t block_size = tables.pixels_per_block
    cdef GemmArgs args
    for group in range(tables.groups):
        offset = group * tables.group_out_channels * itemsize
        args = make_gemm_args(band.data + group * tables.group_in_channels * itemsize,
                              outputs + offset, weight_grad + offset, tables.wide_taps.shape[0],
                              width // block_size, block_size * tables.group_out_channels)
        if tables.is_pointwise:
            args.a_row_stride, args.depth = 1, row_count * width
        else:
            args.a_row_offsets = &tables.wide_taps[0]
            args.a_block_offsets, args.blocks = &tables.image_rows[0], row_count
        args.a_column_stride = block_size * tables.window.width.stride * tables.window.channels
        args.b_row_stride = block_size * tables.out_channels
        args.c_row_stride = tables.wide_row_stride if block_size > 1 else tables.out_channels
        args.lanewise, args.accumulate = tables.is_depthwise, True
        operands.kernels.gemm(&args)


cdef void convolve_transposed(IndirectionTables tables, Operands operands) noexcept nogil:
    if tables.has_transposed_window:
        convolve_depthwise(&tables.transposed_window, &operands, True)
    elif tables.is_tiled:
        write_tiles(tables, &operands)
    else:
        while operands.image_count:
            scatter_windows(tables, &operands, min(tables.images_per_gemm, operands.image_count))
            skip_images(tables, &operands, min(tables.images_per_gemm, operands.image_count))


cdef inline Py_ssize_t get_transposed_offset(IndirectionTables tables, Py_ssize_t group,
                                             Py_ssize_t segment) noexcept nogil:
    """The offset of one segment's transposed weights in the packed weights."""
    cdef Py_ssize_t index = group * tables.segments.shape[0] + segment
    return tables.groups * tables.forward_size + index * tables.backward_size


cdef inline GemmArgs make_segment_args(IndirectionTables tables, const Operands* operands,
                                       const char* outputs, char* images, Py_ssize_t pixel_count,
                                       Py_ssize_t group, Py_ssize_t segment) noexcept nogil:
    """The product of `outputs` and one segment's transposed weights."""
    cdef Py_ssize_t itemsize = operands.kernels.itemsize
    cdef GemmArgs args = make_gemm_args(
        outputs + group * tables.group_out_channels * itemsize,
        operands.packed + get_transposed_offset(tables, group, segment) * itemsize,
        images + (group * tables.group_in_channels + tables.segments[segment]) * itemsize,
        pixel_count, tables.group_out_channels, tables.segment_size)
    args.a_row_stride, args.packed = tables.out_channels, True
    return args


cdef void write_tiles(IndirectionTables tables, const Operands* operands) noexcept nogil:
    """Store each window once. The images are one tall image, because windows do not overlap."""
    cdef const Kernels* kernels = operands.kernels
    cdef Py_ssize_t height = tables.window.height.out_size, width = tables.window.width.out_size
    cdef Py_ssize_t row_size = tables.image_size // height, start, stop, group, segment
    cdef Py_ssize_t band_rows = tables.images_per_gemm * min(tables.rows_per_band, height)
    cdef RowRange rows = split_range(operands.image_count * height, operands)
    cdef char* images
    cdef GemmArgs args
    for start from rows.start <= start < rows.stop by band_rows:
        stop = min(start + band_rows, rows.stop)
        images = operands.images + start * row_size * kernels.itemsize
        for group in range(tables.groups):
            for segment in range(tables.segments.shape[0]):
                args = make_segment_args(
                    tables, operands,
                    operands.outputs + start * width * tables.out_channels * kernels.itemsize,
                    images, (stop - start) * width, group, segment)
                if tables.window.height.kernel == 1:
                    args.c_row_stride = row_size // width
                else:
                    args.c_row_offsets = &tables.pixels[0]
                if operands.bias:
                    args.bias = operands.bias + group * tables.group_in_channels * kernels.itemsize
                if operands.activation.kind == RELU:  # the only one that the microkernel applies
                    args.activation = operands.activation
                kernels.gemm(&args)
        if operands.activation.kind > RELU:
            kernels.activate(operands.activation, images, images, (stop - start) * row_size)


cdef void scatter_windows(IndirectionTables tables, const Operands* operands,
                          Py_ssize_t image_count) noexcept nogil:
    cdef const Kernels* kernels = operands.kernels
    cdef Py_ssize_t channels = tables.window.channels, size = image_count * tables.image_size
    cdef char* padded = operands.scratch if tables.is_padded else operands.images
    cdef Py_ssize_t group, segment
    cdef GemmArgs args
    if operands.bias:
        kernels.copy_matrix(operands.bias, 0, padded, channels, size // channels, channels)
    else:
        memset(padded, 0, size * kernels.itemsize)
    for group in range(tables.groups):
        for segment in range(tables.segments.shape[0]):
            args = make_segment_args(tables, operands, operands.outputs, padded,
                                     image_count * tables.out_pixels, group, segment)
            args.a_row_offsets = &tables.scatter_sources[0]
            args.c_row_offsets, args.accumulate = &tables.scatter_targets[0], True
            if tables.is_depthwise:
                args.b = operands.weights + segment * channels * kernels.itemsize
                args.lanewise, args.packed, args.depth, args.columns = True, False, 1, channels
            kernels.gemm(&args)
    if tables.is_padded:
        copy_padded(&tables.window, operands, image_count, 0, get_padded_height(&tables.window),
                    False)
    if operands.activation.kind != IDENTITY:
        kernels.activate(operands.activation, operands.images, operands.images,
                         image_count * get_image_bytes(&tables.window, 1))


cdef void widen_weights(IndirectionTables tables, Py_ssize_t itemsize, const char* weights,
                        const void* bias, char* packed) noexcept nogil:
    """Write one shifted copy of the weights and the bias per pixel of a block, amid zeros."""
    cdef Py_ssize_t row_bytes = tables.out_channels * itemsize
    cdef Py_ssize_t shift = tables.window.width.stride * tables.window.channels
    cdef Py_ssize_t wide_row_bytes = tables.wide_row_stride * itemsize, pixel, segment, k
    cdef char* target
    memset(packed, 0, tables.forward_size * itemsize)
    for pixel in range(tables.pixels_per_block):
        target = packed + pixel * row_bytes
        if bias:
            memcpy(target + tables.forward_size * itemsize - wide_row_bytes, bias, row_bytes)
        target += pixel * shift * wide_row_bytes
        for segment in range(tables.segments.shape[0]):
            for k in range(tables.segment_size):
                memcpy(target + (segment * tables.wide_segment_size + k) * wide_row_bytes,
                       weights + (segment * tables.segment_size + k) * row_bytes, row_bytes)


cdef void pack_weights(IndirectionTables tables, const Kernels* kernels, const void* weights,
                       const void* bias, void* packed) noexcept nogil:
    cdef Py_ssize_t itemsize = kernels.itemsize, group, segment
    cdef const char* source
    for group in range(tables.groups):
        source = <const char*>weights + group * tables.group_out_channels * itemsize
        if tables.pixels_per_block > 1:
            widen_weights(tables, itemsize, source, bias, <char*>packed)
        elif tables.forward_size:
            kernels.pack(source, tables.taps.shape[0], tables.group_out_channels,
                         tables.out_channels, 1,
                         <char*>packed + group * tables.forward_size * itemsize)
        for segment in range(tables.segments.shape[0] if tables.backward_size else 0):
            kernels.pack(source + segment * tables.segment_size * tables.out_channels * itemsize,
                         tables.group_out_channels, tables.segment_size, 1, tables.out_channels,
                         <char*>packed + get_transposed_offset(tables, group, segment) * itemsize)
