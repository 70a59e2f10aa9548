"""Encode objects in memory, and verify that the result is consistent and loads."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from cynn.layers.attributes import get_attributes
from cynn.layers.copying import ChangeDetector
from cynn.state import find_codec, get_codec
from cynn.storage.archive import Arrays, serialize_document
from cynn.storage.attributes import Comparison, get_persistent_attributes
from cynn.storage.decoding import Decoder
from cynn.storage.encoding import Encoder
from cynn.storage.values import encode_value


def list_roots(saved: object) -> list[Any]:
    """Return the networks and Trainers in the argument of `save` or the result of `load`."""
    roots = list(saved.values()) if isinstance(saved, dict) else [saved]
    for root in roots:
        codec = find_codec(type(root))
        if codec is None or codec.get_network(root) is None:
            raise ValueError(
                "save takes an unfrozen network, a Trainer or a dict of them, then a path; got "
                + type(root).__name__
            )
    return roots


def _reject_metadata(value: object) -> NoReturn:
    raise ValueError(
        "metadata must contain only None, numbers, strings, lists and dicts; got "
        + type(value).__name__
    )


def take_snapshot(saved: object, metadata: Mapping[str, Any] | None) -> tuple[str, Arrays]:
    """Return the JSON text and copies of the arrays."""
    if not isinstance(metadata, Mapping | None):
        raise ValueError(f"metadata must be a dict, got {type(metadata).__name__}")
    encoded_metadata = encode_value(dict(metadata or {}), _reject_metadata)
    saved = dict(saved) if isinstance(saved, Mapping) else saved
    networks, detectors = {}, []
    for index, root in enumerate(list_roots(saved)):
        codec = get_codec(type(root))
        network = codec.get_network(root)
        assert network is not None
        networks["state/" if root is saved else f"state/{index}/"] = network
        detectors.append(ChangeDetector(network, partial(codec.get_step_count, root)))
    encoder = Encoder()
    document = encoder.encode_document(saved, networks)
    for detector in detectors:
        detector.check_unchanged()
    text = serialize_document({"metadata": encoded_metadata} | document)
    _check_loadable(text, encoder)
    return text, encoder.arrays


def _check_loadable(text: str, encoder: Encoder) -> None:
    """Load the snapshot, and compare what it omits with what the constructors recreate."""
    try:
        decoder = Decoder(encoder.arrays, set(map(type, encoder.objects)), encoder.objects)
        decoder.decode_document(json.loads(text))
    except Exception as error:
        raise ValueError(
            f"the file would not load ({type(error).__name__}: {error}). Each constructor must "
            "accept its config() and declare all parameters"
        ) from error
    pairs = [(instance, decoder.objects[index]) for index, instance in enumerate(encoder.objects)]
    comparison = Comparison(pairs)
    for index, (original, restored) in enumerate(pairs):
        class_name, restored_attributes = type(original).__name__, get_attributes(restored)
        if type(restored) is not get_codec(type(original)).get_class(original):
            raise ValueError(f"a {class_name} would be loaded as a {type(restored).__name__}")
        if deleted := get_persistent_attributes(restored).keys() - get_attributes(original).keys():
            raise ValueError(f"{class_name}.{min(deleted)} was deleted, which cannot be saved")
        for name, value in encoder.unencoded_attributes.get(index, {}).items():
            if name not in restored_attributes or not comparison.is_equivalent(
                value, restored_attributes[name]
            ):
                raise ValueError(
                    f"{class_name}.{name} differs from what the constructor sets, and this "
                    f"{type(value).__name__} cannot be saved: use numbers, strings, numeric "
                    "arrays, and lists, tuples, sets and dicts of them"
                )
