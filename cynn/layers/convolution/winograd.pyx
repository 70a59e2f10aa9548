"""3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

The images are transformed to 36 planes V[tile, in], and the weights to U[in, out]. In each plane

    M = V U        grad_V = grad_M U'        grad_U = V' grad_M

kernels/winograd.pxi has the transforms. The float32 error stays within 1e-4 of the largest output.
Tiles that contain an outlier are computed directly instead, by outliers.pyx.
"""

import math

from cynn.engine.requirements import OpContext, Requirements
from cynn.layers.window import Axis

cimport cython
from libc.string cimport memset

from cynn.engine.operation cimport (
    FORWARD, AnyContext, Context32, Context64, KernelContext, Operation, Phase, RowRange,
    split_rows,
)
from cynn.kernels.cpu cimport flush_subnormals, restore_subnormals
from cynn.kernels.dispatch cimport get_kernels
from cynn.kernels.table cimport GemmArgs, Kernels, WinogradTiles, make_gemm_args
from cynn.layers.convolution.outliers cimport (
    OutlierDetector, backward_tile, forward_tile, mark_outlier_tiles,
)
from cynn.layers.geometry cimport Geometry

cdef enum:
    WEIGHT, BIAS

cdef enum:
    TAP_COUNT = 9
    PLANE_COUNT = 36
    SUM_PLANE = 7  # the plane of the points (1, 1), where grad_M is the sum over the tile
    PLANE_PADDING = 16  # elements between planes, so that they map to different cache sets

# Timed on Zen 5, with 1 MB of L2.
cdef Py_ssize_t CHUNK_BYTES = 300 * 1024  # for the planes of the tiles that are computed together
cdef enum:
    MIN_CHUNK_TILES = 24
    MAX_CHUNK_TILES = 96
# Timed on Zen 3.
cdef double TRANSFORM_CYCLES = 130  # for one vector of channels of one tile
cdef double STORE_CYCLES = 2  # for one vector of a GEMM's result
cdef double FILTER_CYCLES = 120  # for one vector of weights


