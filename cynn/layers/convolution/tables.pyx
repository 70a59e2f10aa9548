"""The offset tables and the blocking of one convolution, which indirect_gemm.pyx runs on."""

from typing import Any

import numpy as np

from cynn.engine.arrays import check_memory
from cynn.engine.requirements import OpContext, Requirements
from cynn.layers.window import Axis

cimport cython

from cynn.kernels.dispatch cimport get_kernels
from cynn.kernels.table cimport Kernels

# Timed on Zen 5.
cdef Py_ssize_t PIXELS_PER_GEMM = 192  # small images are batched into one GEMM of about this size
cdef Py_ssize_t MIN_PACKED_BYTES = 16384  # smaller weights are as fast to read unpacked
cdef Py_ssize_t MIN_BLOCKED_PIXELS = 1024  # per batch; fewer do not amortize widening the weights

# Timed on Zen 3.
cdef double SINGLE_VECTOR_COST = 2  # a core has one broadcast per cycle, and two multiply-adds
cdef Py_ssize_t MAX_GATHERED_SEGMENT = 16  # a shorter loop costs more than an offset for each tap
cdef Py_ssize_t BAND_BYTES = 128 * 1024  # of a band's input and output: a quarter of Zen 3's L2


def _combine_offsets(*terms: Any) -> Any:
    """Return every sum of one offset from each term, with the last term varying fastest."""
    return np.ascontiguousarray(sum(np.ix_(*terms)), np.intp).ravel()


