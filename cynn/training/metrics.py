"""Metrics: functions of one output of a network, its targets and the rows' weights."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, override

import numpy as np

from cynn.arguments import validate_choice
from cynn.training.adapter import OutputInfo
from cynn.training.communicator import Communicator
from cynn.training.data import Array

type MetricFunction = Callable[..., float]
type Metrics = (
    str | MetricFunction | Iterable[str | MetricFunction] | Mapping[str, str | MetricFunction]
)


class Metric(ABC):
    """Accumulates blocks of rows. `monitor_mode` is "min" or "max" if it is known."""

    monitor_mode: ClassVar[str | None] = None

    def check_targets(self, output: OutputInfo, y: Array) -> None:  # noqa: B027
        """Raise ValueError if the metric is undefined for these targets."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def update(
        self, output: OutputInfo, prediction: Array, y: Array, weights: Array | None
    ) -> None: ...

    @abstractmethod
    def compute(self, communicator: Communicator) -> float:
        """Return the value over all ranks' rows."""


class MeanMetric(Metric):
    """A weighted mean of elementwise values, in constant memory."""

    @abstractmethod
    def compute_values(
        self, output: OutputInfo, prediction: Array, y: Array
    ) -> tuple[Array, Array]:
        """Return the values, and a mask of those that count."""

    @override
    def reset(self) -> None:
        self.totals = np.zeros(2)

    @override
    def update(
        self, output: OutputInfo, prediction: Array, y: Array, weights: Array | None
    ) -> None:
        values, mask = (a.reshape(len(y), -1) for a in self.compute_values(output, prediction, y))
        row_sums = np.stack([values.sum(1, np.float64, where=mask), mask.sum(1)])
        self.totals += (row_sums if weights is None else row_sums * weights).sum(1)

    @override
    def compute(self, communicator: Communicator) -> float:
        value_sum, weight_sum = map(float, communicator.all_reduce(self.totals))
        return value_sum / weight_sum if weight_sum else math.nan


class Accuracy(MeanMetric):
    monitor_mode = "max"

    @override
    def check_targets(self, output: OutputInfo, y: Array) -> None:
        target_size, output_size = math.prod(y.shape[1:]), math.prod(output.shape)
        if output.is_binary:
            has_classes = target_size == output_size and bool(((y >= 0) & (y <= 1)).all())
        elif y.shape[1:] == output.shape:
            has_classes = np.allclose(y.sum(-1), 1, atol=0.01)
        else:
            has_classes = target_size * output.shape[-1] == output_size and not (y % 1).any()
        if not has_classes:
            raise ValueError(
                '"accuracy" requires class labels as targets; for a regression use "mae" or "rmse"'
            )
        if output.is_binary and output.threshold is None:
            raise ValueError(
                '"accuracy" is ambiguous with this loss: the output may be a logit (threshold 0) '
                "or a probability (threshold 0.5). End the network in Sigmoid, or pass a function "
                "such as lambda prediction, y: ((prediction > 0) == y).mean()"
            )

    @override
    def compute_values(
        self, output: OutputInfo, prediction: Array, y: Array
    ) -> tuple[Array, Array]:
        predicted: Array
        labels: Array
        if output.is_binary:
            assert output.threshold is not None
            predicted, labels = prediction > output.threshold, y.reshape(prediction.shape) > 0.5
        else:
            predicted = prediction.argmax(-1)
            labels = y.argmax(-1) if y.size > predicted.size else y.reshape(predicted.shape)
        if output.ignored_label is None:
            return predicted == labels, np.broadcast_to(True, labels.shape)
        return predicted == labels, labels != output.ignored_label


