"""Inspect the instance attributes of layers, losses and optimizers that are written in Python."""

from collections import deque
from contextlib import suppress
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from cynn.layers.base import Layer

_ATOMIC_TYPES = (int, float, str, bytes, np.generic, type, ModuleType)


def _list_slots(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]


def get_attributes(instance: object) -> dict[str, Any]:
    """Return the contents of `__dict__` and of `__slots__`."""
    slots = [name for name in _list_slots(type(instance)) if hasattr(instance, name)]
    return {
        **getattr(instance, "__dict__", {}),
        **{name: getattr(instance, name) for name in slots},
    }


def set_attribute(instance: object, name: str, value: object) -> None:
    """Write to `__dict__` or to a slot, and never to a property or a compiled attribute."""
    if name in _list_slots(type(instance)):
        setattr(instance, name, value)
    else:
        vars(instance)[name] = value


def _list_members(value: object) -> list[tuple[str, Any]]:
    """Return what `value` refers to, each with the suffix of the expression that reaches it."""
    if isinstance(value, np.ndarray):
        return _list_members(list(value.flat)) if value.dtype == object else []
    if isinstance(value, dict):
        items = list(value.items())
        return [(f"[{key!r:.40}]", item) for key, item in items] + [
            (".keys()", key) for key, _ in items
        ]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, MethodType):
        return [(".__self__", value.__self__)]
    if isinstance(value, partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, FunctionType):
        return [(f".<closure>.{name}", item) for name, item in get_closure(value).items()]
    return [(f".{name}", item) for name, item in get_attributes(value).items()]


def get_closure(function: FunctionType) -> dict[str, Any]:
    """Return the variables that `function` has captured, by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables


def _is_layer(value: object) -> bool:
    return hasattr(type(value), "_list_layers")  # the base class imports this module


def find_unregistered_layers(layer: Layer) -> dict[str, Layer]:
    """Return the layers with parameters that `layer` refers to but that are not its descendants.

    Training and saving would miss them. The keys are expressions such as "heads[0]". A container
    of `layer` is not reported.
    """
    pending = deque(get_attributes(layer).items())
    if not pending:
        return {}
    visited: dict[int, object] = {id(child): child for _, child in layer._list_layers()}
    unregistered = {}
    while pending:
        path, value = pending.popleft()
        if isinstance(value, _ATOMIC_TYPES) or id(value) in visited:
            continue
        visited[id(value)] = value
        if _is_layer(value):
            if any(child is layer for _, child in value._list_layers()):
                continue
            if value.state():
                unregistered[path] = value
                continue
            pending += [(f"{path}[{key}]", child) for key, child in value._get_children().items()]
        pending += [(path + suffix, member) for suffix, member in _list_members(value)]
    return unregistered


def contains_parameter_view(value: object, layer: Layer) -> bool:
    """Whether `value` is, or is a collection that contains, a view of a parameter of `layer`."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(contains_parameter_view(item, layer) for item in items)
    return isinstance(value, np.ndarray) and any(
        np.may_share_memory(value, array)
        for parameter in layer._get_parameters()
        for array in (parameter.storage, parameter.grad_storage)
    )
