"""Python values as strict JSON. An object whose only key starts with "$" is a tagged value."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

MAX_VALUE_DEPTH = 100

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_SCALAR_TYPES = {np.dtype(code).name: np.dtype(code).type for code in "?bhilBHILefd"}


def check_depth(depth: int) -> None:
    if depth > MAX_VALUE_DEPTH:
        raise ValueError(f"values are nested more than {MAX_VALUE_DEPTH} levels deep")


def encode_value(value: object, encode_other: Callable[[Any], Any], depth: int = 0) -> Any:
    """Encode scalars and collections, and pass any other value to `encode_other`."""
    check_depth(depth)

    def encode(item: object) -> Any:
        return encode_value(item, encode_other, depth + 1)

    if isinstance(value, np.generic) and value.dtype.name in _SCALAR_TYPES:
        return {"$scalar": [value.dtype.name, encode(value.item())]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    for tag, collection_type in _COLLECTIONS.items():
        if isinstance(value, collection_type):
            return {tag: [encode(item) for item in value]}
    return encode_other(value)


def decode_value(value: Any, decode_other: Callable[[str, Any], Any], depth: int = 0) -> Any:
    """Invert `encode_value`. `decode_other` gets the tag and the payload of any other value."""
    check_depth(depth)

    def decode(item: object) -> Any:
        return decode_value(item, decode_other, depth + 1)

    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) != 1 or not next(iter(value)).startswith("$"):
        return {key: decode(item) for key, item in value.items()}
    [(tag, payload)] = value.items()
    if tag == "$float":
        return float(payload)
    if tag == "$scalar":
        dtype_name, number = payload
        return _SCALAR_TYPES[dtype_name](decode(number))
    if tag == "$dict":
        return {decode(key): decode(item) for key, item in payload}
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(item) for item in payload)
    return decode_other(tag, payload)
