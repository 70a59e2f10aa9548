# Statistics and affine transforms per feature, for BatchNorm and Standardize.

cdef enum:
    MOMENT_BLOCK = 256  # rows summed in the dtype before the sums move to doubles


cdef struct AffineContext:
    const real* x
    const real* other
    real* out
    const real* center
    const real* scale
    const real* shift
    const real* gain
    vec lower_bound


cdef inline void transform_affine_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef AffineContext* context = <AffineContext*>data
    cdef vec value = load(context.x + offset, count) - load(context.center + offset, count)
    value = value * load(context.scale + offset, count) + load(context.shift + offset, count)
    if context.other:
        value += load(context.other + offset, count) * load(context.gain + offset, count)
    store(context.out + offset, vec_max(value, context.lower_bound), count)


cdef void affine_transform(const AffineParams* params, const void* x, void* out, Py_ssize_t rows,
                           Py_ssize_t features) noexcept nogil:
    cdef AffineContext context = AffineContext(
        <const real*>x, <const real*>params.other, <real*>out, <const real*>params.center,
        <const real*>params.scale, <const real*>params.shift, <const real*>params.gain,
        get_lower_bound(params.activation))
    for _ in range(rows):
        for_each_vector(transform_affine_vector, &context, features)
        context.x += features
        context.out += features
        if context.other:
            context.other += features
    apply_activation_pass(params.activation, <real*>out, rows * features)


cdef struct MomentContext:
    const real* a
    const real* b
    const real* a_center
    const real* b_center
    Py_ssize_t rows, features
    double* sums
    double* products


cdef inline void add_to_doubles(double* totals, vec x, int count) noexcept nogil:
    cdef real values[LANES]
    cdef int lane
    store(values, x, LANES)
    for lane in range(count):
        totals[lane] += values[lane]


cdef inline void accumulate_moments_vector(void* data, Py_ssize_t offset, int count) noexcept nogil:
    cdef MomentContext* context = <MomentContext*>data
    cdef vec a_center = load(context.a_center + offset, count) if context.a_center else splat(0)
    cdef vec b_center = load(context.b_center + offset, count)
    cdef vec sums[4]
    cdef vec products[4]
    cdef vec a
    cdef Py_ssize_t row, index
    cdef int accumulator_index
    for accumulator_index in range(4):
        sums[accumulator_index] = products[accumulator_index] = splat(0)
    for row in range(0, context.rows, 4):
        for accumulator_index in range(4):
            if row + accumulator_index < context.rows:
                index = (row + accumulator_index) * context.features + offset
                a = load(context.a + index, count) - a_center
                sums[accumulator_index] += a
                products[accumulator_index] += a * (load(context.b + index, count) - b_center)
    add_to_doubles(context.sums + offset, sums[0] + sums[1] + sums[2] + sums[3], count)
    add_to_doubles(context.products + offset, products[0] + products[1] + products[2] + products[3],
                   count)


cdef void accumulate_moments(const void* a, const void* a_center, const void* b,
                             const void* b_center, Py_ssize_t rows, Py_ssize_t features,
                             double* sums, double* products) noexcept nogil:
    """sums += a - a_center and products += (a - a_center) (b - b_center), over the rows."""
    cdef MomentContext context = MomentContext(<const real*>a, <const real*>b,
                                               <const real*>a_center, <const real*>b_center, 0,
                                               features, sums, products)
    # Each vector of features traverses a block of rows, which must fit in the L1 cache.
    cdef Py_ssize_t block = max(32, min(<Py_ssize_t>MOMENT_BLOCK, 4096 // features))
    while rows > 0:
        context.rows = min(rows, block)
        for_each_vector(accumulate_moments_vector, &context, features)
        context.a += context.rows * features
        context.b += context.rows * features
        rows -= context.rows
