"""The protocol by which `cynn.storage` saves objects whose classes it does not know."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.layers.attributes import find_unregistered_layers
from cynn.layers.base import Layer
from cynn.layers.copying import construct

type Config = dict[str, Any]
type State = dict[str, Any]


class Codec[T]:
    """Describes the instances of `base_class` as constructor arguments and mutable state.

    Attributes
    ----------
    base_class : type
    compute_methods : tuple of str
        What a subclass in Python overrides, in calling order. If there are any, the instance's
        attributes are saved, except for the caches that these methods assign.
    requires_restored_arguments : bool
        Construct the instance only after the state of the other objects has been restored.
    """

    base_class: type[T]
    compute_methods: tuple[str, ...] = ()
    requires_restored_arguments = False

    def get_class(self, instance: T) -> type[T]:
        return type(instance)

    def get_config(self, instance: T) -> Config:
        raise NotImplementedError

    def construct(self, cls: type[T], config: Config) -> T:
        return construct(cls, config)

    def get_state(self, instance: T, is_saved: Callable[[object], bool]) -> State:
        """`is_saved` tells whether another object is in the same file."""
        return {}

    def set_state(self, instance: T, state: State) -> None:
        """Validate and restore `state`, which comes from an untrusted file."""

    def get_network(self, instance: T) -> Layer | None:
        """Return None if `save` does not accept the instance by itself."""
        return None

    def get_step_count(self, instance: T) -> int:
        """Return a number that changes with each update, to detect one during `save`."""
        return 0


CODECS: list[Codec[Any]] = []


def register_codec[C: Codec[Any]](codec_class: type[C]) -> type[C]:
    CODECS.append(codec_class())
    return codec_class


def find_codec(cls: type) -> Codec[Any] | None:
    for codec in CODECS:
        if issubclass(cls, codec.base_class):
            return codec
    return None


def get_codec(cls: type) -> Codec[Any]:
    codec = find_codec(cls)
    assert codec is not None
    return codec


def check_arrays(
    description: str, actual: Mapping[str, NDArray[Any]], expected: Mapping[str, NDArray[Any]]
) -> None:
    """Require the same names and shapes, and dtypes that convert without loss."""
    if actual.keys() != expected.keys():
        name = min(actual.keys() ^ expected.keys())
        problem = "is missing" if name in expected else "is not declared by the constructor"
        raise ValueError(f"{description} {name!r} {problem}")
    for name, array in actual.items():
        dtype, shape = expected[name].dtype, expected[name].shape
        is_convertible = array.dtype.kind == dtype.kind and np.can_cast(array.dtype, dtype)
        if array.shape != shape or not is_convertible:
            raise ValueError(
                f"{description} {name!r} has dtype {array.dtype} and shape {array.shape}, "
                f"expected {dtype} and {shape}"
            )


@register_codec
class LayerCodec(Codec[Layer]):
    base_class = Layer
    compute_methods = ("_resize", "_forward", "_backward")

    def get_config(self, instance: Layer) -> Config:
        return instance.config()

    def construct(self, cls: type[Layer], config: Config) -> Layer:
        return cls._from_config(config)

    def get_state(self, instance: Layer, is_saved: Callable[[object], bool]) -> State:
        if unregistered := find_unregistered_layers(instance):
            raise ValueError(
                f"{instance.name} holds the layer {next(iter(unregistered))!r}, whose parameters "
                "would not be saved: put it in a container, such as Sequential"
            )
        with instance._lock:  # predict switches the mode of a Python layer temporarily
            return {"parameters": _get_own_parameters(instance), "settings": instance._settings}

    def set_state(self, instance: Layer, state: State) -> None:
        views = _get_own_parameters(instance)
        check_arrays(f"{instance.name}: parameter", state["parameters"], views)
        for name, view in views.items():
            view[...] = state["parameters"][name]
        instance._restore(state["settings"])

    def get_network(self, instance: Layer) -> Layer:
        return instance


def _get_own_parameters(layer: Layer) -> dict[str, NDArray[Any]]:
    return {parameter.name: parameter.value for parameter in layer._get_parameters()}
