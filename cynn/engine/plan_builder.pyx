"""Write the planner's decisions into the flat arrays of a `Plan`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.engine import schedule
from cynn.engine.schedule import CallSpec, Location, NodeMemory

cimport cython
cimport numpy as cnp

from cynn.engine cimport operation as contract, plan as layout
from cynn.engine.gradient_buffer cimport GradientBuffer
from cynn.engine.operation cimport (
    AnyContext, Context32, Context64, KernelContext, Operand, Operation, Role,
)
from cynn.engine.plan cimport Accumulator, Binding, Call, Partition, Plan, Region, Stage
from cynn.kernels.dispatch cimport get_kernels

cnp.import_array()

cdef Py_ssize_t CONTEXT_BYTES = 4096  # with its graph node: the cache bounds plans by size
cdef double MIN_UNTUNED_CYCLES = 1e6  # in forward; above this, parallel execution is faster
cdef double MAX_TEAM_CYCLES = 3e6  # in forward; above this, barriers take under 1%

cdef dict PHASES = {
    schedule.Phase.FORWARD: contract.FORWARD,
    schedule.Phase.BACKWARD: contract.BACKWARD,
    schedule.Phase.PARAMETER_BACKWARD: contract.PARAMETER_BACKWARD,
    schedule.Phase.STATISTICS: contract.STATISTICS,
    schedule.Phase.GRADIENT_STATISTICS: contract.GRADIENT_STATISTICS,
    schedule.Phase.PREPARE: contract.PREPARE,
    schedule.Phase.FINALIZE_STATISTICS: contract.FINALIZE_STATISTICS,
    schedule.Phase.FINALIZE_GRADIENT_STATISTICS: contract.FINALIZE_GRADIENT_STATISTICS,
    schedule.Phase.COMMIT: contract.COMMIT,
}
cdef dict STAGE_KINDS = {
    schedule.StageKind.FUSED: layout.FUSED,
    schedule.StageKind.STANDALONE: layout.STANDALONE,
    schedule.StageKind.CONCURRENT: layout.CONCURRENT,
}

# Views are retargeted by writing their fields. That is a Cython internal, used in this file alone:
# creating or slicing a view costs ten times as much as a small layer.
cdef struct ViewFields:
    char** data
    Py_ssize_t* shape
    Py_ssize_t* strides

cdef float[:, ::1] EMPTY32 = np.empty((0, 1), np.float32)
cdef double[:, ::1] EMPTY64 = np.empty((0, 1), np.float64)
cdef float[::1] EMPTY_VECTOR32 = np.empty(0, np.float32)
cdef double[::1] EMPTY_VECTOR64 = np.empty(0, np.float64)

cdef enum:
    SCRATCH = contract.SAVED + 1
    PREPARED, STATE


cdef void initialize_views(AnyContext context):
    if AnyContext is Context32:
        context.x = context.out = context.next_grad = context.grad = EMPTY32
        context.saved = context.scratch = EMPTY32
        context.prepared = context.state = EMPTY_VECTOR32
    else:
        context.x = context.out = context.next_grad = context.grad = EMPTY64
        context.saved = context.scratch = EMPTY64
        context.prepared = context.state = EMPTY_VECTOR64
    # An access to an unbound operand then faults, rather than corrupting the heap.
    context.x._data = context.out._data = context.next_grad._data = context.grad._data = NULL


cdef ViewFields get_view_fields(AnyContext c, int view) noexcept:
    if view == contract.INPUT:
        return ViewFields(&c.x._data, &c.x.shape[0], &c.x.strides[0])
    if view == contract.OUTPUT:
        return ViewFields(&c.out._data, &c.out.shape[0], &c.out.strides[0])
    if view == contract.OUTPUT_GRAD:
        return ViewFields(&c.next_grad._data, &c.next_grad.shape[0], &c.next_grad.strides[0])
    if view == contract.INPUT_GRAD:
        return ViewFields(&c.grad._data, &c.grad.shape[0], &c.grad.strides[0])
    if view == contract.SAVED:
        return ViewFields(&c.saved._data, &c.saved.shape[0], &c.saved.strides[0])
    if view == SCRATCH:
        return ViewFields(&c.scratch._data, &c.scratch.shape[0], &c.scratch.strides[0])
    if view == PREPARED:
        return ViewFields(&c.prepared._data, &c.prepared.shape[0], &c.prepared.strides[0])
    return ViewFields(&c.state._data, &c.state.shape[0], &c.state.strides[0])


cdef char** shape_view(KernelContext context, int view, Py_ssize_t rows,
                       Py_ssize_t row_bytes) noexcept:
    """Set the view's shape, and return the address of its data pointer."""
    cdef ViewFields fields = (get_view_fields(<Context64>context, view) if context.is_double
                              else get_view_fields(<Context32>context, view))
    if view >= PREPARED:
        fields.shape[0] = row_bytes // context.kernels.itemsize
    else:
        fields.shape[0], fields.shape[1] = rows, row_bytes // context.kernels.itemsize
        fields.strides[0] = row_bytes
    return fields.data


