"""The Trainer: single steps, training runs, and the state that resumes them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import ArrayLike

from cynn.arguments import validate_integer, validate_real
from cynn.disk_arrays import DiskArray
from cynn.layers.base import Layer
from cynn.layers.copying import ChangeDetector
from cynn.schedules import Schedule
from cynn.seeding import Seed, draw_seed
from cynn.training.batches import Batches, BatchStream
from cynn.training.communicator import Communicator
from cynn.training.data import Dataset
from cynn.training.epochs import Transform
from cynn.training.evaluation import Evaluation
from cynn.training.fitting import Callback, FitLoop, FitOptions
from cynn.training.history import History
from cynn.training.metrics import Metrics
from cynn.training.objective import Losses, LossWeights
from cynn.training.optimizers import Optimizer
from cynn.training.step_runner import StepRunner
from cynn.training.stopping import EarlyStoppingState

if TYPE_CHECKING:
    from cynn.training.lbfgs import LbfgsResult

_MAX_INT64 = 2**63 - 1


class Trainer(StepRunner):
    """A network, its loss and its optimizer. It can be saved, pickled and resumed.

    Parameters
    ----------
    network : Layer
    loss : Loss, or a list or dict of them
        In the structure of the network's outputs. One loss applies to each output. An output with
        None, or missing from the dict, has no loss and needs no target.
    optimizer : Optimizer
    loss_weights : list or dict of float, optional
        Each output's factor in the total loss; 1 by default.
    clip_norm : float, optional
        Scale each step's gradients down to at most this norm, taken over all of them.
    rng : int or numpy.random.Generator, optional
        Seeds the shuffling and the generator that `transform` gets.

    Attributes
    ----------
    network, loss, optimizer
    epochs : int
        How many `fit` has completed.
    """

    def __init__(
        self,
        network: Layer,
        loss: Losses,
        optimizer: Optimizer,
        *,
        loss_weights: LossWeights = None,
        clip_norm: float | None = None,
        rng: Seed = None,
    ) -> None:
        for argument, expected in (network, Layer), (optimizer, Optimizer):
            if not isinstance(argument, expected):
                actual = argument if isinstance(argument, type) else type(argument).__name__
                raise ValueError(f"expected an instance of cynn.{expected.__name__}, got {actual}")
        super().__init__(network, loss, optimizer, loss_weights)
        self.clip_norm, self.epochs = clip_norm, 0
        self._seed, self._communicator = draw_seed(rng), Communicator()
        self._legacy_split_seed: int | None = None  # in 0.1.0, `_seed` chose the validation rows
        self._cosine_span: tuple[int, int] | None = None  # the epochs of schedule="cosine"
        self._set_best(EarlyStoppingState(), None)
        self._fit_lock: dict[str, FitOptions] = {}

    def __repr__(self) -> str:
        parameter_count = sum(value.size for value in self.network.parameters().values())
        losses = " + ".join(term.loss.name for term in self._objective.terms)
        return (
            f"<Trainer of {type(self.network).__name__} ({parameter_count:,} parameters), "
            f"{losses}, {self.optimizer.name}(lr={self.optimizer.lr:g}): "
            f"epochs={self.epochs}, steps={self.steps}>"
        )

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return self._options.steps

    @property
    def clip_norm(self) -> float | None:
        return self._options.clip_norm or None

    @clip_norm.setter
    def clip_norm(self, value: float | None) -> None:
        self._options.clip_norm = 0 if value is None else validate_real("clip_norm", value, above=0)

    def fit(
        self,
        x: ArrayLike | DiskArray | Batches,
        y: ArrayLike | DiskArray | None = None,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        validation: Sequence[ArrayLike | DiskArray] | Batches | float | None = None,
        validation_seed: int | None = None,
        metrics: Metrics = (),
        patience: int | None = None,
        monitor: str | None = None,
        monitor_mode: Literal["min", "max"] | None = None,
        sample_weight: ArrayLike | None = None,
        class_weight: Mapping[Any, float] | ArrayLike | None = None,
        schedule: Schedule | Literal["cosine"] | None = None,
        transform: Transform | None = None,
        callbacks: Callback | Iterable[Callback] = (),
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1,
        shuffle: bool = True,
        rng: Seed = None,
        verbose: bool = True,
    ) -> History:
        """Train for `epochs` more epochs. Arrays are checked before the first update.

        Parameters
        ----------
        x, y : array_like
            Memory maps, h5py and Zarr arrays, and other dtypes are read a block at a time.
            Without `y`, `x` is an iterable of ``(x, y)`` or ``(x, y, weights)`` batches, or a
            function that returns one for each epoch. Each batch is then one `step`, and
            `batch_size` and `shuffle` do not apply.
        epochs, batch_size : int
        validation : (x, y), (x, y, weights), iterable of batches, callable or float, optional
            A float holds out that random fraction of the rows.
        validation_seed : int, optional
            With the row count and the fraction, it determines the rows that are held out. The
            default is 0; a Trainer that cynn 0.1.0 saved defaults to the split that it had.
        metrics : str, callable, or a list or dict of them
            "accuracy", "mae", "mse", "rmse" or ``f(prediction, y)``. A parameter named ``y_true``
            gets the targets, and one named ``sample_weight`` the weights. Metrics are computed
            after each epoch, on the validation data or else on the training data.
        patience : int, optional
            Stop after this many epochs in which `monitor` does not improve. However training
            ends, the network of the best epoch is restored.
        monitor : str, optional
            A key of the history. The default is "val_loss" or, without validation, "loss".
        monitor_mode : {"min", "max"}, optional
            Whether lower or higher is better. It is required only for a metric function.
        sample_weight : array_like, optional
        class_weight : dict, Series, DataFrame, sequence or "balanced", optional
            The two are multiplied, and divided by their mean. A pandas Series is read by its
            index, and a DataFrame as a column of labels and a column of weights.
        schedule : "cosine" or callable, optional
            "cosine" decays the learning rate to 0 over this call's epochs. A call for the
            remaining epochs of an interrupted run resumes its decay. See also `cynn.schedules`.
        transform : callable, optional
            ``transform(x, y, rng)`` gets a copy of each training batch and returns a new pair.
        callbacks : callable or list of them
            ``callback(trainer, history)`` runs after each epoch, and returns True to stop.
        checkpoint : path, optional
            Save the Trainer there every `checkpoint_every` epochs, and when `fit` returns.
        checkpoint_every : int
        shuffle : bool
        rng : int or numpy.random.Generator, optional
            Replaces the Trainer's.
        verbose : bool
            Report progress on standard error: a bar in a terminal, otherwise a line per epoch.

        Returns
        -------
        History
        """
        with self._communicator.abort_on_error():
            callbacks = [callbacks] if callable(callbacks) else list(callbacks)
            functions = [*callbacks, transform, None if isinstance(schedule, str) else schedule]
            if None in callbacks or not all(f is None or callable(f) for f in functions):
                raise ValueError("callbacks, schedule and transform must be functions")
            if validation_seed is not None:
                validation_seed = validate_integer(
                    "validation_seed", validation_seed, 0, _MAX_INT64
                )
            options = FitOptions(
                epochs=validate_integer("epochs", epochs, 0),
                batch_size=validate_integer("batch_size", batch_size),
                validation=validation,
                validation_seed=validation_seed,
                metrics=metrics,
                patience=patience,
                monitor=monitor,
                monitor_mode=monitor_mode,
                sample_weight=sample_weight,
                class_weight=class_weight,
                schedule=schedule,
                transform=transform,
                callbacks=callbacks,
                checkpoint=checkpoint,
                checkpoint_every=validate_integer("checkpoint_every", checkpoint_every),
                shuffle=shuffle,
                seed=self._seed if rng is None else draw_seed(rng),
                verbose=verbose,
            )
            # Signal handlers run after any call, even a lock's __enter__. So this lock is taken
            # inside `try`, and released without a call.
            try:
                if self._fit_lock.setdefault("owner", options) is not options:
                    raise RuntimeError("this Trainer is already being trained by another fit call")
                return FitLoop(self, x, y, options).run()
            finally:
                if "owner" in self._fit_lock and self._fit_lock["owner"] is options:
                    del self._fit_lock["owner"]

    def evaluate(
        self,
        x: ArrayLike | DiskArray | Batches,
        y: ArrayLike | DiskArray | None = None,
        *,
        metrics: Metrics = (),
        sample_weight: ArrayLike | None = None,
    ) -> dict[str, float]:
        """Return the "loss" and each metric, in evaluation mode. The arguments are `fit`'s."""
        with self._communicator.abort_on_error():
            data: Dataset | BatchStream
            if y is not None:
                data = Dataset.from_arguments(self._objective, x, y, sample_weight)
            elif sample_weight is None:
                data = BatchStream(self._objective, x)
            else:
                raise ValueError("sample_weight requires y; an iterable yields (x, y, weights)")
            evaluation = Evaluation(self, data, metrics, self._communicator)
            evaluation.check_data()
            return evaluation.run()

    def minimize(
        self,
        x: Any,
        y: Any,
        *,
        max_iterations: int = 1000,
        sample_weight: ArrayLike | None = None,
        history_size: int = 50,
    ) -> LbfgsResult:
        """Minimise the loss on all rows at once with L-BFGS. It needs SciPy.

        It stops early when rounding prevents progress. The optimizer, `clip_norm` and `lr_scale`
        are not used. Running statistics become those of `x`. If anything raises, the parameters
        are as they were.

        Parameters
        ----------
        x, y, sample_weight
            As for `fit`, in memory.
        max_iterations : int
        history_size : int
            The number of past steps that approximate the Hessian.

        Returns
        -------
        LbfgsResult
        """
        from cynn.training.minimization import minimize_objective  # SciPy is slow to import

        with self._communicator.abort_on_error():
            return minimize_objective(self, x, y, sample_weight, max_iterations, history_size)

    def _set_best(
        self, best: EarlyStoppingState, fingerprint: str | None, loaded_at_step: int | None = None
    ) -> None:
        """`fingerprint` identifies the data and the monitored entry that `best` refers to."""
        self._best, self._best_fingerprint, self._best_loaded_at = best, fingerprint, loaded_at_step

    def _get_current_best(self) -> EarlyStoppingState:
        """A loaded best epoch is stale once `step` has trained the network further."""
        return self._best if self._best_loaded_at in (None, self.steps) else EarlyStoppingState()

    def _write_checkpoint(self, path: str | os.PathLike[str], dry_run: bool = False) -> None:
        from cynn import storage  # zipfile and json are slow to import

        if self._communicator.is_root:
            (storage.check_savable if dry_run else storage.save)(self, path)

    @property
    def _progress(self) -> dict[str, Any]:
        """What a copy needs beside the network, the loss and the optimizer."""
        return {
            "steps": self.steps,
            "epochs": self.epochs,
            "seed": self._seed,
            "clip_norm": self.clip_norm,
            "best": dict(vars(self._get_current_best())),
            "best_fingerprint": self._best_fingerprint,
            "cosine_span": self._cosine_span,
            "legacy_split_seed": self._legacy_split_seed,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        detector = ChangeDetector(self.network, lambda: self.steps)
        state = self._progress | {"detector": detector}
        return _unseeded, (self.network, self.loss, self.optimizer, self.loss_weights), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore `_progress`. The form of cynn 0.1.0 has only its first five keys."""

        def validate_count(name: str, value: object) -> int:
            return validate_integer(name, value, 0, _MAX_INT64)

        self._options.steps, self.epochs, self._seed = (
            validate_count(name, state[name]) for name in ("steps", "epochs", "seed")
        )
        self.clip_norm = state["clip_norm"]
        best = EarlyStoppingState(**state["best"])
        best.loss = float(best.loss)
        if best.epoch is not None:
            best.epoch = validate_count("the best epoch", best.epoch)
        self._set_best(best, state.get("best_fingerprint"), self.steps)
        if (span := state.get("cosine_span")) is not None:
            start, stop = (validate_count("cosine_span", epoch) for epoch in span)
            self._cosine_span = start, stop
        if (seed := state.get("legacy_split_seed", self._seed)) is not None:
            self._legacy_split_seed = validate_count("legacy_split_seed", seed)


def _unseeded(
    network: Layer, loss: Losses, optimizer: Optimizer, loss_weights: LossWeights = None
) -> Trainer:
    """Build a Trainer without drawing from the shared generator. Pickles name this function."""
    return Trainer(network, loss, optimizer, loss_weights=loss_weights, rng=0)
