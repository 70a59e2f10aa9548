"""Run a plan: flat arrays of calls, with no Python, allocation or lock between them."""

cimport cython
from libc.string cimport memset

from cynn.engine.operation cimport (
    AnyContext, Context32, Context64, KernelContext, Operation, RowRange, run_phase, split_rows,
)
from cynn.engine.team cimport run_tasks, run_with_team
from cynn.engine.threads cimport finish_tuned_call, start_tuned_call
from cynn.kernels.cpu cimport flush_subnormals, restore_subnormals


cdef inline void apply_bindings(const Binding* bindings, Py_ssize_t count, const size_t* buffers,
                                Py_ssize_t first_row) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        bindings[i].target[0] = <char*>(buffers[bindings[i].buffer] + bindings[i].offset
                                        + first_row * bindings[i].row_bytes)


cdef inline void bind_call(const Call* call, const size_t* buffers, Py_ssize_t first_row,
                           Py_ssize_t batch_rows) noexcept nogil:
    apply_bindings(call.bindings, call.binding_count, buffers, first_row)
    (<KernelContext>call.context).first_row = first_row
    (<KernelContext>call.context).batch_rows = batch_rows


cdef inline void clear_gradients(const Partition* partition) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(partition.cleared_count):
        memset(partition.cleared_regions[i].data, 0, partition.cleared_regions[i].size)


cdef inline void run_calls(const Partition* partition, const size_t* buffers, Py_ssize_t first_row,
                           Py_ssize_t rows, Py_ssize_t batch_rows) noexcept nogil:
    cdef const Call* call
    cdef Py_ssize_t i
    for i in range(partition.call_count):
        call = &partition.calls[i]
        if not call.is_skipped:
            bind_call(call, buffers, first_row, batch_rows)
            run_phase(<Operation>call.operation, <KernelContext>call.context, call.phase,
                      RowRange(0, rows, call.partition_index, call.partition_count))


cdef inline void run_partition(Plan plan, const Stage* stage, int index,
                               Py_ssize_t batch_rows) noexcept nogil:
    cdef const Partition* partition = &stage.partitions[index]
    cdef RowRange rows = RowRange(0, batch_rows, 0, stage.partition_count)
    cdef unsigned long mode = flush_subnormals() if plan.flushes_subnormals else 0
    if stage.kind == FUSED and stage.partition_count > 1:
        rows = split_rows(rows, index)
    clear_gradients(partition)
    while rows.start < rows.stop:
        run_calls(partition, plan.buffers, rows.start,
                  min(stage.microbatch_rows, rows.stop - rows.start), batch_rows)
        rows.start += stage.microbatch_rows
    if plan.flushes_subnormals:
        restore_subnormals(mode)


cdef inline void run_row_kernel(AnyContext context) noexcept nogil:
    context.row_args.x, context.row_args.out = &context.x[0, 0], &context.out[0, 0]
    context.row_kernel(&context.row_args)


cdef inline void run_single_row(const Partition* partition, const size_t* buffers) noexcept nogil:
    """`run_partition` without its loops and settings, which cost a tenth of a small network."""
    cdef const Call* call = partition.calls
    cdef const Call* stop = call + partition.call_count
    while call < stop:
        bind_call(call, buffers, 0, 1)
        if (<KernelContext>call.context).row_kernel:
            if (<KernelContext>call.context).is_double:
                run_row_kernel(<Context64>call.context)
            else:
                run_row_kernel(<Context32>call.context)
        elif not call.is_skipped:
            run_phase(<Operation>call.operation, <KernelContext>call.context, call.phase,
                      RowRange(0, 1, 0, 1))
        call += 1


cdef struct StageTask:
    void* plan
    const Stage* stage
    Py_ssize_t rows


cdef void run_stage_task(void* data, int index) noexcept nogil:
    cdef StageTask* task = <StageTask*>data
    run_partition(<Plan>task.plan, task.stage, index, task.rows)


cdef void run_partitions(Plan plan, const Stage* stage, Py_ssize_t rows) noexcept nogil:
    """The layers' prange across the batch, hoisted over all calls of the stage."""
    cdef StageTask task = StageTask(<void*>plan, stage, rows)
    run_tasks(run_stage_task, &task, stage.partition_count)


cdef int run_standalone(const Partition* partition, const size_t* buffers,
                        Py_ssize_t rows) noexcept nogil:
    cdef const Call* call
    cdef Py_ssize_t i
    clear_gradients(partition)
    for i in range(partition.call_count):
        call = &partition.calls[i]
        if not call.is_skipped:
            bind_call(call, buffers, 0, rows)
            (<Operation>call.operation).run_parallel(<KernelContext>call.context, call.phase,
                                                     RowRange(0, rows, 0, call.partition_count))
            if (<KernelContext>call.context).error is not None:
                return -1
    return 0


cdef struct SectionsTask:
    void* plan
    Section first, last
    Py_ssize_t rows
    int status


