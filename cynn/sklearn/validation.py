"""Reject the data that scikit-learn's own validation would silently misread."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

_TEMPORAL_TYPES = (np.datetime64, np.timedelta64)


def check_unmasked(name: str, data: Any) -> None:
    """Converting a masked array, or a list of masked rows, would expose its fill values."""
    items = data if isinstance(data, list | tuple) else [data]
    if any(isinstance(item, np.ma.MaskedArray) and np.ma.is_masked(item) for item in items):
        raise ValueError(f"{name} has masked values: fill or drop them first")


def _find_temporal_columns(data: Any) -> list[Any]:
    if isinstance(data, np.ndarray | list | tuple):
        array = np.asarray(data)
        if not array.size or array.ndim not in (1, 2) or array.dtype.kind not in "mMO":
            return []
        return [
            index
            for index, column in enumerate(array.reshape(len(array), -1).T)
            if not set(map(type, column)).isdisjoint(_TEMPORAL_TYPES)
        ]
    table = nw.from_native(data, pass_through=True, eager_only=True, allow_series=True)
    if isinstance(table, nw.Series):
        return [table.name] if table.dtype.is_temporal() else []
    if isinstance(table, nw.DataFrame):
        return [name for name, dtype in table.schema.items() if dtype.is_temporal()]
    return []


def check_numeric(name: str, data: Any) -> None:
    """Converting a date or a duration would give a count of its storage unit."""
    if sparse.issparse(data):
        return
    check_unmasked(name, data)
    if columns := _find_temporal_columns(data):
        raise ValueError(
            f"the columns {columns} of {name} hold dates, times or durations: convert them to "
            "numbers in a unit of your choice"
        )
