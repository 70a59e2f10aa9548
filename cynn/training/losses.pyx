"""Losses. A row's loss is the mean over its outputs, or over its positions for classes."""

import math
import threading
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cynn.arguments import validate_integer, validate_real
from cynn.engine.arrays import find_output_operation
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Graph, OperationInfo
from cynn.graph.tracer import Tracer
from cynn.layers.activations import Sigmoid, Softplus
from cynn.layers.copying import bind_arguments, construct
from cynn.layers.softmax import Normalizing, Softmax
from cynn.signatures import ConstructorSignature
from cynn.tables import get_column_names
from cynn.training import python_overrides

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, NAN, fabs
from libc.string cimport memset

from cynn.engine.arrays cimport as_contiguous_array, as_numeric_array
from cynn.engine.operation cimport INPUT, AnyContext, Context32, Context64, KernelContext, RowRange
from cynn.kernels cimport table as kinds
from cynn.kernels.table cimport LossKind
from cynn.layers.predictor cimport Predictor

cnp.import_array()

cdef enum:
    PREDICTION, TARGETS, ROW_WEIGHTS

cdef enum:
    SOFTMAX_BLOCK = 64

cdef Py_ssize_t MAX_CLASSES = 1 << 24  # labels are passed as floats
cdef double PROBABILITY_TOLERANCE = 1e-2  # in a row's sum, for probabilities that were rounded


@cython.final
cdef class LossOperation(Operation):
    """A loss as a node, with its weight in the total."""

    cdef readonly Loss loss
    cdef readonly double _loss_weight
    cdef bint integer_targets

    @property
    def name(self) -> str:
        return self.loss.name

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        if not self.loss.is_compiled:
            return python_overrides.get_loss_requirements(self.loss, op_context,
                                                          self.integer_targets)
        return self.loss._get_requirements(op_context)._replace(implementation=self.loss,
                                                                accumulator_size=2)


def _trace_loss(loss: Loss, dtype: np.dtype[Any], shapes: tuple[tuple[int, ...], ...]) -> Graph:
    loss._check_shapes(*shapes[:2])
    tracer = Tracer(dtype)
    inputs = [tracer.add_input(shape) for shape in shapes]
    return tracer.build_graph([tracer.apply(loss._create_operation(1, False), *inputs)])


