"""The loss and the metrics of a data set, in evaluation mode."""

import math
from collections.abc import Iterator

import numpy as np

from cynn.training import adapter
from cynn.training.batches import BatchStream
from cynn.training.communicator import Communicator
from cynn.training.data import BLOCK_VALUES, Batch, Dataset, validate_weights
from cynn.training.metrics import Metric, Metrics, resolve_metrics
from cynn.training.step_runner import StepRunner

MAX_OUTPUT_VALUES = 4 * BLOCK_VALUES  # computed at a time


class Evaluation:
    def __init__(
        self,
        trainer: StepRunner,
        data: Dataset | BatchStream,
        metrics: Metrics,
        communicator: Communicator,
    ) -> None:
        self.trainer, self.data, self.communicator = trainer, data, communicator
        self.evaluator, self.index_checker = (
            adapter.Evaluator(trainer),
            adapter.IndexChecker(trainer),
        )
        self.output_metrics = resolve_metrics(metrics, adapter.get_output_names(trainer))
        self.metrics: dict[str, Metric] = {
            name: metric for metrics in self.output_metrics for name, metric in metrics.items()
        }

    def check_data(self) -> None:
        """Check a data set now. A stream's batches are checked as they arrive."""
        if isinstance(self.data, Dataset):
            first_row = 0
            for block in self.data.iterate_blocks():
                self._check_block(block, first_row)
                first_row += block.row_count

    def check_metrics(self, block: Batch) -> None:
        outputs = self.evaluator.describe_outputs(block)
        for output, y, metrics in zip(outputs, block.targets, self.output_metrics, strict=True):
            for metric in metrics.values():
                metric.check_targets(output, y)

    def _check_block(self, block: Batch, first_row: int = 0) -> None:
        output_shapes = [output.shape for output in self.evaluator.describe_outputs(block)]
        adapter.check_inputs(self.trainer, block, first_row)
        adapter.check_targets(self.trainer, block, output_shapes, first_row)
        self.index_checker.check(block, first_row)
        self.check_metrics(block)

    def _iterate_blocks(self) -> Iterator[Batch]:
        if isinstance(self.data, Dataset):
            yield from self.data.iterate_blocks()
            return
        for index, batch in enumerate(self.data.start_pass()[0]):
            try:
                self._check_block(batch)
                if batch.weights is not None:
                    validate_weights("weights", batch.weights, batch.row_count)
            except ValueError as error:
                raise self.data.locate_error(error, index) from error
            yield batch

    def run(self) -> dict[str, float]:
        """Return the "loss" and each metric, over all ranks' rows."""
        totals = np.zeros((len(self.output_metrics), 4))
        for metric in self.metrics.values():
            metric.reset()
        for block in self._iterate_blocks():
            outputs = self.evaluator.describe_outputs(block)
            output_size = sum(math.prod(output.shape) for output in outputs)
            for batch in block.split_rows(max(1, MAX_OUTPUT_VALUES // output_size)):
                batch_totals, predictions = self.evaluator.evaluate(batch)
                totals += batch_totals
                for index, prediction in enumerate(predictions):
                    for metric in self.output_metrics[index].values():
                        metric.update(
                            outputs[index], prediction, batch.targets[index], batch.weights
                        )
        loss_sums, weight_sums, counted_rows, rows = self.communicator.all_reduce(totals).T
        if not weight_sums[0]:
            raise ValueError("the weights of the rows to evaluate are all zero")
        losses = loss_sums / weight_sums * (rows / np.where(counted_rows, counted_rows, rows))
        results = {name: metric.compute(self.communicator) for name, metric in self.metrics.items()}
        return {"loss": float(losses.sum())} | results