class MeanError(MeanMetric):
    """The mean of ``abs(prediction - y) ** exponent``, raised to `result_exponent`."""

    monitor_mode = "min"

    def __init__(self, exponent: int, result_exponent: float = 1) -> None:
        self.exponent, self.result_exponent = exponent, result_exponent

    @override
    def check_targets(self, output: OutputInfo, y: Array) -> None:
        if math.prod(y.shape[1:]) != math.prod(output.shape):
            raise ValueError(
                f'"mae", "mse" and "rmse" require targets of the output\'s shape {output.shape}, '
                f"got {y.shape[1:]}"
            )

    @override
    def compute_values(
        self, output: OutputInfo, prediction: Array, y: Array
    ) -> tuple[Array, Array]:
        errors = np.subtract(prediction, y.reshape(prediction.shape), dtype=np.float64)
        return abs(errors) ** self.exponent, np.broadcast_to(True, errors.shape)

    @override
    def compute(self, communicator: Communicator) -> float:
        return float(super().compute(communicator) ** self.result_exponent)


class FunctionMetric(Metric):
    """A user's function. It is called once, on all rows."""

    def __init__(self, name: str, function: MetricFunction) -> None:
        self.name, self.function = name, function
        try:
            self.parameters = dict(inspect.signature(function).parameters)
        except ValueError:  # a compiled function may have no signature
            self.parameters = {}

    @override
    def reset(self) -> None:
        self.blocks: list[tuple[Array, Array, Array | None]] = []

    @override
    def update(
        self, output: OutputInfo, prediction: Array, y: Array, weights: Array | None
    ) -> None:
        y = y.reshape(prediction.shape) if y.size == prediction.size else y  # never broadcast
        self.blocks.append((prediction, y.copy(), weights))  # an iterable may reuse its buffer

    @override
    def compute(self, communicator: Communicator) -> float:
        blocks = [block for blocks in communicator.all_gather(self.blocks) for block in blocks]
        self.reset()
        if len({(prediction.shape[1:], y.shape[1:]) for prediction, y, _ in blocks}) > 1:
            raise ValueError(f"the metric {self.name!r} requires one output shape in all batches")
        prediction, y = (np.concatenate([block[index] for block in blocks]) for index in (0, 1))
        keywords: dict[str, Any] = {}
        if "sample_weight" in self.parameters:
            is_required = self.parameters["sample_weight"].default is inspect.Parameter.empty
            if is_required or any(weights is not None for *_, weights in blocks):
                keywords["sample_weight"] = np.concatenate(
                    [np.ones(len(y)) if weights is None else weights for _, y, weights in blocks]
                )
        arguments = [prediction, y]
        if "y_true" in self.parameters:
            if self.parameters["y_true"].kind is inspect.Parameter.KEYWORD_ONLY:
                keywords["y_true"] = arguments.pop()
            elif next(iter(self.parameters)) == "y_true":
                arguments.reverse()
        return float(self.function(*arguments, **keywords))


_BUILT_IN_METRICS: dict[str, Callable[[], Metric]] = {
    "accuracy": Accuracy,
    "mae": lambda: MeanError(1),
    "mse": lambda: MeanError(2),
    "rmse": lambda: MeanError(2, 0.5),
}


def resolve_metrics(metrics: Any, output_names: list[str]) -> list[dict[str, Metric]]:
    """Return the metrics of each output by name. A dict by output name gives each its own."""
    is_per_output = isinstance(metrics, Mapping) and all(key in output_names for key in metrics)
    return [
        _create_metrics(metrics.get(name, ()) if is_per_output else metrics, name and f"{name}_")
        for name in output_names
    ]


def _create_metrics(metrics: Metrics, prefix: str) -> dict[str, Metric]:
    items: list[tuple[str, str | MetricFunction]]
    if isinstance(metrics, Mapping):
        items = list(metrics.items())
    else:
        values = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
        items = [(_get_metric_name(value), value) for value in values]
    names = [name for name, _ in items]
    if len({"loss", "lr", *names}) < 2 + len(names):
        raise ValueError(
            f'metric names must be unique, and not "loss" or "lr"; got {names}: pass a dict'
        )
    return {f"{prefix}{name}": _create_metric(name, value) for name, value in items}


def _get_metric_name(value: object) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def _create_metric(name: str, value: object) -> Metric:
    if callable(value):
        return FunctionMetric(name, value)
    if not isinstance(value, str):
        raise ValueError(f"a metric must be a name or a function, got {type(value).__name__}")
    return _BUILT_IN_METRICS[validate_choice("a metric", value, _BUILT_IN_METRICS)]()
