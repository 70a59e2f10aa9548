"""Group normalisation. With z = (x - mean) / std and h = gamma next_grad, in each group:

    out = gamma z + beta        grad = (h - mean(h) - z mean(h z)) / std

The mean is held as `center + remainder`, where `center` is representable in the dtype. Only
x - center, which is exact near the mean, is computed in the dtype.
"""

import math
from typing import Any

from cynn.arguments import validate_integer, validate_real
from cynn.engine.requirements import OpContext, Requirements

cimport cython
from libc.math cimport sqrt
from libc.string cimport memcpy, memset

from cynn.engine.operation cimport AnyContext, Context32, Context64, KernelContext, RowRange
from cynn.kernels.table cimport IDENTITY, ActivationParams, AffineParams
from cynn.layers.base cimport Layer

cdef enum:
    GAMMA, BETA

cdef enum:
    # Arrays over the channels, in the scratch buffer. Backward needs those before SCALE saved.
    CENTER, REMAINDER, INVERSE_STD, SCALE, SHIFT, GAIN, ARRAY_COUNT


cdef inline double* sum_moments(GroupNorm layer, AnyContext context, int partition_index,
                                const void* a, const void* a_center, const void* x,
                                const void* center) noexcept nogil:
    """Per channel, sum a - a_center and, in a second array, its product with x - center."""
    cdef double* sums = &context.accumulators[partition_index, 0]
    memset(sums, 0, 2 * layer.num_channels * sizeof(double))
    context.kernels.accumulate_moments(a, a_center, x, center, context.sizes[0], layer.num_channels,
                                       sums, sums + layer.num_channels)
    return sums


cdef void compute_statistics(GroupNorm layer, AnyContext context, Py_ssize_t row,
                             int partition_index) noexcept nogil:
    """Fill the scratch arrays before SCALE, in two passes over the sample."""
    cdef Py_ssize_t channels = layer.num_channels, group_size = channels // layer.num_groups
    cdef Py_ssize_t first, c
    cdef double positions = context.sizes[0], count = positions * group_size, mean, variance
    x, arrays = &context.x[row, 0], &context.scratch[partition_index, 0]
    center = arrays + CENTER * channels
    cdef double* sums = sum_moments(layer, context, partition_index, x, x, x, x)
    for first from 0 <= first < channels by group_size:
        mean = 0
        for c in range(first, first + group_size):
            mean += sums[c] + positions * x[c]
        for c in range(first, first + group_size):
            center[c] = mean / count
    sum_moments(layer, context, partition_index, x, center, x, center)
    for first from 0 <= first < channels by group_size:
        mean = variance = 0
        for c in range(first, first + group_size):
            mean += sums[c]
            variance += sums[channels + c]
        mean /= count
        variance = variance / count - mean * mean
        variance = (0 if variance < 0 else variance) + layer.eps
        for c in range(first, first + group_size):
            arrays[REMAINDER * channels + c] = mean
            arrays[INVERSE_STD * channels + c] = 1 / sqrt(variance)