cdef class Loss(Operation):
    """The base of the losses.

    One written in Python overrides `_forward` and `_backward`.
    """

    __signature__ = ConstructorSignature()

    def __cinit__(self, *args: Any, **kwargs: Any) -> None:
        self.arguments, self.predictors, self._loss_lock = (args, kwargs), {}, threading.RLock()
        self.value_scale = self.grad_scale = 1
        self.max_loss = INFINITY

    def __init__(self) -> None:
        """Takes no arguments, so that a misplaced one is an error."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def _scales(self) -> tuple[float, float, float]:
        """Factors on an elementwise loss's value and gradient; a cap on a cross-entropy's value."""
        return self.value_scale, self.grad_scale, self.max_loss

    @_scales.setter
    def _scales(self, scales: tuple[float, float, float]) -> None:
        self.value_scale, self.grad_scale, self.max_loss = scales

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def config(self) -> dict[str, Any]:
        """Return the keyword arguments that build this loss again."""
        return bind_arguments(self, *self.arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return construct, (type(self), self.config()), getattr(self, "__dict__", None) or None

    def __call__(self, prediction: ArrayLike, y: ArrayLike,
                 weights: ArrayLike | None = None) -> float:
        """Return the mean of the rows' losses, each times its weight if given."""
        return self.compute(prediction, y, weights)[0]

    def gradient(self, prediction: ArrayLike, y: ArrayLike,
                 weights: ArrayLike | None = None) -> NDArray[Any]:
        """Return the gradient of each row's own loss: the `next_grad` of `Layer.backward`."""
        return self.compute(prediction, y, weights)[1]

    def compute(self, prediction: ArrayLike, y: ArrayLike,
                weights: ArrayLike | None = None) -> tuple[float, NDArray[Any]]:
        """Return the mean loss and the gradient. It computes in float64 unless given float32."""
        last_operation = find_output_operation(prediction)
        if last_operation is not None:
            if last_operation.outputs_probabilities and self._includes_activation(last_operation):
                raise ValueError(
                    f"{self.name} takes logits, but prediction is the output of a "
                    f"{last_operation.operation_class.__name__}. Trainer skips that layer; by "
                    "hand, run the network without it, as in net[:-1]")
            self._check_last_operation(last_operation)
        columns = None if cnp.PyArray_CheckExact(prediction) else get_column_names(prediction)
        prediction = as_numeric_array(prediction, "prediction")
        y = as_numeric_array(y, "y", columns)
        total, gradient = self._compute_sum(prediction, y, weights)
        fraction = self._get_counted_fraction(y, prediction.shape[1:])
        if 0 < fraction < 1:
            total, gradient = total / fraction, gradient / gradient.dtype.type(fraction)
        return total / len(prediction), gradient

    def _compute_sum(self, cnp.ndarray x not None: NDArray[Any],
                     cnp.ndarray y not None: NDArray[Any],
                     weights: ArrayLike | None) -> tuple[float, NDArray[Any]]:
        """The sum of the rows' losses, and the gradient. An ignored target counts as a zero."""
        cdef Py_ssize_t rows = cnp.PyArray_DIM(x, 0) if cnp.PyArray_NDIM(x) else 0
        if not rows or not cnp.PyArray_NDIM(y) or cnp.PyArray_DIM(y, 0) != rows:
            raise ValueError(f"{self.name} expects prediction and y with one row count >= 1; got "
                             f"shapes {np.shape(x)} and {np.shape(y)}")
        dtype = np.dtype(np.float32 if cnp.PyArray_TYPE(x) == cnp.NPY_FLOAT else np.float64)
        arrays = [x, y] if weights is None else [x, y, validate_row_weights(weights, rows)]
        if self.is_compiled:
            with cython.critical_section(self):
                predictor = self.predictors.get(dtype)
            if predictor is None:
                predictor = Predictor(partial(_trace_loss, self, dtype), dtype)
                with cython.critical_section(self):
                    self.predictors[dtype] = predictor
            (gradient,), total = predictor.run_batch(arrays)
        else:
            with self._loss_lock:
                total, gradient = python_overrides.compute_loss(
                    self, as_contiguous_array(x, dtype),
                    y.astype(dtype if cnp.PyArray_ISFLOAT(y) else np.int64),
                    None if weights is None else arrays[2].astype(dtype))
        if math.isnan(total):
            self._check_targets(as_contiguous_array(y, dtype), np.shape(x)[1:])
        return total, gradient

    def _create_operation(self, weight: float, integer_targets: bool) -> LossOperation:
        cdef LossOperation operation = LossOperation()
        operation.loss, operation._loss_weight = self, weight
        operation.integer_targets = integer_targets
        return operation

    def _check_shapes(self, shape: tuple[int, ...], target_shape: tuple[int, ...]) -> None:
        """Raise ValueError if `target_shape` is invalid for predictions of `shape`."""

    def _includes_activation(self, operation: OperationInfo) -> bool:
        """Whether this loss already applies `operation`, the last of a network."""
        return False

    def _check_last_operation(self, operation: OperationInfo) -> None:
        """Raise ValueError if this loss would misread the output of `operation`."""

    def _get_counted_fraction(self, y: NDArray[Any], shape: tuple[int, ...]) -> float:
        """The fraction of the targets that are not ignored."""
        return 1

    @property
    def _compares_values(self) -> bool:
        """Whether targets are on the prediction's scale, and so can be standardised with it."""
        return True

    def _find_invalid_targets(self, y: NDArray[Any],
                              shape: tuple[int, ...]) -> tuple[NDArray[Any], str]:
        """A mask of the invalid targets, and a description of the valid ones."""
        return ~np.isfinite(y), "finite numbers"

    def _check_targets(self, y: NDArray[Any], shape: tuple[int, ...], first_row: int = 0,
                       name: str = "y") -> None:
        with np.errstate(invalid="ignore"):
            is_invalid, expected = self._find_invalid_targets(y, shape)
        if is_invalid.any():
            row, *columns = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            index = ", ".join(map(str, [first_row + row, *columns]))
            raise ValueError(f"{self.name} expects {expected}, but {name}[{index}] is "
                             f"{np.array2string(np.asarray(y[row, *columns]), threshold=12)}")

    def _forward(self, prediction: NDArray[Any], y: NDArray[Any]) -> ArrayLike:
        """Return each row's loss."""
        raise NotImplementedError(f"{self.name} must override _forward")

    def _backward(self, prediction: NDArray[Any], y: NDArray[Any]) -> ArrayLike:
        """Return the gradient of each row's loss."""
        raise NotImplementedError(f"{self.name} must override _backward")


