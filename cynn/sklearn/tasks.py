"""Classification and regression: their targets, losses and predictions."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import _check_partial_fit_first_call, type_of_target, unique_labels

import cynn
from cynn.sklearn.base import NeuralEstimator, Objective, check_stochastic_solver
from cynn.sklearn.internals import Array, scale_loss
from cynn.sklearn.passes import flatten_layers


@dataclass(kw_only=True, repr=False, eq=False)
class BaseClassifier(ClassifierMixin, NeuralEstimator):  # type: ignore[misc]
    class_weight: Any = None

    loss: ClassVar[str] = "log_loss"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **NeuralEstimator._parameter_constraints,
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to labels, or to a multilabel indicator matrix. An error changes nothing."""
        with self._roll_back_on_error(False):
            self._fit(X, y, sample_weight, False)
        return self

    @available_if(check_stochastic_solver)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one more epoch. The first call needs all `classes`."""
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError("partial_fit does not support class_weight='balanced': pass a dict")
        with self._roll_back_on_error(True):
            if _check_partial_fit_first_call(self, classes):
                is_multilabel = type_of_target(y).startswith("multilabel")
                self._label_binarizer = LabelBinarizer().fit(y if is_multilabel else classes)
            self._fit(X, y, sample_weight, True)
        return self

    def _check_classes(self, y: Any, incremental: bool) -> None:
        labels, known_labels = set(unique_labels(y)), set(self.classes_)
        if not incremental and labels != known_labels:
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes_}, `y` has {unique_labels(y)}"
            )
        if new_labels := labels - known_labels:
            raise ValueError(f"`y` has classes not in `self.classes_`: {sorted(new_labels)}")

    def _compute_class_weights(self, y: Any, weights: Array | None) -> Array:
        if y.ndim > 1:
            raise ValueError(f"class_weight needs one label per sample, got y of shape {y.shape}")
        class_weights: Array = compute_class_weight(
            self.class_weight, classes=self.classes_, y=y, sample_weight=weights
        )
        return np.asarray(class_weights[np.searchsorted(self.classes_, y)])

    def _encode_targets(
        self, y: Any, weights: Array | None, incremental: bool
    ) -> tuple[Array, Array | None]:
        if not hasattr(self, "classes_") or not (self.warm_start or incremental):
            self._label_binarizer = LabelBinarizer().fit(y)
            self.classes_: Array = self._label_binarizer.classes_
        else:
            self._check_classes(y, incremental)
        target_type = self._label_binarizer.y_type_
        self.out_activation_ = "softmax" if target_type == "multiclass" else "logistic"
        if self.class_weight is not None:
            weights = self._compute_class_weights(y, weights) * (1 if weights is None else weights)
        if y.ndim == 1 and target_type != "multilabel-indicator":
            # The binarizer's checks would take a fifth of a small fit.
            one_hot = np.searchsorted(self.classes_, y)[:, None] == np.arange(len(self.classes_))
            is_binary = len(self.classes_) <= 2
            return one_hot[:, 1:].any(1, keepdims=True) if is_binary else one_hot, weights
        targets = self._label_binarizer.transform(y)
        return targets.toarray() if sparse.issparse(targets) else targets, weights

    def _create_objective(self, targets: Array) -> Objective:
        max_loss = -np.log(np.finfo(self.network_.dtype).eps)  # scikit-learn clips probabilities
        if self.out_activation_ == "softmax":
            return scale_loss(cynn.CrossEntropy(), 1, 1, max_loss), targets.argmax(1), None
        scale = self.n_outputs_  # scikit-learn sums over the outputs, and cynn averages
        return scale_loss(cynn.BinaryCrossEntropy(), scale, scale, max_loss), targets, None

    def _decode_labels(self, probabilities: Array) -> Any:
        return self._label_binarizer.inverse_transform(probabilities, threshold=0.5)

    def _compute_validation_score(self, X: Any, y: Any, weights: Array | None) -> float:
        probabilities = self._compute_outputs(X)
        if not np.isfinite(probabilities).all():
            return np.nan
        labels = self._decode_labels(probabilities)
        if y.ndim == 1:  # accuracy_score's checks take longer than a small epoch
            return float(np.average(labels == y, weights=weights))
        return float(accuracy_score(y, labels, sample_weight=weights))

    def predict(self, X: Any) -> Any:
        """Return each sample's class."""
        outputs = self._compute_outputs(self._validate_prediction_input(X))
        return self._decode_labels(outputs)

    def predict_proba(self, X: Any) -> Array:
        """Return the probabilities of the classes, in the order of `classes_`."""
        outputs = self._compute_outputs(self._validate_prediction_input(X))
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`."""
        return np.asarray(np.log(self.predict_proba(X)))


@dataclass(kw_only=True, repr=False, eq=False)
class BaseRegressor(RegressorMixin, NeuralEstimator):  # type: ignore[misc]
    loss: str = "squared_error"

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **NeuralEstimator._parameter_constraints,
        "loss": [StrOptions({"squared_error", "poisson"})],
    }

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to one target or several. An error changes nothing."""
        with self._roll_back_on_error(False):
            self._fit(X, y, sample_weight, False)
        return self

    @available_if(check_stochastic_solver)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch."""
        with self._roll_back_on_error(True):
            self._fit(X, y, sample_weight, True)
        return self

    def _encode_targets(
        self, y: Any, weights: Array | None, incremental: bool
    ) -> tuple[Array, Array | None]:
        targets = y.toarray() if sparse.issparse(y) else y.reshape(len(y), -1)
        if self.loss == "poisson" and (targets < 0).any():
            raise ValueError(f"loss='poisson' needs y >= 0, got a minimum of {targets.min()}")
        self.out_activation_ = "exp" if self.loss == "poisson" else "identity"
        return targets, weights

    def _create_objective(self, targets: Array) -> Objective:
        output_count = self.n_outputs_
        if self.loss != "poisson":
            return scale_loss(cynn.MeanSquaredError(), 0.5, output_count / 2), targets, None
        if isinstance(flatten_layers(self.network_)[-1], cynn.Standardize):
            raise ValueError(
                "with loss='poisson' the network returns log(y), so it cannot end in a Standardize"
            )
        offsets = (special.xlogy(targets, targets) - targets).sum(1)
        return scale_loss(cynn.Poisson(), output_count, output_count), targets, offsets

    def _predict_values(self, X: Any) -> Array:
        outputs = self._compute_outputs(X)
        values = np.exp(outputs) if self.out_activation_ == "exp" else outputs
        return values.ravel() if values.shape[1] == 1 else values

    def _compute_validation_score(self, X: Any, y: Any, weights: Array | None) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            values = self._predict_values(X)
            if not np.isfinite(values).all():
                return np.nan
            return float(r2_score(y, values, sample_weight=weights))

    def predict(self, X: Any) -> Array:
        """Return each sample's predicted targets."""
        return self._predict_values(self._validate_prediction_input(X))