def _select_pixels_per_block(op_context: OpContext, width: Axis, pixel_count: int) -> int:
    out_channels = op_context.out_shape[len(op_context.out_shape) - 1]
    if not op_context.frozen and op_context.rows * pixel_count < MIN_BLOCKED_PIXELS:
        return 1

    def estimate_cost(count: int) -> float:
        vector_cost = max(op_context.count_vectors(count * out_channels), SINGLE_VECTOR_COST)
        return (width.kernel + (count - 1) * width.stride) * vector_cost / count

    counts = range(2, get_kernels(op_context.dtype).panel // out_channels + 1)
    candidates = [(estimate_cost(count), count) for count in counts if width.out_size % count == 0]
    return min(candidates + [(0.9 * estimate_cost(1), 1)])[1]


@cython.final
cdef class IndirectionTables(Geometry):
    """Without `has_forward`, only the gradients can be computed."""

    def __init__(self, op_context: OpContext, height: Axis, width: Axis, groups: int,
                 has_forward: bool = True) -> None:
        channels = op_context.features
        Geometry.__init__(self, height, width, channels)
        row_size = width.padded_size * channels
        check_memory(8 * height.padded_size * row_size,
                     f"an image padded to {height.padded_size}x{width.padded_size}")
        self.image_size = height.padded_size * row_size
        self.out_pixels = height.out_size * width.out_size
        self.out_channels = op_context.out_shape[len(op_context.out_shape) - 1]
        self.is_depthwise = groups == channels == self.out_channels and groups > 1
        self.groups = 1 if self.is_depthwise else groups  # depthwise: one GEMM, a group per lane
        self.group_in_channels = channels // groups
        self.group_out_channels = self.out_channels // self.groups
        self.is_padded = (height.padded_size, width.padded_size) != (height.size, width.size)
        self.is_tiled = height.is_tiled and width.is_tiled and not self.is_depthwise
        self.is_pointwise = self.is_tiled and height.kernel == width.kernel == 1
        self.has_transposed_window = self.is_depthwise and height.stride == width.stride == 1
        if self.has_transposed_window:
            transposed = Geometry(height.transpose(), width.transpose(), channels)
            self.transposed_window = transposed.window

        self.images_per_gemm = max(1, min(op_context.rows, PIXELS_PER_GEMM // self.out_pixels))
        band_row_size = height.stride * row_size + width.out_size * self.out_channels
        self.rows_per_band = height.out_size if self.images_per_gemm > 1 else max(
            PIXELS_PER_GEMM // width.out_size + 1,
            BAND_BYTES // (band_row_size * op_context.dtype.itemsize))

        images = np.arange(self.images_per_gemm) * self.image_size
        ys = np.arange(height.out_size) * height.stride * row_size
        xs = np.arange(width.out_size) * width.stride * channels
        self.pixels = _combine_offsets(images, ys, xs)
        self.image_rows = _combine_offsets(images, ys)
        kernel_rows = np.arange(height.kernel) * height.dilation * row_size
        kernel_columns = np.arange(width.kernel) * width.dilation * channels
        self.taps = _combine_offsets(kernel_rows, kernel_columns, np.arange(self.group_in_channels))
        is_row_contiguous = groups == 1 and width.dilation == 1
        self.segment_size = self.group_in_channels * (width.kernel if is_row_contiguous else 1)
        self.segments = np.asarray(self.taps)[::self.segment_size].copy()
        if op_context.requires_input_grad:
            # Scatter column by column: along a row, each load would depend on the previous store.
            order = np.arange(len(self.pixels)).reshape(self.images_per_gemm, -1, width.out_size)
            order = order.transpose(0, 2, 1).ravel()
            self.scatter_targets = np.asarray(self.pixels)[order]
            self.scatter_sources = order * self.out_channels

        # The GEMM has its own forms for a plain matrix with few columns.
        self.pixels_per_block = (_select_pixels_per_block(op_context, width, self.out_pixels)
                                 if is_row_contiguous and has_forward and not self.is_pointwise
                                 else 1)
        self.blocks = np.asarray(self.pixels)[::self.pixels_per_block].copy()
        self.wide_segment_size = (self.segment_size
                                  + (self.pixels_per_block - 1) * width.stride * channels)
        self.wide_taps = self.taps if self.pixels_per_block == 1 else _combine_offsets(
            self.segments, range(self.wide_segment_size))
        self.forward_offsets, self.forward_depth = self.segments, self.wide_segment_size
        if self.wide_segment_size <= MAX_GATHERED_SEGMENT:
            self.forward_offsets, self.forward_depth = self.wide_taps, 1
        if not self.is_depthwise:
            self.set_packed_sizes(op_context, has_forward)

    cdef int set_packed_sizes(self, op_context, bint has_forward) except -1:
        cdef const Kernels* kernels = get_kernels(op_context.dtype)
        weight_bytes = len(self.taps) * self.out_channels * kernels.itemsize
        gemm_count = (op_context.rows / self.images_per_gemm
                      * max(1, self.window.height.out_size // self.rows_per_band))
        self.wide_row_stride = kernels.get_packed_size(1, self.pixels_per_block * self.out_channels)
        if self.pixels_per_block > 1:  # the last row is the bias
            row_count = len(self.segments) * self.wide_segment_size + 1
            self.forward_size = row_count * self.wide_row_stride
        elif has_forward and (op_context.frozen or (gemm_count > 2 and (
                weight_bytes > MIN_PACKED_BYTES or self.group_out_channels % kernels.lanes))):
            self.forward_size = kernels.get_packed_size(len(self.taps), self.group_out_channels)
        if op_context.requires_input_grad:
            self.backward_size = kernels.get_packed_size(self.group_out_channels, self.segment_size)
        self.packed_size = self.groups * (self.forward_size
                                          + len(self.segments) * self.backward_size)
        return 0

    def create_requirements(self, op_context: OpContext) -> Requirements:
        """Return what a convolution and a transposed convolution both require."""
        vector_count = self.groups * op_context.count_vectors(self.group_out_channels)
        is_small_batch = op_context.rows < op_context.threads
        self.padded_size = self.images_per_gemm * self.image_size if self.is_padded else 0
        has_wide_grad = self.pixels_per_block > 1 and op_context.requires_parameter_grads
        return Requirements(
            cycles=self.out_pixels * vector_count * (0.55 * len(self.taps) + 2),
            preferred_rows=self.images_per_gemm,
            backward_reads=("x",) if op_context.requires_parameter_grads else (),
            supports_fused_activation=True,
            scratch_size=self.padded_size + has_wide_grad * self.forward_size,
            prepared_size=self.packed_size, prepared_format=self.pixels_per_block,
            prepare_tasks=int(self.packed_size > 0),
            standalone=is_small_batch, partitions_within_rows=is_small_batch, layout=self,
        )
