"""Copy or pickle a layer: call its constructor again, then restore its state.

Pickles refer to `rebuild` and `construct` by name, and store the result of `get_pickle_state`.
"""

import inspect
import math
import zlib
from collections.abc import Callable
from contextvars import Token
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cynn.engine.locks import IN_USE
from cynn.layers.attributes import contains_parameter_view
from cynn.seeding import rebuilding

if TYPE_CHECKING:
    from cynn.layers.base import Layer


class Rebuild:
    """A context in which new layers get `dtype` and skip their random initialisation.

    Their parameters may have `budget` elements in total.
    """

    def __init__(self, dtype: np.dtype[Any], max_element_count: float = math.inf) -> None:
        self.dtype, self.max_element_count = dtype, max_element_count
        self._tokens: list[Token[Any]] = []

    def reserve_elements(self, shape: tuple[int, ...]) -> None:
        self.max_element_count -= math.prod(shape)
        if self.max_element_count < 0:
            raise ValueError(
                f"a parameter of shape {shape} exceeds the element count of the stored arrays"
            )

    def __enter__(self) -> None:
        self._tokens.append(rebuilding.set(self))

    def __exit__(self, *exception: object) -> None:
        rebuilding.reset(self._tokens.pop())


class ChangeDetector:
    """Detect a training step between construction and `check_unchanged`.

    It compares checksums, because holding the network's lock during a copy would make the training
    thread fail. As the last item of a `__reduce__` state, it runs the check when pickle or
    deepcopy reaches it.
    """

    def __init__(self, network: Layer, get_step_count: Callable[[], int] = lambda: 0) -> None:
        self._name, self._get_step_count = network.name, get_step_count
        self._arrays = [parameter.storage for parameter in network._get_named_parameters().values()]
        self._network_lock = network._get_try_lock()
        self._checksums = self._compute_checksums()
        self._check_unlocked()

    def _compute_checksums(self) -> list[int]:
        return [self._get_step_count(), *(zlib.crc32(array.data) for array in self._arrays)]

    def _check_unlocked(self) -> None:
        if self._network_lock.is_held:
            raise RuntimeError(IN_USE)

    def check_unchanged(self) -> None:
        """Raise RuntimeError if a step is in progress or has completed."""
        self._check_unlocked()
        if self._compute_checksums() != self._checksums:
            raise RuntimeError(
                f"another thread changed {self._name} while it was being saved or copied"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_unchanged()
        return bool, ()


def bind_arguments(owner: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments by name. A Generator only initialises, and becomes None."""
    constructor = type(owner).__init__
    names = []
    if inspect.isfunction(constructor):
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        names = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names):
        raise ValueError(f"{type(owner).__name__} must override config() to be copied or saved")
    arguments = dict(zip(names, args, strict=False)) | kwargs
    return {
        name: None if isinstance(value, np.random.Generator) else value
        for name, value in arguments.items()
    }


def construct[T](cls: type[T], config: dict[str, Any]) -> T:
    return cls(**config)


def rebuild[T: Layer](cls: type[T], config: dict[str, Any], dtype: np.dtype[Any]) -> T:
    conversion = rebuilding.get()  # set within astype
    with Rebuild(conversion.dtype if conversion else dtype):
        return cls._from_config(config)


def copy_with_weights[T: Layer](layer: T, weight: ArrayLike, bias: ArrayLike | None) -> T:
    """Return a new Linear or convolution like `layer`, with a bias unless `bias` is None."""
    with rebuilding.get() or Rebuild(layer.dtype):
        result = type(layer)(**layer.config() | {"bias": bias is not None})
    for name, value in ("weight", weight), ("bias", bias):
        if value is not None:
            setattr(result, name, value)  # checks the shape
    return result


def get_pickle_state(layer: Layer) -> dict[str, Any]:
    parameters, children = layer._get_parameters(), layer._get_children()
    is_trained = children or any(parameter.trained for parameter in parameters)
    detector = ChangeDetector(layer) if is_trained else None
    return {
        "children": children,
        "settings": layer._settings,
        "values": {parameter.name: parameter.storage for parameter in parameters},
        "gradients": {
            parameter.name: parameter.grad_storage
            for parameter in parameters
            if parameter.grad_storage.any()
        },
        "attributes": {  # the constructor makes the copy's own views
            name: value
            for name, value in getattr(layer, "__dict__", {}).items()
            if not contains_parameter_view(value, layer)
        },
        "detector": detector,  # last, so that it covers the children too
    }


def _check_declared_parameters(layer: Layer, values: dict[str, NDArray[Any]]) -> None:
    declared = {parameter.name: parameter.storage.shape for parameter in layer._get_parameters()}
    if declared != (expected := {name: value.shape for name, value in values.items()}):
        raise ValueError(
            f"{layer.name} has the parameters {expected}, but its constructor declares {declared} "
            "given its config(), so it cannot be copied: declare them all in the constructor"
        )


def restore(layer: Layer, state: dict[str, Any]) -> None:
    _check_declared_parameters(layer, state["values"])
    layer._restore(state["settings"])
    for parameter in layer._get_parameters():
        parameter.storage[...] = state["values"][parameter.name]
        parameter.grad_storage[...] = state["gradients"].get(parameter.name, 0)
    if state["attributes"]:
        vars(layer).update(state["attributes"])
