"""From the batches that users pass to the `TrainingStep` that runs them."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cynn.graph.precision import center_before_narrowing
from cynn.training.data import check_finite, convert_batch
from cynn.training.input_checks import check_finite_inputs
from cynn.training.losses import validate_row_weights
from cynn.training.objective import Losses, LossWeights, Objective

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals

from cynn.engine.arrays cimport as_contiguous_array, exceeds_float32, has_shape
from cynn.engine.plan cimport MIN_CYCLES_TO_RELEASE_GIL, round_up_capacity
from cynn.engine.threads cimport get_thread_limit
from cynn.layers.predictor cimport find_wide_arrays
from cynn.training.gathering cimport gather_rows, prefetch_rows
from cynn.training.optimizers cimport DONE, NOT_FINITE, RAISED, StepStatus
from cynn.training.training_step cimport Totals

cnp.import_array()

cdef enum:
    # Indices of a step's cache key.
    SHAPES, IS_WIDE, INTEGER_TARGETS, CAPACITY, THREADS, MODES

cdef enum:
    STACK_BUFFERS = 16


cdef inline bint is_numeric_array(object x) noexcept:
    return cnp.PyArray_CheckExact(x) and (cnp.PyArray_ISFLOAT(<cnp.ndarray>x)
                                          or cnp.PyArray_ISINTEGER(<cnp.ndarray>x))


cdef inline cnp.ndarray allocate_pointers(cnp.npy_intp count):
    return cnp.PyArray_SimpleNew(1, &count, cnp.NPY_INTP)


cdef class StepRunner:
    """The compiled part of `Trainer`.

    Its private methods take a batch as a list of numeric arrays: the inputs, the targets, and then
    any weights.
    """

    def __init__(self, network: Layer, loss: Losses, optimizer: Optimizer,
                 loss_weights: LossWeights = None) -> None:
        if self._options is not None:
            raise RuntimeError("this Trainer is already built")
        self._objective = Objective(network, loss, loss_weights)
        self.network, self.optimizer, self.dtype = network, optimizer, network.dtype
        self.loss, self.loss_weights = copy_structure(loss), copy_structure(loss_weights)
        self.runtime, self.lock = network._runtime, network._get_try_lock(optimizer)
        self.is_unstructured = self.runtime.is_unstructured
        self.input_count = self.runtime.input_structure.leaf_count
        self.array_count = self.input_count + len(self._objective.terms)
        self._executor, self._options = Executor(), TrainingOptions()

    def step(self, x: Any, y: Any, weights: ArrayLike | None = None) -> float:
        """Take one optimizer step on a batch, in training mode.

        Parameters
        ----------
        x, y : array_like, or a list or dict of them
            Inputs and targets, with a row for each sample.
        weights : array_like, optional
            Each row's loss is multiplied by its weight, as given. They may be negative.

        Returns
        -------
        float
            The loss before the update.

        Raises
        ------
        FloatingPointError
            If the loss or a gradient is not finite. Nothing is changed then.
        """
        if self._options is None:
            raise RuntimeError("this Trainer was never built: call Trainer.__init__")
        if self.is_unstructured and is_numeric_array(x) and is_numeric_array(y) and (
                weights is None or is_numeric_array(weights)):
            return self._step([x, y] if weights is None else [x, y, weights], 1)
        allows_empty = self._options.all_reduce is not None
        loss = self._step(convert_batch(self._objective, x, y, weights, allows_empty).arrays, 1)
        self._objective.record_columns(x, y)
        return loss

    cdef int check_arrays(self, list arrays) except -1:
        if self._options is None or not 0 <= len(arrays) - self.array_count <= 1:
            raise ValueError(f"expected {self.array_count} arrays and optional weights")
        cdef cnp.ndarray array = <cnp.ndarray?>arrays[0]
        cdef Py_ssize_t rows = cnp.PyArray_DIM(array, 0) if cnp.PyArray_NDIM(array) else -1, index
        for index in range(self.array_count):
            array = <cnp.ndarray?>arrays[index]
            if (rows < (self._options.all_reduce is None) or not cnp.PyArray_NDIM(array)
                    or cnp.PyArray_DIM(array, 0) != rows):
                shapes = " and ".join([str(entry.shape) for entry in arrays[:self.array_count]])
                raise ValueError("x and y must have the same number of rows, and at least one; got "
                                 f"shapes {shapes}")
        if len(arrays) > self.array_count:
            arrays[self.array_count] = validate_row_weights(arrays[self.array_count], rows)
        return 0

    cdef TrainingStep get_step(self, list arrays, tuple integer_targets, Py_ssize_t rows):
        """The caller holds the lock. `integer_targets` defaults to what the dtypes say."""
        cdef Py_ssize_t capacity = round_up_capacity(rows)
        modes = self.runtime.get_modes(False)
        if not matches_key(self, arrays, integer_targets, capacity, modes):
            key = (
                tuple([array.shape[1:] for array in arrays]), find_wide_arrays(arrays, self.dtype),
                integer_targets or tuple([y.dtype.kind != "f"
                                          for y in arrays[self.input_count:self.array_count]]),
                capacity, get_thread_limit(), modes)
            step = self._executor.get_entry(key)
            if step is None:
                is_weighted = len(arrays) > self.array_count
                graph, output_shapes = self._objective.trace_training(
                    key[SHAPES][:self.array_count], key[INTEGER_TARGETS], is_weighted)
                step = TrainingStep(self, center_before_narrowing(graph, key[IS_WIDE]),
                                    output_shapes, is_weighted, capacity, key[THREADS],
                                    self._executor.shared_arrays)
                self._executor.add_entry(key, step)
            self.last_step, self.last_key = <TrainingStep>step, key
        if rows:
            self.last_step.plan.check_rows(rows)
        return self.last_step

    cpdef double _step(self, list arrays, double lr_factor, bint updates=True) except? -1:
        """Without `updates`, only compute the gradients, for `_get_last_gradients`."""
        self.check_arrays(arrays)
        cdef Py_ssize_t rows = cnp.PyArray_DIM(<cnp.ndarray>arrays[0], 0), index
        cdef const char* stack_buffers[STACK_BUFFERS]
        cdef const char** buffers = stack_buffers
        cdef TrainingStep step
        if len(arrays) > STACK_BUFFERS:
            table = allocate_pointers(len(arrays))
            buffers = <const char**>cnp.PyArray_DATA(table)
        self.lock.acquire()
        try:
            step = self.get_step(arrays, None, rows)
            converted = [as_contiguous_array(arrays[index], step.dtypes[index])
                         for index in range(len(arrays))]
            for index in range(len(arrays)):
                buffers[index] = <char*>cnp.PyArray_DATA(<cnp.ndarray>converted[index])
            try:
                return self.run(step, buffers, rows, lr_factor, updates)
            except FloatingPointError as error:
                divergence = error
        finally:
            self.lock.release()
        self._check_values(converted, step.output_shapes)
        raise divergence

    def _check_values(self, arrays: list[NDArray[Any]], output_shapes: list[Any]) -> None:
        """Raise ValueError if the data, rather than divergence, made a step fail."""
        objective = self._objective
        check_finite_inputs(self.network, arrays[:self.input_count])
        for term, name, y, shape in zip(objective.terms, objective.target_names,
                                        arrays[self.input_count:], output_shapes):
            term.loss._check_targets(y, shape, 0, name)
        for weights in arrays[self.array_count:]:
            check_finite("weights", weights)

    cdef double run(self, TrainingStep step, const char** buffers, Py_ssize_t rows,
                    double lr_factor, bint updates) except? -1:
        cdef Totals totals
        cdef StepStatus status
        cdef Py_ssize_t index
        for index in range(len(step.dtypes)):
            step.plan.bind(index, buffers[index])
        workspace = self._executor.acquire_workspace(step.plan)
        try:
            if step.plan.locks:
                status = run_with_python(step, rows, lr_factor, updates, &totals)
            elif rows * step.plan.cycles_per_row < <int>MIN_CYCLES_TO_RELEASE_GIL:
                status = run_step(step, rows, lr_factor, updates, &totals)
            else:
                with nogil:
                    status = run_step(step, rows, lr_factor, updates, &totals)
        finally:
            self._executor.release_workspace(workspace)
        if status == RAISED:
            step.raise_error()
        if status == NOT_FINITE:
            raise FloatingPointError(
                f"training diverged at step {self._options.steps + 1}: the loss ({totals.loss:g}) "
                "or a gradient is not finite, or too large. The network is as it was before that "
                "step. Try a lower learning rate, clip_norm or standardised data")
        return totals.loss

    def _get_last_gradients(self) -> list[tuple[Layer, Parameter, NDArray[Any]]]:
        """The sums over the rows from the last `_step`, in each parameter's storage order."""
        with self.lock:
            return self.last_step.plan.gradients.entries

    def _copy_last_statistics(self) -> None:
        """Set the running statistics to those of the last `_step`'s batch."""
        with self.lock:
            for (_, parameter), value in self.last_step.plan.gradients.statistic_views.items():
                parameter.storage[...] = value

    def _plan_step(self, list arrays not None: list[NDArray[Any]], rows: int) -> tuple[Any, ...]:
        """For batches like this: the losses' shapes, the dtypes, `min_rows` and a row's cycles."""
        cdef TrainingStep step
        self.check_arrays(arrays)
        with self.lock:
            step = self.get_step(arrays, None, max(rows, 2))
        return step.output_shapes, step.dtypes, step.plan.min_rows, step.plan.cycles_per_row

    def _run_batches(self, list arrays not None: list[NDArray[Any]],
                     tuple integer_targets: tuple[bool, ...] | None,
                     const Py_ssize_t[::1] order: NDArray[Any] | None,
                     const Py_ssize_t[::1] bounds not None: NDArray[Any],
                     const double[::1] lr_factors not None: NDArray[Any]) -> float:
        """Step on the rows order[bounds[i]:bounds[i + 1]] for each i. Return the summed loss.

        The caller has checked the indices. Without `order`, the rows are read in place.
        """
        self.check_arrays(arrays)
        cdef Py_ssize_t count = len(arrays), max_rows = 0, batch, start, rows, index
        for batch in range(bounds.shape[0] - 1):
            max_rows = max(max_rows, bounds[batch + 1] - bounds[batch])
        cdef TrainingStep step
        with self.lock:
            step = self.get_step(arrays, integer_targets, max_rows)
        sources = [as_contiguous_array(x, dtype) for x, dtype in zip(arrays, step.dtypes)]
        batches = [np.empty((0 if order is None else max_rows, *x.shape[1:]), x.dtype)
                   for x in sources]
        cdef const Py_ssize_t[::1] row_bytes = np.array(
            [math.prod(x.shape[1:]) * x.itemsize for x in sources], np.intp)
        table = allocate_pointers(count)
        cdef const char** buffers = <const char**>cnp.PyArray_DATA(table)
        cdef const char* source
        cdef double total = 0
        for batch in range(bounds.shape[0] - 1):
            start, rows = bounds[batch], bounds[batch + 1] - bounds[batch]
            for index in range(count if rows else 0):
                source = <char*>cnp.PyArray_DATA(<cnp.ndarray>sources[index])
                if order is None:
                    buffers[index] = source + start * row_bytes[index]
                    continue
                buffers[index] = <char*>cnp.PyArray_DATA(<cnp.ndarray>batches[index])
                gather_rows(source, &order[start], rows, row_bytes[index], <char*>buffers[index])
                if batch + 2 < bounds.shape[0]:
                    prefetch_rows(source, &order[start] + rows,
                                  bounds[batch + 2] - bounds[batch + 1], row_bytes[index])
            self.lock.acquire()
            try:
                step = self.get_step(arrays, integer_targets, rows)
                total += rows * self.run(step, buffers, rows, lr_factors[batch], True)
            finally:
                self.lock.release()
            PyErr_CheckSignals()
        return total