@cython.final
cdef class WinogradLayout(Geometry):
    cdef Py_ssize_t in_channels, out_channels, tiles_per_image, tiles_per_chunk
    cdef Py_ssize_t v_tile_stride, m_tile_stride
    # Strides between planes. U is packed for forward, and transposed and packed for backward.
    cdef Py_ssize_t v_stride, m_stride, u_stride, transposed_u_stride, grad_u_stride

    def __init__(self, op_context: OpContext, height: Axis, width: Axis) -> None:
        Geometry.__init__(self, height, width, op_context.features)
        cdef const Kernels* kernels = get_kernels(op_context.dtype)
        self.in_channels, self.out_channels = op_context.features, op_context.out_shape[2]
        self.v_tile_stride = kernels.lanes * op_context.count_vectors(self.in_channels)
        self.m_tile_stride = kernels.lanes * op_context.count_vectors(self.out_channels)
        self.tiles_per_image = _count_tiles(height, width)
        tile_bytes = PLANE_COUNT * (self.v_tile_stride + self.m_tile_stride) * kernels.itemsize
        self.tiles_per_chunk = min(max(CHUNK_BYTES // tile_bytes // 8 * 8, MIN_CHUNK_TILES),
                                   MAX_CHUNK_TILES, op_context.rows * self.tiles_per_image)
        self.v_stride = self.tiles_per_chunk * self.v_tile_stride + PLANE_PADDING
        self.m_stride = self.tiles_per_chunk * self.m_tile_stride + PLANE_PADDING
        self.u_stride = kernels.get_packed_size(self.in_channels, self.out_channels) + PLANE_PADDING
        if op_context.requires_input_grad:
            self.transposed_u_stride = (
                kernels.get_packed_size(self.out_channels, self.in_channels) + PLANE_PADDING)
        if op_context.requires_parameter_grads:
            self.grad_u_stride = self.in_channels * self.out_channels + PLANE_PADDING


cdef struct Chunk:
    WinogradTiles inputs, outputs
    char has_outlier[MAX_CHUNK_TILES]


cdef inline Chunk get_next_chunk(WinogradLayout layout, Py_ssize_t start,
                                 Py_ssize_t stop) noexcept nogil:
    """Return the first of the near-equal chunks that cover the tiles in range(start, stop)."""
    cdef Py_ssize_t chunk_count = (stop - start - 1) // layout.tiles_per_chunk + 1
    cdef Py_ssize_t count = (stop - start - 1) // chunk_count + 1
    cdef Chunk chunk
    chunk.inputs = WinogradTiles(&layout.window, start, count, layout.in_channels, layout.v_stride,
                                 layout.v_tile_stride)
    chunk.outputs = WinogradTiles(&layout.window, start, count, layout.out_channels,
                                  layout.m_stride, layout.m_tile_stride)
    memset(chunk.has_outlier, 0, sizeof(chunk.has_outlier))
    return chunk


cdef void forward(WinogradLayout layout, AnyContext context, RowRange tiles) noexcept nogil:
    v = &context.scratch[tiles.partition_index, 0]
    m = v + PLANE_COUNT * layout.v_stride
    cdef Py_ssize_t start = tiles.start, plane, index
    cdef OutlierDetector detector = OutlierDetector(context.kernels, &context.x[0, 0], True,
                                                    tiles.stop, -1, 0)
    cdef bint has_outliers
    cdef Chunk chunk
    cdef GemmArgs args
    while start < tiles.stop:
        chunk = get_next_chunk(layout, start, tiles.stop)
        has_outliers = mark_outlier_tiles(&detector, &chunk.inputs, chunk.has_outlier)
        context.kernels.winograd_input(&chunk.inputs, &context.x[0, 0], v)
        for plane in range(PLANE_COUNT):
            args = make_gemm_args(
                v + plane * layout.v_stride, &context.prepared[plane * layout.u_stride],
                m + plane * layout.m_stride,
                chunk.inputs.count, layout.in_channels, layout.out_channels)
            args.a_row_stride, args.c_row_stride = layout.v_tile_stride, layout.m_tile_stride
            args.packed = True
            context.kernels.gemm(&args)
        context.kernels.winograd_output(&chunk.outputs, m, context.get_parameter(BIAS),
                                        context.activation, &context.out[0, 0])
        for index in range(chunk.inputs.count if has_outliers else 0):
            if chunk.has_outlier[index]:
                forward_tile(context.kernels, &chunk.outputs, index, &context.x[0, 0],
                             context.get_parameter(WEIGHT), context.get_parameter(BIAS),
                             context.activation, &context.out[0, 0])
        start += chunk.inputs.count


cdef void backward_planes(WinogradLayout layout, AnyContext context, Py_ssize_t tile_count,
                          int partition_index, bint accumulate) noexcept nogil:
    """From V and grad_M in the scratch buffer, compute grad_U, then overwrite V with grad_V."""
    v = &context.scratch[partition_index, 0]
    grad_m = v + PLANE_COUNT * layout.v_stride
    grad_u = grad_m + PLANE_COUNT * layout.m_stride
    cdef Py_ssize_t plane, transposed_u_offset = PLANE_COUNT * layout.u_stride
    cdef GemmArgs args
    for plane in range(PLANE_COUNT):
        if context.requires_parameter_grads:
            args = make_gemm_args(
                v + plane * layout.v_stride, grad_m + plane * layout.m_stride,
                grad_u + plane * layout.grad_u_stride,
                layout.in_channels, tile_count, layout.out_channels)
            args.a_row_stride, args.a_column_stride = 1, layout.v_tile_stride
            args.b_row_stride, args.accumulate = layout.m_tile_stride, accumulate
            context.kernels.gemm(&args)
        if context.requires_input_grad:
            args = make_gemm_args(
                grad_m + plane * layout.m_stride,
                &context.prepared[transposed_u_offset + plane * layout.transposed_u_stride],
                v + plane * layout.v_stride, tile_count, layout.out_channels, layout.in_channels)
            args.a_row_stride, args.c_row_stride = layout.m_tile_stride, layout.v_tile_stride
            args.packed = True
            context.kernels.gemm(&args)


cdef void backward_outlier_tiles(WinogradLayout layout, AnyContext context, const Chunk* chunk,
                                 int partition_index) noexcept nogil:
    """Add the marked tiles' gradients directly, and zero those tiles in V and grad_M."""
    v = &context.scratch[partition_index, 0]
    grad_m = v + PLANE_COUNT * layout.v_stride
    cdef Py_ssize_t itemsize = context.kernels.itemsize, index, plane
    cdef bint has_weight_grad = context.requires_parameter_grads
    for index in range(chunk.inputs.count):
        if not chunk.has_outlier[index]:
            continue
        backward_tile(context.kernels, &chunk.outputs, index,
                      &context.x[0, 0] if has_weight_grad else NULL, context.get_parameter(WEIGHT),
                      &context.next_grad[0, 0],
                      &context.grad[0, 0] if context.requires_input_grad else NULL,
                      context.get_gradient(WEIGHT, partition_index) if has_weight_grad else NULL)
        for plane in range(PLANE_COUNT):
            memset(v + plane * layout.v_stride + index * layout.v_tile_stride, 0,
                   layout.v_tile_stride * itemsize)
            memset(grad_m + plane * layout.m_stride + index * layout.m_tile_stride, 0,
                   layout.m_tile_stride * itemsize)


cdef void backward(WinogradLayout layout, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t start = rows.start * layout.tiles_per_image
    cdef Py_ssize_t stop = rows.stop * layout.tiles_per_image
    cdef Py_ssize_t uninitialized_row = rows.start  # the first row of grad that is not yet zeroed
    v = &context.scratch[rows.partition_index, 0]
    grad_m = v + PLANE_COUNT * layout.v_stride
    cdef OutlierDetector grad_detector = OutlierDetector(
        context.kernels, &context.next_grad[0, 0], False, stop, -1, 0)
    cdef OutlierDetector x_detector = OutlierDetector(context.kernels, NULL, True, stop, -1, 0)
    if context.requires_parameter_grads:
        x_detector.images = &context.x[0, 0]
    cdef bint has_outliers
    cdef unsigned long float_mode = flush_subnormals()
    cdef Chunk chunk
    while start < stop:
        chunk = get_next_chunk(layout, start, stop)
        has_outliers = mark_outlier_tiles(&grad_detector, &chunk.outputs, chunk.has_outlier)
        context.kernels.winograd_output_backward(&chunk.outputs, &context.next_grad[0, 0], grad_m)
        if context.requires_parameter_grads:
            has_outliers |= mark_outlier_tiles(&x_detector, &chunk.inputs, chunk.has_outlier)
            context.kernels.winograd_input(&chunk.inputs, &context.x[0, 0], v)
            if context.get_parameter(BIAS):
                context.kernels.reduce_sum_rows(
                    grad_m + SUM_PLANE * layout.m_stride, chunk.inputs.count, layout.out_channels,
                    layout.m_tile_stride, context.get_gradient(BIAS, rows.partition_index), True)
        while (context.requires_input_grad
               and uninitialized_row * layout.tiles_per_image < start + chunk.inputs.count):
            memset(&context.grad[uninitialized_row, 0], 0,
                   context.grad.shape[1] * context.kernels.itemsize)
            uninitialized_row += 1
        if has_outliers:
            backward_outlier_tiles(layout, context, &chunk, rows.partition_index)
        backward_planes(layout, context, chunk.inputs.count, rows.partition_index,
                        start > rows.start * layout.tiles_per_image)
        if context.requires_input_grad:
            context.kernels.winograd_input_backward(&chunk.inputs, v, &context.grad[0, 0])
        start += chunk.inputs.count
    if context.requires_parameter_grads:
        context.kernels.winograd_filters_backward(
            grad_m + PLANE_COUNT * layout.m_stride,
            context.get_gradient(WEIGHT, rows.partition_index),
            layout.grad_u_stride, layout.in_channels * layout.out_channels)
    restore_subnormals(float_mode)


cdef void transform_weights(WinogradLayout layout, AnyContext context,
                            bint transposed) noexcept nogil:
    """Pack the taps into the first TAP_COUNT planes, then transform them in place to U or U'."""
    cdef Py_ssize_t in_channels = layout.in_channels, out_channels = layout.out_channels, tap
    cdef Py_ssize_t stride = layout.transposed_u_stride if transposed else layout.u_stride
    planes = &context.prepared[PLANE_COUNT * layout.u_stride if transposed else 0]
    for tap in range(TAP_COUNT):
        weights = context.get_parameter(WEIGHT) + tap * in_channels * out_channels
        plane = planes + tap * stride
        if transposed:
            context.kernels.pack(weights, out_channels, in_channels, 1, out_channels, plane)
        else:
            context.kernels.pack(weights, in_channels, out_channels, out_channels, 1, plane)
    context.kernels.winograd_filters(planes, planes, stride, stride - PLANE_PADDING)


@cython.final
cdef class WinogradConvolution(Operation):
    cdef RowRange get_partition(self, KernelContext context, Phase phase, RowRange batch,
                                int partition_index) noexcept nogil:
        """Forward divides the tiles, so that one image has work for several threads."""
        if phase == FORWARD:
            return RowRange(batch.start, batch.stop, partition_index, batch.partition_count)
        return split_rows(batch, partition_index)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        cdef Py_ssize_t tiles_per_image = (<WinogradLayout>context.layout).tiles_per_image
        cdef RowRange tiles = RowRange(rows.start * tiles_per_image, rows.stop * tiles_per_image,
                                       rows.partition_index, rows.partition_count)
        if rows.partition_count > 1:
            tiles = split_rows(tiles, rows.partition_index)
        if context.is_double:
            forward(<WinogradLayout>context.layout, <Context64>context, tiles)
        else:
            forward(<WinogradLayout>context.layout, <Context32>context, tiles)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            backward(<WinogradLayout>context.layout, <Context64>context, rows)
        else:
            backward(<WinogradLayout>context.layout, <Context32>context, rows)

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        if context.is_double:
            transform_weights(<WinogradLayout>context.layout, <Context64>context, task_index)
        else:
            transform_weights(<WinogradLayout>context.layout, <Context32>context, task_index)


def _count_tiles(height: Axis, width: Axis) -> int:
    return math.ceil(height.out_size / 4.) * math.ceil(width.out_size / 4.)


def _estimate_cycles(op_context: OpContext, height: Axis, width: Axis) -> float:
    """Estimate the forward cost of one image, including the amortized weight transform."""
    tile_count = _count_tiles(height, width)
    out_vectors = op_context.count_vectors(op_context.out_shape[2])
    weight_vectors = op_context.features * out_vectors
    channel_vectors = op_context.count_vectors(op_context.features) + out_vectors
    gemm_rows = min(max(op_context.rows // op_context.threads, 0.5) * tile_count, MIN_CHUNK_TILES)
    gemm_cycles = PLANE_COUNT * (weight_vectors * max(0.55, 4 / gemm_rows)
                                 + STORE_CYCLES * out_vectors)
    cycles = tile_count * (gemm_cycles + TRANSFORM_CYCLES * channel_vectors)
    if op_context.frozen:
        return cycles
    return cycles + FILTER_CYCLES * weight_vectors * op_context.threads / op_context.rows


def is_winograd_faster(op_context: OpContext, height: Axis, width: Axis, groups: int) -> bool:
    """Return whether F(4x4, 3x3) applies and is estimated to be faster than the direct method."""
    settings = {(axis.kernel, axis.stride, axis.dilation) for axis in (height, width)}
    if groups > 1 or settings != {(3, 1, 1)}:
        return False
    out_vectors = op_context.count_vectors(op_context.out_shape[2])
    pixel_cycles = out_vectors * (0.55 * TAP_COUNT * op_context.features + STORE_CYCLES)
    direct_cycles = height.out_size * width.out_size * pixel_cycles
    return _estimate_cycles(op_context, height, width) < 0.9 * direct_cycles


def get_requirements(op_context: OpContext, height: Axis, width: Axis) -> Requirements:
    cdef WinogradLayout layout = WinogradLayout(op_context, height, width)
    is_small_batch = op_context.rows < op_context.threads
    # Backward ends by transforming grad_U, a fixed cost that more tiles amortize.
    preferred_tiles = (4 if op_context.requires_parameter_grads else 1) * layout.tiles_per_chunk
    return Requirements(
        cycles=_estimate_cycles(op_context, height, width),
        preferred_rows=math.ceil(preferred_tiles / <double>layout.tiles_per_image),
        backward_reads=("x",) if op_context.requires_parameter_grads else (),
        supports_fused_activation=True,
        scratch_size=PLANE_COUNT * (layout.v_stride + layout.m_stride + layout.grad_u_stride),
        prepared_size=PLANE_COUNT * (layout.u_stride + layout.transposed_u_stride),
        prepare_tasks=1 + op_context.requires_input_grad,
        standalone=is_small_batch, partitions_within_rows=is_small_batch,
        layout=layout, implementation=WinogradConvolution(),
    )
