"""One call of `Trainer.fit`: preparing the data, then the loop over epochs."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cynn import schedules
from cynn.arguments import validate_choice
from cynn.training import adapter
from cynn.training.batches import BatchStream, is_batch_iterable
from cynn.training.communicator import Communicator
from cynn.training.data import Dataset
from cynn.training.epochs import DatasetEpochRunner, StreamEpochRunner, Transform
from cynn.training.evaluation import Evaluation
from cynn.training.history import History
from cynn.training.metrics import Metrics
from cynn.training.progress import ProgressReporter, create_reporter
from cynn.training.stopping import EarlyStoppingState, StoppingRule, assign_state, copy_state
from cynn.training.weights import apply_class_weights, normalize_weights

if TYPE_CHECKING:
    from cynn.training.trainer import Trainer

type Callback = Callable[[Trainer, History], bool | None]

# Relative differences between a best epoch's stored loss and its loss on the same data: from
# rounding; and from sampling, or from a mean taken while the network was training.
_ROUNDING_TOLERANCE = 1e-3
_SAMPLING_TOLERANCE = 0.25


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of `Trainer.fit`."""

    epochs: int
    batch_size: int
    validation: Any
    validation_seed: int | None
    metrics: Metrics
    patience: int | None
    monitor: str | None
    monitor_mode: str | None
    sample_weight: object
    class_weight: object
    schedule: schedules.Schedule | str | None
    transform: Transform | None
    callbacks: Sequence[Callback]
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int
    shuffle: bool
    seed: int
    verbose: bool