cdef object copy_structure(object value):
    return dict(value) if hasattr(value, "keys") else list(value) if isinstance(
        value, (list, tuple)) else value


cdef bint matches_key(StepRunner runner, list arrays, tuple integer_targets, Py_ssize_t capacity,
                      bytes modes) except -1:
    """Whether the last step fits, without building a key."""
    cdef tuple key = runner.last_key
    if (key is None or runner.last_step.plan.capacity != capacity or key[MODES] != modes
            or runner.last_step.plan.threads != get_thread_limit()
            or len(<tuple>key[SHAPES]) != len(arrays)
            or (integer_targets is not None and integer_targets != key[INTEGER_TARGETS])):
        return False
    cdef bint is_float32 = runner.dtype.type_num == cnp.NPY_FLOAT
    cdef cnp.ndarray array
    cdef Py_ssize_t index
    for index, array in enumerate(arrays):
        if not has_shape(array, 1, (<tuple>key[SHAPES])[index]) or (
                (is_float32 and exceeds_float32(array.descr))
                != ((<tuple>key[IS_WIDE])[index] is True)):
            return False
        if integer_targets is None and runner.input_count <= index < runner.array_count and (
                cnp.PyArray_ISFLOAT(array)
                == ((<tuple>key[INTEGER_TARGETS])[index - runner.input_count] is True)):
            return False
    return True


cdef inline StepStatus run_step(TrainingStep step, Py_ssize_t rows, double lr_factor, bint updates,
                                Totals* totals) noexcept nogil:
    if updates:
        return step.run(rows, lr_factor, &totals.loss)
    return step.compute_gradients(rows, totals)


cdef StepStatus run_with_python(TrainingStep step, Py_ssize_t rows, double lr_factor, bint updates,
                                Totals* totals) except *:
    cdef StepStatus status
    with ExitStack() as stack:  # a predict call must not come between forward and backward
        for lock in step.plan.locks:
            stack.enter_context(lock)
        # A Python layer changes its running statistics at once, not when the step commits.
        backups = [(parameter.storage, parameter.storage.copy())
                   for node in step.plan.graph.nodes if node.requirements.requires_gil
                   for parameter in node.operation._get_parameters() if not parameter.trained]
        with nogil:
            status = run_step(step, rows, lr_factor, updates, totals)
        for storage, backup in backups if status != DONE else ():
            storage[...] = backup
    return status
