# What BatchNorm and Standardize share: out = (x - center) * scale + shift, for each feature.
#
# `prepared` is a table with these rows. A row repeats the features over a *span* of several
# positions, so that few features still fill the vectors.

from cynn.engine.operation cimport AnyContext, KernelContext, RowRange
from cynn.kernels.table cimport IDENTITY, AffineParams
from cynn.layers.base cimport Layer

cdef enum:
    CENTER, SCALE, SHIFT, ZEROS, RESCALING_ROWS


cdef class Rescaling(Layer):
    cdef readonly Py_ssize_t features


cdef inline Py_ssize_t get_span(KernelContext context) noexcept nogil:
    return context.sizes[0]


cdef inline Py_ssize_t count_spans(KernelContext context, RowRange rows) noexcept nogil:
    return (rows.stop - rows.start) * context.sizes[1]


cdef inline void set_table_entry(AnyContext context, int table_row, Py_ssize_t feature,
                                 Py_ssize_t features, double value) noexcept nogil:
    while feature < get_span(context):
        context.prepared[table_row * get_span(context) + feature] = value
        feature += features


cdef inline void rescale(AnyContext context, RowRange rows, bint is_backward) noexcept nogil:
    cdef Py_ssize_t row = rows.start, span = get_span(context)
    table = &context.prepared[0]
    cdef AffineParams params = AffineParams(table + CENTER * span, table + SCALE * span,
                                            table + SHIFT * span, NULL, NULL, context.activation)
    if is_backward:
        params.center = params.shift = table + ZEROS * span
        params.activation.kind = IDENTITY
    context.kernels.affine_transform(
        &params, &context.next_grad[row, 0] if is_backward else &context.x[row, 0],
        &context.grad[row, 0] if is_backward else &context.out[row, 0], count_spans(context, rows),
        span)
