"""`forward` and `backward` as Python calls them: one plan, which retains each layer's results."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cynn.engine.arrays import allocate
from cynn.engine.schedule import FIRST_EXTERNAL
from cynn.graph.ir import Mode, PlanOptions
from cynn.graph.passes import remove_dead_nodes
from cynn.graph.planner import make_plan
from cynn.graph.precision import center_before_narrowing
from cynn.graph.tracer import Tracer

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from cynn.engine.arrays cimport (
    allocate_batch, as_contiguous_array, as_numeric_array, compute_checksum, has_shape, tag_output,
)
from cynn.engine.executor cimport CacheEntry
from cynn.engine.plan cimport (
    BACKWARD_SECTION, FORWARD_SECTION, PREPARE_SECTION, Plan, round_up_capacity,
)
from cynn.engine.threads cimport get_thread_limit
from cynn.kernels.dispatch cimport get_kernels
from cynn.layers.predictor cimport find_wide_arrays
from cynn.layers.runtime cimport LayerState, Runtime

cnp.import_array()


# A layer's last call. `inputs` and `outputs` are ranges of the graph's retained tensors.
RecordedCall = NamedTuple("RecordedCall", [("layer", Any), ("inputs", range), ("outputs", range),
                                           ("nodes", range)])


@cython.final
cdef class Recording(CacheEntry):
    """The plan for one kind of batch, with a workspace that lasts from forward to backward.

    Its external buffers are the inputs, the outputs' gradients, the outputs and the inputs'
    gradients, in that order.
    """

    cdef Plan plan
    cdef cnp.ndarray workspace
    cdef dict calls  # LayerState -> RecordedCall
    cdef tuple inputs, outputs, output_operations
    cdef Py_ssize_t gradient_offset  # from a retained tensor's index to its gradient's
    cdef bint can_fail, backward_reads_inputs, is_tree
    cdef list input_aliases, gradient_aliases  # layers whose results lie in the caller's arrays

    def __cinit__(self, network: Layer, Runtime runtime not None: Runtime, shapes: tuple[Any, ...],
                  is_wide: tuple[bool, ...], capacity: int, threads: int) -> None:
        tracer = Tracer(network.dtype, None)
        outputs = tracer.call(network, [tracer.add_input(shape) for shape in shapes])
        retained, states, self.calls = [], set(runtime.states), {}
        for layer, _, call_inputs, call_outputs, nodes in tracer.calls:
            if layer._layer_state in states:
                start, middle = len(retained), len(retained) + len(call_inputs)
                retained += call_inputs + call_outputs
                self.calls[layer._layer_state] = RecordedCall(
                    layer, range(start, middle), range(middle, len(retained)), nodes)
        graph = remove_dead_nodes(tracer.build_graph(outputs)._replace(retained=tuple(retained)))
        self.output_operations = tuple(graph.describe_output_operations())
        graph = center_before_narrowing(graph, is_wide)
        self.inputs, self.outputs, self.gradient_offset = graph.inputs, outputs, len(retained)
        self.plan = make_plan(graph, PlanOptions(Mode.RECORD, network.dtype, capacity, threads),
                              runtime.executor.shared_arrays)
        self.workspace = allocate((self.plan.workspace_bytes,), np.uint8, False)
        self.plan.attach(cnp.PyArray_DATA(self.workspace), NULL)
        self.nbytes = self.plan.nbytes + self.plan.workspace_bytes

        self.can_fail = bool(self.plan.locks) or self.plan.index_check_count
        self.is_tree = not any([layer._is_graph for layer in runtime.layers])
        input_values = {tensor.value for tensor in graph.inputs}
        self.backward_reads_inputs = any([node.in_backward and not input_values.isdisjoint(
            node.values) for node in self.plan.graph.nodes])
        self.input_aliases = [state for state, call in self.calls.items()
                              if self.is_callers_array(call.outputs, 0)]
        self.gradient_aliases = [state for state, call in self.calls.items()
                                 if self.is_callers_array(call.inputs, self.gradient_offset)]

    cdef bint is_callers_array(self, indices: range, Py_ssize_t offset) except -1:
        locations = [self.plan.retained_locations[index + offset] for index in indices]
        return any([0 <= location.buffer - FIRST_EXTERNAL < len(self.plan.graph.inputs)
                    for location in locations if location is not None])


cdef inline object get_checksum(cnp.ndarray array):
    return compute_checksum(get_kernels(array.dtype), array)


@cython.final
cdef class Tape:
    """One forward pass, and the results of the last backward pass on it."""

    cdef Recording recording
    cdef LayerState root
    cdef object dtype
    cdef Py_ssize_t rows
    cdef list inputs, outputs, checksums, output_grads, input_grads

    cdef int bind_buffers(self) except -1:
        cdef Py_ssize_t index
        cdef cnp.ndarray array
        for index, array in enumerate(self.list_buffers()):
            if array is not None:
                self.recording.plan.bind(index, cnp.PyArray_DATA(array))
        return 0

    cdef list list_buffers(self):
        return [*self.inputs, *self.output_grads, *self.outputs, *self.input_grads]

    cdef char* get_address(self, location: Any) except NULL:
        if location.buffer >= FIRST_EXTERNAL:
            return <char*>cnp.PyArray_DATA(self.list_buffers()[location.buffer - FIRST_EXTERNAL])
        return <char*>(self.recording.plan.buffers[<int>location.buffer] + <size_t>location.offset)

    cdef cnp.ndarray read(self, Py_ssize_t index, tuple shape):
        """A copy of a retained tensor, in its own dtype; zeros for a gradient that has no node."""
        tensor = self.recording.plan.graph.retained[index]
        if tensor is None:
            return np.zeros((self.rows, *shape), self.dtype)
        cdef cnp.ndarray array = allocate_batch(self.rows, shape, tensor.value.dtype)
        memcpy(cnp.PyArray_DATA(array),
               self.get_address(self.recording.plan.retained_locations[index]),
               cnp.PyArray_NBYTES(array))
        return array

    cdef list read_all(self, indices: range, Py_ssize_t offset):
        retained = self.recording.plan.graph.retained
        return [as_contiguous_array(self.read(index + offset, retained[index].shape), self.dtype)
                for index in indices]

    def read_out(self, state: LayerState) -> Any:
        call = self.recording.calls[state]
        arrays = [tag_output(array, None, False) for array in self.read_all(call.outputs, 0)]
        return call.layer._output_structure.unflatten(arrays)

    def read_grad(self, state: LayerState) -> Any:
        call = self.recording.calls[state]
        arrays = self.read_all(call.inputs, self.recording.gradient_offset)
        return call.layer._input_structure.unflatten(arrays) if len(arrays) == 1 or (
            call.layer._input_structure.length) else arrays

    cdef bint is_recorded_input(self, Py_ssize_t index, cnp.ndarray x) except -1:
        recorded = self.inputs[index]
        if np.shape(x) != recorded.shape:
            return False
        if self.checksums is None:
            return x is recorded or get_checksum(x) == get_checksum(recorded)
        return get_checksum(x) == self.checksums[index]


cdef int materialize_results(dict calls) except -1:
    """Copy the layers' results out of a workspace that is about to be overwritten."""
    for state in calls:
        state.get_out()
        state.get_grad()
    return 0


