"""Read format version 1, by translating it to the entries of version 2.

Version 1 nests each object where it is used, and stores one network's state by parameter path.
"""

from typing import Any

from cynn.layers.base import Layer
from cynn.storage.archive import Arrays, Document
from cynn.storage.decoding import Decoder
from cynn.storage.values import check_depth


class Version1Reader:
    def __init__(self, document: Document, arrays: Arrays, decoder: Decoder) -> None:
        self._document, self._arrays, self._decoder = document, arrays, decoder
        self._pending_entries: list[dict[str, Any]] = []

    def read(self) -> Any:
        network_reference = self._convert(self._document["network"])
        network = self._decode(network_reference)
        if not isinstance(network, Layer):
            raise ValueError(f"expected a network, got {type(network).__name__}")
        layer_references = self._add_layer_states(network, network_reference)
        if "trainer" not in self._document:
            return self._decode(network_reference)
        return self._decode(self._add_trainer(network_reference, layer_references))

    def _add_entry(self, entry: dict[str, Any]) -> dict[str, int]:
        self._pending_entries.append(entry)
        return {"$ref": len(self._decoder.objects) + len(self._pending_entries) - 1}

    def _decode(self, reference: Any) -> Any:
        self._decoder.add_entries(self._pending_entries)
        self._pending_entries = []
        return self._decoder.decode(reference)

    def _convert(self, value: Any, depth: int = 0) -> Any:
        """Replace each nested {"$object": ...} with a reference to a new entry."""
        check_depth(depth)
        if isinstance(value, list):
            return [self._convert(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        if "$object" in value:
            return self._add_object(value, depth)
        if "$tuple" in value:
            return {"$tuple": self._convert(list(value["$tuple"]), depth)}
        return {key: self._convert(item, depth + 1) for key, item in value.items()}

    def _add_object(self, value: dict[str, Any], depth: int = 0, **fields: Any) -> dict[str, int]:
        config, dtype = self._convert(value["config"], depth), self._document["dtype"]
        entry = {"class": value["$object"], "config": config, "dtype": dtype, "state": None}
        return self._add_entry(entry | fields)

    def _add_layer_states(self, network: Layer, network_reference: Any) -> dict[str, Any]:
        """Return a reference to each layer, by path."""
        parameters: dict[str, dict[str, Any]] = {}
        for array_name in self._arrays:
            if array_name.startswith("state/"):
                path, name = _split_path(array_name.removeprefix("state/"))
                parameters.setdefault(path, {})[name] = {"$array": array_name}
        references = {}
        layers = network._list_layers()
        for (path, _), settings in zip(layers, self._document["settings"], strict=True):
            state = {"parameters": parameters.pop(path, {}), "settings": settings}
            entry = {"owner": network_reference, "path": path, "state": state}
            references[path] = self._add_entry(entry)
        if parameters:
            raise ValueError(f"the network has no layer at {min(parameters)!r:.100}")
        return references

    def _add_trainer(self, network_reference: Any, layer_references: dict[str, Any]) -> Any:
        trainer = self._document["trainer"]
        parameter_states = []
        for parameter_path, state in self._convert(trainer["states"]).items():
            path, name = _split_path(parameter_path)
            parameter_states.append([layer_references[path], name, state])
        optimizer = self._add_object(
            trainer["optimizer"],
            state={"lr": trainer["lr"], "parameter_states": parameter_states},
            attributes=self._convert(trainer["attributes"]).items(),
        )
        loss = self._add_object(
            trainer["loss"], attributes=self._convert(trainer["loss_attributes"]).items()
        )
        config = {"network": network_reference, "loss": loss, "optimizer": optimizer}
        state = self._convert(trainer["progress"])  # the Trainer migrates this itself
        return self._add_entry({"class": "cynn.Trainer", "config": config, "state": state})


def _split_path(parameter_path: str) -> tuple[str, str]:
    """Split "4.body.weight" into "4.body." and "weight"."""
    parent, separator, name = parameter_path.rpartition(".")
    return parent + separator, name
