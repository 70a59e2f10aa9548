cimport cython

from cynn.kernels.table cimport Window
from cynn.layers.geometry cimport Geometry


@cython.final
cdef class IndirectionTables(Geometry):
    cdef Py_ssize_t images_per_gemm, rows_per_band  # a band is a range of output rows
    cdef Py_ssize_t image_size, out_pixels, out_channels  # image_size includes the padding
    cdef Py_ssize_t groups, group_in_channels, group_out_channels, segment_size
    cdef Py_ssize_t forward_size, backward_size  # of packed weights: per group, per segment
    cdef Py_ssize_t pixels_per_block, wide_segment_size, wide_row_stride
    cdef readonly Py_ssize_t packed_size  # of all packed weights
    cdef Py_ssize_t padded_size  # of the scratch's padded images; the widened gradient follows
    cdef bint is_padded, is_depthwise
    cdef bint is_tiled      # every input pixel is in exactly one window
    cdef bint is_pointwise  # tiled by 1x1 windows, so the image is a plain matrix
    cdef bint has_transposed_window
    cdef Window transposed_window  # from next_grad to grad, for a depthwise stride of 1
    # Offsets into the padded images.
    cdef const Py_ssize_t[::1] pixels, blocks, image_rows, scatter_targets
    # Offsets into a window.
    cdef const Py_ssize_t[::1] taps, wide_taps, segments
    # The same for the forward GEMM, whose blocks have `forward_depth` elements.
    cdef const Py_ssize_t[::1] forward_offsets
    cdef Py_ssize_t forward_depth
    # Offsets into next_grad, in the order of scatter_targets.
    cdef const Py_ssize_t[::1] scatter_sources

    cdef int set_packed_sizes(self, op_context, bint has_forward) except -1
