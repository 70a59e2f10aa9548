"""`Frozen.process`: read a block of steps in any of its forms, and advance a state."""

import math

import numpy as np

from cynn.engine.arrays import allocate
from cynn.inference.snapshot import Snapshot

cimport cython
cimport numpy as cnp
from libc.string cimport memset

from cynn.engine.arrays cimport (
    allocate_batch, as_contiguous_array, is_contiguous_array, validate_out,
)
from cynn.engine.executor cimport Executor
from cynn.engine.plan cimport MIN_CYCLES_TO_RELEASE_GIL
from cynn.engine.system cimport try_lock, unlock
from cynn.layers.predictor cimport find_wide_arrays

cnp.import_array()

cdef Py_ssize_t BLOCK_STEPS = 256  # a longer block runs in chunks


@cython.final
cdef class StreamState:
    """The recurrent states and convolution histories of one stream, from `Frozen.create_state`."""

    def __init__(self) -> None:
        raise TypeError("a StreamState comes from Frozen.create_state()")

    def reset(self) -> None:
        """Start a new stream."""
        lock_state(self)
        if self.memory is not None:
            memset(cnp.PyArray_DATA(self.memory), 0, cnp.PyArray_NBYTES(self.memory))
        unlock(&self.is_locked)


cdef inline int lock_state(StreamState state) except -1:
    if not try_lock(&state.is_locked):
        raise RuntimeError("state is in use by another thread: create one state per stream")
    return 0


cdef int advance_state(StreamRunner runner, StreamState state, cnp.ndarray x, cnp.ndarray out,
                       Py_ssize_t step_count) except -1:
    """`x` and `out` are contiguous, and hold `step_count` packed rows."""
    cdef char* source = <char*>cnp.PyArray_DATA(x)
    cdef char* target = <char*>cnp.PyArray_DATA(out)
    cdef void* memory = cnp.PyArray_DATA(state.memory)
    cdef Py_ssize_t failed_step
    if source < target + cnp.PyArray_NBYTES(out) and target < source + cnp.PyArray_NBYTES(x):
        x = x.copy()
        source = <char*>cnp.PyArray_DATA(x)
    lock_state(state)
    if step_count * runner.block_plan.cycles_per_row < <int>MIN_CYCLES_TO_RELEASE_GIL:
        failed_step = runner.process(memory, source, target, step_count)
    else:
        with nogil:
            failed_step = runner.process(memory, source, target, step_count)
    unlock(&state.is_locked)
    return runner.check_plan.raise_error(failed_step) if failed_step >= 0 else 0


cdef inline tuple drop_single_feature(tuple shape):
    return () if shape == (1,) else shape


cdef tuple match_block(Streamer streamer, list arrays):
    """Return the step count, and each output's shape in the form of the inputs."""
    shapes = [array.shape for array in arrays]
    # A block is tried first, so that the last sample of a 1-d signal gives a block too.
    for step_axis in shapes[0][:1], ():
        for shape, step_shape in zip(shapes, streamer.input_shapes):
            if shape != step_axis + step_shape and (shape != step_axis or step_shape != (1,)):
                break
        else:
            output_shapes = streamer.output_shapes
            if (1,) in streamer.input_shapes and shapes.count(step_axis) == len(shapes):
                output_shapes = [drop_single_feature(shape) for shape in output_shapes]
            return math.prod(step_axis), [step_axis + shape for shape in output_shapes]
    unflatten = streamer.runtime.input_structure.unflatten
    raise ValueError(f"block must have shape {unflatten(streamer.snapshot.input_shapes)}, where "
                     f"None is the step count, or be one step; got {unflatten(shapes)}")


cdef cnp.ndarray pack_steps(Streamer streamer, list arrays, Py_ssize_t step_count,
                            Py_ssize_t row_bytes):
    widths = [math.prod(shape) for shape in streamer.input_shapes]
    dtype = np.dtype(f"f{row_bytes // sum(widths)}")
    if len(arrays) == 1:
        return as_contiguous_array(arrays[0], dtype)
    rows = np.empty((step_count, sum(widths)), dtype)
    return np.concatenate([x.reshape(step_count, width) for x, width in zip(arrays, widths)], 1,
                          out=rows, casting="unsafe")


cdef int process_arrays(Streamer streamer, StreamRunner runner, StreamState state, list arrays,
                        list outputs, Py_ssize_t step_count) except -1:
    x = arrays[0]
    if len(arrays) > 1 or not is_contiguous_array(x, streamer.predictor.dtype.type_num):
        x = pack_steps(streamer, arrays, step_count, runner.input_row_bytes)
    if len(outputs) == 1:
        return advance_state(runner, state, x, outputs[0], step_count)
    widths, start = [math.prod(shape) for shape in streamer.output_shapes], 0
    rows = allocate_batch(step_count, (sum(widths),), streamer.predictor.dtype)
    advance_state(runner, state, x, rows, step_count)
    for y, width in zip(outputs, widths):
        y.reshape(step_count, width)[...] = rows[:, start:start + width]
        start += width
    return 0


@cython.final
cdef class Streamer:
    """Streams for a `Frozen`. Its states hold no plans: each call acquires a runner."""

    def __cinit__(self, snapshot: Snapshot, Executor executor not None: Executor) -> None:
        self.snapshot, self.runtime = snapshot, snapshot.network._runtime
        self.predictor = Predictor(snapshot.trace_step, snapshot.network.dtype, True, executor)
        self.input_shapes = tuple([shape[1:] for shape in snapshot.input_shapes])
        self.output_shapes = tuple([shape[1:] for shape in snapshot.output_shapes])
        self.idle_runners = [], []

    cdef Signature get_signature(self, bint is_wide):
        return self.predictor.get_signature(self.input_shapes, (is_wide,))

    cdef StreamRunner acquire_runner(self, bint is_wide):
        cdef list idle_runners = self.idle_runners[is_wide]
        with cython.critical_section(self):
            runner = idle_runners.pop() if idle_runners else None
        if runner is None:
            runner = StreamRunner(self.predictor, self.get_signature(is_wide), BLOCK_STEPS)
        return runner

    cdef int release_runner(self, StreamRunner runner, bint is_wide) except -1:
        with cython.critical_section(self):
            (<list>self.idle_runners[is_wide]).append(runner)
        return 0

    cdef StreamState create_state(self):
        cdef StreamRunner runner = self.acquire_runner(False)
        self.release_runner(runner, False)
        cdef StreamState state = StreamState.__new__(StreamState)
        state.memory, state.streamer = allocate((runner.step_plan.state_bytes,), np.uint8), self
        return state

    cdef object process(self, object block, StreamState state, object out):
        if state.streamer is not self:
            raise ValueError("state belongs to another frozen network")
        cdef cnp.dtype dtype = self.predictor.dtype
        cdef bint is_wide = False
        if self.runtime.is_unstructured and is_contiguous_array(block, dtype.type_num):
            arrays = [block]
        else:
            arrays = self.snapshot.network._read_inputs(block)
            is_wide = any(find_wide_arrays(arrays, dtype))
        step_count, shapes = match_block(self, arrays)
        if out is None:
            outputs = [allocate_batch(-1, shape, dtype) for shape in shapes]
        else:
            outputs = validate_out(out, self.runtime.output_structure, shapes, dtype)
        cdef StreamRunner runner = self.acquire_runner(is_wide)
        try:
            process_arrays(self, runner, state, arrays, outputs, step_count)
        finally:
            self.release_runner(runner, is_wide)
        if out is not None:
            return out
        if self.runtime.is_unstructured:
            return outputs[0]
        return self.runtime.output_structure.unflatten(outputs)
