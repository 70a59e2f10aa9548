"""From objects to a table of entries and a set of arrays."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.layers.base import Layer
from cynn.state import Codec, Config, find_codec, get_codec
from cynn.storage.archive import Arrays, Document
from cynn.storage.attributes import get_persistent_attributes
from cynn.storage.classes import get_class_name, is_built_in
from cynn.storage.generators import GENERATOR_TYPES, get_generator_state
from cynn.storage.values import MAX_VALUE_DEPTH, encode_value

_SAFE_ENTRY_NAME = re.compile(r"[\w./]{1,200}", re.ASCII)


def _is_numeric_array(value: object) -> bool:
    is_plain_array = isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray)
    return is_plain_array and np.asarray(value).dtype.kind in "biufc"


def _get_buffer(array: NDArray[Any]) -> NDArray[Any]:
    """Return the array that owns the memory of `array`."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _list_objects(value: object) -> list[Any]:
    """Return the items of nested collections that are not JSON scalars."""
    objects: list[Any] = []
    encode_value(value, objects.append)
    return objects


class Encoder:
    """Gives each object one entry, after the entries that its constructor needs.

    Attributes
    ----------
    objects : list
        The object of each entry.
    arrays : dict
        Copies of the arrays that the entries refer to.
    unencoded_attributes : dict
        By entry index, the attributes that only the constructor can restore.
    """

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.arrays: Arrays = {}
        self.unencoded_attributes: dict[int, dict[str, Any]] = {}
        self._entries: list[dict[str, Any]] = []
        self._generators: list[Any] = []
        # These are keyed by id, and hold the objects so that the ids stay unique.
        self._references: dict[int, tuple[object, dict[str, Any]]] = {}
        self._shared_attributes: dict[int, tuple[object, dict[str, Any]]] = {}
        self._configs: dict[int, tuple[object, Config]] = {}
        self._owners: dict[int, tuple[Layer, str]] = {}
        self._owned_layers: dict[int, list[Layer]] = {}
        self._parameter_prefixes: dict[int, str] = {}
        self._array_names: dict[int, str] = {}
        self._parameter_buffer_ids: set[int] = set()

    def encode_document(self, root: object, networks: dict[str, Layer]) -> Document:
        """`networks` maps a prefix for the names of the arrays to each top-level network."""
        for directory, network in networks.items():
            for prefix, layer in network._list_layers():
                self._parameter_prefixes.setdefault(id(layer), directory + prefix)
            for array in [*network.state().values(), *network.gradients().values()]:
                self._parameter_buffer_ids.add(id(_get_buffer(array)))
        encoded_root = self._encode(root, "the saved dict")
        for index, instance in enumerate(self.objects):  # attributes may append objects
            self._encode_state(index, instance)
        return {"root": encoded_root, "objects": self._entries, "generators": self._generators}

    def _encode(self, value: object, description: str) -> Any:
        self._collect_configs(value)
        return encode_value(value, lambda item: self._encode_reference(item, description))

    def _collect_configs(self, value: object) -> None:
        """Call `config()` once per object, and find the layers that constructors create."""
        for instance in _list_objects(value):
            codec = find_codec(type(instance))
            if codec is None or id(instance) in self._configs:
                continue
            config = codec.get_config(instance)
            self._configs[id(instance)] = instance, config
            self._collect_configs(config)
            if isinstance(instance, Layer) and instance._get_children():
                self._collect_owned_layers(instance, config)

    def _collect_owned_layers(self, owner: Layer, config: Config) -> None:
        arguments = [item for item in _list_objects(config) if isinstance(item, Layer)]
        argument_ids = {id(layer) for item in arguments for _, layer in item._list_layers()}
        for path, layer in owner._list_layers():
            if layer is not owner and id(layer) not in argument_ids:
                self._owners[id(layer)] = owner, path
                self._owned_layers.setdefault(id(owner), []).append(layer)

    def _encode_reference(self, value: Any, description: str) -> dict[str, Any]:
        if id(value) in self._references:
            return self._references[id(value)][1]
        if codec := find_codec(type(value)):
            return self._add_entry(value, codec)
        reference: dict[str, Any]
        if _is_numeric_array(value):
            name = self._array_names.get(id(value), f"values/{len(self.arrays)}")
            self.arrays[name] = np.array(value)
            reference = {"$array": name}
        elif type(value) in GENERATOR_TYPES:
            self._generators.append(self._encode(get_generator_state(value), description))
            reference = {"$generator": len(self._generators) - 1}
        else:
            raise ValueError(
                f"{description} contains a value of type {type(value).__name__}, which cannot be "
                "saved. A file stores numbers, strings, numeric arrays, layers, and lists, tuples, "
                "sets and dicts of them; config() must return only those"
            )
        self._references[id(value)] = value, reference
        return reference

    def _add_entry(self, instance: Any, codec: Codec[Any]) -> dict[str, Any]:
        entry: dict[str, Any]
        if id(instance) in self._owners:
            owner, path = self._owners[id(instance)]
            owner_reference = self._encode_reference(owner, owner.name)
            if id(instance) in self._references:  # added with its owner
                return self._references[id(instance)][1]
            entry = {"owner": owner_reference, "path": path}
        else:
            cls, config = codec.get_class(instance), self._configs[id(instance)][1]
            description = f"the config of {cls.__name__}"
            entry = {"class": get_class_name(cls), "config": self._encode(config, description)}
            if isinstance(instance, Layer):
                entry["dtype"] = instance.dtype.name
        reference = {"$ref": len(self.objects)}
        self._references[id(instance)] = instance, reference
        self.objects.append(instance)
        self._entries.append(entry)
        for layer in self._owned_layers.get(id(instance), ()):
            self._encode_reference(layer, layer.name)
        return reference

    def _encode_state(self, index: int, instance: Any) -> None:
        codec, entry = get_codec(type(instance)), self._entries[index]
        description = f"the state of {type(instance).__name__}"
        state = codec.get_state(instance, lambda other: id(other) in self._references)
        if prefix := self._parameter_prefixes.get(id(instance)):
            for name, view in state["parameters"].items():
                if _SAFE_ENTRY_NAME.fullmatch(prefix + name) and prefix + name not in self.arrays:
                    self._array_names[id(view)] = prefix + name
        entry["state"] = self._encode(state, description)
        if attributes := self._encode_attributes(index, instance, description):
            entry["attributes"] = attributes

    def _encode_attributes(self, index: int, instance: object, description: str) -> list[Any]:
        attributes, encoded_pairs = get_persistent_attributes(instance), []
        arrays = [value for value in attributes.values() if isinstance(value, np.ndarray)]
        for name, value in attributes.items():
            is_alias = isinstance(value, np.ndarray) and any(
                array is not value and np.may_share_memory(array, value) for array in arrays
            )
            if is_alias or not self._is_encodable(value):
                self.unencoded_attributes.setdefault(index, {})[name] = value
            elif id(value) in self._shared_attributes:
                encoded_pairs.append([name, self._shared_attributes[id(value)][1]])
            else:
                encoded_pairs.append([name, self._encode(value, description)])
                if isinstance(value, list | dict | set):
                    self._shared_attributes[id(value)] = value, {"$attribute": [index, name]}
        return encoded_pairs

    def _is_encodable(self, value: Any, depth: int = 0) -> bool:
        """Whether `value` would be restored with its exact type, and without further `classes`."""
        if depth >= MAX_VALUE_DEPTH:
            raise ValueError(f"an attribute is cyclic, or nested {depth} or more levels deep")
        if type(value) in (list, tuple, set, frozenset, dict):
            items = [*value, *value.values()] if type(value) is dict else value
            return all(self._is_encodable(item, depth + 1) for item in items)
        if codec := find_codec(type(value)):
            if id(value) in self._references:
                return not codec.requires_restored_arguments
            return (
                is_built_in(type(value))
                and not codec.requires_restored_arguments
                and self._is_encodable(codec.get_config(value), depth + 1)
            )
        if isinstance(value, np.generic):
            return value.dtype.kind in "biufU" and not isinstance(value, np.longdouble)
        if type(value) is np.ndarray:  # a copy of a parameter's view would no longer follow it
            is_view = id(_get_buffer(value)) in self._parameter_buffer_ids
            return _is_numeric_array(value) and not is_view
        return value is None or type(value) in (bool, int, float, str, *GENERATOR_TYPES)
