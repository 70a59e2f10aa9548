"""Call a frozen network from compiled code.

Cython code cimports embed.pxd. C, C++ and Fortran import the table in `API_CAPSULE` through the
files in `cynn.get_include()`, cffi casts `API_ADDRESS` to it, and Numba and ctypes call
`get_ctypes_function`. `PREDICT_ADDRESS` and `PREDICT_CAPSULE` hold `predict` alone.
"""

import ctypes
import math
from typing import Any

import numpy as np

from cynn.arguments import validate_choice, validate_integer, validate_sample_shape
from cynn.engine.arrays import allocate
from cynn.inference.frozen import Frozen
from cynn.inference.packing import pack_inputs

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.math cimport NAN

from cynn.engine.locks cimport TryLock
from cynn.engine.plan cimport round_up_capacity
from cynn.engine.system cimport try_lock, unlock
from cynn.inference.workspace cimport Workspace as InferenceWorkspace
from cynn.training cimport optimizers
from cynn.training.step_runner cimport StepRunner
from cynn.training.training_step cimport TrainingStep

cnp.import_array()

PREDICT_ADDRESS: int = <size_t>&predict_raw
PREDICT_CAPSULE: Any = PyCapsule_New(<void*>&predict_raw, "cynn.embed.PREDICT_CAPSULE", NULL)


# A handle is a counted reference to a Python object.

cdef void* create_handle(object owner) noexcept:
    Py_INCREF(owner)
    return <void*>owner


cdef void release_handle(void* handle) noexcept:
    if handle:
        Py_DECREF(<object>handle)


@cython.final
cdef class _OpenNetwork:
    cdef object frozen
    cdef Py_ssize_t input_width, output_width


cdef Network* open_network(object frozen) except NULL:
    if not isinstance(frozen, Frozen):
        raise ValueError("expected a frozen network, from net.freeze(shape); got "
                         f"{type(frozen).__name__}")
    cdef _OpenNetwork handle = _OpenNetwork()
    handle.frozen = frozen
    first_axis = int(frozen._snapshot.has_open_axes)
    if first_axis:
        frozen.create_state()  # raises unless it streams
    handle.input_width = sum([math.prod(shape[first_axis:])
                              for shape in frozen._snapshot.input_shapes])
    handle.output_width = sum([math.prod(shape[first_axis:])
                               for shape in frozen._snapshot.output_shapes])
    return <Network*>create_handle(handle)


cdef void close_network(Network* network) noexcept:
    release_handle(network)


cdef Py_ssize_t input_size(const Network* network) noexcept nogil:
    return (<_OpenNetwork><void*>network).input_width if network else 0


cdef Py_ssize_t output_size(const Network* network) noexcept nogil:
    return (<_OpenNetwork><void*>network).output_width if network else 0


cdef Workspace* open_workspace(const Network* network, Py_ssize_t rows) except NULL:
    if not network:
        raise ValueError("the network handle is NULL")
    return <Workspace*>create_handle((<_OpenNetwork><void*>network).frozen.workspace(rows))


cdef void close_workspace(Workspace* workspace) noexcept:
    release_handle(workspace)


@cython.final
cdef class _OpenLearner:
    cdef TrainingStep step
    cdef TryLock lock
    cdef cnp.ndarray workspace
    cdef Py_ssize_t width, target_width, itemsize


cdef Learner* open_learner(object trainer, object sample_shape, object target_shape,
                           Py_ssize_t rows) except NULL:
    if not isinstance(trainer, StepRunner) or trainer._options is None:
        raise ValueError(f"expected a Trainer, got {type(trainer).__name__}")
    network, objective = trainer.network, trainer._objective
    shapes = network._read_sample_shapes(sample_shape)
    target_shapes = [validate_sample_shape(y) for y in objective.flatten_targets(target_shape)]
    graph, output_shapes = objective.trace_training([*shapes, *target_shapes],
                                                    [False] * len(target_shapes), False)
    graph = pack_inputs(graph, [len(shapes), len(target_shapes)])
    cdef _OpenLearner learner = _OpenLearner()
    learner.lock = network._get_try_lock(trainer.optimizer)
    with learner.lock:
        learner.step = TrainingStep(trainer, graph, output_shapes, False,
                                    round_up_capacity(validate_integer("rows", rows)), 1)
    python_names = [node.operation.name for node in learner.step.plan.graph.nodes
                    if node.requirements.requires_gil]
    python_names += [trainer.optimizer.name] * learner.step.update.is_python
    python_names += ["cynn.mpi"] * (learner.step.options.all_reduce is not None)
    if python_names:
        raise ValueError(f"{python_names[0]} needs the GIL, so this Trainer cannot be embedded")
    learner.width, learner.target_width = [x.value.width for x in graph.inputs]
    learner.itemsize = network.dtype.itemsize
    learner.workspace = allocate((learner.step.plan.workspace_bytes,), np.uint8)
    learner.step.plan.attach(cnp.PyArray_DATA(learner.workspace), NULL)
    return <Learner*>create_handle(learner)


