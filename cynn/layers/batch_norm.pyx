"""Batch normalisation. With n values per feature and z = (x - mean) / std:

    out = gamma z + beta        grad_beta = sum(g)        grad_gamma = sum(g z)
    grad = gamma / std (g - grad_beta / n - z grad_gamma / n)

Each partition sums deviations from its own estimate of the mean, to avoid cancellation.

A following max pool is fused: g is then zero except at each argmax, so backward sums over the
pooled positions only, and neither the normalised image nor g is ever stored.
"""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.arguments import validate_integer, validate_real
from cynn.engine.requirements import OpContext, Requirements
from cynn.layers.window import Axis
from cynn.seeding import rebuilding

cimport cython
from libc.math cimport sqrt
from libc.string cimport memset

from cynn.engine.operation cimport (
    AnyContext, Context32, Context64, KernelContext, Operation, RowRange,
)
from cynn.kernels.table cimport IDENTITY, ActivationParams, AffineParams
from cynn.layers.base cimport Layer
from cynn.layers.geometry cimport Geometry
from cynn.layers.rescaling cimport (
    CENTER, RESCALING_ROWS, SCALE, SHIFT, ZEROS, Rescaling, count_spans, get_span, rescale,
    set_table_entry,
)

cdef enum:
    GAMMA, BETA, MEAN, VARIANCE

cdef enum:
    # More rows of the prepared table. REMAINDER is mean - CENTER. Each partition has a center row.
    INVERSE_STD = RESCALING_ROWS
    REMAINDER
    GRAD_SCALE
    GRAD_SHIFT
    PARTITION_CENTERS

cdef enum:
    CENTER_SPANS = 32  # a partition's center is the mean of this many leading spans

# A partition's accumulators are a span of sums, a span of products, and the number of spans added.


cdef inline bint is_pooled(KernelContext context) noexcept nogil:
    """If so, a row of `saved` holds the argmax indices, and then x at those indices."""
    return context.layout is not None


cdef void forward(AnyContext context, RowRange rows) noexcept nogil:
    if not is_pooled(context):
        rescale(context, rows, False)
        return
    cdef Py_ssize_t row, span = get_span(context)
    table = &context.prepared[0]
    cdef AffineParams params = AffineParams(table + CENTER * span, table + SCALE * span,
                                            table + SHIFT * span, NULL, NULL, context.activation)
    cdef void* argmax_indices = NULL
    cdef void* selected = NULL
    for row in range(rows.start, rows.stop):
        if context.saved.shape[0]:
            argmax_indices = &context.saved[row, 0]
            selected = &context.saved[row, context.out.shape[1]]
        context.kernels.pool_affine(&params, &(<Geometry>context.layout).window, &context.x[row, 0],
                                    &context.out[row, 0], argmax_indices, selected)


