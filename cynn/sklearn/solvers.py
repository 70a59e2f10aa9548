"""scikit-learn's solvers and stopping rules, on cynn's training step."""

import copy
import math
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import cynn
from cynn.sklearn import internals
from cynn.sklearn.internals import Array
from cynn.sklearn.passes import GradientPass, compute_batch_bounds, has_layer
from cynn.training.lbfgs import minimize_lbfgs
from cynn.training.stopping import assign_state, copy_state

if TYPE_CHECKING:
    from cynn.sklearn.base import NeuralEstimator

_MIN_ADAPTIVE_LEARNING_RATE = 1e-6
_LBFGS_LOSS_TOLERANCE = 1e7 * math.ulp(1)  # SciPy's default, which scikit-learn leaves


class TrainingData(NamedTuple):
    x: Any  # an array or a CSR matrix
    y: Array
    weights: Array | None
    loss: cynn.Loss
    loss_offsets: Array | None  # a constant that each row adds to the reported loss


class ValidationData(NamedTuple):
    x: Any
    y: Any
    weights: Array | None


def _create_optimizer(estimator: NeuralEstimator) -> cynn.Optimizer:
    learning_rate = estimator.learning_rate_init
    if estimator.solver == "adam":
        betas = estimator.beta_1, estimator.beta_2
        return cynn.Adam(learning_rate, betas=betas, eps=estimator.epsilon)
    nesterov = bool(estimator.nesterovs_momentum and estimator.momentum)
    return cynn.SGD(learning_rate, momentum=estimator.momentum, nesterov=nesterov)


def prepare_trainer(estimator: NeuralEstimator, loss: cynn.Loss, incremental: bool) -> cynn.Trainer:
    """`partial_fit` continues the previous optimizer, unless its hyperparameters have changed."""
    trainer, optimizer = estimator._trainer, _create_optimizer(estimator)
    if (
        not incremental
        or trainer is None
        or trainer.network is not estimator.network_
        or type(trainer.loss) is not type(loss)
        or trainer.optimizer.config() | {"lr": 0} != optimizer.config() | {"lr": 0}
    ):
        trainer = cynn.Trainer(estimator.network_, loss, optimizer, rng=0)
    elif estimator._initial_learning_rate != optimizer.lr:  # trainer's follows the schedule
        internals.set_learning_rate(trainer.optimizer, optimizer.lr)
    internals.configure_trainer(trainer, loss, estimator.alpha)
    estimator._trainer, estimator._initial_learning_rate = trainer, optimizer.lr
    return trainer