class FitLoop:
    """The constructor validates the options and the data, and changes only the column names."""

    def __init__(self, trainer: Trainer, x: object, y: object, options: FitOptions) -> None:
        self.trainer, self.options, self.communicator = trainer, options, trainer._communicator
        self.first_epoch, self.last_epoch = trainer.epochs, trainer.epochs + options.epochs
        self.history = History()
        self.training_data: Dataset | BatchStream
        self.validation_data: Dataset | BatchStream | None = None
        self.evaluation: Evaluation | None = None
        self.cosine_span: tuple[int, int] | None = None
        with trainer._objective.restore_columns_on_error():
            self.epoch_runner = (
                self._prepare_stream(x) if y is None else self._prepare_dataset(x, y)
            )
            self.schedule = self._resolve_schedule()
            self.stopping_rule = self._create_stopping_rule()
            if options.checkpoint is not None:
                trainer._write_checkpoint(options.checkpoint, dry_run=True)
        self.columns = trainer._objective.get_columns()

    def _prepare_stream(self, source: object) -> StreamEpochRunner:
        options = self.options
        self.training_data = stream = BatchStream(
            self.trainer._objective, source, is_trained_on=True
        )
        if options.sample_weight is not None or options.class_weight is not None:
            raise ValueError(
                "sample_weight and class_weight require arrays; an iterable yields (x, y, weights)"
            )
        if self._prepare_validation_data() is not None:
            raise ValueError("a validation fraction requires arrays; pass (x, y) or an iterable")
        self._prepare_evaluation()
        if self.evaluation and self.validation_data is None and stream.is_single_pass:
            raise ValueError(
                "metrics without validation need a second pass, but x is a single-pass iterator: "
                "pass validation, or a function that returns a new iterator"
            )
        return StreamEpochRunner(self.trainer, stream, options.transform, self.communicator)

    def _prepare_dataset(self, x: object, y: object) -> DatasetEpochRunner:
        trainer, options = self.trainer, self.options
        data = all_rows = Dataset.from_arguments(trainer._objective, x, y, options.sample_weight)
        trainer._objective.record_columns(x, y)  # the validation data is read by them
        if (fraction := self._prepare_validation_data()) is not None:
            data, self.validation_data = self._split_validation(all_rows, fraction)
        self.training_data = data

        batch_size, sample = max(1, min(options.batch_size, len(data.rows))), data.read_sample()
        if options.class_weight is not None:
            sample = sample._replace(weights=np.ones(1))
        try:
            step_info = adapter.plan_step(trainer, sample, batch_size)
        except ValueError:
            if options.transform is None:
                raise
            step_info = adapter.estimate_step(trainer)  # the transform may change the shapes
        self._prepare_evaluation()

        first_row, output_shapes = 0, None if options.transform else step_info.output_shapes
        index_checker = adapter.IndexChecker(trainer)
        for block in all_rows.iterate_blocks():
            adapter.check_inputs(trainer, block, first_row)
            adapter.check_targets(trainer, block, output_shapes, first_row)
            if options.transform is None:
                index_checker.check(block, first_row)
            if self.evaluation and (self.validation_data is None or fraction is not None):
                self.evaluation.check_metrics(block)
            first_row += block.row_count

        if options.class_weight is not None:
            class_count = max([2, *(step_info.output_shapes or [()])[0][-1:]])
            data = apply_class_weights(data, options.class_weight, class_count, self.communicator)
        data = normalize_weights(data, self.communicator)
        return DatasetEpochRunner(
            trainer,
            data,
            step_info,
            batch_size,
            options.shuffle,
            options.transform,
            self.communicator,
        )

    def _prepare_validation_data(self) -> float | None:
        """Set `validation_data`, or return the fraction of the training rows to split off."""
        validation, objective = self.options.validation, self.trainer._objective
        if validation is None or isinstance(validation, int | float | np.number):
            return None if validation is None else float(validation)
        if is_batch_iterable(validation, objective.network._input_structure):
            self.validation_data = BatchStream(objective, validation, "validation batch")
        elif isinstance(validation, tuple | list) and len(validation) in (2, 3):
            self.validation_data = Dataset.from_arguments(objective, *validation)
        else:
            raise ValueError(
                "validation must be (x, y), (x, y, weights), a fraction or an iterable of batches, "
                f"got {type(validation).__name__}"
            )
        return None

    def _split_validation(self, data: Dataset, fraction: float) -> tuple[Dataset, Dataset]:
        seed, legacy_seed = self.options.validation_seed, self.trainer._legacy_split_seed
        if seed is None and legacy_seed is not None:  # in 0.1.0 each rank split its own rows
            return data.split_validation(fraction, legacy_seed, Communicator())
        return data.split_validation(fraction, seed or 0, self.communicator)

    def _prepare_evaluation(self) -> None:
        data = self.validation_data or self.training_data
        evaluation = Evaluation(self.trainer, data, self.options.metrics, self.communicator)
        if self.validation_data is not None or evaluation.metrics:
            self.evaluation = evaluation
        if isinstance(self.options.validation, tuple | list):
            evaluation.check_data()

    def _resolve_schedule(self) -> schedules.Schedule | None:
        schedule, span = self.options.schedule, self.trainer._cosine_span
        if isinstance(schedule, str):
            validate_choice("a schedule string", schedule, ["cosine"])
            is_resumed = (
                span is not None and span[0] <= self.first_epoch <= span[1] == self.last_epoch
            )
            self.cosine_span = span if span and is_resumed else (self.first_epoch, self.last_epoch)
            start, stop = self.cosine_span
            cosine = schedules.cosine(max(1, stop - start))
            return lambda epoch: cosine(epoch - start)
        if schedule is not None:
            step_count = self.epoch_runner.step_count
            schedules.check_nonzero(schedule, self.first_epoch, self.last_epoch, step_count)
        return schedule

    def _create_stopping_rule(self) -> StoppingRule | None:
        options = self.options
        if options.patience is None:
            if options.monitor is not None or options.monitor_mode is not None:
                raise ValueError("monitor and monitor_mode require patience")
            return None
        modes: dict[str, str | None] = {"loss": "min"}
        if self.evaluation:
            metric_modes = {k: metric.monitor_mode for k, metric in self.evaluation.metrics.items()}
            modes |= self._name_entries({"loss": "min"} | metric_modes)
        return StoppingRule(options.patience, options.monitor, options.monitor_mode, modes)

    def _name_entries[T](self, evaluated: dict[str, T]) -> dict[str, T]:
        """Return the results of an evaluation under their names in the history."""
        prefix = "" if self.validation_data is None else "val_"
        return {prefix + name: value for name, value in evaluated.items()}

    def _compute_fingerprint(self, rule: StoppingRule) -> str:
        """Return a fingerprint of the monitored entry and the data."""
        fields = [rule.monitor, rule.mode]
        for data in self.training_data, self.validation_data:
            if isinstance(data, Dataset):
                checksums = self.communicator.all_gather(data.compute_checksum())
                fields.append(f"{sum(checksums) % 2**64:x}")
            else:
                fields.append("none" if data is None else "iterable")
        return " ".join(fields)

    def _resume_best_epoch(self, rule: StoppingRule, fingerprint: str) -> EarlyStoppingState:
        """Return the best epoch of an interrupted run if this call continues that run."""
        trainer = self.trainer
        best, stored_fingerprint = trainer._get_current_best(), trainer._best_fingerprint
        if best.epoch is None or stored_fingerprint not in (fingerprint, None):
            return EarlyStoppingState()
        sources = self.training_data, self.validation_data
        if stored_fingerprint and not any(isinstance(data, BatchStream) for data in sources):
            return best
        # An iterable has no checksum, nor has a file from 0.1.0: evaluate the best epoch again.
        data = self.training_data
        if rule.monitor != "loss" and self.validation_data is not None:
            data = self.validation_data
        is_single_pass = isinstance(data, BatchStream) and data.is_single_pass
        if is_single_pass or (stored_fingerprint is None and not rule.monitor.endswith("loss")):
            return EarlyStoppingState()
        latest_state = copy_state(trainer.network)
        try:
            best.restore(trainer.network)
            if rule.monitor == "loss":
                results = Evaluation(trainer, data, (), self.communicator).run()
            else:
                assert self.evaluation is not None
                results = self._name_entries(self.evaluation.run())
        finally:
            assign_state(trainer.network, latest_state)
        loss = rule.get_loss(results)
        if rule.monitor != "loss" and isinstance(data, Dataset):
            is_same_data = math.isclose(loss, best.loss, rel_tol=_ROUNDING_TOLERANCE)
            return best if is_same_data else EarlyStoppingState()
        if not loss <= best.loss + _SAMPLING_TOLERANCE * abs(best.loss):
            return EarlyStoppingState()
        return EarlyStoppingState(max(loss, best.loss), best.epoch, best.state)

    def run(self) -> History:
        trainer, options, rule = self.trainer, self.options, self.stopping_rule
        best, fingerprint = EarlyStoppingState(), None
        if rule is not None:
            fingerprint = self._compute_fingerprint(rule)
            best = self._resume_best_epoch(rule, fingerprint)
        verbose = options.verbose and self.communicator.is_root
        reporter = create_reporter(self.first_epoch, self.last_epoch, verbose)
        message = None
        try:
            trainer._seed, trainer._cosine_span = options.seed, self.cosine_span
            trainer._set_best(best, fingerprint)
            message = self._run_epochs(best, reporter)
            self._restore_best_epoch(best)
        except BaseException:  # also a KeyboardInterrupt during the call above
            self._restore_best_epoch(best)
            raise
        finally:
            reporter.close(message)
        if options.checkpoint is not None:
            trainer._write_checkpoint(options.checkpoint)
        return self.history

    def _restore_best_epoch(self, best: EarlyStoppingState) -> None:
        if best.epoch is not None:
            best.restore(self.trainer.network)
        self.history.best_epoch = best.epoch
        self.trainer._set_best(EarlyStoppingState(), None)

    def _run_epochs(self, best: EarlyStoppingState, reporter: ProgressReporter) -> str | None:
        """Return the reason if training stops before `last_epoch`."""
        trainer, options, rule = self.trainer, self.options, self.stopping_rule
        reason = None
        while trainer.epochs < self.last_epoch and reason is None:
            stale_count = trainer.epochs - (self.first_epoch if best.epoch is None else best.epoch)
            if rule is not None and stale_count >= rule.max_stale_epochs:
                trainer._cosine_span = None
                reason = f"{rule.monitor} did not improve in {stale_count} epochs"
                break
            results = self._run_epoch(reporter)
            self.history._append_epoch(trainer.epochs, results)
            if rule is not None:
                # A user's metric may differ between ranks, which must all stop together.
                loss = self.communicator.all_gather(rule.get_loss(results))[0]
                best.record_if_best(trainer.network, loss, trainer.epochs)
            returned = [callback(trainer, self.history) for callback in options.callbacks]
            if any(self.communicator.all_gather(any(map(_is_stop_request, returned)))):
                reason = "a callback returned True"
            elif options.checkpoint is not None and trainer.epochs % options.checkpoint_every == 0:
                trainer._write_checkpoint(options.checkpoint)
        if trainer.epochs == self.last_epoch:
            return None
        restored = "" if best.epoch is None else f"; restored epoch {best.epoch}"
        return f"stopped early after epoch {trainer.epochs}: {reason}{restored}"

    def _run_epoch(self, reporter: ProgressReporter) -> dict[str, float]:
        trainer, runner, epoch = self.trainer, self.epoch_runner, self.trainer.epochs
        lr = trainer.optimizer.lr * schedules.compute_factors(self.schedule, np.array([epoch]))[0]
        rng = np.random.default_rng([trainer._seed, epoch, 1 + self.communicator.rank])
        step_count, row_count, loss_sum = 0, 0, 0.0
        for steps in runner.run(epoch, self.schedule, rng):
            step_count += steps.step_count
            row_count += steps.row_count
            loss_sum += steps.loss_sum
            fraction = min(step_count / runner.step_count, 1) if runner.step_count else 0
            reporter.report_steps(epoch + 1, fraction, loss_sum / max(1, row_count))
        totals = self.communicator.all_reduce(np.array([loss_sum, row_count]))
        trainer.epochs += 1
        results = {"loss": float(totals[0] / totals[1])}
        if self.columns != (columns := trainer._objective.get_columns()):
            self.columns = columns  # from the first batch of an iterable
            self._prepare_validation_data()
            self._prepare_evaluation()
        if self.evaluation:
            # Without validation, "loss" stays the mean over the epoch's steps.
            results |= self._name_entries(self.evaluation.run()) | results
        reporter.report_epoch(trainer.epochs, results)
        return results | {"lr": float(lr)}


def _is_stop_request(returned: object) -> bool:
    """Only a true boolean is: a callback may return whatever it last computed."""
    return isinstance(returned, bool | np.bool_) and bool(returned)