cdef void close_learner(Learner* learner) noexcept:
    release_handle(learner)


cdef struct Buffer:
    const char* data
    Py_ssize_t size


cdef inline Py_ssize_t count_rows(Py_ssize_t size, Py_ssize_t width) noexcept nogil:
    return 1 if size == width else size // width


cdef inline Status check_buffer(Buffer buffer, Py_ssize_t expected_size) noexcept nogil:
    if buffer.size != expected_size or buffer.size < 0:
        return WRONG_SIZE
    return NULL_POINTER if buffer.size and not buffer.data else OK


cdef inline bint buffers_overlap(Buffer a, Buffer b, int itemsize) noexcept nogil:
    return a.data < b.data + b.size * itemsize and b.data < a.data + a.size * itemsize


cdef Status fill_with_nan(Status status, Buffer result, int itemsize) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(result.size if result.data else 0):
        if itemsize == 4:
            (<float*>result.data)[i] = NAN
        elif itemsize == 8:
            (<double*>result.data)[i] = NAN
    return status


cdef enum Task:
    PREDICT, PROCESS, VJP, JACOBIAN


cdef inline Status validate_and_run(InferenceWorkspace memory, Task task, int itemsize, Buffer x,
                                    Buffer next_grad, Buffer result) noexcept nogil:
    if task != PREDICT and (task == PROCESS) != (memory.stream is not None):
        return UNSUPPORTED
    if itemsize != memory.itemsize:
        return WRONG_DTYPE
    cdef Py_ssize_t rows = count_rows(x.size, memory.width)
    cdef Py_ssize_t result_width = ((1 if task <= PROCESS else memory.width)
                                    * (1 if task == VJP else memory.out_width))
    cdef Status status = check_buffer(x, rows * memory.width)
    if status == OK:
        status = check_buffer(result, rows * result_width)
    if status == OK and task == VJP:
        status = check_buffer(next_grad, rows * memory.out_width)
    if status != OK:
        return status
    if buffers_overlap(x, result, itemsize) or (task == VJP
                                                and buffers_overlap(next_grad, result, itemsize)):
        return OVERLAP
    if not try_lock(&memory.is_locked):
        return IN_USE
    cdef Py_ssize_t failed_row
    if task == PREDICT and memory.stream is None:
        failed_row = memory.predict(x.data, <char*>result.data, rows)
    elif task == PREDICT:
        failed_row = memory.predict_sequence(x.data, <char*>result.data, rows)
    elif task == PROCESS:
        failed_row = memory.process(x.data, <char*>result.data, rows)
    elif task == VJP:
        failed_row = memory.compute_vjp(x.data, next_grad.data, <char*>result.data, rows)
    else:
        failed_row = memory.compute_jacobian(x.data, <char*>result.data, rows)
    if failed_row >= 0:
        memory.clear_errors()
    unlock(&memory.is_locked)
    return OK if failed_row < 0 else INVALID_INDEX


cdef inline Status run_task(Workspace* workspace, Task task, int itemsize, Buffer x,
                            Buffer next_grad, Buffer result) noexcept nogil:
    cdef Status status = NULL_POINTER
    if workspace:
        status = validate_and_run(<InferenceWorkspace><void*>workspace, task, itemsize, x,
                                  next_grad, result)
    return OK if status == OK else fill_with_nan(status, result, itemsize)


cdef Status predict_raw(Workspace* workspace, int itemsize, const void* x, Py_ssize_t x_size,
                        void* out, Py_ssize_t out_size) noexcept nogil:
    return run_task(workspace, PREDICT, itemsize, Buffer(<char*>x, x_size), Buffer(NULL, 0),
                    Buffer(<char*>out, out_size))


cdef Status vjp_raw(Workspace* workspace, int itemsize, const void* x, Py_ssize_t x_size,
                    const void* next_grad, Py_ssize_t next_grad_size, void* grad,
                    Py_ssize_t grad_size) noexcept nogil:
    return run_task(workspace, VJP, itemsize, Buffer(<char*>x, x_size),
                    Buffer(<char*>next_grad, next_grad_size), Buffer(<char*>grad, grad_size))


cdef Status jacobian_raw(Workspace* workspace, int itemsize, const void* x, Py_ssize_t x_size,
                         void* result, Py_ssize_t result_size) noexcept nogil:
    return run_task(workspace, JACOBIAN, itemsize, Buffer(<char*>x, x_size), Buffer(NULL, 0),
                    Buffer(<char*>result, result_size))


cdef Status process_raw(Workspace* workspace, int itemsize, const void* x, Py_ssize_t x_size,
                        void* out, Py_ssize_t out_size) noexcept nogil:
    return run_task(workspace, PROCESS, itemsize, Buffer(<char*>x, x_size), Buffer(NULL, 0),
                    Buffer(<char*>out, out_size))


cdef Status reset_state_raw(Workspace* workspace) noexcept nogil:
    if not workspace:
        return NULL_POINTER
    if (<InferenceWorkspace><void*>workspace).stream is None:
        return UNSUPPORTED
    if not try_lock(&(<InferenceWorkspace><void*>workspace).is_locked):
        return IN_USE
    (<InferenceWorkspace><void*>workspace).reset_state()
    unlock(&(<InferenceWorkspace><void*>workspace).is_locked)
    return OK


