# Data movement within samples: strided copies, gathers, and their adjoints.

cdef enum:
    MIN_VECTOR_RUN = 4  # a shorter run is faster element by element than as a partial vector
    SUM_BLOCK_VECTORS = 64  # summed in one chain; the blocks' sums are then added


cdef inline void copy_run(const real* source, real* target, Py_ssize_t length,
                          Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t i
    cdef int count
    if length < MIN_VECTOR_RUN or not 0 <= stride <= 1:
        for i in range(length):
            target[i] = source[i * stride]
        return
    for i from 0 <= i < length by LANES:
        count = get_lane_count(length, i)
        store(target + i, load(source + i, count) if stride else splat(source[0]), count)


cdef inline void add_run(const real* source, real* target, Py_ssize_t length,
                         Py_ssize_t stride) noexcept nogil:
    """The adjoint of `copy_run`: target[i * stride] += source[i]."""
    cdef Py_ssize_t i
    cdef int count
    cdef vec block = splat(0), total = splat(0)
    if length < MIN_VECTOR_RUN or not 0 <= stride <= 1:
        for i in range(length):
            target[i * stride] += source[i]
        return
    for i from 0 <= i < length by LANES:
        count = get_lane_count(length, i)
        if stride:
            store(target + i, load(target + i, count) + load(source + i, count), count)
        else:
            block += load(source + i, count)
            if (i + LANES) % (SUM_BLOCK_VECTORS * LANES) == 0:
                total, block = total + block, splat(0)
    if not stride:
        target[0] += sum_lanes(total + block)


cdef void copy_matrix(const void* source, Py_ssize_t source_row_stride, void* target,
                      Py_ssize_t target_row_stride, Py_ssize_t rows,
                      Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(rows):
        copy_run(<const real*>source + row * source_row_stride,
                 <real*>target + row * target_row_stride, columns, 1)


cdef inline void move_runs(api.GatherArgs args, bint is_adjoint, Py_ssize_t length, real* samples,
                           real* runs, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t i
    for _ in range(rows):
        for i in range(args.run_count):
            if is_adjoint:
                add_run(runs, samples + args.offsets[i], length, args.stride)
            else:
                copy_run(samples + args.offsets[i], runs, length, args.stride)
            runs += length
        samples += args.source_width


cdef inline void dispatch_runs(const api.GatherArgs* args, bint is_adjoint, real* samples,
                               real* runs, Py_ssize_t rows) noexcept nogil:
    """Single elements and points in two or three dimensions get unrolled loops."""
    if args.run_length == 1:
        move_runs(args[0], is_adjoint, 1, samples, runs, rows)
    elif args.run_length == 2:
        move_runs(args[0], is_adjoint, 2, samples, runs, rows)
    elif args.run_length == 3:
        move_runs(args[0], is_adjoint, 3, samples, runs, rows)
    else:
        move_runs(args[0], is_adjoint, args.run_length, samples, runs, rows)


cdef void gather(const api.GatherArgs* args, const void* x, void* out,
                 Py_ssize_t rows) noexcept nogil:
    dispatch_runs(args, False, <real*>x, <real*>out, rows)


cdef void scatter_sum(const api.GatherArgs* args, const void* x, void* out,
                      Py_ssize_t rows) noexcept nogil:
    memset(out, 0, rows * args.source_width * sizeof(real))
    dispatch_runs(args, True, <real*>out, <real*>x, rows)
