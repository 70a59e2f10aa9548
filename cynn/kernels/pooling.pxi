# Pooling of one image, with lanes across channels. Padding is never read: windows are clipped
# to the image. An argmax index is the row-major index within the clipped window.
# A negative `pad_before` skips the image's first rows.

cdef struct PoolContext:
    real* image                 # the input, or in backward its gradient
    real* pooled                # the output, or in backward its gradient
    real* argmax_indices
    # For pooling that is fused with an affine transform.
    AffineParams affine
    real* selected              # the input at each argmax
    vec lower_bound
    # One clipped window and its output pixel.
    Py_ssize_t origin, pooled_offset, height, width, row_stride, channels
    vec scale
    bint overlapping


cdef inline Py_ssize_t get_window_offset(const PoolContext* context, Py_ssize_t i,
                                         Py_ssize_t j) noexcept nogil:
    return context.origin + i * context.row_stride + j * context.channels


cdef inline void compute_max_vector(bint is_affine, const PoolContext* context, Py_ssize_t channel,
                                    int count) noexcept nogil:
    cdef vec maximum, selected, x, value, center, scale, argmax = splat(0), index = splat(0)
    cdef Py_ssize_t i, j, offset = context.pooled_offset + channel
    if is_affine:
        center = load(<const real*>context.affine.center + channel, count)
        scale = load(<const real*>context.affine.scale + channel, count)
    for i in range(context.height):
        for j in range(context.width):
            x = load(context.image + get_window_offset(context, i, j) + channel, count)
            value = (x - center) * scale if is_affine else x
            if i or j:
                argmax = select_if_less(maximum, value, index, argmax)
                selected = select_if_less(maximum, value, x, selected)
                maximum = propagate_nan(vec_max(maximum, value), value)
            else:
                maximum, selected = value, x
            index += splat(1)
    if is_affine:
        maximum = vec_max(maximum + load(<const real*>context.affine.shift + channel, count),
                          context.lower_bound)
    store(context.pooled + offset, maximum, count)
    if context.argmax_indices:
        store(context.argmax_indices + offset, argmax, count)
        if is_affine:
            store(context.selected + offset, selected, count)


cdef inline void pool_max_vector(void* data, Py_ssize_t channel, int count) noexcept nogil:
    compute_max_vector(False, <PoolContext*>data, channel, count)


cdef inline void pool_affine_vector(void* data, Py_ssize_t channel, int count) noexcept nogil:
    compute_max_vector(True, <PoolContext*>data, channel, count)


cdef inline void pool_mean_vector(void* data, Py_ssize_t channel, int count) noexcept nogil:
    cdef PoolContext* context = <PoolContext*>data
    cdef vec total = splat(0), row_sum
    cdef Py_ssize_t i, j
    for i in range(context.height):
        row_sum = splat(0)
        for j in range(context.width):
            row_sum += load(context.image + get_window_offset(context, i, j) + channel, count)
        total += row_sum
    store(context.pooled + context.pooled_offset + channel, total * context.scale, count)


cdef inline void compute_grad_vector(bint is_affine, const PoolContext* context, Py_ssize_t channel,
                                     int count) noexcept nogil:
    cdef Py_ssize_t i, j, offset = context.pooled_offset + channel
    cdef vec g = load(context.pooled + offset, count), index = splat(0), argmax, value
    cdef vec center, scale, shift
    if context.argmax_indices:
        argmax = load(context.argmax_indices + offset, count)
    else:
        g *= context.scale
    if is_affine:
        g *= load(<const real*>context.affine.gain + channel, count)
        center = load(<const real*>context.affine.center + channel, count)
        scale = load(<const real*>context.affine.scale + channel, count)
        shift = load(<const real*>context.affine.shift + channel, count)
    for i in range(context.height):
        for j in range(context.width):
            offset = get_window_offset(context, i, j) + channel
            value = select_if_equal(argmax, index, g, splat(0)) if context.argmax_indices else g
            if is_affine:
                value += (load(<const real*>context.affine.other + offset, count)
                          - center) * scale + shift
            elif context.overlapping:
                value += load(context.image + offset, count)
            store(context.image + offset, value, count)
            index += splat(1)


cdef inline void scatter_grad_vector(void* data, Py_ssize_t channel, int count) noexcept nogil:
    compute_grad_vector(False, <PoolContext*>data, channel, count)


cdef inline void scatter_affine_vector(void* data, Py_ssize_t channel, int count) noexcept nogil:
    compute_grad_vector(True, <PoolContext*>data, channel, count)


cdef inline void scatter_by_rows(PoolContext context) noexcept nogil:
    """The gradient of a mean. Each vector of channels then traverses a row, which stays in L1."""
    cdef Py_ssize_t row_count = context.height
    context.height = 1
    for _ in range(row_count):
        for_each_vector(scatter_grad_vector, &context, context.channels)
        context.origin += context.row_stride


