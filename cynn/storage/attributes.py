"""Select and compare the attributes of objects whose classes are written in Python."""

import copyreg
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cynn.layers.attributes import get_attributes, get_closure
from cynn.layers.base import Layer
from cynn.state import find_codec
from cynn.storage.caches import is_cache


def get_persistent_attributes(instance: object) -> dict[str, Any]:
    """Return the attributes that are not caches."""
    codec = find_codec(type(instance))
    if codec is None or not codec.compute_methods:
        return {}
    return {
        name: value
        for name, value in get_attributes(instance).items()
        if not is_cache(type(instance), name, codec.compute_methods)
    }


def _decompose(value: Any) -> Any:
    """Return the components that determine the behaviour of `value`."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        return id(value.__code__), value.__defaults__, value.__kwdefaults__, get_closure(value)
    if codec := find_codec(type(value)):
        layer_state = (value.state(), value._get_children()) if isinstance(value, Layer) else None
        return codec.get_config(value), layer_state, get_persistent_attributes(value)
    if isinstance(value, np.ndarray):
        return (
            value.dtype.str,
            value.shape,
            value.tolist() if value.dtype.hasobject else value.tobytes(),
        )
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except TypeError:  # a lock, a file or another resource, which has no state to save
        return id(value) if callable(value) else None
    if isinstance(reduced, str):
        return reduced
    # The last two of five items are iterators over a list's and a dict's contents.
    return *reduced[:3], *(list(items or ()) for items in reduced[3:5])


class Comparison:
    """Compares values by structure, since most classes define no usable `==`."""

    def __init__(self, equivalent_pairs: list[tuple[object, object]]) -> None:
        # Holding the objects keeps their ids unique.
        self._assumed = {(id(left), id(right)): (left, right) for left, right in equivalent_pairs}

    def is_equivalent(self, left: Any, right: Any) -> bool:
        if left is right or (id(left), id(right)) in self._assumed:
            return True
        if type(left) is not type(right) or isinstance(left, type | ModuleType):
            return False
        if type(left) in (bool, int, str, bytes, set, frozenset):
            return bool(left == right)
        if type(left) in (float, complex):
            return repr(left) == repr(right)  # NaN equals itself
        self._assumed[id(left), id(right)] = left, right  # ends the recursion on a cycle
        if type(left) in (list, tuple):
            result = len(left) == len(right) and all(
                map(self.is_equivalent, left, right, strict=True)
            )
        elif type(left) is dict:
            result = self.is_equivalent(list(left.items()), list(right.items()))
        else:
            result = self.is_equivalent(_decompose(left), _decompose(right))
        if not result:
            del self._assumed[id(left), id(right)]
        return result
