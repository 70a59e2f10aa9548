# One step of an LSTM or GRU for one row, and its gradient. layers/recurrent.pyx has the formulas.
#
# Forward pads the hidden units to whole vectors, and orders the gates' columns as
# [vector][gate][lane]. Padding lanes hold arbitrary values, which no product reads.
# A tile is a few consecutive vectors of hidden units, with all of their gates.

cdef enum:
    MAX_TILE_GATES = 12  # vectors in a tile: the GEMV's accumulators fill 3/4 of 16 registers
    MAX_TILE_VECTORS = MAX_TILE_GATES // 3
    CACHE_LINE_BYTES = 64

# Indices of the vectors that forward saves, as [vector][index][lane]. The gates come first.
cdef enum:
    INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE, LSTM_HIDDEN, LSTM_CELL, LSTM_SAVED_COUNT
cdef enum:
    RESET_GATE, UPDATE_GATE, NEW_GATE, GRU_HIDDEN, GRU_RECURRENT_TERM, GRU_SAVED_COUNT


cdef struct CellStep:
    # The input's term is projected + x[:fused_depth] @ input_weights.
    const real* projected
    const real* x
    const real* input_weights   # [k][column]
    Py_ssize_t fused_depth
    # The hidden state's term is recurrent + hidden @ hidden_weights.
    const real* recurrent
    const real* hidden_weights  # [tile][k][column], or NULL if `recurrent` includes the product
    const real* hidden
    real* next_hidden           # may equal `hidden` without hidden_weights
    real* cell                  # updated in place
    real* saved                 # or NULL
    Py_ssize_t saved_step_size
    real* out                   # or NULL; gets next_hidden without padding
    Py_ssize_t hidden_size, columns


cdef inline int get_gate_count(CellKind kind) noexcept nogil:
    return 4 if kind == api.LSTM_CELL_KIND else 3


cdef inline int get_saved_count(CellKind kind) noexcept nogil:
    return <int>LSTM_SAVED_COUNT if kind == api.LSTM_CELL_KIND else <int>GRU_SAVED_COUNT


