# The four passes of an activation over an array. An output may be the same array as an input.

cdef enum ActivationPass:
    FORWARD
    BACKWARD
    DERIVATIVES
    DERIVATIVES_BACKWARD

cdef enum:
    DERIVATIVE_COUNT = 3  # orders 0 to 2


cdef struct ActivationArrays:
    const real* x
    const real* next_grads[DERIVATIVE_COUNT]
    real* outputs[DERIVATIVE_COUNT]


cdef struct ActivationCall:
    ActivationPass activation_pass
    ActivationParams params
    ActivationArrays arrays
    Py_ssize_t length


cdef inline vec apply_chain_rule(ActivationKind kind, vec next_grad, vec derivative) noexcept nogil:
    if kind == api.RELU or kind == api.CLIP:  # a mask, which also stops an infinite gradient
        return select_if_equal(derivative, splat(0), splat(0), next_grad)
    return next_grad * derivative


cdef inline vec compute_activation_grad(ActivationFunction function, ActivationKind kind,
                                        const ActivationParams* params, vec saved,
                                        vec next_grad) noexcept nogil:
    # For these three, `saved` is the output, so the forward pass need not keep the input.
    if kind == api.RELU:
        return select_if_less_equal(saved, splat(0), splat(0), next_grad)
    if kind == api.SIGMOID:
        return next_grad * saved * (splat(1) - saved)
    if kind == api.TANH:
        return next_grad * (splat(1) - saved * saved)
    return apply_chain_rule(kind, next_grad, function(saved, params).first)


cdef inline void run_activation_loop(ActivationFunction function, ActivationKind kind,
                                     ActivationPass activation_pass, ActivationParams params,
                                     ActivationArrays arrays, Py_ssize_t length) noexcept nogil:
    """The first three arguments are compile-time constants; `length` is a multiple of LANES."""
    cdef vec by_order[DERIVATIVE_COUNT + 1]
    cdef Derivatives derivatives
    cdef vec x, result
    cdef Py_ssize_t offset
    cdef int order
    for offset from 0 <= offset < length by LANES:
        x = load(arrays.x + offset, LANES)
        if activation_pass == FORWARD:
            result = function(x, &params).value
        elif activation_pass == BACKWARD:
            result = compute_activation_grad(function, kind, &params, x,
                                             load(arrays.next_grads[0] + offset, LANES))
        else:
            derivatives = function(x, &params)
            by_order[0], by_order[1] = derivatives.value, derivatives.first
            by_order[2], by_order[3] = derivatives.second, derivatives.third
            result = splat(0)
            for order in range(DERIVATIVE_COUNT):
                if activation_pass == DERIVATIVES and arrays.outputs[order]:
                    store(arrays.outputs[order] + offset, by_order[order], LANES)
                if activation_pass == DERIVATIVES_BACKWARD and arrays.next_grads[order]:
                    result += apply_chain_rule(kind, load(arrays.next_grads[order] + offset, LANES),
                                               by_order[order + 1])
        if activation_pass != DERIVATIVES:
            store(arrays.outputs[0] + offset, result, LANES)


cdef inline void dispatch_pass(ActivationFunction function, ActivationKind kind,
                               const ActivationCall* call) noexcept nogil:
    if call.activation_pass == FORWARD:
        run_activation_loop(function, kind, FORWARD, call.params, call.arrays, call.length)
    elif call.activation_pass == BACKWARD:
        run_activation_loop(function, kind, BACKWARD, call.params, call.arrays, call.length)
    elif call.activation_pass == DERIVATIVES:
        run_activation_loop(function, kind, DERIVATIVES, call.params, call.arrays, call.length)
    else:
        run_activation_loop(function, kind, DERIVATIVES_BACKWARD, call.params, call.arrays,
                            call.length)


