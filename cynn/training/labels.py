"""The labels of pandas and polars objects, which converting to an array would discard."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_UNLABELLED_TYPES = np.ndarray, list, tuple, type(None)


def check_row_order(arguments: Mapping[str, object]) -> None:
    """Raise if two arguments have the same index labels in different orders.

    Pairing by label and pairing by position then differ, and either can be the intended one.
    """
    candidates = {k: v for k, v in arguments.items() if not isinstance(v, _UNLABELLED_TYPES)}
    if len(candidates) < 2:
        return
    indexes = [(name, _get_index(value)) for name, value in candidates.items()]
    indexes = [(name, index) for name, index in indexes if index is not None]
    for position, (name, index) in enumerate(indexes):
        for other_name, other in indexes[:position]:
            if len(index) == len(other) and not index.equals(other) and index.isin(other).all():
                raise ValueError(
                    f"the index of {name} has the labels of {other_name} in a different order: "
                    f"pass {name}.loc[{other_name}.index] to pair rows by label, or "
                    f"{name}.to_numpy() to pair them by position"
                )


def get_labelled_values(name: str, value: Any) -> list[tuple[Any, Any]] | None:
    """Return the (label, value) pairs of a mapping, Series or DataFrame, or else None."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, _UNLABELLED_TYPES):
        return None
    import narwhals

    table = narwhals.from_native(value, allow_series=True, pass_through=True)
    if isinstance(table, narwhals.Series):
        table = table.alias("value").to_frame()
    if not isinstance(table, narwhals.DataFrame):
        return None
    columns = [column.to_list() for column in table.iter_columns()]
    index = narwhals.maybe_get_index(table)
    if len(columns) == 1 and index is not None:
        # DataFrame.value_counts returns a MultiIndex, even for one column.
        columns.insert(0, list(index.get_level_values(0) if index.nlevels == 1 else index))
    if len(columns) != 2:
        raise ValueError(
            f"{name} has {len(columns)} column(s) and so does not pair labels with values: pass "
            "a dict, a pandas Series, or a DataFrame of two columns, labels first"
        )
    return list(zip(*columns, strict=True))


def _get_index(value: Any) -> Any:
    """Return the pandas index of `value`, or None."""
    import narwhals

    table = narwhals.from_native(value, allow_series=True, pass_through=True)
    is_table = isinstance(table, narwhals.DataFrame | narwhals.Series)
    return narwhals.maybe_get_index(table) if is_table else None