cpdef cnp.ndarray validate_row_weights(object weights, Py_ssize_t rows):
    cdef cnp.ndarray array = as_numeric_array(weights, "weights")
    if cnp.PyArray_NDIM(array) == 1 and cnp.PyArray_DIM(array, 0) == rows:
        return array
    if np.shape(array) != (rows, 1):
        raise ValueError(f"expected a weight for each of {rows} rows, got shape {np.shape(array)}")
    return array[:, 0]


cdef void compute_elementwise(Elementwise loss, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t width = context.x.shape[1], i, count = rows.stop - rows.start
    weights = context.get_operand(INPUT, ROW_WEIGHTS, rows.start)
    targets = context.get_operand(INPUT, TARGETS, rows.start)
    cdef double total = 0, scale
    cdef double parameter = loss.delta if loss.kind == kinds.HUBER else loss.max_loss
    cdef bint has_invalid_target = False
    for i in range(count if weights else 1):  # without weights, all rows in one call
        scale = (weights[i] if weights else 1.) / width
        total += scale * context.kernels.compute_elementwise_loss(
            loss.kind, parameter, &context.x[rows.start + i, 0], targets + i * width,
            &context.out[rows.start + i, 0], scale * loss.grad_scale,
            width if weights else count * width)
    for i in range(count * width if loss.max_target else 0):
        has_invalid_target |= (targets[i] < 0) | (targets[i] > loss.max_target)
    context.accumulators[rows.partition_index, 0] += (NAN if has_invalid_target
                                                      else total * loss.value_scale)


cdef class Elementwise(Loss):
    cdef LossKind kind
    cdef double delta
    cdef double max_target  # if set, targets lie from 0 to this

    def __cinit__(self, *args: Any, **kwargs: Any) -> None:
        self.is_compiled = True

    def config(self) -> dict[str, Any]:
        return {"delta": self.delta} if self.kind == kinds.HUBER else {}

    def _check_shapes(self, shape: tuple[int, ...], target_shape: tuple[int, ...]) -> None:
        if target_shape != shape and {shape, target_shape} != {(1,), ()}:
            raise ValueError(f"{self.name} expects each target to have the prediction's shape "
                             f"{shape}, got {target_shape}")

    @property
    def _compares_values(self) -> bool:
        return not self.max_target

    def _find_invalid_targets(self, y: NDArray[Any],
                              shape: tuple[int, ...]) -> tuple[NDArray[Any], str]:
        if not self.max_target:
            return Loss._find_invalid_targets(self, y, shape)
        is_valid = (y >= 0) & (y <= self.max_target) & np.isfinite(y)
        return ~is_valid, f"targets from 0 to {self.max_target:g}"

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return Requirements(cycles=op_context.vectors * (30 if self.max_target else 4))

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_elementwise(self, <Context64>context, rows)
        else:
            compute_elementwise(self, <Context32>context, rows)


@cython.final
cdef class MeanSquaredError(Elementwise):
    """The mean of ``(prediction - y)**2``."""

    def __cinit__(self) -> None:
        self.kind = kinds.SQUARED_ERROR


@cython.final
cdef class MeanAbsoluteError(Elementwise):
    """The mean of ``abs(prediction - y)``."""

    def __cinit__(self) -> None:
        self.kind = kinds.ABSOLUTE_ERROR


@cython.final
cdef class Huber(Elementwise):
    """Half the squared error up to `delta`, and linear beyond.

    Parameters
    ----------
    delta : float
    """

    def __cinit__(self) -> None:
        self.kind = kinds.HUBER

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = validate_real("delta", delta, above=0)


@cython.final
cdef class BinaryCrossEntropy(Elementwise):
    """Cross-entropy of logits against targets from 0 to 1. A final `Sigmoid` is skipped."""

    def __cinit__(self) -> None:
        self.kind, self.max_target = kinds.BINARY_CROSS_ENTROPY, 1

    def _includes_activation(self, operation: OperationInfo) -> bool:
        return issubclass(operation.operation_class, Sigmoid)

    def _check_last_operation(self, operation: OperationInfo) -> None:
        if issubclass(operation.operation_class, Softmax):
            raise ValueError("BinaryCrossEntropy takes logits, but the network ends in Softmax: "
                             "use CrossEntropy, or end in Sigmoid")


@cython.final
cdef class Poisson(Elementwise):
    """``exp(prediction) - y * prediction``, for counts; the prediction is the rate's logarithm."""

    def __cinit__(self) -> None:
        self.kind, self.max_target = kinds.POISSON, INFINITY

    def _check_last_operation(self, operation: OperationInfo) -> None:
        if (issubclass(operation.operation_class, Softplus) or operation.name == "exp"
                or operation.restores_scale):
            raise ValueError(f"Poisson takes the logarithm of the rate, but the network ends in "
                             f"{operation.name}, which gives the rate itself: remove that layer, "
                             "and take np.exp of the predictions")


cdef inline double subtract_target(CrossEntropy loss, AnyContext context, Py_ssize_t row,
                                   Py_ssize_t position, double row_max,
                                   double log_sum) noexcept nogil:
    """Turn one position's probabilities, in `out`, into its gradient. Return its loss."""
    cdef Py_ssize_t classes = context.sizes[0], i
    x, grad = &context.x[row, position * classes], &context.out[row, position * classes]
    target = context.get_operand(INPUT, TARGETS, row)
    cdef double label, mass = 0, total = 0, confidence = 1 - loss.label_smoothing
    if context.sizes[2]:
        label = target[position]
        if loss.has_ignore_index and label == loss.ignored_label:
            memset(grad, 0, classes * context.kernels.itemsize)
            return 0
        if not (0 <= label < classes and label == <Py_ssize_t>label):
            return NAN
        grad[<Py_ssize_t>label] -= confidence
        total = confidence * ((row_max - x[<Py_ssize_t>label]) + log_sum)
    else:
        target += position * classes
        for i in range(classes):
            if target[i]:
                mass += target[i] if target[i] > 0 else NAN
                total += target[i] * (row_max - x[i])
        if not fabs(mass - 1) <= PROBABILITY_TOLERANCE:
            return NAN
        context.kernels.axpby(grad, confidence * mass + loss.label_smoothing, target, -confidence,
                              grad, classes)
        total = confidence * (total + mass * log_sum)
    cdef double uniform = loss.label_smoothing / classes
    for i in range(classes if uniform else 0):
        grad[i] -= uniform
        total += uniform * ((row_max - x[i]) + log_sum)
    return total


cdef void compute_cross_entropy(CrossEntropy loss, AnyContext context,
                                RowRange rows) noexcept nogil:
    cdef Py_ssize_t classes = context.sizes[0], positions = context.sizes[1]
    cdef Py_ssize_t row = rows.start, position = 0, count, i
    cdef Py_ssize_t remaining = (rows.stop - rows.start) * positions
    cdef double total = 0, value, scale
    cdef double position_scale = context.prepared[0] if context.sizes[3] else 1. / positions
    weights = context.get_operand(INPUT, ROW_WEIGHTS, rows.start)
    row_maxima = &context.scratch[rows.partition_index, 0]
    log_sums = row_maxima + SOFTMAX_BLOCK
    while remaining:
        count = min(remaining, <Py_ssize_t>SOFTMAX_BLOCK)
        context.kernels.softmax(&context.x[row, position * classes],
                                &context.out[row, position * classes], count, classes, False,
                                row_maxima, log_sums)
        for i in range(count):
            scale = position_scale * (weights[row - rows.start] if weights else 1)
            value = subtract_target(loss, context, row, position, row_maxima[i], log_sums[i])
            total += scale * (loss.max_loss if value > loss.max_loss else value)
            position += 1
            if position == positions:
                if scale != 1:
                    context.kernels.axpby(&context.out[row, 0], scale, &context.out[row, 0], 0,
                                          &context.out[row, 0], context.out.shape[1])
                row, position = row + 1, 0
        remaining -= count
    context.accumulators[rows.partition_index, 0] += total


cdef void count_labels(CrossEntropy loss, AnyContext context, RowRange rows) noexcept nogil:
    cdef Py_ssize_t i, count = 0
    labels = context.get_operand(INPUT, TARGETS, rows.start)
    for i in range((rows.stop - rows.start) * context.sizes[1]):
        count += labels[i] != loss.ignored_label
    context.accumulators[rows.partition_index, 1] += count


cdef void set_position_scale(AnyContext context) noexcept nogil:
    """The mean of the rows' losses is then the mean over the labels that are not ignored."""
    cdef Py_ssize_t index
    cdef double count = 0
    for index in range(context.accumulators.shape[0]):
        count += context.accumulators[index, 1]
        context.accumulators[index, 1] = 0
    context.prepared[0] = context.batch_rows / max(count, 1.)


@cython.final
cdef class CrossEntropy(Loss):
    """Cross-entropy of logits, classes last, against labels or rows of probabilities.

    A final `Softmax` or `LogSoftmax` is skipped in training.

    Parameters
    ----------
    label_smoothing : float
        The weight of the uniform distribution that is mixed into each target.
    ignore_index : int, optional
        Labels with this value have no loss, and the batch's mean is over the others.
    """

    cdef readonly double label_smoothing
    cdef double ignored_label
    cdef bint has_ignore_index

    def __cinit__(self, *args: Any, **kwargs: Any) -> None:
        self.is_compiled = True

    def __init__(self, *, label_smoothing: float = 0, ignore_index: int | None = None) -> None:
        self.label_smoothing = validate_real("label_smoothing", label_smoothing, 0, 1)
        if ignore_index is not None:
            self.ignored_label = validate_integer("ignore_index", ignore_index, -MAX_CLASSES,
                                                  MAX_CLASSES)
        self.has_ignore_index = ignore_index is not None

    @property
    def ignore_index(self) -> int | None:
        return int(self.ignored_label) if self.has_ignore_index else None

    def config(self) -> dict[str, Any]:
        return {"label_smoothing": self.label_smoothing, "ignore_index": self.ignore_index}

    def _includes_activation(self, operation: OperationInfo) -> bool:
        return issubclass(operation.operation_class, Normalizing)

    @property
    def _compares_values(self) -> bool:
        return False

    def _check_shapes(self, shape: tuple[int, ...], target_shape: tuple[int, ...]) -> None:
        *positions, classes = shape or [1]
        if not 2 <= classes <= MAX_CLASSES:
            raise ValueError(f"CrossEntropy expects 2 to {MAX_CLASSES} classes on the last axis, "
                             f"got shape {shape}; for one logit use BinaryCrossEntropy")
        if target_shape not in (shape, (*positions,), (*positions, 1)):
            hint = ". Does the network lack a Flatten?" if positions and not target_shape else ""
            raise ValueError(f"CrossEntropy expects each target to be labels of shape "
                             f"{tuple(positions)} or probabilities of shape {shape}, got "
                             f"{target_shape}{hint}")

    def _get_counted_fraction(self, y: NDArray[Any], shape: tuple[int, ...]) -> float:
        if not self.has_ignore_index or y.shape[1:] == shape:
            return 1
        return np.count_nonzero(y != self.ignored_label) / y.size

    def _find_invalid_targets(self, y: NDArray[Any],
                              shape: tuple[int, ...]) -> tuple[NDArray[Any], str]:
        last_axis = len(shape)
        if y.shape[1:] == shape:
            is_valid = abs(y.sum(last_axis, np.float64) - 1) <= PROBABILITY_TOLERANCE
            return ~(is_valid & (y >= 0).all(last_axis)), "probabilities that add up to 1"
        classes = shape[last_axis - 1]
        is_valid = (y >= 0) & (y < classes) & (y % 1 == 0)
        if self.has_ignore_index:
            is_valid |= y == self.ignored_label
        return ~is_valid, f"integer labels from 0 to {classes - 1}"

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        positions = op_context.width // op_context.features
        has_labels = op_context.input_shapes[1] != op_context.shape
        # Outside training, the caller divides by the count over all of its blocks.
        counts_labels = has_labels and self.has_ignore_index and op_context.training
        return Requirements(
            cycles=12 * op_context.vectors + 30 * positions,
            sizes=(op_context.features, positions, has_labels, counts_labels),
            scratch_size=2 * SOFTMAX_BLOCK, preferred_rows=math.ceil(16. / positions),
            reduces_statistics=counts_labels, prepared_size=int(counts_labels))

    cdef void accumulate_statistics(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            count_labels(self, <Context64>context, rows)
        else:
            count_labels(self, <Context32>context, rows)

    cdef void finalize_statistics(self, KernelContext context) noexcept nogil:
        if context.is_double:
            set_position_scale(<Context64>context)
        else:
            set_position_scale(<Context32>context)

    cdef void run_forward(self, KernelContext context, RowRange rows) noexcept nogil:
        if context.is_double:
            compute_cross_entropy(self, <Context64>context, rows)
        else:
            compute_cross_entropy(self, <Context32>context, rows)
