"""What all four estimators share: the solvers' parameters, and the steps of a fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy import sparse
from sklearn import neural_network
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

import cynn
from cynn.sklearn import internals, passes, solvers
from cynn.sklearn.internals import Array
from cynn.sklearn.validation import check_numeric, check_unmasked

type Objective = tuple[cynn.Loss, Array, Array | None]  # the loss, its targets and its offsets

OUTPUT_LAYERS: dict[str, type[cynn.Layer]] = {"softmax": cynn.Softmax, "logistic": cynn.Sigmoid}
_ATTRIBUTES_RENAMED_SINCE_0_1 = {
    "_binarizer": "_label_binarizer",
    "_stale": "_no_improvement_count",
}


def check_stochastic_solver(estimator: NeuralEstimator) -> bool:
    if estimator.solver == "lbfgs":
        raise AttributeError("partial_fit is only available for stochastic optimizers, not lbfgs.")
    return True


@dataclass(kw_only=True, repr=False, eq=False)
class NeuralEstimator(BaseEstimator):  # type: ignore[misc]
    """A concrete estimator combines a task (`tasks.py`) with a way to build its network."""

    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10
    max_fun: int = 15000

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        name: constraints
        for name, constraints in neural_network.MLPClassifier._parameter_constraints.items()
        if name not in ("hidden_layer_sizes", "activation")
    }

    if TYPE_CHECKING:  # set by fit; at run time they would become constructor parameters
        out_activation_: str = ""
        loss_: float = 0.0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {_ATTRIBUTES_RENAMED_SINCE_0_1.get(name, name): state[name] for name in state}
        state.pop("_best", None)  # 0.1.0 kept the best epoch between calls
        if "network_" in state:
            state.setdefault("_trainer", None)
            state.setdefault("_initial_learning_rate", state["learning_rate_init"])
        super().__setstate__(state)

    # What subclasses provide

    def _encode_targets(
        self, y: Any, weights: Array | None, incremental: bool
    ) -> tuple[Array, Array | None]:
        """Set `out_activation_`. Return targets of shape (rows, outputs), and the row weights."""
        raise NotImplementedError

    def _create_objective(self, targets: Array) -> Objective:
        raise NotImplementedError

    def _compute_validation_score(self, X: Any, y: Any, weights: Array | None) -> float:
        raise NotImplementedError

    def _create_network(self, X: Any) -> cynn.Sequential:
        """Return a new network with `n_outputs_` outputs that ends in `out_activation_`."""
        raise NotImplementedError

    def _update_network(self) -> None:
        """Before training continues, apply changed parameters to `network_`."""

    # Fitting

    @contextmanager
    def _roll_back_on_error(self, incremental: bool) -> Iterator[None]:
        attributes, restore_state = dict(self.__dict__), None
        histories = [attributes.get(name) or [] for name in ("loss_curve_", "validation_scores_")]
        lengths = [len(history) for history in histories]
        if hasattr(self, "network_") and (self.warm_start or incremental):
            trainer = self._trainer if incremental else None
            optimizer = None if trainer is None else trainer.optimizer
            restore_state = internals.save_training_state(self.network_, optimizer)
        try:
            yield
        except BaseException:
            self.__dict__ = attributes
            for history, length in zip(histories, lengths, strict=True):
                del history[length:]
            if restore_state is not None:
                restore_state()
            raise

    def _fit(self, X: Any, y: Any, sample_weight: Any, incremental: bool) -> None:
        """Call it within `_roll_back_on_error`."""
        self._validate_params()
        if self.early_stopping and incremental:
            raise ValueError("partial_fit does not support early_stopping=True")
        is_first_fit = not hasattr(self, "network_") or not (self.warm_start or incremental)
        check_numeric("X", X)
        (check_unmasked if is_classifier(self) else check_numeric)("y", y)
        X, y = validate_data(
            self, X, y, accept_sparse="csr", multi_output=True, y_numeric=not is_classifier(self),
            dtype=(np.float64, np.float32), reset=is_first_fit,
        )  # fmt: skip
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        weights = None
        if sample_weight is not None:
            check_numeric("sample_weight", sample_weight)
            weights = _check_sample_weight(sample_weight, X)
        targets, weights = self._encode_targets(y, weights, incremental)
        self._random_state = check_random_state(self.random_state)
        if is_first_fit:
            self._initialize(X, targets.shape[1])
        elif targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} outputs, expected {self.n_outputs_}")
        else:
            self._update_network()
        if self.solver == "lbfgs" and passes.has_layer(self.network_, cynn.Dropout):
            raise ValueError("dropout needs solver='adam' or 'sgd', got solver='lbfgs'")
        try:
            self._run_solver(X, y, targets, weights, incremental)
        except FloatingPointError as error:
            raise ValueError(
                "Solver produced non-finite parameter weights. Scale the data, or lower "
                "learning_rate_init."
            ) from error

    def _initialize(self, X: Any, output_count: int) -> None:
        self.n_outputs_, self.n_iter_, self.t_ = output_count, 0, 0
        self.network_ = self._create_network(X)
        self._trainer: cynn.Trainer | None = None
        self._initial_learning_rate = self.learning_rate_init
        for name in "loss_curve_", "validation_scores_", "best_validation_score_", "best_loss_":
            self.__dict__.pop(name, None)

    def _initialize_history(self) -> None:
        if not hasattr(self, "loss_curve_"):
            self.loss_curve_: list[float] = []
            self._no_improvement_count = 0
            # As in scikit-learn, those of the other stopping criterion are None.
            self.validation_scores_: Any = None
            self.best_validation_score_: Any = None
            self.best_loss_: Any = None
        if self.early_stopping and self.validation_scores_ is None:
            self.validation_scores_, self.best_validation_score_ = [], -np.inf
        if not self.early_stopping and self.best_loss_ is None:
            self.best_loss_ = np.inf

    def _split_rows(self, targets: Array) -> tuple[Array, Array]:
        training_rows, validation_rows = train_test_split(
            np.arange(len(targets)),
            test_size=self.validation_fraction,
            random_state=self._random_state,
            stratify=targets if is_classifier(self) and self.n_outputs_ == 1 else None,
        )
        if len(validation_rows) < 2:
            raise ValueError("The validation set is too small. Increase 'validation_fraction'.")
        return training_rows, validation_rows

    def _run_solver(
        self, X: Any, y: Any, targets: Array, weights: Array | None, incremental: bool
    ) -> None:
        validation = None
        if self.early_stopping and self.solver != "lbfgs":
            rows, validation_rows = self._split_rows(targets)
            validation_weights = None if weights is None else weights[validation_rows]
            validation = solvers.ValidationData(
                X[validation_rows], y[validation_rows], validation_weights
            )
            X, targets, weights = X[rows], targets[rows], None if weights is None else weights[rows]
        dtype, layers = self.network_.dtype, passes.flatten_layers(self.network_)
        # A Standardize at either end must get its values before they are narrowed to float32.
        x_dtype = X.dtype if isinstance(layers[0], cynn.Standardize) else dtype
        y_dtype = np.float64 if isinstance(layers[-1], cynn.Standardize) else dtype
        loss, targets, loss_offsets = self._create_objective(targets)
        with np.errstate(over="ignore"):  # the solver reports the infinity
            data = solvers.TrainingData(
                X.astype(x_dtype, copy=False)
                if sparse.issparse(X)
                else np.ascontiguousarray(X, x_dtype),
                np.ascontiguousarray(targets, y_dtype),
                None if weights is None else weights.astype(dtype),
                loss,
                loss_offsets,
            )
        if self.solver == "lbfgs":
            solvers.run_lbfgs(self, data)
        else:
            self._initialize_history()
            solvers.StochasticSolver(self, data, validation, incremental).run()

    # Predicting

    def _validate_prediction_input(self, X: Any) -> Any:
        check_is_fitted(self, "network_")
        check_numeric("X", X)
        return validate_data(self, X, accept_sparse=["csr", "csc"], reset=False)

    def _compute_outputs(self, X: Any) -> Array:
        dtype = np.result_type(X.dtype, self.network_.dtype)  # as scikit-learn's products give
        return passes.predict(self.network_, X).astype(dtype, copy=False)
