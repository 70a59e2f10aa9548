"""Every call from `fit` and `evaluate` into the engine."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cynn.engine.primitives import CheckIndices
from cynn.engine.requirements import Shape
from cynn.graph.ir import Graph
from cynn.graph.passes import simplify
from cynn.graph.tracer import Tracer, trace_network
from cynn.layers.activations import Sigmoid
from cynn.layers.batch_norm import BatchNorm
from cynn.layers.predictor import Predictor
from cynn.training.data import Array, Batch, Dataset, check_finite, count_row_values
from cynn.training.input_checks import check_finite_inputs
from cynn.training.losses import (
    BinaryCrossEntropy,
    CrossEntropy,
    Huber,
    Loss,
    MeanAbsoluteError,
    MeanSquaredError,
)
from cynn.training.objective import Comparison
from cynn.training.step_runner import StepRunner

EVALUATOR_CACHE_SIZE = 256  # sample shapes


def _narrow(trainer: StepRunner, array: Array) -> Array:
    with np.errstate(over="ignore"):  # check_finite reports the infinity, with its index
        return np.asarray(array, trainer.network.dtype)


def check_inputs(trainer: StepRunner, batch: Batch, first_row: int = 0) -> None:
    arrays = [_narrow(trainer, x) if x.dtype.kind == "f" else x for x in batch.inputs]
    check_finite_inputs(trainer.network, arrays, first_row)


def check_targets(
    trainer: StepRunner, batch: Batch, output_shapes: list[Shape] | None, first_row: int = 0
) -> None:
    """Without `output_shapes`, the targets need only be finite."""
    objective = trainer._objective
    for index, (name, y) in enumerate(zip(objective.target_names, batch.targets, strict=True)):
        y = _narrow(trainer, y)
        check_finite(name, y, first_row)
        if output_shapes is not None:
            objective.terms[index].loss._check_targets(y, output_shapes[index], first_row, name)


class IndexChecker:
    """Runs only the part of a network that validates embedding indices and sequence lengths."""

    def __init__(self, trainer: StepRunner) -> None:
        self.network, self.has_checks = trainer.network, True
        self.predictor = Predictor(self._trace, trainer.network.dtype)

    def _trace(self, shapes: tuple[Shape, ...]) -> Graph:
        graph = trace_network(self.network, shapes)
        checks = [node for node in graph.nodes if isinstance(node.operation, CheckIndices)]
        self.has_checks = bool(checks)
        return simplify(graph._replace(outputs=tuple(node.outputs[0] for node in checks)))

    def check(self, block: Batch, first_row: int) -> None:
        if self.has_checks:
            self.predictor.run_batch(block.inputs, first_row)


class StepInfo(NamedTuple):
    output_shapes: list[Shape] | None  # of one sample, as the loss sees it; None if unknown
    min_row_count: int
    cycles_per_row: float
    dtypes: tuple[np.dtype[Any], ...] = ()  # in which the engine reads each array


def plan_step(trainer: StepRunner, sample: Batch, batch_size: int) -> StepInfo:
    """Plan a step on `batch_size` rows like `sample`. Raises ValueError for wrong shapes."""
    output_shapes, dtypes, min_rows, cycles_per_row = trainer._plan_step(sample.arrays, batch_size)
    return StepInfo(output_shapes, min_rows, cycles_per_row, dtypes)


def estimate_step(trainer: StepRunner) -> StepInfo:
    """Return what is known about a step without the shapes of its batch."""
    layers = [layer for _, layer in trainer.network._list_layers()]
    return StepInfo(None, 1 + any(isinstance(layer, BatchNorm) for layer in layers), 0)


def run_step(trainer: StepRunner, batch: Batch, lr_factor: float) -> float:
    """Return the mean loss before the update."""
    return trainer._step(batch.arrays, lr_factor)


def run_steps(trainer: StepRunner, block: Batch, bounds: Array, lr_factors: Array) -> float:
    """Step on the rows bounds[i]:bounds[i + 1] for each i. Return the sum of the rows' losses."""
    return trainer._run_batches(block.arrays, None, None, bounds, lr_factors)