cdef Recording get_recording(network, Runtime runtime, list arrays, Py_ssize_t rows):
    key = (tuple([array.shape[1:] for array in arrays]), find_wide_arrays(arrays, network.dtype),
           round_up_capacity(rows), get_thread_limit(), runtime.get_modes(True))
    cdef Recording recording = <Recording>runtime.executor.get_entry(key)
    if recording is None:
        for layer in runtime.layers:
            if layer._is_python:  # so that the trial call that finds its shape has these rows
                layer._set_batch_size(rows)
        recording = Recording(network, runtime, *key[:4])
        runtime.executor.add_entry(key, recording)
    return recording


def run_forward(network: Layer, Runtime runtime not None: Runtime,
                list arrays not None: list[NDArray[Any]]) -> Any:
    """No layer's parameters or results change unless the whole call succeeds."""
    cdef cnp.ndarray array = arrays[0]
    cdef Py_ssize_t rows = cnp.PyArray_DIM(array, 0) if cnp.PyArray_NDIM(array) else 0, index
    for array in arrays:
        if not rows or not cnp.PyArray_NDIM(array) or cnp.PyArray_DIM(array, 0) != rows:
            raise ValueError(f"{network.name} expects a batch of at least one row, the same number "
                             f"in each input; got the shapes {[np.shape(x) for x in arrays]}")
    cdef Tape tape = Tape.__new__(Tape)
    cdef Recording recording
    cdef LayerState state
    runtime.lock.acquire()
    try:
        tape.recording = recording = get_recording(network, runtime, arrays, rows)
        recording.plan.check_rows(rows)
        tape.root, tape.dtype, tape.rows = runtime.states[0], runtime.predictor.dtype, rows
        tape.inputs = [as_contiguous_array(array, recording.inputs[index].value.dtype)
                       for index, array in enumerate(arrays)]
        tape.outputs = [allocate_batch(rows, y.shape, tape.dtype) for y in recording.outputs]
        tape.output_grads, tape.input_grads = [None] * len(tape.outputs), [None] * len(arrays)
        if recording.backward_reads_inputs:  # the caller may write to them in between
            tape.checksums = [get_checksum(array) for array in tape.inputs]
        if recording.can_fail:
            materialize_results(recording.calls)
        for index, state in enumerate(runtime.states):
            if state.batch_size != rows:
                runtime.layers[index]._set_batch_size(rows)
            state.tape = None

        tape.bind_buffers()
        recording.plan.run_or_raise(PREPARE_SECTION, FORWARD_SECTION, rows, 0)
        if recording.plan.gradients.has_finite_statistics():
            recording.plan.run_commit()

        for state in recording.calls:
            state.tape = tape
            state.set_out(None, tape)
        for state in recording.input_aliases:
            state.get_out()
        out = runtime.output_structure.unflatten([
            tag_output(array, recording.output_operations[index], False)
            for index, array in enumerate(tape.outputs)])
        tape.root.set_out(out, None)
        return out
    finally:
        runtime.lock.release()