cdef inline Status run_step(_OpenLearner learner, int itemsize, Buffer x, Buffer y,
                            double* loss) noexcept nogil:
    if itemsize != learner.itemsize:
        return WRONG_DTYPE
    cdef Py_ssize_t rows = count_rows(x.size, learner.width)
    if not learner.step.plan.min_rows <= rows <= learner.step.plan.capacity:
        return WRONG_SIZE
    cdef Status status = check_buffer(x, rows * learner.width)
    if status == OK:
        status = check_buffer(y, rows * learner.target_width)
    if status != OK:
        return status
    if not learner.lock.try_acquire():
        return IN_USE
    learner.step.plan.bind(0, x.data)
    learner.step.plan.bind(1, y.data)
    cdef optimizers.StepStatus step_status = learner.step.run(rows, 1, loss)
    if step_status == optimizers.RAISED:  # without Python operations, only an index check fails
        learner.step.plan.clear_index_errors()
        learner.step.plan.take_loss()
    learner.lock.release()
    if step_status == optimizers.DONE:
        return OK
    return INVALID_INDEX if step_status == optimizers.RAISED else NOT_FINITE


cdef Status step_raw(Learner* learner, int itemsize, const void* x, Py_ssize_t x_size,
                     const void* y, Py_ssize_t y_size, double* loss) noexcept nogil:
    cdef double value = NAN
    cdef Status status = NULL_POINTER
    if learner:
        status = run_step(<_OpenLearner><void*>learner, itemsize, Buffer(<char*>x, x_size),
                          Buffer(<char*>y, y_size), &value)
    if loss:
        loss[0] = value if status == OK else NAN
    return status


# The table that include/cynn_api.h declares. Its callers may not hold the GIL.

cdef object as_object(void* pointer):
    return <object>pointer if pointer else None


cdef Network* open_network_with_gil(void* frozen) except NULL with gil:
    return open_network(as_object(frozen))


cdef Workspace* open_workspace_with_gil(const Network* network,
                                        Py_ssize_t rows) except NULL with gil:
    return open_workspace(network, rows)


cdef Learner* open_learner_with_gil(void* trainer, void* sample_shape, void* target_shape,
                                    Py_ssize_t rows) except NULL with gil:
    return open_learner(as_object(trainer), as_object(sample_shape), as_object(target_shape), rows)


cdef void close_with_gil(void* handle) noexcept with gil:
    release_handle(handle)


cdef dict list_functions():
    """Each function's address and ctypes prototype, in the table's order."""
    pointer, size, status = ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
    instance, array = ctypes.py_object, (pointer, size)
    close = <size_t>&close_with_gil, ctypes.CFUNCTYPE(None, pointer)
    compute_type = ctypes.CFUNCTYPE(status, pointer, ctypes.c_int, *array, *array)
    return {
        "open_network": (<size_t>&open_network_with_gil, ctypes.PYFUNCTYPE(pointer, instance)),
        "close_network": close,
        "open_workspace": (<size_t>&open_workspace_with_gil,
                           ctypes.PYFUNCTYPE(pointer, pointer, size)),
        "close_workspace": close,
        "open_learner": (<size_t>&open_learner_with_gil,
                         ctypes.PYFUNCTYPE(pointer, instance, instance, instance, size)),
        "close_learner": close,
        "input_size": (<size_t>&input_size, ctypes.CFUNCTYPE(size, pointer)),
        "output_size": (<size_t>&output_size, ctypes.CFUNCTYPE(size, pointer)),
        "predict": (<size_t>&predict_raw, compute_type),
        "vjp": (<size_t>&vjp_raw,
                ctypes.CFUNCTYPE(status, pointer, ctypes.c_int, *array, *array, *array)),
        "jacobian": (<size_t>&jacobian_raw, compute_type),
        "step": (<size_t>&step_raw,
                 ctypes.CFUNCTYPE(status, pointer, ctypes.c_int, *array, *array, pointer)),
        "process": (<size_t>&process_raw, compute_type),
        "reset_state": (<size_t>&reset_state_raw, ctypes.CFUNCTYPE(status, pointer)),
    }


cdef dict FUNCTIONS = list_functions()
cdef size_t[15] API_TABLE
API_TABLE = [sizeof(API_TABLE)] + [entry[0] for entry in FUNCTIONS.values()]

API_ADDRESS: int = <size_t>&API_TABLE[0]
API_CAPSULE: Any = PyCapsule_New(&API_TABLE[0], "cynn.embed.API_CAPSULE", NULL)


def get_ctypes_function(name: str) -> Any:
    """Return a function of cynn_api.h with its ctypes prototype.

    Numba can call the result in nopython mode, except for the three open functions.

    Parameters
    ----------
    name : str
        Such as "predict".
    """
    address, prototype = FUNCTIONS[validate_choice("name", name, FUNCTIONS)]
    return prototype(address)
