"""The plans and the memory with which one thread advances any state of a stream."""

import numpy as np

from cynn.engine.arrays import allocate
from cynn.graph.ir import Mode, PlanOptions
from cynn.graph.planner import make_plan
from cynn.inference.time_axis import extract_index_checks

cimport cython
cimport numpy as cnp

from cynn.engine.plan cimport round_up_capacity
from cynn.kernels.cpu cimport flush_subnormals, restore_subnormals
from cynn.layers.predictor cimport Predictor, Signature

cnp.import_array()

cdef enum:
    INPUT, OUTPUT


cdef inline Py_ssize_t check_indices(StreamRunner runner, const char* x,
                                     Py_ssize_t step_count) noexcept nogil:
    cdef Py_ssize_t step = 0
    while step < step_count:
        runner.check_plan.bind(INPUT, x + step * runner.input_row_bytes)
        if runner.check_plan.run_forward(min(runner.check_plan.capacity, step_count - step)):
            return step
        step += runner.check_plan.capacity
    return -1


cdef inline void run_steps(StreamRunner runner, Plan plan, void* state, const char* x, char* out,
                           Py_ssize_t step_count) noexcept nogil:
    cdef Py_ssize_t step = 0
    plan.attach(cnp.PyArray_DATA(runner.memory), state)
    while step < step_count:
        plan.bind(INPUT, x + step * runner.input_row_bytes)
        plan.bind(OUTPUT, out + step * runner.output_row_bytes)
        plan.run_forward(min(plan.capacity, step_count - step))
        step += plan.capacity


@cython.final
cdef class StreamRunner:
    """Runs a graph from `Snapshot.trace_step`, up to `block_steps` steps at a time."""

    def __cinit__(self, Predictor predictor not None: Predictor,
                  Signature signature not None: Signature, block_steps: int) -> None:
        self.input_row_bytes, self.output_row_bytes = signature.row_bytes
        capacity = round_up_capacity(min(block_steps, signature.chunk_rows))
        self.step_plan = self.block_plan = predictor.create_plan(signature, Mode.STREAM, 1, 1)
        if capacity > 1:
            self.block_plan = predictor.create_plan(signature, Mode.STREAM, capacity, 1)
        if self.block_plan.state_bytes != self.step_plan.state_bytes:
            raise RuntimeError("an operation's state_size depends on OpContext.rows")
        size = max(self.step_plan.workspace_bytes, self.block_plan.workspace_bytes)
        checks = extract_index_checks(signature.graph)
        if checks is not None:
            options = PlanOptions(Mode.STREAM, predictor.dtype, capacity, 1, True)
            self.check_plan = make_plan(checks, options, predictor.executor.shared_arrays)
            size = max(size, self.check_plan.workspace_bytes)
        self.memory = allocate((size,), np.uint8)
        if checks is not None:
            self.check_plan.attach(cnp.PyArray_DATA(self.memory), NULL)

    cdef Py_ssize_t process(self, void* state, const char* x, char* out,
                            Py_ssize_t step_count) noexcept nogil:
        cdef Py_ssize_t failed_step
        if self.check_plan is not None:
            failed_step = check_indices(self, x, step_count)
            if failed_step >= 0:
                return failed_step
        cdef unsigned long mode = flush_subnormals()  # once for all stages, standalone ones too
        if step_count == 1:
            run_steps(self, self.step_plan, state, x, out, 1)
        else:
            run_steps(self, self.block_plan, state, x, out, step_count)
        restore_subnormals(mode)
        return -1
