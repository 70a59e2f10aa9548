"""The network of the estimators that get it from the user's `build_network`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import cynn
from cynn.sklearn import passes
from cynn.sklearn.base import OUTPUT_LAYERS, NeuralEstimator
from cynn.sklearn.internals import override_seed, replace_last_layer


def _remove_output_layer(network: cynn.Layer) -> list[cynn.Layer]:
    """Return the layers up to the logits, without a final Softmax, LogSoftmax or Sigmoid."""
    if isinstance(network, cynn.Softmax | cynn.LogSoftmax | cynn.Sigmoid):
        return []
    if isinstance(network, cynn.Model):
        return [replace_last_layer(network, _remove_output_layer)]
    if not isinstance(network, cynn.Sequential) or not len(network):
        return [network]
    *layers, last = network
    remaining = _remove_output_layer(last)
    if isinstance(last, cynn.Sequential) and remaining:
        remaining = [cynn.Sequential(*remaining)]
    return layers + remaining


@dataclass(repr=False, eq=False)
class BaseCustomNetwork(NeuralEstimator):
    build_network: Callable[[int, int], cynn.Layer]

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **NeuralEstimator._parameter_constraints,
        "build_network": [callable],
    }

    def _create_network(self, X: Any) -> cynn.Sequential:
        feature_count, output_count = X.shape[1], self.n_outputs_
        call = f"build_network({feature_count}, {output_count})"
        with override_seed(self._random_state.randint(2**31)):
            network = self.build_network(feature_count, output_count)
            if not isinstance(network, cynn.Layer):
                raise ValueError(f"{call} must return a cynn.Layer, got {type(network).__name__}")
            # Layers that every call returns, pretrained ones for example, must not carry one
            # cross-validation fold's training into the next.
            network = network.astype(np.result_type(network.dtype, X.dtype))
        if output_layer_type := OUTPUT_LAYERS.get(self.out_activation_):
            output_layer = output_layer_type().astype(network.dtype)
            network = cynn.Sequential(*_remove_output_layer(network), output_layer)
        elif not isinstance(network, cynn.Sequential):
            network = cynn.Sequential(network)
        shape = np.shape(passes.predict(network, X[:1]))[1:]
        if shape != (output_count,):
            raise ValueError(
                f"the network from {call} returns samples of shape {shape}, "
                f"expected {(output_count,)}"
            )
        return network