cdef void run_sections_task(void* data, int _index) noexcept nogil:
    cdef SectionsTask* task = <SectionsTask*>data
    task.status = (<Plan>task.plan).run_sections(task.first, task.last, task.rows)


cdef double* find_index_error(const Accumulator* check) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(check.partition_count):
        if check.data[index * check.stride]:
            return &check.data[index * check.stride]
    return NULL


@cython.final
cdef class Plan:
    """A graph bound to memory, made by `PlanBuilder`. One thread at a time may run it."""

    cdef void attach(self, void* workspace, void* state) noexcept nogil:
        if self.buffers[<int>WORKSPACE] != <size_t>workspace or (
                self.buffers[<int>STATE] != <size_t>state):
            self.buffers[<int>WORKSPACE] = <size_t>workspace
            self.buffers[<int>STATE] = <size_t>state
            apply_bindings(self.relocations, self.relocation_count, self.buffers, 0)

    cdef int run_sections(self, Section first, Section last, Py_ssize_t rows) noexcept nogil:
        cdef const Stage* stage
        cdef Py_ssize_t i
        for i in range(self.section_starts[<int>first], self.section_starts[<int>last + 1]):
            stage = &self.stages[i]
            if stage.kind == STANDALONE:
                if run_standalone(stage.partitions, self.buffers, rows):
                    return -1
            elif stage.partition_count > 1:
                run_partitions(self, stage, rows)
            elif (rows == 1 and stage.kind == FUSED and not self.flushes_subnormals
                  and not stage.partitions.cleared_count):
                run_single_row(stage.partitions, self.buffers)
            else:
                run_partition(self, stage, 0, rows)
        for i in range(self.index_check_count):
            if find_index_error(&self.index_checks[i]):
                return -1
        return 0

    cdef int run_or_raise(self, Section first, Section last, Py_ssize_t rows,
                          Py_ssize_t first_row) except -1:
        cdef SectionsTask task = SectionsTask(<void*>self, first, last, rows, 0)
        cdef bint uses_team = self.allows_team and self.parallel_loop_count > 1
        if self.tuner.enabled and first == PREPARE_SECTION:
            start_tuned_call(&self.tuner)
        if rows * self.cycles_per_row < <int>MIN_CYCLES_TO_RELEASE_GIL:
            task.status = self.run_sections(first, last, rows)
        else:
            with nogil:
                run_with_team(run_sections_task, &task, self.max_task_count if uses_team else 1)
        if self.tuner.enabled and first == PREPARE_SECTION:
            finish_tuned_call(&self.tuner, rows)
        return self.raise_error(first_row) if task.status else 0

    cdef int raise_error(self, Py_ssize_t first_row) except -1:
        """`first_row` is the batch's offset in the caller's array, for the message."""
        cdef KernelContext context
        cdef double* failure
        cdef Py_ssize_t i
        errors = []
        for i in range(self.index_check_count):
            failure = find_index_error(&self.index_checks[i])
            if failure:
                errors.append(self.index_check_operations[i].make_error(
                    first_row + <Py_ssize_t>failure[0] - 1, failure[1]))
        self.clear_index_errors()
        self.take_loss()
        for context in self.python_contexts:
            if context.error is not None:
                errors.append(context.error)
                context.error = None
        if errors:
            raise errors[0]
        return 0

    cdef void clear_index_errors(self) noexcept nogil:
        cdef Py_ssize_t i, index
        for i in range(self.index_check_count):
            for index in range(self.index_checks[i].partition_count):
                self.index_checks[i].data[index * self.index_checks[i].stride] = 0

    cdef int check_rows(self, Py_ssize_t rows) except -1:
        if rows < self.min_rows:
            names = [node.operation.name for node in self.graph.nodes
                     if node.instance.requirements.min_rows > rows]
            raise ValueError(f"{names[0]} needs more than one value per feature in training mode, "
                             f"so a batch of at least {self.min_rows} rows; got {rows}")
        return 0

    cdef double take_loss(self) noexcept nogil:
        """Return the weighted sum of the rows' losses since the last call, and reset it."""
        cdef double total = 0
        cdef Accumulator* loss
        cdef Py_ssize_t i, index
        for i in range(self.loss_count):
            loss = &self.losses[i]
            for index in range(loss.partition_count):
                total += loss.weight * loss.data[index * loss.stride]
                loss.data[index * loss.stride] = 0
        return total

    cdef void select_backward_calls(self, Py_ssize_t first_origin, Py_ssize_t stop) noexcept nogil:
        """Skip the backward calls of the nodes outside [first_origin, stop)."""
        cdef Partition* partition
        cdef Py_ssize_t i, index, j
        for i in range(self.section_starts[<int>BACKWARD_SECTION],
                       self.section_starts[<int>COMMIT_SECTION]):
            for index in range(self.stages[i].partition_count):
                partition = &self.stages[i].partitions[index]
                for j in range(partition.call_count):
                    partition.calls[j].is_skipped = not (
                        first_origin <= partition.calls[j].origin < stop)
