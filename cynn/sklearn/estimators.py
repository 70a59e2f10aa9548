"""The public estimators. Pickles name this module."""

from dataclasses import dataclass
from typing import Any, ClassVar

from cynn.sklearn.custom import BaseCustomNetwork
from cynn.sklearn.mlp import BaseMLP
from cynn.sklearn.tasks import BaseClassifier, BaseRegressor


@dataclass(repr=False, eq=False)
class MLPClassifier(BaseClassifier, BaseMLP):
    """``sklearn.neural_network.MLPClassifier``, with the same parameters and attributes.

    Parameters
    ----------
    activation : str
        Also "leaky_relu", "elu", "gelu", "softplus", "swish", "hard_swish" or "mish".
    dropout : float
        The fraction of each hidden layer's outputs that training drops.
    batch_norm : bool
        Normalise before each activation.
    class_weight : dict or "balanced", optional

    Attributes
    ----------
    network_ : cynn.Sequential
        From inputs to probabilities. It can be saved, frozen and embedded.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    _parameter_constraints: ClassVar[dict[str, Any]] = (
        BaseClassifier._parameter_constraints | BaseMLP._parameter_constraints
    )


@dataclass(repr=False, eq=False)
class MLPRegressor(BaseRegressor, BaseMLP):
    """``sklearn.neural_network.MLPRegressor``, with the same parameters and attributes.

    Parameters
    ----------
    activation, dropout, batch_norm
        As for `MLPClassifier`.

    Attributes
    ----------
    network_ : cynn.Sequential
        From inputs to predictions; with the Poisson loss, to their logarithms.
    """

    loss: str = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    _parameter_constraints: ClassVar[dict[str, Any]] = (
        BaseRegressor._parameter_constraints | BaseMLP._parameter_constraints
    )


@dataclass(repr=False, eq=False)
class NetworkClassifier(BaseClassifier, BaseCustomNetwork):
    """A classifier on any cynn network, trained like `MLPClassifier`.

    Parameters
    ----------
    build_network : callable
        ``build_network(feature_count, output_count)`` returns the network; `fit` trains a copy.
        `output_count` is 1 for two classes, and otherwise the number of classes or labels. A final
        `Softmax`, `LogSoftmax` or `Sigmoid` is replaced by the one that the targets need.
    random_state : int or numpy.random.RandomState, optional
        Also seeds every ``rng=None`` within `build_network`.
    class_weight, solver, alpha, batch_size, max_iter, early_stopping, ...
        As for `MLPClassifier`. `alpha` penalises every parameter that has several axes.

    Attributes
    ----------
    network_ : cynn.Sequential
        From inputs to probabilities. It is float32 only if both the built network and `X` were.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = (
        BaseClassifier._parameter_constraints | BaseCustomNetwork._parameter_constraints
    )


@dataclass(repr=False, eq=False)
class NetworkRegressor(BaseRegressor, BaseCustomNetwork):
    """A regressor on any cynn network, trained like `MLPRegressor`.

    Parameters
    ----------
    build_network : callable
        ``build_network(feature_count, output_count)`` returns the network; `fit` trains a copy.
        One that ends in an inverse `Standardize` is trained on standardised targets.
    random_state : int or numpy.random.RandomState, optional
        Also seeds every ``rng=None`` within `build_network`.
    loss, solver, alpha, batch_size, max_iter, early_stopping, ...
        As for `MLPRegressor`. `alpha` penalises every parameter that has several axes.

    Attributes
    ----------
    network_ : cynn.Sequential
        From inputs to predictions; with the Poisson loss, to their logarithms. It is float32 only
        if both the built network and `X` were.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = (
        BaseRegressor._parameter_constraints | BaseCustomNetwork._parameter_constraints
    )