cdef void accumulate_moments(AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t span = get_span(context), span_count = count_spans(context, rows)
    cdef Py_ssize_t center_span_count = min(span_count, <Py_ssize_t>CENTER_SPANS)
    cdef double* sums = &context.accumulators[rows.partition_index, 0]
    x = &context.x[rows.start, 0]
    center = &context.prepared[(PARTITION_CENTERS + rows.partition_index) * span]
    if not sums[2 * span]:
        context.kernels.reduce_sum_rows(x, center_span_count, span, span, center, False)
        context.kernels.axpby(center, 1. / center_span_count, center, 0, center, span)
    context.kernels.accumulate_moments(x, center, x, center, span_count, span, sums, sums + span)
    sums[2 * span] += span_count


cdef inline void set_coefficients(BatchNorm layer, AnyContext context, Py_ssize_t i, double mean,
                                  double variance) noexcept nogil:
    cdef double inverse_std = 1 / sqrt(variance + layer.eps)
    cdef double scale = context.get_parameter(GAMMA)[i] * inverse_std
    set_table_entry(context, CENTER, i, layer.features, mean)
    cdef double remainder = mean - context.prepared[CENTER * get_span(context) + i]
    set_table_entry(context, SCALE, i, layer.features, scale)
    set_table_entry(context, SHIFT, i, layer.features,
                    context.get_parameter(BETA)[i] - remainder * scale)
    set_table_entry(context, ZEROS, i, layer.features, 0)
    context.prepared[INVERSE_STD * get_span(context) + i] = inverse_std
    context.prepared[REMAINDER * get_span(context) + i] = remainder


cdef void use_running_statistics(BatchNorm layer, AnyContext context) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(layer.features):
        set_table_entry(context, ZEROS, i, layer.features, 0)
        set_coefficients(layer, context, i, context.get_parameter(MEAN)[i],
                         context.get_parameter(VARIANCE)[i])


cdef inline double get_inverse_count(BatchNorm layer, KernelContext context) noexcept nogil:
    """Return 1 / n, where n is the number of values per feature in the batch."""
    return <double>layer.features / (context.batch_rows * context.sizes[0] * context.sizes[1])


cdef inline void clear_accumulators(KernelContext context, int start, int stop) noexcept nogil:
    memset(&context.accumulators[start, 0], 0,
           (stop - start) * context.accumulators.shape[1] * sizeof(double))


cdef void finalize_moments(BatchNorm layer, AnyContext context) noexcept nogil:
    """Merge the partitions' moments about a common origin into the batch's mean and variance."""
    cdef Py_ssize_t span = get_span(context), partition_count = context.accumulators.shape[0]
    cdef Py_ssize_t i, offset, partition_index
    cdef double origin, shift, span_count, deviation_sum, square_sum, mean_deviation, mean, variance
    cdef double inverse_count = get_inverse_count(layer, context)
    cdef double* sums
    centers = &context.prepared[PARTITION_CENTERS * span]
    for i in range(layer.features):
        origin = centers[(partition_count - 1) * span + i]  # the last partition is never empty
        deviation_sum = square_sum = 0
        for partition_index in range(partition_count):
            sums = &context.accumulators[partition_index, 0]
            span_count = sums[2 * span]
            offset = i if span_count else span
            while offset < span:
                shift = centers[partition_index * span + offset] - origin
                deviation_sum += sums[offset] + span_count * shift
                square_sum += sums[span + offset] + shift * (2 * sums[offset] + span_count * shift)
                offset += layer.features
        mean_deviation = deviation_sum * inverse_count
        mean = origin + mean_deviation
        variance = square_sum * inverse_count - mean_deviation * mean_deviation
        if variance < 0:
            variance = 0
        set_coefficients(layer, context, i, mean, variance)
        context.get_gradient(MEAN, 0)[i], context.get_gradient(VARIANCE, 0)[i] = mean, variance
    clear_accumulators(context, 0, partition_count)


cdef void accumulate_gradient_moments(AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t span = get_span(context)
    cdef Py_ssize_t row, out_width = context.next_grad.shape[1]
    cdef double* sums = &context.accumulators[rows.partition_index, 0]
    center = &context.prepared[CENTER * span]
    if not is_pooled(context):
        context.kernels.accumulate_moments(
            &context.next_grad[rows.start, 0], NULL, &context.x[rows.start, 0], center,
            count_spans(context, rows), span, sums, sums + span)
        return
    for row in range(rows.start, rows.stop):
        context.kernels.accumulate_moments(
            &context.next_grad[row, 0], NULL, &context.saved[row, out_width], center,
            out_width // span, span, sums, sums + span)


cdef void finalize_gradient_moments(BatchNorm layer, AnyContext context, int start,
                                    int stop) noexcept nogil:
    """Reduce partitions range(start, stop) to parameter gradients and backward's coefficients."""
    cdef Py_ssize_t span = get_span(context), i, offset, partition_index
    cdef double grad_beta, grad_gamma, grad_scale, scale
    cdef double inverse_count = get_inverse_count(layer, context)
    table = &context.prepared[0]
    for i in range(layer.features):
        grad_beta = grad_gamma = 0
        for partition_index in range(start, stop):
            offset = i
            while offset < span:
                grad_beta += context.accumulators[partition_index, offset]
                grad_gamma += context.accumulators[partition_index, span + offset]
                offset += layer.features
        grad_gamma -= table[REMAINDER * span + i] * grad_beta
        grad_gamma *= table[INVERSE_STD * span + i]
        if context.requires_parameter_grads:
            context.get_gradient(GAMMA, start)[i] += grad_gamma
            context.get_gradient(BETA, start)[i] += grad_beta
        if context.training:
            scale = table[SCALE * span + i] * inverse_count
            grad_scale = -scale * table[INVERSE_STD * span + i] * grad_gamma
            set_table_entry(context, GRAD_SCALE, i, layer.features, grad_scale)
            set_table_entry(context, GRAD_SHIFT, i, layer.features,
                            -scale * grad_beta - grad_scale * table[REMAINDER * span + i])
    clear_accumulators(context, start, stop)


cdef void backward(BatchNorm layer, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t row = rows.start, span = get_span(context)
    table = &context.prepared[0]
    cdef AffineParams params
    if not context.training:
        if context.requires_parameter_grads:
            accumulate_gradient_moments(context, rows)
            finalize_gradient_moments(layer, context, rows.partition_index,
                                      rows.partition_index + 1)
        if context.requires_input_grad:
            rescale(context, rows, True)
    elif context.requires_input_grad:
        params = AffineParams(
            table + CENTER * span, table + GRAD_SCALE * span, table + GRAD_SHIFT * span,
            &context.next_grad[row, 0], table + SCALE * span, ActivationParams(IDENTITY, 0, 0))
        if not is_pooled(context):
            context.kernels.affine_transform(&params, &context.x[row, 0], &context.grad[row, 0],
                                             count_spans(context, rows), span)
            return
        for row in range(rows.start, rows.stop):
            params.other = &context.x[row, 0]
            context.kernels.pool_affine_backward(
                &params, &(<Geometry>context.layout).window, &context.next_grad[row, 0],
                &context.saved[row, 0], &context.grad[row, 0])


cdef void update_running_statistics(BatchNorm layer, AnyContext context) noexcept nogil:
    cdef int statistic
    for statistic in range(<int>MEAN, <int>VARIANCE + 1):
        running = context.get_parameter(statistic)
        context.kernels.axpby(running, layer.momentum, context.get_gradient(statistic, 0),
                              1 - layer.momentum, running, layer.features)


@cython.final
cdef class BatchNorm(Rescaling):
    """Normalise each entry of the last axis over all other axes.

    Training uses the batch's mean and biased variance, and evaluation the running ones.

    Parameters
    ----------
    features : int
    momentum : float
        The weight of the *old* value: ``running = momentum * running + (1 - momentum) * batch``.
    eps : float

    Attributes
    ----------
    gamma, beta, running_mean, running_var : numpy.ndarray of shape (features,)
    """

    cdef readonly double momentum, eps

    def __init__(self, features: int, *, momentum: float = 0.9, eps: float = 1e-5) -> None:
        Layer.__init__(self)
        shape = (validate_integer("features", features),)
        self.momentum = validate_real("momentum", momentum, 0, 1)
        self.eps = validate_real("eps", eps, 0)
        if self.momentum < 0.5 and not rebuilding.get():
            warnings.warn(f"BatchNorm's momentum weighs the old value, the opposite of PyTorch's: "
                          f"its {momentum} is {1 - momentum:g} here", stacklevel=1)
        self._declare("gamma", shape).fill(1)
        self._declare("beta", shape)
        self._declare("running_mean", shape, False, statistic=True)
        self._declare("running_var", shape, False, statistic=True).fill(1)
        self.features = shape[0]

    @property
    def name(self) -> str:
        return f"batchnorm {self.features}"

    def config(self) -> dict[str, Any]:
        return {"features": self.features, "momentum": self.momentum, "eps": self.eps}

    def _get_affine(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        scale = self.gamma / np.sqrt(self.running_var.astype(np.float64) + self.eps)
        return scale, self.beta - self.running_mean * scale

    def _get_relative_offset(self) -> float:
        return abs(self.beta).max() / abs(self.gamma).max()

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._check_features(shape, self.features)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        requirements = Rescaling._get_requirements(self, op_context)
        span, spans_per_row = requirements.sizes
        training = op_context.training
        uses_moments = training or op_context.requires_parameter_grads
        return requirements._replace(
            prepared_size=(PARTITION_CENTERS + (op_context.threads if training else 0)) * span,
            accumulator_size=2 * span + 1 if uses_moments else 0,
            backward_reads=("x",) if uses_moments else (),
            preferred_rows=-(-64 // spans_per_row) if training else 1,
            min_rows=2 if training and op_context.width == self.features else 1,
            prepare_tasks=int(not training), reduces_statistics=training, commits=training,
        )

    def _fuse_with_max_pool(self, window_axes: tuple[Axis, Axis]) -> Operation | None:
        # An untrainable layer passes gradients on in evaluation mode, which is not fused.
        return PooledBatchNorm(self, window_axes) if self.trainable else None

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            forward(<Context64>context, rows)
        else:
            forward(<Context32>context, rows)

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        if context.is_double:
            use_running_statistics(self, <Context64>context)
        else:
            use_running_statistics(self, <Context32>context)

    cdef void accumulate_statistics(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            accumulate_moments(<Context64>context, rows)
        else:
            accumulate_moments(<Context32>context, rows)

    cdef void finalize_statistics(self, KernelContext context) noexcept nogil:
        if context.is_double:
            finalize_moments(self, <Context64>context)
        else:
            finalize_moments(self, <Context32>context)

    cdef void accumulate_gradient_statistics(self, KernelContext context,
                                             RowRange rows) noexcept nogil:
        if context.is_double:
            accumulate_gradient_moments(<Context64>context, rows)
        else:
            accumulate_gradient_moments(<Context32>context, rows)

    cdef void finalize_gradient_statistics(self, KernelContext context) noexcept nogil:
        if context.is_double:
            finalize_gradient_moments(self, <Context64>context, 0, context.accumulators.shape[0])
        else:
            finalize_gradient_moments(self, <Context32>context, 0, context.accumulators.shape[0])

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            backward(self, <Context64>context, rows)
        else:
            backward(self, <Context32>context, rows)

    cdef void run_commit(self, KernelContext context) noexcept nogil:
        if context.is_double:
            update_running_statistics(self, <Context64>context)
        else:
            update_running_statistics(self, <Context32>context)


class PooledBatchNorm(Operation):
    """A `BatchNorm` and a max pool whose windows tile its output. The layer's methods run it."""

    def __init__(self, layer: BatchNorm, window_axes: tuple[Axis, Axis]) -> None:
        self.layer, self.window_axes = layer, window_axes

    @property
    def _parameter_owner(self) -> Operation:
        return self.layer

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return self.layer._get_requirements(op_context)._replace(
            implementation=self.layer, saved_size=2 * op_context.out_width,
            layout=Geometry(*self.window_axes, op_context.features))