cdef inline void prefetch_vectors(const real* start, int count) noexcept nogil:
    """A group's rows are too many streams of saved values for the hardware prefetcher."""
    cdef size_t line
    for line in range((count * sizeof(vec) + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES):
        prefetch(<const char*>start + line * CACHE_LINE_BYTES)


cdef inline vec evaluate_quadratic(vec x, double linear, double constant,
                                   double scale) noexcept nogil:
    """scale**2 (u**2 + linear u + constant), with u = x / scale."""
    return (x + splat(linear * scale)) * x + splat(constant * scale * scale)


cdef inline vec compute_scaled_tanh(vec x, double factor) noexcept nogil:
    """factor * tanh(factor * x) + 1 - factor: tanh for a factor of 1, and the sigmoid for 0.5.

    In float32, this is vec_tanh's rational function in monic quadratic factors, which take fewer
    multiplications and less latency. Its absolute error is below 5e-7, and it saturates exactly.
    """
    if REAL_BITS == 64:
        return splat(factor) * vec_tanh(splat(factor) * x) + splat(1 - factor)
    cdef double scale = 1 / (factor * factor)
    cdef vec square = vec_min(x * x, splat(8.25 * 8.25 * scale))
    cdef vec numerator = (evaluate_quadratic(square, 50.442047, 400.4746, scale)
                          * evaluate_quadratic(square, 1409.6178, 168637.81, scale))
    cdef vec denominator = (evaluate_quadratic(square, 24.739658, 54.954693, scale)
                            * evaluate_quadratic(square, 380.20547, 21769.598, scale))
    cdef vec result = splat(0.017714351 / scale) * x * (numerator / denominator)
    if factor != 1:
        result += splat(1 - factor)
    return vec_clip(result, splat(1 - 2 * factor), splat(1))


cdef inline vec compute_gate(vec x) noexcept nogil:
    return compute_scaled_tanh(x, 0.5)


cdef inline vec compute_activation(vec x) noexcept nogil:
    return compute_scaled_tanh(x, 1)


cdef inline void add_scaled_row(int count, vec* accumulators, real factor,
                                const real* weights) noexcept nogil:
    cdef int i
    for i in range(count):
        accumulators[i] += splat(factor) * load(weights + i * LANES, LANES)


cdef inline void add_hidden_product(int count, vec* accumulators, const real* hidden,
                                    Py_ssize_t depth, const real* weights) noexcept nogil:
    """accumulators[:count] += hidden @ weights. The array has room for MAX_TILE_GATES."""
    cdef int splits = 2 if count < MIN_ACCUMULATORS else 1, i
    if depth % 2:
        add_scaled_row(count, accumulators, hidden[0], weights)
        hidden, weights, depth = hidden + 1, weights + count * LANES, depth - 1
    for i in range(count, splits * count):
        accumulators[i] = splat(0)
    while depth:
        add_scaled_row(count, accumulators, hidden[0], weights)
        add_scaled_row(count, accumulators + (splits - 1) * count, hidden[1],
                       weights + count * LANES)
        hidden, weights, depth = hidden + 2, weights + 2 * count * LANES, depth - 2
    for i in range(count, splits * count):
        accumulators[i - count] += accumulators[i]


# Each stage below loops over the tile, so that independent divisions are adjacent.

cdef inline void update_lstm(int vectors, vec* gates, const CellStep* step, Py_ssize_t unit,
                             vec* hidden) noexcept nogil:
    cdef real* cells = step.cell + unit
    cdef real* saved = step.saved
    cdef vec next_cells[MAX_TILE_VECTORS]
    cdef vec* gate
    cdef int v, i
    for v in range(vectors):
        gate = gates + 4 * v
        gate[INPUT_GATE] = compute_gate(gate[INPUT_GATE])
        gate[FORGET_GATE] = compute_gate(gate[FORGET_GATE])
        gate[CELL_GATE] = compute_activation(gate[CELL_GATE])
        next_cells[v] = (gate[FORGET_GATE] * load(cells + v * LANES, LANES)
                         + gate[INPUT_GATE] * gate[CELL_GATE])
    for v in range(vectors):
        gates[4 * v + OUTPUT_GATE] = compute_gate(gates[4 * v + OUTPUT_GATE])
    for v in range(vectors):
        hidden[v] = gates[4 * v + OUTPUT_GATE] * compute_activation(next_cells[v])
    if saved:
        saved += unit * LSTM_SAVED_COUNT
        prefetch_vectors(saved + step.saved_step_size, vectors * LSTM_SAVED_COUNT)
        for v in range(vectors):
            for i in range(4):
                store(saved + i * LANES, gates[4 * v + i], LANES)
            store(saved + LSTM_HIDDEN * LANES, load(step.hidden + unit + v * LANES, LANES), LANES)
            store(saved + LSTM_CELL * LANES, load(cells + v * LANES, LANES), LANES)
            saved += LSTM_SAVED_COUNT * LANES
    for v in range(vectors):
        store(cells + v * LANES, next_cells[v], LANES)


cdef inline void update_gru(int vectors, vec* gates, const vec* input_terms, const CellStep* step,
                            Py_ssize_t unit, vec* hidden) noexcept nogil:
    """The new gate's entries of `gates` hold the hidden state's term alone."""
    cdef const real* previous = step.hidden + unit
    cdef real* saved = step.saved
    cdef vec candidates[MAX_TILE_VECTORS]
    cdef vec update
    cdef int v
    for v in range(vectors):
        gates[3 * v + RESET_GATE] = compute_gate(gates[3 * v + RESET_GATE])
    for v in range(vectors):
        gates[3 * v + UPDATE_GATE] = compute_gate(gates[3 * v + UPDATE_GATE])
    for v in range(vectors):
        candidates[v] = compute_activation(input_terms[3 * v + NEW_GATE]
                                           + gates[3 * v + RESET_GATE] * gates[3 * v + NEW_GATE])
        update = gates[3 * v + UPDATE_GATE]
        hidden[v] = (splat(1) - update) * candidates[v] + update * load(previous + v * LANES, LANES)
    if saved:
        saved += unit * GRU_SAVED_COUNT
        prefetch_vectors(saved + step.saved_step_size, vectors * GRU_SAVED_COUNT)
        for v in range(vectors):
            store(saved + RESET_GATE * LANES, gates[3 * v + RESET_GATE], LANES)
            store(saved + UPDATE_GATE * LANES, gates[3 * v + UPDATE_GATE], LANES)
            store(saved + NEW_GATE * LANES, candidates[v], LANES)
            store(saved + GRU_HIDDEN * LANES, load(previous + v * LANES, LANES), LANES)
            store(saved + GRU_RECURRENT_TERM * LANES, gates[3 * v + NEW_GATE], LANES)
            saved += GRU_SAVED_COUNT * LANES


cdef inline void update_tile(CellKind kind, int vectors, const CellStep* step,
                             Py_ssize_t unit) noexcept nogil:
    """Advance `vectors` vectors of hidden units, from `unit` on."""
    cdef int count = vectors * get_gate_count(kind), i, v
    cdef Py_ssize_t column = unit * get_gate_count(kind), k
    cdef vec input_terms[MAX_TILE_GATES]
    cdef vec gates[MAX_TILE_GATES]
    cdef vec hidden[MAX_TILE_VECTORS]
    for i in range(count):
        input_terms[i] = load(step.projected + column + i * LANES, LANES)
    for k in range(step.fused_depth):
        add_scaled_row(count, input_terms, step.x[k],
                       step.input_weights + k * step.columns + column)
    for i in range(count):
        gates[i] = load(step.recurrent + column + i * LANES, LANES)
        if kind == api.LSTM_CELL_KIND or i % 3 != NEW_GATE:
            gates[i] += input_terms[i]
    if step.hidden_weights:
        add_hidden_product(count, gates, step.hidden, step.hidden_size,
                           step.hidden_weights + column * step.hidden_size)

    if kind == api.LSTM_CELL_KIND:
        update_lstm(vectors, gates, step, unit, hidden)
    else:
        update_gru(vectors, gates, input_terms, step, unit, hidden)
    cdef real* next_hidden = step.next_hidden + unit
    cdef real* out = step.out
    for v in range(vectors):
        store(next_hidden + v * LANES, hidden[v], LANES)
    if out:
        for v in range(vectors):
            store(out + unit + v * LANES, hidden[v],
                  LANES if v < vectors - 1 else get_lane_count(step.hidden_size, unit + v * LANES))


cdef struct TileRange:
    Py_ssize_t unit, count  # the first tile's first unit, and the number of tiles
    Py_ssize_t stride       # in units, negative to descend


cdef inline void update_tiles(CellKind kind, int vectors, const CellStep* step,
                              const TileRange* tiles) noexcept nogil:
    # GCC unrolls only nested loops early enough to keep the tile's arrays in registers.
    cdef Py_ssize_t index
    for index in range(tiles.count):
        update_tile(kind, vectors, step, tiles.unit + index * tiles.stride)


cdef void update_lstm_tiles_1(const CellStep* step, const TileRange* tiles) noexcept nogil:
    update_tiles(api.LSTM_CELL_KIND, 1, step, tiles)


cdef void update_lstm_tiles_2(const CellStep* step, const TileRange* tiles) noexcept nogil:
    update_tiles(api.LSTM_CELL_KIND, 2, step, tiles)


cdef void update_lstm_tiles_3(const CellStep* step, const TileRange* tiles) noexcept nogil:
    update_tiles(api.LSTM_CELL_KIND, 3, step, tiles)


cdef void update_gru_tiles_1(const CellStep* step, const TileRange* tiles) noexcept nogil:
    update_tiles(api.GRU_CELL_KIND, 1, step, tiles)


cdef void update_gru_tiles_2(const CellStep* step, const TileRange* tiles) noexcept nogil:
    update_tiles(api.GRU_CELL_KIND, 2, step, tiles)


cdef void update_gru_tiles_3(const CellStep* step, const TileRange* tiles) noexcept nogil:
    update_tiles(api.GRU_CELL_KIND, 3, step, tiles)


cdef void update_gru_tiles_4(const CellStep* step, const TileRange* tiles) noexcept nogil:
    update_tiles(api.GRU_CELL_KIND, 4, step, tiles)


ctypedef void (*TileKernel)(const CellStep* step, const TileRange* tiles) noexcept nogil

# Indexed by [CellKind][vectors - 1].
cdef TileKernel[8] tile_kernels = [
    update_lstm_tiles_1, update_lstm_tiles_2, update_lstm_tiles_3, NULL,
    update_gru_tiles_1, update_gru_tiles_2, update_gru_tiles_3, update_gru_tiles_4,
]


cdef struct CellGradient:
    const real* saved
    Py_ssize_t saved_step_size
    const real* next_grad       # of this step's output, or NULL
    real* hidden_grad           # of the next hidden state; the GRU leaves the direct term in it
    real* cell_grad             # of the next cell state, then of the previous
    # Operands of the parameters' gradients. The terms' gradients are [gate][unit], unpadded.
    real* hidden
    real* input_term_grad
    real* recurrent_term_grad   # equals input_term_grad in an LSTM
    Py_ssize_t hidden_size


cdef inline vec load_hidden_grad(const CellGradient* step, Py_ssize_t unit,
                                 int count) noexcept nogil:
    cdef vec grad = load(step.hidden_grad + unit, LANES)
    return grad + load(step.next_grad + unit, count) if step.next_grad else grad


cdef inline vec get_gate_derivative(vec gate) noexcept nogil:
    return gate - gate * gate


cdef inline void backpropagate_lstm(void* context, Py_ssize_t unit, int count) noexcept nogil:
    cdef const CellGradient* step = <const CellGradient*>context
    cdef const real* saved = step.saved + unit * LSTM_SAVED_COUNT
    cdef real* grads = step.input_term_grad + unit
    cdef Py_ssize_t size = step.hidden_size
    cdef vec i = load(saved + INPUT_GATE * LANES, LANES)
    cdef vec f = load(saved + FORGET_GATE * LANES, LANES)
    cdef vec g = load(saved + CELL_GATE * LANES, LANES)
    cdef vec o = load(saved + OUTPUT_GATE * LANES, LANES)
    cdef vec cell = load(saved + LSTM_CELL * LANES, LANES)
    cdef vec activated = compute_activation(f * cell + i * g)
    cdef vec hidden_grad = load_hidden_grad(step, unit, count)
    cdef vec cell_grad = (load(step.cell_grad + unit, LANES)
                          + hidden_grad * o * (splat(1) - activated * activated))
    prefetch_vectors(saved - step.saved_step_size, LSTM_SAVED_COUNT)
    store(step.hidden + unit, load(saved + LSTM_HIDDEN * LANES, LANES), LANES)
    store(step.cell_grad + unit, cell_grad * f, LANES)
    store(grads + INPUT_GATE * size, cell_grad * (g * get_gate_derivative(i)), count)
    store(grads + FORGET_GATE * size, cell_grad * (cell * get_gate_derivative(f)), count)
    store(grads + CELL_GATE * size, cell_grad * (i * (splat(1) - g * g)), count)
    store(grads + OUTPUT_GATE * size, activated * (hidden_grad * get_gate_derivative(o)), count)


cdef inline void backpropagate_gru(void* context, Py_ssize_t unit, int count) noexcept nogil:
    cdef const CellGradient* step = <const CellGradient*>context
    cdef const real* saved = step.saved + unit * GRU_SAVED_COUNT
    cdef Py_ssize_t size = step.hidden_size
    cdef vec r = load(saved + RESET_GATE * LANES, LANES)
    cdef vec z = load(saved + UPDATE_GATE * LANES, LANES)
    cdef vec n = load(saved + NEW_GATE * LANES, LANES)
    cdef vec hidden = load(saved + GRU_HIDDEN * LANES, LANES)
    cdef vec hidden_grad = load_hidden_grad(step, unit, count)
    cdef vec new_grad = hidden_grad * ((splat(1) - z) * (splat(1) - n * n))
    cdef vec update_grad = hidden_grad * ((hidden - n) * get_gate_derivative(z))
    cdef vec reset_grad = new_grad * (load(saved + GRU_RECURRENT_TERM * LANES, LANES)
                                      * get_gate_derivative(r))
    prefetch_vectors(saved - step.saved_step_size, GRU_SAVED_COUNT)
    store(step.hidden + unit, hidden, LANES)
    store(step.hidden_grad + unit, hidden_grad * z, LANES)
    store(step.input_term_grad + RESET_GATE * size + unit, reset_grad, count)
    store(step.input_term_grad + UPDATE_GATE * size + unit, update_grad, count)
    store(step.input_term_grad + NEW_GATE * size + unit, new_grad, count)
    store(step.recurrent_term_grad + RESET_GATE * size + unit, reset_grad, count)
    store(step.recurrent_term_grad + UPDATE_GATE * size + unit, update_grad, count)
    store(step.recurrent_term_grad + NEW_GATE * size + unit, new_grad * r, count)