class StochasticSolver:
    """The epochs of the "sgd" and "adam" solvers. It keeps the estimator's attributes current."""

    def __init__(
        self,
        estimator: NeuralEstimator,
        data: TrainingData,
        validation: ValidationData | None,
        incremental: bool,
    ) -> None:
        self.estimator, self.data, self.validation = estimator, data, validation
        self.incremental, self.network = incremental, estimator.network_
        self.trainer = prepare_trainer(estimator, data.loss, incremental)
        row_count = len(data.y)
        batch_size = 200 if estimator.batch_size == "auto" else int(estimator.batch_size)
        if estimator.batch_size != "auto" and batch_size > row_count:
            warnings.warn(f"`batch_size` is clipped to the {row_count} samples", stacklevel=2)
        min_rows = 2 if has_layer(self.network, cynn.BatchNorm) else 1
        self.bounds = compute_batch_bounds(row_count, batch_size, min_rows)
        self.order = np.arange(row_count)
        # Only an epoch of this call is restored: a warm start never returns to earlier weights.
        self.best_state: dict[str, Array] = {}
        self.sparse_pass = None
        if sparse.issparse(data.x):
            self.sparse_pass = GradientPass(self.network, data.loss, estimator.alpha, True)

    def _run_sparse_batches(self, gradient_pass: GradientPass) -> float:
        x, y, weights, _, _ = self.data
        total = 0.0
        for rows in np.split(self.order, self.bounds[1:-1]):
            loss = gradient_pass.run(x[rows], y[rows], None if weights is None else weights[rows])
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss is {loss}")
            self.network.update(self.trainer.optimizer)
            total += loss * len(rows)
        return total

    def _run_epoch(self) -> float:
        x, y, weights, _, offsets = self.data
        order, bounds = self.order, self.bounds
        if self.estimator.shuffle:
            self.estimator._random_state.shuffle(order)
        if self.sparse_pass is None:
            total = internals.run_batches(self.trainer, x, y, weights, order, bounds)
        else:
            total = self._run_sparse_batches(self.sparse_pass)
        if offsets is not None:
            row_weights = np.ones(len(y)) if weights is None else weights[order]
            offset_sums = np.add.reduceat(row_weights * offsets[order], bounds[:-1])
            weight_sums = np.add.reduceat(row_weights, bounds[:-1])
            total += float(np.diff(bounds) @ (offset_sums / np.where(weight_sums, weight_sums, 1)))
        return float(total / len(y))

    def _record_score(self) -> bool:
        """Return whether the epoch improved by at least `tol`. A NaN score is no improvement."""
        estimator = self.estimator
        if self.validation is None:
            has_improved = estimator.loss_ <= estimator.best_loss_ - estimator.tol
            estimator.best_loss_ = min(estimator.best_loss_, estimator.loss_)
            return bool(has_improved)
        score = estimator._compute_validation_score(*self.validation)
        estimator.validation_scores_.append(score)
        self._log(f"Validation score: {score:f}")
        has_improved = score >= estimator.best_validation_score_ + estimator.tol
        if score > estimator.best_validation_score_:
            estimator.best_validation_score_ = score
            self.best_state = copy_state(self.network)
        return bool(has_improved)

    def _log(self, message: str) -> None:
        if self.estimator.verbose:
            print(message)

    def _handle_plateau(self, schedule: str) -> bool:
        """Lower an adaptive learning rate. Return whether training stops instead."""
        estimator, optimizer = self.estimator, self.trainer.optimizer
        if schedule != "adaptive" or optimizer.lr <= _MIN_ADAPTIVE_LEARNING_RATE:
            epoch_count = estimator._no_improvement_count
            self._log(f"No improvement of tol={estimator.tol:f} in {epoch_count} epochs. Stopping.")
            return True
        internals.set_learning_rate(optimizer, optimizer.lr / 5)
        self._log(f"Setting learning rate to {optimizer.lr:f}")
        estimator._no_improvement_count = 0
        return False

    def _run_epochs(self) -> None:
        estimator = self.estimator
        schedule = estimator.learning_rate if estimator.solver == "sgd" else "constant"
        estimator.n_iter_ = 0
        while estimator.n_iter_ < (1 if self.incremental else estimator.max_iter):
            estimator.loss_ = self._run_epoch()
            estimator.n_iter_ += 1
            estimator.t_ += len(self.order)
            estimator.loss_curve_.append(estimator.loss_)
            self._log(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}")
            count = 0 if self._record_score() else estimator._no_improvement_count + 1
            estimator._no_improvement_count = count
            if schedule == "invscaling":
                divisor = (estimator.t_ + 1) ** estimator.power_t
                learning_rate = estimator.learning_rate_init / divisor
                internals.set_learning_rate(self.trainer.optimizer, learning_rate)
            if count > estimator.n_iter_no_change and self._handle_plateau(schedule):
                return
        if not self.incremental:
            message = f"Maximum iterations ({estimator.max_iter}) reached before convergence."
            warnings.warn(f"Stochastic Optimizer: {message}", ConvergenceWarning, stacklevel=2)

    def run(self) -> None:
        train_mode = self.network.train_mode
        try:
            if self.sparse_pass is not None:
                self.network.set_train_mode(True)
            self._run_epochs()
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=2)
        finally:
            if self.sparse_pass is not None:
                self.network.set_train_mode(train_mode)
                self.network.clear_grad()  # a pickle would store the gradients
        if self.best_state:
            assign_state(self.network, self.best_state)


def run_lbfgs(estimator: NeuralEstimator, data: TrainingData) -> None:
    x, y, weights, loss, offsets = data
    network = copy.deepcopy(estimator.network_)  # its buffers for the full batch are discarded
    network.set_train_mode(True)
    gradient_pass = GradientPass(network, loss, estimator.alpha, sparse.issparse(x))
    offset = 0.0 if offsets is None else float(np.average(offsets, weights=weights))
    result = minimize_lbfgs(
        gradient_pass.parameters,
        lambda: (gradient_pass.run(x, y, weights) + offset, gradient_pass.gradients),
        max_iterations=estimator.max_iter,
        max_evaluations=estimator.max_fun,
        gradient_tolerance=estimator.tol,
        loss_tolerance=_LBFGS_LOSS_TOLERANCE,
    )
    gradient_pass.update_running_statistics(x)
    assign_state(estimator.network_, network.state())
    estimator.n_iter_, estimator.loss_ = result.iteration_count, result.loss
    if not result.converged:
        message = f"lbfgs failed to converge: {result.message}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