cdef void dispatch_activation(const ActivationCall* call) noexcept nogil:
    cdef ActivationKind kind = call.params.kind
    if kind == api.RELU:
        dispatch_pass(relu, api.RELU, call)
    elif kind == api.SIGMOID:
        dispatch_pass(sigmoid, api.SIGMOID, call)
    elif kind == api.TANH:
        dispatch_pass(tanh, api.TANH, call)
    elif kind == api.LEAKY_RELU:
        dispatch_pass(leaky_relu, api.LEAKY_RELU, call)
    elif kind == api.ELU:
        dispatch_pass(elu, api.ELU, call)
    elif kind == api.GELU:
        dispatch_pass(gelu, api.GELU, call)
    elif kind == api.GELU_TANH:
        dispatch_pass(gelu_tanh, api.GELU_TANH, call)
    elif kind == api.SOFTPLUS:
        dispatch_pass(softplus, api.SOFTPLUS, call)
    elif kind == api.SWISH:
        dispatch_pass(swish, api.SWISH, call)
    elif kind == api.HARD_SWISH:
        dispatch_pass(hard_swish, api.HARD_SWISH, call)
    elif kind == api.MISH:
        dispatch_pass(mish, api.MISH, call)
    elif kind == api.EXP:
        dispatch_pass(exponential, api.EXP, call)
    elif kind == api.LOG:
        dispatch_pass(logarithm, api.LOG, call)
    elif kind == api.SQRT:
        dispatch_pass(square_root, api.SQRT, call)
    elif kind == api.SIN:
        dispatch_pass(sine, api.SIN, call)
    elif kind == api.COS:
        dispatch_pass(cosine, api.COS, call)
    elif kind == api.ABS:
        dispatch_pass(absolute_value, api.ABS, call)
    elif kind == api.POWER and call.params.parameter == 2:
        dispatch_pass(square, api.POWER, call)
    elif kind == api.POWER:
        dispatch_pass(power, api.POWER, call)
    elif kind == api.CLIP:
        dispatch_pass(clip, api.CLIP, call)
    elif kind == api.AFFINE:
        dispatch_pass(affine, api.AFFINE, call)
    else:
        dispatch_pass(identity, api.IDENTITY, call)


cdef inline void run_activation_pass(ActivationPass activation_pass, ActivationParams params,
                                     const void* x, const void** next_grads, int next_grad_count,
                                     void** outputs, int output_count,
                                     Py_ssize_t length) noexcept nogil:
    """The tail goes through full-width buffers, so that each loop is compiled only once."""
    cdef vec x_tail
    cdef vec next_grad_tails[DERIVATIVE_COUNT]
    cdef vec output_tails[DERIVATIVE_COUNT]
    cdef int tail_length = <size_t>length % LANES, order
    cdef Py_ssize_t tail_offset = length - tail_length
    cdef ActivationCall call
    call.activation_pass, call.params, call.length = activation_pass, params, tail_offset
    call.arrays.x = <const real*>x
    for order in range(DERIVATIVE_COUNT):
        call.arrays.next_grads[order] = (<const real*>next_grads[order] if order < next_grad_count
                                         else NULL)
        call.arrays.outputs[order] = <real*>outputs[order] if order < output_count else NULL
    if tail_offset:
        dispatch_activation(&call)
    if not tail_length:
        return

    x_tail = load(call.arrays.x + tail_offset, tail_length)
    call.arrays.x, call.length = <const real*>&x_tail, LANES
    for order in range(next_grad_count):
        if next_grads[order]:
            next_grad_tails[order] = load(<const real*>next_grads[order] + tail_offset, tail_length)
            call.arrays.next_grads[order] = <const real*>&next_grad_tails[order]
    for order in range(output_count):
        if outputs[order]:
            call.arrays.outputs[order] = <real*>&output_tails[order]
    dispatch_activation(&call)
    for order in range(output_count):
        if outputs[order]:
            store(<real*>outputs[order] + tail_offset, output_tails[order], tail_length)


cdef void activate(ActivationParams activation, const void* x, void* out,
                   Py_ssize_t count) noexcept nogil:
    if activation.kind != api.IDENTITY or x != out:
        run_activation_pass(FORWARD, activation, x, NULL, 0, &out, 1, count)


cdef void activate_backward(ActivationParams activation, const void* saved, const void* next_grad,
                            void* grad, Py_ssize_t count) noexcept nogil:
    run_activation_pass(BACKWARD, activation, saved, &next_grad, 1, &grad, 1, count)


cdef void activate_derivatives(ActivationParams activation, const void* x, void** outputs,
                               Py_ssize_t count) noexcept nogil:
    run_activation_pass(DERIVATIVES, activation, x, NULL, 0, outputs, DERIVATIVE_COUNT, count)


cdef void activate_derivatives_backward(ActivationParams activation, const void* x,
                                        const void** next_grads, void* grad,
                                        Py_ssize_t count) noexcept nogil:
    run_activation_pass(DERIVATIVES_BACKWARD, activation, x, next_grads, DERIVATIVE_COUNT, &grad, 1,
                        count)


# A kernel with a fused activation clamps to `get_lower_bound` before it stores, which implements
# ReLU. For any other kind it calls `apply_activation_pass` while its output is still in cache.

cdef inline vec get_lower_bound(ActivationParams activation) noexcept nogil:
    return splat(0 if activation.kind == api.RELU else -INFINITY)


cdef inline bint needs_activation_pass(ActivationParams activation) noexcept nogil:
    return activation.kind > api.RELU


cdef inline void apply_activation_pass(ActivationParams activation, real* out,
                                       Py_ssize_t count) noexcept nogil:
    if needs_activation_pass(activation):
        activate(activation, out, out, count)
