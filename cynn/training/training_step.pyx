"""One training step: forward, loss, backward and update, with no Python between them."""

from collections.abc import Hashable, MutableMapping
from typing import Any

import numpy as np

from cynn.graph.ir import Graph, Mode, PlanOptions
from cynn.graph.planner import make_plan
from cynn.layers.python_layer import check_unregistered_layers

cimport cython
from libc.math cimport isfinite, sqrt

from cynn.engine.gradient_buffer cimport EXTRA_ELEMENTS, GradientBuffer, SquaredNorms
from cynn.engine.plan cimport FIRST_EXTERNAL
from cynn.engine.team cimport run_with_team
from cynn.engine.threads cimport finish_tuned_call, start_tuned_call
from cynn.training.optimizers cimport DONE, NOT_FINITE, RAISED


@cython.final
cdef class TrainingOptions:
    pass


cdef double sum_weights(const void* weights, Py_ssize_t rows, Py_ssize_t itemsize) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t row
    for row in range(rows):
        total += (<const float*>weights)[row] if itemsize == 4 else (<const double*>weights)[row]
    return total


cdef struct StepTask:
    void* step
    Py_ssize_t rows
    double lr_factor
    double* loss
    StepStatus status


cdef void run_step_task(void* data, int _index) noexcept nogil:
    cdef StepTask* task = <StepTask*>data
    task.status = (<TrainingStep>task.step).train(task.rows, task.lr_factor, task.loss)


@cython.final
cdef class TrainingStep(CacheEntry):
    """A Trainer's step for one kind of batch. `graph` ends in the losses."""

    def __cinit__(self, trainer: StepRunner, graph: Graph, list output_shapes: list[Any],
                  is_weighted: bool, capacity: int, threads: int,
                  shared_arrays: MutableMapping[Hashable, Any] | None = None) -> None:
        network = trainer.network
        for layer in network._runtime.layers:
            check_unregistered_layers(layer)
        self.plan = make_plan(graph, PlanOptions(Mode.TRAIN, network.dtype, capacity, threads),
                              shared_arrays)
        cdef GradientBuffer gradients = self.plan.gradients
        if not gradients.entries:
            raise ValueError(f"{network.name} has no trainable parameters that the loss depends on")
        self.update = Update(trainer.optimizer, gradients.entries, network.dtype,
                             gradients.partition_count)
        self.options, self.output_shapes = trainer._options, output_shapes
        self.dtypes = tuple([tensor.value.dtype for tensor in graph.inputs])
        self.weights_index = FIRST_EXTERNAL + len(graph.inputs) - 1 if is_weighted else -1
        self.nbytes = self.plan.nbytes

    cdef StepStatus run(self, Py_ssize_t rows, double lr_factor, double* loss) noexcept nogil:
        cdef StepTask task = StepTask(<void*>self, rows, lr_factor, loss, DONE)
        cdef bint is_tuned = self.plan.tuner.enabled and rows
        cdef bint uses_team = (self.plan.allows_team and not self.update.is_python
                               and self.options.all_reduce is None)
        if is_tuned:
            start_tuned_call(&self.plan.tuner)
        run_with_team(run_step_task, &task, self.plan.max_task_count if uses_team else 1)
        if is_tuned:
            finish_tuned_call(&self.plan.tuner, rows)
        return task.status

    cdef StepStatus train(self, Py_ssize_t rows, double lr_factor, double* loss) noexcept nogil:
        cdef Totals totals
        cdef double clip_factor = 1
        cdef StepStatus status = self.compute_gradients(rows, &totals)
        if status == DONE:
            if self.options.clip_norm:  # PyTorch's rule
                clip_factor = min(1., self.options.clip_norm / (totals.norm + 1e-6))
            status = self.update.run(clip_factor / totals.divisor, clip_factor * totals.norm,
                                     lr_factor)
        if status == DONE:
            self.plan.run_commit()
            self.options.steps += 1
        loss[0] = totals.loss
        return status

    cdef StepStatus compute_gradients(self, Py_ssize_t rows, Totals* totals) noexcept nogil:
        totals[0] = Totals(0, rows, 0)
        if rows and self.plan.run_forward_and_backward(rows):  # the losses lie between the two
            return RAISED
        cdef double loss_sum = self.plan.take_loss()
        cdef bint is_distributed = self.options.all_reduce is not None
        if is_distributed:
            self.plan.gradients.reduce()
            if not self.reduce_over_ranks(&loss_sum, &totals.divisor):
                return RAISED
        elif self.weights_index >= 0 and self.options.divide_by_weights:
            totals.divisor = sum_weights(<void*>self.plan.buffers[self.weights_index], rows,
                                         self.plan.gradients.kernels.itemsize) or 1
        cdef SquaredNorms norms = self.plan.gradients.compute_norms(is_distributed, self.options.l2)
        totals.loss = (loss_sum + 0.5 * self.options.l2 * norms.matrices) / totals.divisor
        totals.norm = sqrt(norms.gradients) / totals.divisor
        cdef bint is_finite = isfinite(totals.loss) and self.plan.gradients.has_finite_statistics()
        return DONE if is_finite else NOT_FINITE

    cdef bint reduce_over_ranks(self, double* loss_sum, double* rows) noexcept with gil:
        """Sum the gradients, the loss and the rows of all ranks, and average their statistics."""
        try:
            flat, statistics = self.plan.gradients.flat, self.plan.gradients.statistics
            scalars = flat[len(flat) - <int>EXTRA_ELEMENTS:]
            if not rows[0]:
                flat.fill(0)
            with np.errstate(all="ignore"):
                statistics *= rows[0]
                scalars[:2] = loss_sum[0], rows[0]
                self.options.all_reduce(flat)
                loss_sum[0], rows[0] = scalars[:2]
                if not rows[0]:
                    raise ValueError("no rank has any rows")
                statistics /= rows[0]
        except BaseException as error:
            self.error = error
            return False
        return True

    cdef int raise_error(self) except -1:
        """After the status RAISED."""
        self.plan.raise_error(0)
        error = self.error if self.update.error is None else self.update.error
        self.error = self.update.error = None
        raise error
