# Optimizer steps. The caller flushes subnormals, so moments that decay end at zero.

cdef struct OptimizerContext:
    real* value
    const real* grad
    real* mean
    real* square
    vec scale, decay, rate, momentum, grad_weight, square_momentum, square_weight, eps, decay_factor
    bint nesterov


cdef inline OptimizerContext make_optimizer_context(const OptimizerParams* params, void* value,
                                                    const void* grad, void* mean,
                                                    void* square) noexcept nogil:
    return OptimizerContext(
        <real*>value, <const real*>grad, <real*>mean, <real*>square, splat(params.scale),
        splat(params.decay), splat(params.rate), splat(params.momentum), splat(1 - params.momentum),
        splat(params.square_momentum), splat(1 - params.square_momentum), splat(params.eps),
        splat(params.decay_factor), params.nesterov)


cdef inline void update_sgd_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef OptimizerContext* context = <OptimizerContext*>data
    cdef vec value = load(context.value + offset, count)
    cdef vec g = context.scale * load(context.grad + offset, count) + context.decay * value
    cdef vec velocity
    if context.mean:
        velocity = context.momentum * load(context.mean + offset, count) + g
        store(context.mean + offset, velocity, count)
        g = g + context.momentum * velocity if context.nesterov else velocity
    store(context.value + offset, value - context.rate * g, count)


cdef void sgd(const OptimizerParams* params, void* value, const void* grad, void* velocity,
              Py_ssize_t count) noexcept nogil:
    """`velocity` is NULL without momentum."""
    cdef OptimizerContext context = make_optimizer_context(params, value, grad, velocity, NULL)
    for_each_vector(update_sgd_vector, &context, count)


cdef inline void update_adam_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef OptimizerContext* context = <OptimizerContext*>data
    cdef vec value = load(context.value + offset, count)
    cdef vec g = context.scale * load(context.grad + offset, count) + context.decay * value
    cdef vec mean = context.momentum * load(context.mean + offset, count) + context.grad_weight * g
    cdef vec square = context.square_momentum * load(context.square + offset,
                                                     count) + context.square_weight * g * g
    store(context.mean + offset, mean, count)
    store(context.square + offset, square, count)
    cdef vec step = context.rate * mean / (vec_sqrt(square) + context.eps)
    store(context.value + offset, context.decay_factor * value - step, count)


cdef void adam(const OptimizerParams* params, void* value, const void* grad, void* mean,
               void* square, Py_ssize_t count) noexcept nogil:
    """The bias corrections are already in `rate` and `eps`."""
    cdef OptimizerContext context = make_optimizer_context(params, value, grad, mean, square)
    for_each_vector(update_adam_vector, &context, count)