class GatheringRunner(NamedTuple):
    """Runs steps whose rows compiled code gathers from arrays that need no conversion."""

    trainer: StepRunner
    arrays: list[Array]
    integer_targets: tuple[bool, ...]

    @classmethod
    def create(
        cls, trainer: StepRunner, data: Dataset, step_info: StepInfo
    ) -> GatheringRunner | None:
        """Return None if the engine cannot read the arrays of `data` in place."""
        if data.is_on_disk:
            return None
        arrays = []
        for stored, dtype in zip(data.inputs + data.targets, step_info.dtypes, strict=False):
            # An array no larger than the row index is cast once.
            array = (
                np.require(stored, dtype, ["C", "A"])
                if count_row_values(stored) <= 2
                else stored[:]
            )
            if array.dtype != dtype or not (array.flags.c_contiguous and array.flags.aligned):
                return None
            arrays.append(array)
        if data.weights is not None:
            arrays.append(data.weights.astype(trainer.network.dtype))
        return cls(trainer, arrays, tuple(y.dtype.kind != "f" for y in data.targets))

    def run_steps(self, order: Array, bounds: Array, lr_factors: Array) -> float:
        """As the function `run_steps`, on the rows order[bounds[i]:bounds[i + 1]]."""
        return self.trainer._run_batches(
            self.arrays, self.integer_targets, order, bounds, lr_factors
        )


class OutputInfo(NamedTuple):
    """What a metric must know about one output of the network."""

    shape: Shape
    is_binary: bool  # each value is a two-class decision; otherwise the last axis holds classes
    threshold: float | None  # between the two classes; None if the loss does not determine it
    ignored_label: int | None


def _describe_output(loss: Loss, comparison: Comparison) -> OutputInfo:
    shape, threshold = comparison.prediction.shape, None
    if isinstance(comparison.last_operation, Sigmoid) or isinstance(
        loss, MeanSquaredError | MeanAbsoluteError | Huber
    ):
        threshold = 0.5
    elif isinstance(loss, BinaryCrossEntropy):
        threshold = 0.0
    is_binary = isinstance(loss, BinaryCrossEntropy) or shape[-1:] in ((), (1,))
    ignored_label = loss.ignore_index if isinstance(loss, CrossEntropy) else None
    return OutputInfo(shape, is_binary, threshold, ignored_label)


def get_output_names(trainer: StepRunner) -> list[str]:
    """Return the key or the position of each output that has a loss; "" for a single output."""
    outputs = trainer.network._output_structure
    names = [""] if outputs.length is None else outputs.keys or range(outputs.length)
    return [str(names[term.output_index]) for term in trainer._objective.terms]


class Evaluator:
    """Computes the losses and the predictions in evaluation mode, for any sample shapes."""

    def __init__(self, trainer: StepRunner) -> None:
        self.objective, self.dtype = trainer._objective, trainer.network.dtype
        self.predictor = Predictor(self._trace, self.dtype)
        self._get_comparisons = lru_cache(EVALUATOR_CACHE_SIZE)(
            lambda shapes: self.objective.trace_comparisons(Tracer(self.dtype), shapes)
        )

    def _list_comparisons(self, batch: Batch) -> list[Comparison]:
        return self._get_comparisons(tuple(a.shape[1:] for a in batch.inputs + batch.targets))

    def describe_outputs(self, batch: Batch) -> list[OutputInfo]:
        losses = [term.loss for term in self.objective.terms]
        return list(map(_describe_output, losses, self._list_comparisons(batch), strict=True))

    def _trace(self, shapes: tuple[Shape, ...]) -> Graph:
        """For each term: the prediction, and the output and the target where they differ."""
        tracer = Tracer(self.dtype)
        outputs = []
        for entry in self.objective.trace_comparisons(tracer, shapes):
            outputs.append(entry.prediction)
            outputs += [entry.output] * (entry.output != entry.prediction)
            outputs += [entry.target] * entry.is_target_scaled
        return simplify(tracer.build_graph(outputs))

    def evaluate(self, block: Batch) -> tuple[Array, list[Array]]:
        """Return the totals of each term, and each output.

        The totals are the loss sum, the weight sum, the rows that are not ignored, and all rows.
        """
        results = iter(self.predictor.run_batch(block.inputs + block.targets)[0])
        weight_sum = block.row_count if block.weights is None else block.weights.sum()
        totals, outputs = [], []
        for term, entry, y in zip(
            self.objective.terms, self._list_comparisons(block), block.targets, strict=True
        ):
            prediction = next(results)
            outputs.append(next(results) if entry.output != entry.prediction else prediction)
            y = next(results) if entry.is_target_scaled else y
            counted_rows = block.row_count * term.loss._get_counted_fraction(y, entry.output.shape)
            loss_sum = term.weight * term.loss._compute_sum(prediction, y, block.weights)[0]
            totals.append((loss_sum, weight_sum, counted_rows, block.row_count))
        return np.array(totals), outputs
