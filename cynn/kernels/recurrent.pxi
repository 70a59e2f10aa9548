# The loops over the steps of an LSTM or GRU, in one direction.
#
# A group of rows advances together. Its rows are sorted by decreasing length, so those that are
# active at a position are a prefix, and padding is never read. Position p is step p of a row, or
# step length - 1 - p in reverse. A block is a range of positions that shares its large GEMMs;
# each of its entries is one active row at one position.

cdef enum:
    MAX_GROUP_ROWS = 48
    # With 64 hidden units, either block takes less than half of a 512 KB L2.
    FORWARD_BLOCK_ENTRIES = 96
    BACKWARD_BLOCK_ENTRIES = 192
    MAX_FUSED_INPUTS = 2  # at this depth, storing the projection dominates a GEMM
    MAX_CACHED_WEIGHT_BYTES = 256 * 1024  # larger weights do not fit in L2, and need larger groups


cdef struct RowGroup:
    Py_ssize_t count
    Py_ssize_t rows[MAX_GROUP_ROWS]
    Py_ssize_t lengths[MAX_GROUP_ROWS]


cdef void plan_recurrent(RecurrentPlan* plan) noexcept nogil:
    cdef Py_ssize_t inputs = plan.input_size, units = plan.hidden_size
    cdef Py_ssize_t gate_count = get_gate_count(plan.kind), padded = round_up_to_lanes(units)
    cdef Py_ssize_t columns = gate_count * padded, gate_units = gate_count * units
    plan.padded_size, plan.columns = padded, columns
    plan.tile_units = LANES * get_block_size(padded // LANES, MAX_TILE_GATES // gate_count, 1)
    plan.fused_depth = inputs if inputs <= MAX_FUSED_INPUTS else 0
    plan.group_rows = MAX_GROUP_ROWS
    if plan.uses_gemv:
        plan.group_rows = 1
    elif units * columns * <Py_ssize_t>sizeof(real) <= MAX_CACHED_WEIGHT_BYTES:
        plan.group_rows = MAX_GROUP_ROWS // 2

    # Packed data starts with the two biases.
    plan.input_weights = 2 * columns
    plan.hidden_weights = plan.input_weights + get_packed_size(inputs, columns)
    plan.transposed_hidden_weights = plan.hidden_weights + (
        units * columns if plan.uses_gemv else get_packed_size(units, columns))
    plan.transposed_input_weights = plan.packed_size = plan.transposed_hidden_weights
    plan.scratch_size = (plan.group_rows * (3 * padded + columns)
                         + (0 if plan.fused_depth else FORWARD_BLOCK_ENTRIES * columns))
    if plan.requires_backward:
        plan.transposed_input_weights += get_packed_size(gate_units, units)
        plan.packed_size = plan.transposed_input_weights + (
            get_packed_size(gate_units, inputs) if plan.requires_input_grad else 0)
        plan.scratch_size = max(plan.scratch_size, plan.group_rows * 2 * padded
                                + BACKWARD_BLOCK_ENTRIES * (padded + 2 * gate_units + inputs))
    plan.saved_step_size = get_saved_count(plan.kind) * padded


cdef void pack_gates(const RecurrentPlan* plan, const void* matrix, Py_ssize_t depth,
                     Py_ssize_t panel_columns, bint pads_last_panel, real* packed) noexcept nogil:
    """Lay matrix[k][gate][unit] out as [panel][k][panel_columns], in forward's column order."""
    cdef Py_ssize_t gate_count = get_gate_count(plan.kind), units = plan.hidden_size
    cdef Py_ssize_t unit, gate, k, column = 0, remaining = plan.columns
    for unit from 0 <= unit < units by LANES:
        for gate in range(gate_count):
            for k in range(depth):
                store(packed + k * panel_columns + column,
                      load(<const real*>matrix + (k * gate_count + gate) * units + unit,
                           get_lane_count(units, unit)), LANES)
            column += LANES
            if column == panel_columns:
                packed, column = packed + depth * panel_columns, 0
                remaining -= panel_columns
                if not pads_last_panel:
                    panel_columns = min(panel_columns, remaining)


cdef void pack_recurrent(const RecurrentPlan* plan, const void** parameters, bint is_backward,
                         void* packed) noexcept nogil:
    cdef real* target = <real*>packed
    cdef Py_ssize_t gate_count = get_gate_count(plan.kind), columns = plan.columns
    cdef Py_ssize_t gate_units = gate_count * plan.hidden_size, width = get_packed_width(columns)
    if is_backward:
        pack(parameters[api.WEIGHT_HH], gate_units, plan.hidden_size, 1, gate_units,
             target + plan.transposed_hidden_weights)
        if plan.requires_input_grad:
            pack(parameters[api.WEIGHT_IH], gate_units, plan.input_size, 1, gate_units,
                 target + plan.transposed_input_weights)
        return
    pack_gates(plan, parameters[api.BIAS_IH], 1, columns, False, target)
    pack_gates(plan, parameters[api.BIAS_HH], 1, columns, False, target + columns)
    pack_gates(plan, parameters[api.WEIGHT_IH], plan.input_size,
               columns if plan.fused_depth else width, True, target + plan.input_weights)
    pack_gates(plan, parameters[api.WEIGHT_HH], plan.hidden_size,
               gate_count * plan.tile_units if plan.uses_gemv else width, not plan.uses_gemv,
               target + plan.hidden_weights)


cdef inline void select_group(const RecurrentArgs* args, Py_ssize_t first,
                              RowGroup* group) noexcept nogil:
    """Take the next rows from `first` on, and sort them by decreasing length."""
    cdef Py_ssize_t row, index, length
    group.count = 1 if args.plan.uses_gemv else get_block_size(args.rows - first,
                                                               args.plan.group_rows, 6)
    for row in range(first, first + group.count):
        length = <Py_ssize_t>(<const real*>args.lengths)[row] if args.lengths else args.steps
        length = min(length, args.steps)  # float32 may round a valid length up
        index = row - first
        while index and group.lengths[index - 1] < length:
            group.rows[index] = group.rows[index - 1]
            group.lengths[index] = group.lengths[index - 1]
            index -= 1
        group.rows[index], group.lengths[index] = row, length


cdef inline Py_ssize_t count_active_rows(const RowGroup* group, Py_ssize_t position) noexcept nogil:
    cdef Py_ssize_t count = group.count
    while count and group.lengths[count - 1] <= position:
        count -= 1
    return count


cdef struct EntryOffsets:
    Py_ssize_t x, saved
    Py_ssize_t out  # or -1 if this step has no output


cdef inline EntryOffsets locate_entry(const RecurrentArgs* args, const RowGroup* group,
                                      Py_ssize_t index, Py_ssize_t position) noexcept nogil:
    cdef Py_ssize_t row = group.rows[index], remaining = group.lengths[index] - 1 - position
    cdef Py_ssize_t step = row * args.steps + (remaining if args.is_reversed else position)
    return EntryOffsets(
        step * args.plan.input_size,
        row * args.saved_row_stride + position * args.plan.saved_step_size,
        step * args.out_stride if args.returns_sequences
        else -1 if remaining else row * args.out_stride)


cdef inline void gemm_packed(GemmArgs* gemm_args, const void* bias) noexcept nogil:
    gemm_args.packed, gemm_args.bias = True, bias
    gemm(gemm_args)


cdef Py_ssize_t project_block(const RecurrentArgs* args, const RowGroup* group, Py_ssize_t position,
                              real* projected) noexcept nogil:
    """Compute the input's term for the block from `position` on. Returns the block's end."""
    cdef const RecurrentPlan* plan = args.plan
    cdef Py_ssize_t offsets[FORWARD_BLOCK_ENTRIES]
    cdef Py_ssize_t entry_count = 0, active_row_count = count_active_rows(group, position), index
    while active_row_count and entry_count + active_row_count <= FORWARD_BLOCK_ENTRIES:
        for index in range(active_row_count):
            offsets[entry_count + index] = locate_entry(args, group, index, position).x
        entry_count, position = entry_count + active_row_count, position + 1
        active_row_count = count_active_rows(group, position)
    cdef GemmArgs gemm_args = api.make_gemm_args(
        args.x, <const real*>args.packed + plan.input_weights, projected, entry_count,
        plan.input_size, plan.columns)
    gemm_args.a_row_offsets = offsets
    gemm_packed(&gemm_args, args.packed)
    return position


cdef struct RowTiling:
    # Tiles of equal width, and then perhaps a narrower one.
    TileKernel kernel, last_kernel
    TileRange forward_order, reverse_order, last


cdef inline RowTiling create_row_tiling(const RecurrentPlan* plan) noexcept nogil:
    cdef TileKernel* kernels = &tile_kernels[<int>plan.kind * MAX_TILE_VECTORS]
    cdef Py_ssize_t width = plan.tile_units, count = plan.padded_size // width
    cdef Py_ssize_t last_vectors = plan.padded_size % width // LANES
    cdef RowTiling tiling = RowTiling(
        kernels[width // LANES - 1], NULL, TileRange(0, count, width),
        TileRange((count - 1) * width, count, -width), TileRange(count * width, 1, 0))
    if last_vectors:
        tiling.last_kernel = kernels[last_vectors - 1]
    return tiling


cdef inline void update_row(const RowTiling* tiling, const CellStep* step,
                            bint is_reversed) noexcept nogil:
    """Alternating `is_reversed` starts each GEMV on the weights that the last one left in L1."""
    if tiling.last_kernel and is_reversed:
        tiling.last_kernel(step, &tiling.last)
    tiling.kernel(step, &tiling.reverse_order if is_reversed else &tiling.forward_order)
    if tiling.last_kernel and not is_reversed:
        tiling.last_kernel(step, &tiling.last)


cdef void run_group(const RecurrentArgs* args, const RowGroup* group) noexcept nogil:
    cdef const RecurrentPlan* plan = args.plan
    cdef const real* packed = <const real*>args.packed
    cdef Py_ssize_t padded = plan.padded_size, columns = plan.columns
    cdef Py_ssize_t state_size = group.count * padded
    cdef real* state = <real*>(args.state if args.state else args.scratch)  # [hidden, cell][row]
    cdef real* hidden = state
    cdef real* next_hidden = <real*>args.scratch + 2 * state_size
    cdef real* recurrent = next_hidden + state_size
    cdef real* projected = recurrent + group.count * columns
    cdef CellStep step = CellStep(
        projected=packed, x=NULL, input_weights=packed + plan.input_weights,
        fused_depth=plan.fused_depth, recurrent=packed + columns,
        hidden_weights=NULL, hidden=NULL, next_hidden=NULL, cell=NULL, saved=NULL, out=NULL,
        saved_step_size=plan.saved_step_size, hidden_size=plan.hidden_size, columns=columns)
    cdef RowTiling tiling = create_row_tiling(plan)
    cdef GemmArgs gemm_args
    cdef EntryOffsets offsets
    cdef Py_ssize_t position, index, active_row_count, entry = 0, block_end = 0
    if plan.uses_gemv:
        step.hidden_weights = packed + plan.hidden_weights
    if not args.state:
        memset(state, 0, 2 * state_size * sizeof(real))

    for position in range(group.lengths[0]):
        active_row_count = count_active_rows(group, position)
        if position == block_end and not plan.fused_depth:
            entry, block_end = 0, project_block(args, group, position, projected)
        if not plan.uses_gemv:
            gemm_args = api.make_gemm_args(hidden, packed + plan.hidden_weights, recurrent,
                                           active_row_count, plan.hidden_size, columns)
            gemm_args.a_row_stride = padded
            gemm_packed(&gemm_args, packed + columns)
        for index in range(active_row_count):
            offsets = locate_entry(args, group, index, position)
            step.x = <const real*>args.x + offsets.x
            if not plan.fused_depth:
                step.projected = projected + (entry + index) * columns
            if not plan.uses_gemv:
                step.recurrent = recurrent + index * columns
            step.hidden, step.next_hidden = hidden + index * padded, next_hidden + index * padded
            step.cell = state + state_size + index * padded
            step.saved = <real*>args.saved + offsets.saved if args.saved else NULL
            step.out = <real*>args.out + offsets.out if offsets.out >= 0 else NULL
            update_row(&tiling, &step, plan.uses_gemv and position & 1)
        entry += active_row_count
        hidden, next_hidden = next_hidden, hidden
    if args.state and hidden != state:
        memcpy(state, hidden, state_size * sizeof(real))


cdef void run_recurrent(const RecurrentArgs* args) noexcept nogil:
    cdef RowGroup group
    cdef Py_ssize_t first = 0
    while first < args.rows:
        select_group(args, first, &group)
        run_group(args, &group)
        first += group.count


cdef struct BackwardBlock:
    # Each matrix has one row per entry.
    Py_ssize_t entry_count
    Py_ssize_t x_offsets[BACKWARD_BLOCK_ENTRIES]
    real* x
    real* hidden
    real* input_term_grad
    real* recurrent_term_grad


cdef void add_affine_grads(const real* x, Py_ssize_t x_row_stride, Py_ssize_t inputs,
                           const real* next_grad, Py_ssize_t outputs, Py_ssize_t rows,
                           void* weight_grad, void* bias_grad) noexcept nogil:
    cdef GemmArgs gemm_args = api.make_gemm_args(x, next_grad, weight_grad, inputs, rows, outputs)
    gemm_args.a_row_stride, gemm_args.a_column_stride, gemm_args.accumulate = 1, x_row_stride, True
    gemm(&gemm_args)
    reduce_sum_rows(next_grad, rows, outputs, outputs, bias_grad, True)


cdef void flush_block(const RecurrentArgs* args, BackwardBlock* block) noexcept nogil:
    """Add the block's terms to the gradients of the input and the parameters, and empty it."""
    cdef const RecurrentPlan* plan = args.plan
    cdef Py_ssize_t inputs = plan.input_size, count = block.entry_count, entry, k
    cdef Py_ssize_t gate_units = get_gate_count(plan.kind) * plan.hidden_size
    cdef GemmArgs gemm_args
    if args.grad:
        gemm_args = api.make_gemm_args(
            block.input_term_grad, <const real*>args.packed + plan.transposed_input_weights,
            args.grad, count, gate_units, inputs)
        gemm_args.c_row_offsets, gemm_args.accumulate = block.x_offsets, True
        gemm_packed(&gemm_args, NULL)
    if args.parameter_grads:
        for entry in range(count):
            for k from 0 <= k < inputs by LANES:
                store(block.x + entry * inputs + k,
                      load(<const real*>args.x + block.x_offsets[entry] + k,
                           get_lane_count(inputs, k)), get_lane_count(inputs, k))
        add_affine_grads(block.x, inputs, inputs, block.input_term_grad, gate_units, count,
                         args.parameter_grads[api.WEIGHT_IH], args.parameter_grads[api.BIAS_IH])
        add_affine_grads(block.hidden, plan.padded_size, plan.hidden_size,
                         block.recurrent_term_grad, gate_units, count,
                         args.parameter_grads[api.WEIGHT_HH], args.parameter_grads[api.BIAS_HH])
    block.entry_count = 0


cdef void backpropagate_group(const RecurrentArgs* args, const RowGroup* group,
                              BackwardBlock* block) noexcept nogil:
    cdef const RecurrentPlan* plan = args.plan
    cdef Py_ssize_t padded = plan.padded_size, units = plan.hidden_size
    cdef Py_ssize_t gate_units = get_gate_count(plan.kind) * units
    cdef Py_ssize_t position, index, active_row_count, entry
    cdef real* hidden_grads = <real*>args.scratch
    cdef real* cell_grads = hidden_grads + group.count * padded
    cdef CellGradient step
    cdef EntryOffsets offsets
    cdef GemmArgs gemm_args
    memset(hidden_grads, 0, 2 * group.count * padded * sizeof(real))

    for position in range(group.lengths[0] - 1, -1, -1):
        active_row_count = count_active_rows(group, position)
        if block.entry_count + active_row_count > BACKWARD_BLOCK_ENTRIES:
            flush_block(args, block)
        for index in range(active_row_count):
            offsets, entry = locate_entry(args, group, index, position), block.entry_count + index
            block.x_offsets[entry] = offsets.x
            step = CellGradient(
                saved=<const real*>args.saved + offsets.saved, next_grad=NULL,
                hidden_grad=hidden_grads + index * padded, cell_grad=cell_grads + index * padded,
                hidden=block.hidden + entry * padded,
                input_term_grad=block.input_term_grad + entry * gate_units,
                recurrent_term_grad=block.recurrent_term_grad + entry * gate_units,
                saved_step_size=plan.saved_step_size, hidden_size=units)
            if offsets.out >= 0:
                step.next_grad = <const real*>args.next_grad + offsets.out
            if plan.kind == api.LSTM_CELL_KIND:
                for_each_vector(backpropagate_lstm, &step, units)
            else:
                for_each_vector(backpropagate_gru, &step, units)
        if position:
            gemm_args = api.make_gemm_args(block.recurrent_term_grad
                                           + block.entry_count * gate_units,
                                           <const real*>args.packed
                                           + plan.transposed_hidden_weights, hidden_grads,
                                           active_row_count, gate_units, units)
            gemm_args.c_row_stride, gemm_args.accumulate = padded, plan.kind == api.GRU_CELL_KIND
            gemm_packed(&gemm_args, NULL)
        block.entry_count += active_row_count


cdef void run_recurrent_backward(const RecurrentArgs* args) noexcept nogil:
    cdef const RecurrentPlan* plan = args.plan
    cdef Py_ssize_t terms_size = (BACKWARD_BLOCK_ENTRIES * get_gate_count(plan.kind)
                                  * plan.hidden_size)
    cdef BackwardBlock block
    block.entry_count = 0
    block.hidden = <real*>args.scratch + 2 * plan.group_rows * plan.padded_size
    block.input_term_grad = block.hidden + BACKWARD_BLOCK_ENTRIES * plan.padded_size
    block.recurrent_term_grad = block.input_term_grad + (
        terms_size if plan.kind == api.GRU_CELL_KIND else 0)
    block.x = block.recurrent_term_grad + terms_size
    cdef RowGroup group
    cdef Py_ssize_t first = 0
    while first < args.rows:
        select_group(args, first, &group)
        backpropagate_group(args, &group, &block)
        first += group.count
    flush_block(args, &block)
