"""Layers that hold copies of a module's parameters."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cynn
from cynn.extras import require
from cynn.seeding import draw_seed

torch = require("torch", "torch")


def to_array(value: Any) -> NDArray[Any]:
    """A number, or a tensor that is not trained, as an array."""
    if isinstance(value, torch.Tensor):
        if value.requires_grad:
            raise ValueError("an argument requires grad, but cynn would make it a constant")
        value = value.cpu().numpy()
    if (array := np.array(value)).dtype.kind not in "biuf":
        raise ValueError(f"expected a number or a constant tensor, got {type(value).__name__}")
    return array


class LayerCache:
    """Creates one layer for each use of some parameters. Later calls and traces share it."""

    def __init__(self, module: Any) -> None:
        self.rng = np.random.default_rng(draw_seed(None))
        tensors = *module.named_parameters(), *module.named_buffers()
        self._names = {id(tensor): name for name, tensor in tensors}
        self._layers: dict[Hashable, cynn.Layer] = {}
        self._trained_names: dict[cynn.Layer, list[str]] = {}

    def get_layer(
        self,
        layer_type: Any,
        tensors: Mapping[str, Any],
        *arguments: Any,
        layout: str = "",
        **options: Any,
    ) -> cynn.Layer:
        """Return ``layer_type(*arguments, **options)``, with `tensors` as its state.

        A tensor of None keeps its initial value. `layout` is "transposed", "column", or "" for
        tensors that have the layer's shapes.
        """
        tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        identities = tuple((name, self._identify(tensor)) for name, tensor in tensors.items())
        key = layer_type, identities, layout, repr((arguments, options))
        if key not in self._layers:
            layer = layer_type(*arguments, **options)
            self._copy_state(layer, tensors, layout)
            self._layers[key] = layer
        return self._layers[key]

    def _identify(self, tensor: Any) -> Hashable:
        if not isinstance(tensor, torch.Tensor):
            raise ValueError("a weight must be a parameter or a constant, but it is computed")
        return self._names.get(id(tensor)) or (tensor.shape, to_array(tensor).tobytes())

    def _copy_state(self, layer: cynn.Layer, tensors: Mapping[str, Any], layout: str) -> None:
        state = layer.state()
        for name, tensor in tensors.items():
            array = to_array(tensor.detach())
            state[name][...] = {"transposed": array.T, "column": array.reshape(-1, 1)}.get(
                layout, array
            )
        trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
        if trained and set(trained) != set(layer.parameters()):
            raise ValueError(
                f"{layer.name} trains all of its parameters or none, but "
                f"{sorted(set(layer.parameters()) - set(trained))} would be missing (bias=False) "
                "or have requires_grad=False"
            )
        layer.trainable = bool(trained)
        self._trained_names[layer] = [self._names[id(tensors[name])] for name in trained]

    def check_untied(self, layers: Iterable[cynn.Layer]) -> None:
        """Raise ValueError if two copies of one parameter would be updated independently."""
        seen = set()
        for layer in dict.fromkeys(layers):
            for name in self._trained_names.get(layer, ()):
                if name in seen:
                    raise ValueError(
                        f"the module uses the parameter {name} in two operations that are not "
                        "calls of one layer; cynn shares whole layers only"
                    )
                seen.add(name)