@cython.final
cdef class PlanBuilder:
    """Call `add_stage` for each stage in order, and then `finish`."""

    cdef Plan plan
    cdef list relocations, stages
    cdef dict address_tables

    def __init__(self, graph: Any, capacity: int, threads: int, flushes_subnormals: bool) -> None:
        cdef Plan plan = Plan.__new__(Plan)
        self.plan, self.relocations, self.stages, self.address_tables = plan, [], [], {}
        plan.graph, plan.capacity, plan.threads = graph, capacity, threads
        plan.flushes_subnormals = flushes_subnormals
        plan.references, plan.python_contexts = [], []
        plan.buffers = <size_t*>self.allocate(
            (layout.FIRST_EXTERNAL + len(graph.inputs) + len(graph.outputs)) * sizeof(size_t))

    cdef void* allocate(self, Py_ssize_t size) except NULL:
        cdef cnp.npy_intp word_count = size // 8 + 1
        cdef cnp.ndarray memory = cnp.PyArray_ZEROS(1, &word_count, cnp.NPY_INT64, False)
        self.retain(memory)
        return cnp.PyArray_DATA(memory)

    cpdef int retain(self, cnp.ndarray memory) except -1:
        """Keep `memory` alive as long as the plan, and count it in the plan's size."""
        self.plan.references.append(memory)
        self.plan.nbytes += cnp.PyArray_NBYTES(memory)
        return 0

    cdef int bind_once(self, char** target, location: Location | None) except -1:
        if location is None:
            target[0] = NULL
        elif location.buffer == layout.ABSOLUTE:
            target[0] = <char*><size_t>location.offset
        else:
            self.relocations.append((<size_t>target, location.buffer, location.offset, 0))
        return 0

    cdef Binding* create_bindings(self, list entries) except NULL:
        cdef Binding* bindings = <Binding*>self.allocate(len(entries) * sizeof(Binding))
        cdef Py_ssize_t i
        for i, (target, buffer, offset, row_bytes) in enumerate(entries):
            bindings[i] = Binding(<char**><size_t>target, buffer, offset, row_bytes)
        return bindings

    cdef void** get_address_table(self, memory: NodeMemory) except NULL:
        cdef char** table
        cdef Py_ssize_t i
        if id(memory) not in self.address_tables:
            locations = [location for row in memory.parameter_locations for location in row]
            table = <char**>self.allocate(len(locations) * sizeof(void*))
            for i, location in enumerate(locations):
                self.bind_once(&table[i], location)
            self.address_tables[id(memory)] = <size_t>table
        return <void**><size_t>self.address_tables[id(memory)]

    cdef KernelContext create_context(self, spec: CallSpec):
        op_context, requirements, memory = spec.op_context, spec.requirements, spec.memory
        cdef KernelContext context
        if op_context.dtype.itemsize == 8:
            context = Context64()
            context.is_double = True
            initialize_views(<Context64>context)
        else:
            context = Context32()
            initialize_views(<Context32>context)
        context.kernels, context.training = get_kernels(op_context.dtype), op_context.training
        context.requires_input_grad = op_context.requires_input_grad
        context.requires_parameter_grads = op_context.requires_parameter_grads and (
            requirements.defers_parameter_grads
            == (spec.phase is schedule.Phase.PARAMETER_BACKWARD))
        context.uninitialized_gradients = spec.uninitialized_gradients
        context.layout, context.sizes = requirements.layout, (*requirements.sizes, *[0] * 6)[:6]
        if spec.activation is not None:
            (context.activation.kind, context.activation.parameter,
             context.activation.second_parameter) = spec.activation
        if memory.accumulators is not None:
            context.accumulators = memory.accumulators
        context.addresses = self.get_address_table(memory)
        context.parameter_count = len(memory.parameter_locations[0])
        cdef Py_ssize_t itemsize = context.kernels.itemsize
        self.bind_once(shape_view(context, SCRATCH, memory.partition_count, memory.scratch_stride),
                       memory.scratch)
        self.bind_once(shape_view(context, PREPARED, 1, requirements.prepared_size * itemsize),
                       memory.prepared)
        self.bind_once(shape_view(context, STATE, 1, requirements.state_size * itemsize),
                       memory.state)
        if requirements.requires_gil:
            self.plan.python_contexts.append(context)
        self.plan.references += [context, spec.operation]
        self.plan.nbytes += CONTEXT_BYTES
        return context

    cdef int fill_call(self, Call* call, spec: CallSpec, Py_ssize_t microbatch_rows) except -1:
        cdef KernelContext context = self.create_context(spec)
        cdef Operand* operand
        cdef char** target
        context.operand_count = 1 + max([entry.position for entry in spec.operands], default=0)
        if context.operand_count > 1:
            context.operands = <Operand*>self.allocate(
                (context.operand_count - 1) * contract.SAVED * sizeof(Operand))
        bindings = []
        for role, index, location, row_bytes, moves_with_rows in spec.operands:
            if index:
                operand = &context.operands[<Py_ssize_t>(index - 1) * contract.SAVED + <Role>role]
                operand.row_bytes, target = row_bytes, &operand.data
            else:
                target = shape_view(context, role, microbatch_rows, row_bytes)
            if moves_with_rows or location.buffer >= layout.FIRST_EXTERNAL:
                bindings.append((<size_t>target, location.buffer, location.offset, row_bytes))
            else:
                self.bind_once(target, location)
        call[0] = Call(<void*><Operation?>spec.operation, <void*>context,
                       self.create_bindings(bindings), len(bindings), PHASES[spec.phase],
                       spec.partition_index, spec.partition_count, False, spec.origin)
        return 0

    def add_stage(self, section: schedule.Section, kind: schedule.StageKind,
                  partitions: Sequence[schedule.PartitionSpec], microbatch_rows: int) -> None:
        cdef Partition* filled = <Partition*>self.allocate(len(partitions) * sizeof(Partition))
        cdef Py_ssize_t index, i
        for index, (calls, cleared) in enumerate(partitions):
            filled[index] = Partition(<Call*>self.allocate(len(calls) * sizeof(Call)),
                                      <Region*>self.allocate(len(cleared) * sizeof(Region)),
                                      len(calls), len(cleared))
            for i, spec in enumerate(calls):
                self.fill_call(&filled[index].calls[i], spec, microbatch_rows)
            for i, (location, size) in enumerate(cleared):
                filled[index].cleared_regions[i].size = size
                self.bind_once(&filled[index].cleared_regions[i].data, location)
        self.stages.append((section, STAGE_KINDS[kind], <size_t>filled, len(partitions),
                            microbatch_rows))

    cdef Accumulator* create_accumulators(self, list entries) except NULL:
        cdef Accumulator* result = <Accumulator*>self.allocate(len(entries) * sizeof(Accumulator))
        cdef cnp.ndarray array
        cdef Py_ssize_t i
        for i, (operation, array) in enumerate(entries):
            result[i] = Accumulator(<double*>cnp.PyArray_DATA(array), cnp.PyArray_DIM(array, 0),
                                    cnp.PyArray_DIM(array, 1), operation._loss_weight or 0)
        return result

    def finish(self, GradientBuffer gradients not None: GradientBuffer, workspace_bytes: int,
               state_bytes: int, list losses: list[tuple[Operation, NDArray[Any]]],
               list index_checks: list[tuple[Operation, NDArray[Any]]],
               list retained_locations: list[Location | None]) -> Plan:
        """`losses` and `index_checks` pair those operations with their accumulators."""
        cdef Plan plan = self.plan
        cdef Py_ssize_t i, j, section
        cdef int task_count
        cdef Partition* partition
        plan.max_task_count = gradients.partition_count
        plan.stages = <Stage*>self.allocate(len(self.stages) * sizeof(Stage))
        for i, (first_section, kind, partitions, count, microbatch_rows) in enumerate(self.stages):
            plan.stages[i] = Stage(kind, <Partition*><size_t>partitions, count, microbatch_rows)
            partition = plan.stages[i].partitions
            for j in range(partition.call_count if kind == layout.STANDALONE else 1):
                task_count = max(count, partition.calls[j].partition_count)
                plan.max_task_count = max(plan.max_task_count, task_count)
                if first_section > layout.PREPARE_SECTION:
                    plan.parallel_loop_count += task_count > 1
            for section in range(first_section + 1, layout.SECTION_COUNT + 1):
                plan.section_starts[section] = i + 1
        plan.relocations = self.create_bindings(self.relocations)
        plan.losses, plan.index_checks = (self.create_accumulators(losses),
                                          self.create_accumulators(index_checks))
        plan.relocation_count = len(self.relocations)
        plan.loss_count, plan.index_check_count = len(losses), len(index_checks)
        plan.index_check_operations = [operation for operation, _ in index_checks]
        plan.gradients, gradients.buffers = gradients, plan.buffers
        plan.workspace_bytes, plan.state_bytes = workspace_bytes, state_bytes
        plan.retained_locations = retained_locations

        requirements = [node.instance.requirements for node in plan.graph.nodes
                        if node.phase is schedule.Phase.FORWARD]
        plan.min_rows = max([entry.min_rows for entry in requirements])
        plan.locks = tuple([entry.lock for entry in requirements if entry.requires_gil])
        plan.cycles_per_row = sum([entry.cycles for entry in requirements])
        cycles = plan.capacity * plan.cycles_per_row
        plan.allows_team = cycles < MAX_TEAM_CYCLES and not plan.locks
        plan.tuner.enabled = (plan.max_task_count > 1 and not plan.locks
                              and cycles < MIN_UNTUNED_CYCLES)
        return plan


def prepare_once(Plan plan not None: Plan) -> None:
    """Run the prepare section of a frozen plan, which uses no workspace, and then drop it."""
    with nogil:
        plan.run_sections(layout.PREPARE_SECTION, layout.PREPARE_SECTION, 1)
    plan.section_starts[0] = plan.section_starts[1]