def run_backward(network: Layer, Runtime runtime not None: Runtime,
                 list arrays not None: list[NDArray[Any]], next_grad: Any) -> Any:
    cdef LayerState root = runtime.states[0], state
    cdef Tape tape
    structure = runtime.output_structure
    output_grads = [as_numeric_array(leaf, "next_grad")
                    for leaf in structure.flatten(next_grad, "next_grad")]
    runtime.lock.acquire()
    try:
        tape = root.tape
        for state in runtime.states:
            # Attention never calls its Dropout, which therefore has no tape.
            if (tape is None or (state.tape is not tape and state in tape.recording.calls)
                    or not (tape.root is root or tape.recording.is_tree)):
                raise ValueError(
                    f"{network.name} expects a forward call before backward, but there was none or "
                    "a later call invalidated it; between forward and backward, use predict")
        if tape.root is root:
            return run_root_backward(network, runtime, tape, arrays, output_grads)
        return run_inner_backward(network, runtime, tape, arrays[0], output_grads[0])
    finally:
        runtime.lock.release()


cdef int reject_input(network, tuple expected_shape, cnp.ndarray x) except -1:
    raise ValueError(f"{network.name} expects backward on the x of its last forward, of shape "
                     f"{expected_shape}; got a different x, of shape {np.shape(x)}. To compute "
                     "between forward and backward, use predict")


cdef cnp.ndarray convert_output_grad(network, Tape tape, cnp.ndarray gradient, tuple shape, dtype):
    if not has_shape(gradient, 1, shape) or cnp.PyArray_DIM(gradient, 0) != tape.rows:
        raise ValueError(f"{network.name} expects next_grad of shape {(tape.rows, *shape)}, got "
                         f"{np.shape(gradient)}")
    return as_contiguous_array(gradient, dtype, "next_grad")


