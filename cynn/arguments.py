"""Checks on the settings that users pass. Each returns the value in its plain form."""

import math
import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

# Sizes are multiplied in 64-bit C integers, which products of values this small cannot overflow.
MAX_SIZE = 2**31 - 1


def validate_integer(name: str, value: Any, minimum: int = 1, maximum: int = MAX_SIZE) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not minimum <= number <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}")
    return number


def validate_integers(name: str, value: Any, count: int, minimum: int = 1) -> tuple[int, ...]:
    """One number for all `count` axes, or one for each."""
    values = tuple(value) if is_sequence(value) else (value,) * count
    if len(values) != count:
        raise ValueError(f"{name} must be one number or {count}, got {value!r}")
    return tuple(validate_integer(name, item, minimum) for item in values)


def validate_sample_shape(value: Any, allows_open_axes: bool = False) -> tuple[Any, ...]:
    """With `allows_open_axes`, a size may be None."""
    return tuple(
        size
        if size is None and allows_open_axes
        else validate_integer("each size of sample_shape", size)
        for size in (value if is_sequence(value) else (value,))
    )


def validate_real(
    name: str,
    value: Any,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    *,
    above: float = -math.inf,
    below: float = math.inf,
) -> float:
    numeric = isinstance(value, int | float | np.integer | np.floating)
    if not (numeric and minimum <= value <= maximum and above < value < below):
        limits = {"at least": minimum, "at most": maximum, "above": above, "below": below}
        expected = "".join(f", {word} {x}" for word, x in limits.items() if math.isfinite(x))
        raise ValueError(f"{name} must be a finite number{expected}, got {value!r}")
    return float(value)


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")
    return value


def validate_dtype(value: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(value)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"cynn computes in float32 or float64, not {dtype}")
    return np.dtype(dtype.name)


def is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and np.iterable(value)


def matches_shape(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    """None in `pattern` matches any size."""
    return len(shape) == len(pattern) and all(
        expected in (None, size) for size, expected in zip(shape, pattern, strict=True)
    )
