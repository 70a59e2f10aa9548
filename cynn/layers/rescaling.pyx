"""Scaling each feature. rescaling.pxd describes the table that drives it."""

import math
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cynn import tables
from cynn.engine.requirements import OpContext, Requirements

cimport cython

from cynn.engine.operation cimport Context32, Context64

cdef Py_ssize_t MAX_SPAN = 256
cdef Py_ssize_t BLOCK_VALUES = 1 << 20  # converted at a time by from_data
cdef double MAX_STREAM_ERROR = 0.01  # in standard deviations

cdef enum:
    MEAN, STD


cdef class Rescaling(Layer):
    """The base of `BatchNorm` and `Standardize`."""

    def _get_affine(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """(scale, shift) such that evaluation computes x * scale + shift."""
        raise NotImplementedError

    def _get_relative_offset(self) -> float:
        """The size of the output's offset, in units of its variation."""
        raise NotImplementedError

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        # With fused pooling, spans must also divide the smaller output.
        positions = op_context.out_width // self.features
        counts = range(1, max(1, MAX_SPAN // self.features) + 1)
        spans = [count * self.features for count in counts if positions % count == 0]
        span = min([(op_context.count_vectors(span) / span, span) for span in spans])[1]
        return Requirements(
            cycles=2.5 * op_context.count_vectors(span) * op_context.width / span,
            backward_reads=(), sizes=(span, op_context.width // span),
            prepared_size=RESCALING_ROWS * span, prepared_format=span, prepare_tasks=1,
            supports_fused_activation=True)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            rescale(<Context64>context, rows, False)
        else:
            rescale(<Context32>context, rows, False)

    cdef void run_backward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            rescale(<Context64>context, rows, True)
        else:
            rescale(<Context32>context, rows, True)


cdef void fill_table(Standardize layer, AnyContext context) noexcept nogil:
    cdef const double* mean = <double*>context.get_parameter(MEAN)
    cdef const double* std = <double*>context.get_parameter(STD)
    cdef Py_ssize_t i, features = layer.features
    cdef double offset, remainder
    for i in range(features):
        offset = 0 if layer.is_linear else mean[i]
        set_table_entry(context, ZEROS, i, features, 0)
        set_table_entry(context, SCALE, i, features, std[i] if layer.inverted else 1 / std[i])
        set_table_entry(context, CENTER, i, features, 0 if layer.inverted else offset)
        # The shift carries the part of the mean that rounding the center to float32 lost.
        remainder = offset - context.prepared[CENTER * get_span(context) + i]
        set_table_entry(context, SHIFT, i, features,
                        offset if layer.inverted else -remainder / std[i])


@cython.final
cdef class Standardize(Rescaling):
    """``(x - mean) / std``, untrained, so that scaling is saved and frozen with the network.

    `mean` and `std` are float64 in any network, and float64 or integer data is centered before it
    is narrowed to float32.

    Parameters
    ----------
    mean, std : array_like
        Numbers, or arrays shaped like the last axes of a sample. A pandas Series is read by label.
    inverted : bool
        Compute ``x * std + mean`` instead.
    columns : sequence of str, optional
        A network that starts with this layer reads tables by these column names.
    """

    _accepts_float64 = True

    cdef readonly bint inverted
    cdef readonly bint is_linear  # see _get_linear_part
    cdef readonly tuple columns

    def __init__(self, mean: ArrayLike, std: ArrayLike, *, inverted: bool = False,
                 columns: Any = None) -> None:
        Layer.__init__(self)
        if columns is None:
            columns = tables.get_series_labels(mean) or tables.get_series_labels(std)
        self.columns = None if columns is None else tuple([str(name) for name in columns])
        mean, std = np.broadcast_arrays(tables.read_array(mean, "mean", self.columns),
                                        tables.read_array(std, "std", self.columns))
        self._declare("mean", mean.shape, False, dtype=np.dtype(np.float64))[...] = mean
        self._declare("std", std.shape, False, dtype=np.dtype(np.float64))[...] = std
        limits = np.finfo(self.dtype)
        is_valid = (abs(self.mean) <= limits.max) & (limits.tiny <= self.std)
        is_valid &= self.std <= limits.max
        if not is_valid.all() or not mean.size:
            raise ValueError("Standardize needs a finite mean and a finite, positive std for each "
                             f"feature; see feature {np.flatnonzero(~is_valid)[:1]}")
        self.inverted, self.features = inverted, mean.size

    @classmethod
    def from_data(cls, x: ArrayLike) -> Self:
        """Measure each entry of the last axis.

        A feature whose values are all 0 or 1, such as a boolean, is left as it is. Another
        constant one gets a `std` of 1.

        Parameters
        ----------
        x : array_like of shape (rows, ..., features), or (rows,) for one feature
            A table's column names are kept.
        """
        array, columns = tables.read_stored_array(x), tables.get_column_names(x)
        shape = array.shape
        if not shape or not math.prod(shape):
            raise ValueError(f"from_data needs rows of features, got shape {shape}")
        features = shape[len(shape) - 1] if len(shape) > 1 else 1
        step, count = max(1, BLOCK_VALUES // math.prod(shape[1:])), math.prod(shape) // features
        # Measured from the first value, a constant has no variance.
        first = array[:1].reshape(-1, features)[0].astype(np.float64)
        total, squares, is_indicator = 0, 0, True
        for start in range(0, shape[0], step):
            block = array[start:start + step].reshape(-1, features)
            with np.errstate(invalid="ignore"):
                total += (block - first).sum(0)
            is_indicator &= ((block == 0) | (block == 1)).all(0)
        mean = first + total / count
        if not np.isfinite(mean).all():
            feature = (columns or range(features))[np.argmin(np.isfinite(mean))]
            raise ValueError(f"feature {feature!r} of x holds NaN or infinity")
        for start in range(0, shape[0], step):
            squares += np.square(array[start:start + step].reshape(-1, features) - mean).sum(0)
        std = np.sqrt(squares / count)
        is_constant = std <= np.maximum(4 * np.spacing(abs(mean)), np.finfo(np.float32).tiny)
        return cls(np.where(is_indicator, 0, mean), np.where(is_constant | is_indicator, 1, std),
                   columns=columns)

    def inverse(self) -> Standardize:
        """Return the layer that undoes this one, to end a regression network."""
        cdef Standardize layer = self.astype(self.dtype)
        layer.inverted, layer._column_names = not self.inverted, None
        return layer

    cdef Standardize derive(self, bint inverted, bint is_linear):
        """A variant on the same parameters, so that it follows any change to them."""
        cdef Standardize layer = Standardize.__new__(Standardize)
        layer.declared, layer.features = self.declared, self.features
        layer.inverted, layer.is_linear = inverted, is_linear
        return layer

    def _get_inverse(self) -> Standardize:
        return self.derive(not self.inverted, False)

    def _get_linear_part(self) -> Standardize:
        """The scaling without the offset: this layer's derivative."""
        return self.derive(self.inverted, True)

    @property
    def name(self) -> str:
        return f"{'inverse ' if self.inverted else ''}standardize {self.features}"

    @property
    def _restores_scale(self) -> bool:
        return self.inverted

    @property
    def _centers_input(self) -> bool:
        return not self.inverted and not self.is_linear

    @property
    def _expression_key(self) -> Hashable:
        return id(self.declared), self.inverted, self.is_linear

    def _check_streamable(self) -> None:
        if not self.inverted and (abs(self.mean.astype(np.float32) - self.mean)
                                  > MAX_STREAM_ERROR * self.std).any():
            raise ValueError(f"a stream stores float32, which cannot hold the mean of {self.name} "
                             f"to {MAX_STREAM_ERROR} of its std: use cynn.save")

    def _clear_columns(self) -> None:
        self._column_names = None
        if not self.inverted:
            self.columns = None

    def _get_input_columns(self) -> list[tuple[str, ...] | None]:
        return [Layer._get_input_columns(self)[0] or self.columns]

    def _get_output_columns(self) -> list[tuple[str, ...] | None]:
        return [Layer._get_output_columns(self)[0] or (self.columns if self.inverted else None)]

    def config(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, "inverted": self.inverted,
                "columns": self.columns}

    def _get_affine(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        mean = self.mean * (not self.is_linear)
        return (self.std, mean) if self.inverted else (1 / self.std, -mean / self.std)

    def _get_relative_offset(self) -> float:
        return (abs(self.mean) / self.std).max() if self.inverted and not self.is_linear else 0

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[max(0, len(shape) - self.mean.ndim):] != self.mean.shape:
            raise self._make_shape_error(f"samples whose shape ends in {self.mean.shape}", shape)
        return shape

    cdef void run_prepare(self, KernelContext context, int task_index) noexcept nogil:
        if context.is_double:
            fill_table(self, <Context64>context)
        else:
            fill_table(self, <Context32>context)