cdef int replace_input(network, Tape tape, Py_ssize_t index, cnp.ndarray x) except -1:
    x = as_contiguous_array(x, tape.inputs[index].dtype)
    if not tape.is_recorded_input(index, x):
        reject_input(network, tape.inputs[index].shape, x)
    tape.inputs[index] = x
    return 0


cdef int compute_gradients(Tape tape, list output_grads) except -1:
    cdef Recording recording = tape.recording
    tape.output_grads = output_grads
    tape.input_grads = [allocate_batch(tape.rows, x.shape, tape.dtype) for x in recording.inputs]
    tape.bind_buffers()
    recording.plan.run_or_raise(BACKWARD_SECTION, BACKWARD_SECTION, tape.rows, 0)
    cdef double scale = 1. / tape.rows
    if recording.plan.gradients.count:
        with nogil:
            recording.plan.gradients.add_to_layers(scale)
    return 0


cdef object run_root_backward(network, Runtime runtime, Tape tape, list arrays, list output_grads):
    cdef Recording recording = tape.recording
    cdef LayerState state
    cdef Py_ssize_t index
    for index in range(len(arrays)):
        replace_input(network, tape, index, arrays[index])
    output_grads = [convert_output_grad(network, tape, output_grads[index], y.shape, tape.dtype)
                    for index, y in enumerate(recording.outputs)]
    if recording.can_fail:
        materialize_results(recording.calls)
    compute_gradients(tape, output_grads)
    for state in recording.calls:
        state.set_grad(None, tape)
    for state in recording.gradient_aliases:
        state.get_grad()
    grad = runtime.input_structure.unflatten(tape.input_grads)
    tape.root.set_grad(grad, None)
    return grad


cdef object run_inner_backward(network, Runtime runtime, Tape tape, cnp.ndarray x,
                               cnp.ndarray output_grad):
    """Backward of one layer after its container's forward: only that layer's calls run."""
    cdef Recording recording = tape.recording
    cdef Plan plan = recording.plan
    cdef Py_ssize_t index
    call = recording.calls[runtime.states[0]]
    retained, input_index = plan.graph.retained, call.inputs[0]
    if plan.retained_locations[input_index].buffer == FIRST_EXTERNAL and (
            cnp.PyArray_SIZE(x) == tape.inputs[0].size):
        replace_input(network, tape, 0, x.reshape(tape.inputs[0].shape))
    expected = tape.read(input_index, retained[input_index].shape)
    if not np.array_equal(x.astype(tape.dtype), expected.astype(tape.dtype), equal_nan=True):
        reject_input(network, np.shape(expected), x)
    gradient_index = call.outputs[0] + recording.gradient_offset
    gradient = retained[gradient_index]
    output_grad = convert_output_grad(network, tape, output_grad, retained[call.outputs[0]].shape,
                                      tape.dtype if gradient is None else gradient.value.dtype)

    materialize_results(recording.calls)
    tape.output_grads = [np.zeros_like(y) for y in tape.outputs]
    if gradient is not None:
        memcpy(tape.get_address(plan.retained_locations[gradient_index]),
               cnp.PyArray_DATA(output_grad), cnp.PyArray_NBYTES(output_grad))
    layers = {id(layer) for layer in runtime.layers}
    plan.select_backward_calls(call.nodes.start, call.nodes.stop)
    for index, (layer, _, _) in enumerate(plan.gradients.entries):
        plan.gradients.segments[index].is_skipped = id(layer) not in layers
    try:
        compute_gradients(tape, tape.output_grads)
    finally:
        plan.select_backward_calls(-1, len(retained) << 32)
        for index in range(plan.gradients.count):
            plan.gradients.segments[index].is_skipped = False
    for state in runtime.states:
        if state in recording.calls:
            (<LayerState>state).set_grad(tape.read_grad(state), None)
    return runtime.states[0].get_grad()
