"""From a table of entries and a set of arrays back to objects. Both are untrusted."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from cynn.arguments import validate_choice, validate_dtype
from cynn.layers.attributes import get_attributes, set_attribute
from cynn.layers.base import Layer
from cynn.layers.copying import Rebuild
from cynn.state import get_codec
from cynn.storage.archive import Arrays, Document
from cynn.storage.classes import index_classes
from cynn.storage.generators import create_generator
from cynn.storage.values import decode_value

MAX_OBJECTS = 100_000
# A layer counts once per container around it. Sharing could otherwise make loading quadratic.
MAX_LAYER_MEMBERSHIPS = 1_000_000


class Decoder:
    """Builds objects from entries. `objects` maps each entry's index to its object.

    It does not modify `protected_objects`, which a constructor may reach through a global variable.
    """

    def __init__(
        self, arrays: Arrays, classes: Iterable[type], protected_objects: Iterable[object] = ()
    ) -> None:
        self._protected_ids = set(map(id, protected_objects))
        self.objects: dict[int, Any] = {}
        self._arrays, self._classes = arrays, index_classes(classes)
        self._array_copies: Arrays = {}
        self._generators: list[object] = []
        self._layers_by_path: dict[int, dict[str, Layer]] = {}
        # A constructor may create a layer that a saved attribute then replaces.
        self._max_parameter_count: float = 2 * sum(array.size for array in arrays.values())
        self._state_budget = self._max_parameter_count
        self._membership_count = 0

    def decode_document(self, document: Document) -> Any:
        if len(document["generators"]) > MAX_OBJECTS:
            raise ValueError(f"the number of generators exceeds the limit of {MAX_OBJECTS}")
        for description in document["generators"]:
            self._generators.append(create_generator(self.decode(description)))
        self.add_entries(document["objects"])
        return self.decode(document["root"])

    def decode(self, value: Any) -> Any:
        return decode_value(value, self._resolve_reference)

    def add_entries(self, entries: list[dict[str, Any]]) -> None:
        """Construct the objects, and then restore their state, which a constructor may change."""
        if len(self.objects) + len(entries) > MAX_OBJECTS:
            raise ValueError(f"the number of objects exceeds the limit of {MAX_OBJECTS}")
        passes: list[dict[int, dict[str, Any]]] = [{}, {}]
        for index, entry in enumerate(entries, len(self.objects)):
            is_deferred = (
                "class" in entry and get_codec(self._get_class(entry)).requires_restored_arguments
            )
            passes[is_deferred][index] = entry
        for pass_entries in passes:
            for index, entry in pass_entries.items():
                create = self._construct if "class" in entry else self._find_owned_layer
                self.objects[index] = create(entry)
            for index, entry in pass_entries.items():
                self._restore(self.objects[index], entry)

    def _get_class(self, entry: dict[str, Any]) -> type:
        name = entry["class"]
        if name in self._classes:
            return self._classes[name]
        remedy = "upgrade cynn" if name.startswith("cynn.") else "pass it in classes=[...]"
        raise ValueError(f"the class {name!r:.100} is unknown: {remedy}")

    def _construct(self, entry: dict[str, Any]) -> Any:
        cls, config = self._get_class(entry), self.decode(entry["config"])
        dtype_name = validate_choice("dtype", entry.get("dtype", "float32"), ["float32", "float64"])
        rebuild = Rebuild(validate_dtype(dtype_name), self._max_parameter_count)
        with rebuild:
            instance = get_codec(cls).construct(cls, config)
        self._max_parameter_count = rebuild.max_element_count
        if (network := get_codec(cls).get_network(instance)) is not None:
            self._membership_count += len(network._list_layers())
            if self._membership_count > MAX_LAYER_MEMBERSHIPS:
                raise ValueError(
                    f"the containers' total layer count exceeds {MAX_LAYER_MEMBERSHIPS}"
                )
        return instance

    def _find_owned_layer(self, entry: dict[str, Any]) -> Layer:
        owner, path = self.decode(entry["owner"]), entry["path"]
        if id(owner) not in self._layers_by_path:
            self._layers_by_path[id(owner)] = dict(owner._list_layers())
        if path not in self._layers_by_path[id(owner)]:
            raise ValueError(f"the constructor of {owner.name} creates no layer at {path!r:.100}")
        return self._layers_by_path[id(owner)][path]

    def _restore(self, instance: Any, entry: dict[str, Any]) -> None:
        if id(instance) in self._protected_ids:
            return
        if entry["state"] is not None:
            get_codec(type(instance)).set_state(
                instance, decode_value(entry["state"], self._resolve_state_reference)
            )
        for name, value in entry.get("attributes", ()):
            set_attribute(instance, name, self.decode(value))

    def _resolve_state_reference(self, tag: str, key: Any) -> Any:
        """`set_state` copies arrays, so each reference to one counts against a budget."""
        if tag == "$array":
            self._state_budget -= self._arrays[key].size
            if self._state_budget < 0:
                raise ValueError(
                    "the objects' state exceeds the element count of the stored arrays"
                )
        return self._resolve_reference(tag, key)

    def _resolve_reference(self, tag: str, key: Any) -> Any:
        if tag == "$ref":
            return self.objects[key]
        if tag == "$attribute":
            index, name = key
            return get_attributes(self.objects[index])[name]
        if tag == "$generator":
            return self._generators[key]
        if tag == "$array":
            return self._get_array(key)
        raise ValueError(f"unknown tag {tag!r:.40}")

    def _get_array(self, name: str) -> NDArray[Any]:
        """Copy each array once, so that repeated references cannot multiply the memory."""
        if name not in self._array_copies:
            array = self._arrays[name]
            self._array_copies[name] = array.astype(array.dtype.newbyteorder("="))
        return self._array_copies[name]