cdef inline bint has_overlap(const Axis* axis) noexcept nogil:
    return axis.stride < axis.kernel and axis.out_size > 1


cdef inline bint is_2x2_axis(const Axis* axis) noexcept nogil:
    return axis.kernel == 2 and axis.stride == 2 and axis.pad_before <= 0 and axis.pad_after == 0


cdef inline void iterate_windows(VectorFunction function, PoolKind kind, const Window* window,
                                 bint is_2x2, PoolContext context) noexcept nogil:
    """`is_2x2` is a compile-time constant, so the loops of a 2x2 pool are unrolled."""
    cdef Axis height = window.height, width = window.width
    cdef Py_ssize_t y, x, top, left
    context.pooled_offset, context.channels = 0, window.channels
    context.row_stride = width.size * context.channels
    context.overlapping = not is_2x2 and (has_overlap(&height) or has_overlap(&width))
    context.scale = splat(1. / (height.kernel * width.kernel))
    for y in range(height.out_size):
        top = y * height.stride - height.pad_before
        context.height = 2 if is_2x2 else min(top + height.kernel, height.size) - max(top, 0)
        for x in range(width.out_size):
            left = 2 * x if is_2x2 else x * width.stride - width.pad_before
            context.width = 2 if is_2x2 else min(left + width.kernel, width.size) - max(left, 0)
            context.origin = ((top if is_2x2 else max(top, 0)) * context.row_stride
                              + (left if is_2x2 else max(left, 0)) * context.channels)
            if not is_2x2 and kind == api.MEAN_WITHOUT_PADDING:
                context.scale = splat(1. / (context.height * context.width))
            if function == scatter_grad_vector and not (is_2x2 or context.argmax_indices):
                scatter_by_rows(context)
            elif function == pool_max_vector and context.height == context.width == 3:
                context.height = context.width = 3  # as constants, which unroll the loops
                for_each_vector(function, &context, context.channels)
            else:
                for_each_vector(function, &context, context.channels)
            context.pooled_offset += context.channels


cdef inline void for_each_window(VectorFunction function, PoolKind kind, const Window* window,
                                 const void* image, const void* pooled, const void* argmax_indices,
                                 const AffineParams* affine, void* selected) noexcept nogil:
    cdef PoolContext context
    context.image, context.pooled = <real*>image, <real*>pooled
    context.argmax_indices, context.selected = <real*>argmax_indices, <real*>selected
    if affine:
        context.affine, context.lower_bound = affine[0], get_lower_bound(affine.activation)
    if is_2x2_axis(&window.height) and is_2x2_axis(&window.width):
        iterate_windows(function, kind, window, True, context)
    else:
        iterate_windows(function, kind, window, False, context)


cdef void pool(PoolKind kind, const Window* window, const void* x, void* out,
               void* argmax_indices) noexcept nogil:
    if kind != api.MAXIMUM:
        for_each_window(pool_mean_vector, kind, window, x, out, NULL, NULL, NULL)
    elif argmax_indices:
        for_each_window(pool_max_vector, kind, window, x, out, argmax_indices, NULL, NULL)
    else:
        for_each_window(pool_max_vector, kind, window, x, out, NULL, NULL, NULL)


cdef inline bint is_covered_once(const Axis* axis) noexcept nogil:
    return ((axis.stride == axis.kernel or axis.out_size == 1)
            and axis.out_size * axis.kernel - axis.pad_before >= axis.size)


cdef void pool_backward(PoolKind kind, const Window* window, const void* next_grad,
                        const void* argmax_indices, void* grad) noexcept nogil:
    if not (is_covered_once(&window.height) and is_covered_once(&window.width)):
        memset(grad, 0, window.height.size * window.width.size * window.channels * sizeof(real))
    if argmax_indices:
        for_each_window(scatter_grad_vector, kind, window, grad, next_grad, argmax_indices, NULL,
                        NULL)
    else:
        for_each_window(scatter_grad_vector, kind, window, grad, next_grad, NULL, NULL, NULL)


cdef void pool_affine(const AffineParams* params, const Window* window, const void* x, void* out,
                      void* argmax_indices, void* selected) noexcept nogil:
    for_each_window(pool_affine_vector, api.MAXIMUM, window, x, out, argmax_indices, params,
                    selected)
    apply_activation_pass(params.activation, <real*>out,
                          window.height.out_size * window.width.out_size * window.channels)


cdef void pool_affine_backward(const AffineParams* params, const Window* window,
                               const void* next_grad, const void* argmax_indices,
                               void* grad) noexcept nogil:
    if argmax_indices:  # always; the test lets the compiler drop the branches on it
        for_each_window(scatter_affine_vector, api.MAXIMUM, window, grad, next_grad, argmax_indices,
                        params, NULL)
