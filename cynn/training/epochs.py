"""One pass over the training data."""

from collections.abc import Callable, Iterator
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np

from cynn.schedules import Schedule, compute_factors
from cynn.training import adapter
from cynn.training.batches import BatchStream
from cynn.training.communicator import Communicator
from cynn.training.data import Array, Batch, Dataset, convert_batch
from cynn.training.step_runner import StepRunner

type Transform = Callable[[Array, Array, np.random.Generator], tuple[Any, Any]]

# Compiled code runs about this many cycles of steps between updates of the progress bar.
_BLOCK_CYCLES = 2e8
_MIN_STEP_CYCLES = 5000


def compute_batch_starts(row_count: int, batch_size: int, min_row_count: int) -> Array:
    """Return each batch's first row. Fewer than `min_row_count` last rows join the last batch."""
    return np.arange(0, max(1, row_count - min_row_count + 1), batch_size)


class StepResults(NamedTuple):
    """Totals over consecutive steps, on this rank."""

    step_count: int
    row_count: int
    loss_sum: float


def _apply_transform(
    trainer: StepRunner, transform: Transform, batch: Batch, rng: np.random.Generator
) -> Batch:
    """`transform` may change the arrays of `batch`."""
    x = trainer.network._input_structure.unflatten(batch.inputs)
    result = transform(x, trainer._objective.unflatten_targets(batch.targets), rng)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(f"transform must return a pair (x, y), got {type(result).__name__}")
    return convert_batch(trainer._objective, *result, batch.weights)


class DatasetEpochRunner:
    def __init__(
        self,
        trainer: StepRunner,
        data: Dataset,
        step_info: adapter.StepInfo,
        batch_size: int,
        shuffle: bool,
        transform: Transform | None,
        communicator: Communicator,
    ) -> None:
        self.trainer, self.data, self.shuffle, self.transform = trainer, data, shuffle, transform
        starts = compute_batch_starts(len(data.rows), batch_size, step_info.min_row_count)
        self.step_count = max(communicator.all_gather(len(starts)))
        # A rank with fewer rows takes part in the remaining steps with empty batches.
        self.bounds = np.append(starts, [len(data.rows)] * (self.step_count + 1 - len(starts)))
        self.gathering_runner = (
            None if transform else adapter.GatheringRunner.create(trainer, data, step_info)
        )

        # A block of steps is one call into the engine, and a buffer of steps is one read.
        step_cycles = 3 * step_info.cycles_per_row * batch_size + _MIN_STEP_CYCLES
        self.block_step_count = 1 if transform else max(1, int(_BLOCK_CYCLES / step_cycles))
        self.buffer_step_count = self.block_step_count
        if self.gathering_runner is None:
            row_limit = max(1, data.block_row_count // batch_size)
            self.buffer_step_count = self.block_step_count = min(self.block_step_count, row_limit)
        if data.is_on_disk:
            block_count = -(-data.buffer_row_count // (batch_size * self.block_step_count))
            self.buffer_step_count *= block_count

    def run(
        self, epoch: int, schedule: Schedule | None, rng: np.random.Generator
    ) -> Iterator[StepResults]:
        order = self.data.shuffle_rows(rng) if self.shuffle else self.data.rows
        for first_step in range(0, self.step_count, self.buffer_step_count):
            stop_step = min(first_step + self.buffer_step_count, self.step_count)
            offset, buffer = self.bounds[first_step], None
            if self.gathering_runner is None:
                buffer = self.data.read_rows(order[offset : self.bounds[stop_step]])
            block_starts = range(first_step, stop_step, self.block_step_count)
            for start, stop in pairwise([*block_starts, stop_step]):
                bounds = self.bounds[start : stop + 1]
                factors = compute_factors(
                    schedule, epoch + np.arange(start, stop) / self.step_count
                )
                if buffer is None:
                    assert self.gathering_runner is not None
                    loss_sum = self.gathering_runner.run_steps(order, bounds, factors)
                else:
                    rows = slice(bounds[0] - offset, bounds[-1] - offset)
                    loss_sum = self._run_block(buffer.select_rows(rows), bounds, factors, rng)
                yield StepResults(stop - start, int(bounds[-1] - bounds[0]), loss_sum)

    def _run_block(
        self, block: Batch, bounds: Array, lr_factors: Array, rng: np.random.Generator
    ) -> float:
        if self.transform is None:
            return adapter.run_steps(self.trainer, block, bounds - bounds[0], lr_factors)
        # An empty batch needs the transformed shapes too.
        source = block if block.row_count else self.data.read_sample()
        batch = _apply_transform(self.trainer, self.transform, source, rng)
        batch = batch if block.row_count else batch.select_rows(slice(0))
        return block.row_count * adapter.run_step(self.trainer, batch, lr_factors[0])


class StreamEpochRunner:
    def __init__(
        self,
        trainer: StepRunner,
        stream: BatchStream,
        transform: Transform | None,
        communicator: Communicator,
    ) -> None:
        self.trainer, self.stream, self.transform = trainer, stream, transform
        self.communicator = communicator
        self.step_count = 0  # of the current epoch; 0 if unknown

    def run(
        self, epoch: int, schedule: Schedule | None, rng: np.random.Generator
    ) -> Iterator[StepResults]:
        batches, length = self.stream.start_pass()
        lengths = self.communicator.all_gather(length)
        self.step_count = max(lengths) if all(lengths) else 0
        batch = next(batches)
        for index in count():
            factor = 1.0
            if schedule is not None:
                fraction = min(index / self.step_count, 1) if self.step_count else 0
                factor = compute_factors(schedule, np.array([epoch + fraction]))[0]
            try:
                batch = self._prepare_batch(batch, rng) if batch.row_count else batch
                loss = adapter.run_step(self.trainer, batch, factor)
            except (ValueError, FloatingPointError) as error:
                raise self.stream.locate_error(error, index) from error
            yield StepResults(1, batch.row_count, batch.row_count * loss)
            # A rank with fewer batches takes part in the remaining steps with empty ones.
            batch = next(batches, None) or batch.select_rows(slice(0))
            if not any(self.communicator.all_gather(batch.row_count)):
                return

    def _prepare_batch(self, batch: Batch, rng: np.random.Generator) -> Batch:
        if self.transform is not None:
            copy = batch.select_rows(np.arange(batch.row_count))
            batch = _apply_transform(self.trainer, self.transform, copy, rng)
        adapter.check_inputs(self.trainer, batch)
        # The step reports invalid targets itself, but other ranks would report a divergence first.
        if self.communicator.size > 1:
            step_info = adapter.plan_step(self.trainer, batch, batch.row_count)
            adapter.check_targets(self.trainer, batch, step_info.output_shapes)
        return batch