cdef void forward(GroupNorm layer, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t channels = layer.num_channels, row, c
    arrays = &context.scratch[rows.partition_index, 0]
    scale, shift = arrays + SCALE * channels, arrays + SHIFT * channels
    gamma, beta = context.get_parameter(GAMMA), context.get_parameter(BETA)
    cdef AffineParams params = AffineParams(arrays, scale, shift, NULL, NULL, context.activation)
    for row in range(rows.start, rows.stop):
        compute_statistics(layer, context, row, rows.partition_index)
        for c in range(channels):
            scale[c] = gamma[c] * arrays[INVERSE_STD * channels + c]
            shift[c] = beta[c] - arrays[REMAINDER * channels + c] * scale[c]
        context.kernels.affine_transform(&params, &context.x[row, 0], &context.out[row, 0],
                                         context.sizes[0], channels)
        if context.saved.shape[0]:
            memcpy(&context.saved[row, 0], arrays, SCALE * channels * context.kernels.itemsize)


cdef void backward_sample(GroupNorm layer, AnyContext context, Py_ssize_t row,
                          int partition_index) noexcept nogil:
    cdef Py_ssize_t channels = layer.num_channels, group_size = channels // layer.num_groups
    cdef Py_ssize_t first, c
    cdef double count = context.sizes[0] * group_size, mean_h, mean_hz, remainder, inverse_std
    saved, arrays = &context.saved[row, 0], &context.scratch[partition_index, 0]
    scale, shift = arrays + SCALE * channels, arrays + SHIFT * channels
    gain = arrays + GAIN * channels
    gamma, next_grad = context.get_parameter(GAMMA), &context.next_grad[row, 0]
    cdef double* sums = sum_moments(layer, context, partition_index, next_grad, NULL,
                                    &context.x[row, 0], saved)
    cdef double* products = sums + channels
    for first from 0 <= first < channels by group_size:
        remainder = saved[REMAINDER * channels + first]
        inverse_std = saved[INVERSE_STD * channels + first]
        mean_h = mean_hz = 0
        for c in range(first, first + group_size):
            products[c] = (products[c] - remainder * sums[c]) * inverse_std  # now with z
            mean_h += gamma[c] * sums[c]
            mean_hz += gamma[c] * products[c]
        mean_h, mean_hz = mean_h / count, mean_hz / count
        for c in range(first, first + group_size):
            gain[c] = gamma[c] * inverse_std
            scale[c] = -mean_hz * inverse_std * inverse_std
            shift[c] = (mean_hz * remainder * inverse_std - mean_h) * inverse_std
    if context.requires_parameter_grads:
        for c in range(channels):
            context.get_gradient(GAMMA, partition_index)[c] += products[c]
            context.get_gradient(BETA, partition_index)[c] += sums[c]
    cdef AffineParams params = AffineParams(saved, scale, shift, next_grad, gain,
                                            ActivationParams(IDENTITY, 0, 0))
    if context.requires_input_grad:
        context.kernels.affine_transform(&params, &context.x[row, 0], &context.grad[row, 0],
                                         context.sizes[0], channels)


@cython.final
cdef class GroupNorm(Layer):
    """Normalise each group of channels over one sample, then scale by `gamma` and shift by `beta`.

    Channels are the last axis, and a group is `num_channels / num_groups` adjacent ones.

    Parameters
    ----------
    num_groups : int
        Equal to `num_channels` for instance normalisation.
    num_channels : int
    eps : float

    Attributes
    ----------
    gamma, beta : numpy.ndarray of shape (num_channels,)
    """

    cdef readonly Py_ssize_t num_groups, num_channels
    cdef readonly double eps

    def __init__(self, num_groups: int, num_channels: int, *, eps: float = 1e-5) -> None:
        Layer.__init__(self)
        groups = validate_integer("num_groups", num_groups)
        channels = validate_integer("num_channels", num_channels)
        self.eps = validate_real("eps", eps, 0)
        if channels % groups:
            raise ValueError(f"num_groups must divide num_channels; got {num_groups=} and "
                             f"{num_channels=}")
        self._declare("gamma", (channels,)).fill(1)
        self._declare("beta", (channels,))
        self.num_groups, self.num_channels = groups, channels

    @property
    def name(self) -> str:
        return f"groupnorm {self.num_channels}, {self.num_groups} group(s)"

    def config(self) -> dict[str, Any]:
        return {"num_groups": self.num_groups, "num_channels": self.num_channels, "eps": self.eps}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._check_features(shape, self.num_channels)

    def _count_flops(self, shape: tuple[int, ...], out_shape: tuple[int, ...]) -> int:
        return 8 * math.prod(shape)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        channels = self.num_channels
        position_count = op_context.width // channels
        return Requirements(
            cycles=20 * channels + 6 * position_count * op_context.count_vectors(channels),
            backward_reads=("x",), saved_size=SCALE * channels, scratch_size=ARRAY_COUNT * channels,
            accumulator_size=2 * channels, sizes=(position_count,), supports_fused_activation=True,
        )

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            forward(self, <Context64>context, rows)
        else:
            forward(self, <Context32>context, rows)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        cdef Py_ssize_t row
        for row in range(rows.start, rows.stop):
            if context.is_double:
                backward_sample(self, <Context64>context, row, rows.partition_index)
            else:
                backward_sample(self, <Context32>context, row, rows.partition_index)
