"""The network of the MLP estimators, and its weights as `coefs_` and `intercepts_`."""

import copy
import weakref
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from sklearn import neural_network
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

import cynn
from cynn.sklearn.base import OUTPUT_LAYERS, NeuralEstimator
from cynn.sklearn.internals import Array, skip_initialization

ACTIVATIONS: dict[str, type[cynn.Layer]] = {
    "identity": cynn.Identity, "logistic": cynn.Sigmoid, "tanh": cynn.Tanh, "relu": cynn.ReLU,
    "leaky_relu": cynn.LeakyReLU, "elu": cynn.ELU, "gelu": cynn.GELU, "softplus": cynn.Softplus,
    "swish": cynn.Swish, "hard_swish": cynn.HardSwish, "mish": cynn.Mish,
}  # fmt: skip


def _select_layers[T](network: cynn.Sequential, layer_type: type[T]) -> list[T]:
    return [layer for layer in network if isinstance(layer, layer_type)]


class ParameterList(list[Array]):
    """Live views of each Linear layer's "weight" or "bias". Assigning an item reaches `estimator`.

    After a new fit, or an assignment to the attribute itself, it is an ordinary list.
    """

    def __init__(self, estimator: BaseMLP, name: str) -> None:
        self.get_estimator, self.name = weakref.ref(estimator), name
        self.bind_network(estimator.network_)

    def bind_network(self, network: cynn.Sequential) -> None:
        self.network = network
        views = [getattr(layer, self.name).T for layer in _select_layers(network, cynn.Linear)]
        super().__setitem__(slice(None), views)

    def __setitem__(self, index: Any, value: Any) -> None:
        estimator = self.get_estimator()
        if estimator is None or estimator._get_parameter_list(self.name) is not self:
            super().__setitem__(index, value)
            return
        values = list(self)
        values[index] = value
        estimator._replace_parameters(self.name, values, keeps_list=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


# Not in the estimator's __dict__, where they would be pickled, copied and rolled back.
_parameter_lists: weakref.WeakKeyDictionary[BaseMLP, dict[str, ParameterList]]
_parameter_lists = weakref.WeakKeyDictionary()


@dataclass(kw_only=True, repr=False, eq=False)
class BaseMLP(NeuralEstimator):
    dropout: float = 0.0
    batch_norm: bool = False

    if TYPE_CHECKING:  # the subclasses declare them, in scikit-learn's positional order
        hidden_layer_sizes: Any = (100,)
        activation: str = "relu"

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **neural_network.MLPClassifier._parameter_constraints,
        "activation": [StrOptions(set(ACTIVATIONS))],
        "dropout": [Interval(Real, 0, 1, closed="left")],
        "batch_norm": ["boolean"],
    }

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, as (inputs, outputs)."""
        return self._get_parameter_list("weight")

    @coefs_.setter
    def coefs_(self, values: list[Array]) -> None:
        self._replace_parameters("weight", list(values), keeps_list=False)

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases."""
        return self._get_parameter_list("bias")

    @intercepts_.setter
    def intercepts_(self, values: list[Array]) -> None:
        self._replace_parameters("bias", list(values), keeps_list=False)

    def _get_parameter_list(self, name: str) -> ParameterList:
        check_is_fitted(self, "network_")
        lists = _parameter_lists.setdefault(self, {})
        if name not in lists or lists[name].network is not self.network_:
            lists[name] = ParameterList(self, name)
        return lists[name]

    def _replace_parameters(self, name: str, values: list[Any], keeps_list: bool) -> None:
        """Assignment rebinds, as in scikit-learn: arrays that were read earlier keep their values.

        A layer's memory never moves, so the affected layers are replaced by copies.
        """
        views = self._get_parameter_list(name)
        shapes, expected = ([np.shape(array) for array in arrays] for arrays in (values, views))
        if shapes != expected:
            raise ValueError(f"expected arrays of shapes {expected}, got {shapes}")
        linear_layers = _select_layers(self.network_, cynn.Linear)
        changes = {
            id(layer): value
            for layer, view, value in zip(linear_layers, views, values, strict=True)
            if value is not view
        }
        if not changes:
            return
        memo: dict[int, Any] = {id(layer): layer for layer in self.network_}
        for key in changes:
            del memo[key]
        network, trainer = copy.deepcopy((self.network_, self._trainer), memo)
        for key, value in changes.items():
            setattr(memo[key], name, np.transpose(value))
        lists = _parameter_lists[self]
        if not keeps_list:
            del lists[name]
        for parameter_list in lists.values():
            if parameter_list.network is self.network_:
                parameter_list.bind_network(network)
        self.network_, self._trainer = network, trainer

    def _get_hidden_sizes(self) -> list[int]:
        sizes: list[int] = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if any(size <= 0 for size in sizes):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {sizes}.")
        return sizes

    def _create_hidden_layers(self, size: int, batch_norm: cynn.Layer | None) -> list[cynn.Layer]:
        """Return the layers that follow a hidden Linear, reusing `batch_norm` if there is one."""
        layers = [batch_norm or cynn.BatchNorm(size)] if self.batch_norm else []
        layers.append(ACTIVATIONS[self.activation]())
        if self.dropout:
            layers.append(cynn.Dropout(self.dropout, rng=self._random_state.randint(2**31)))
        return layers

    def _create_output_layers(self) -> list[cynn.Layer]:
        layer_type = OUTPUT_LAYERS.get(self.out_activation_)
        return [layer_type()] if layer_type else []

    def _create_network(self, X: Any) -> cynn.Sequential:
        sizes = [X.shape[1], *self._get_hidden_sizes(), self.n_outputs_]
        self.n_layers_ = len(sizes)
        layers: list[cynn.Layer] = []
        with skip_initialization(X.dtype):
            for index, (fan_in, fan_out) in enumerate(pairwise(sizes), 2):
                linear = cynn.Linear(fan_in, fan_out)
                bound = ((2 if self.activation == "logistic" else 6) / (fan_in + fan_out)) ** 0.5
                linear.weight = self._random_state.uniform(-bound, bound, (fan_in, fan_out)).T
                linear.bias = self._random_state.uniform(-bound, bound, fan_out)
                layers.append(linear)
                if index < len(sizes):
                    layers += self._create_hidden_layers(fan_out, None)
            return cynn.Sequential(*layers, *self._create_output_layers())

    def _update_network(self) -> None:
        """Apply `activation`, `dropout` and `batch_norm`, and keep the trained weights."""
        network = self.network_
        *hidden_layers, last = _select_layers(network, cynn.Linear)
        sizes = [layer.out_features for layer in hidden_layers]
        if sizes != self._get_hidden_sizes():
            raise ValueError(
                f"hidden_layer_sizes is {self.hidden_layer_sizes}, but the fitted network has "
                f"{sizes}: call fit with warm_start=False"
            )
        if not sizes:
            return
        batch_norms = _select_layers(network, cynn.BatchNorm)
        dropout = next((layer.p for layer in _select_layers(network, cynn.Dropout)), 0)
        fitted = type(network[2 if batch_norms else 1]), dropout, bool(batch_norms)
        if fitted == (ACTIVATIONS[self.activation], self.dropout, self.batch_norm):
            return
        layers: list[cynn.Layer] = []
        with skip_initialization(network.dtype):
            for index, linear in enumerate(hidden_layers):
                batch_norm = batch_norms[index] if batch_norms else None
                if batch_norm is not None and not self.batch_norm:
                    linear = _fold_batch_norm(linear, batch_norm)
                layers += [linear, *self._create_hidden_layers(linear.out_features, batch_norm)]
            self.network_ = cynn.Sequential(*layers, last, *self._create_output_layers())


def _fold_batch_norm(linear: cynn.Linear, batch_norm: cynn.BatchNorm) -> cynn.Linear:
    scale = batch_norm.gamma / np.sqrt(batch_norm.running_var + batch_norm.eps)
    folded = copy.deepcopy(linear)
    folded.weight = linear.weight * scale[:, None]
    folded.bias = (linear.bias - batch_norm.running_mean) * scale + batch_norm.beta
    return folded
