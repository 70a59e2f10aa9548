"""Turn the objects that users hold into arrays of real numbers, reading tables by column name."""

import numbers
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.disk_arrays import DiskArray, is_disk_array

Columns = tuple[str, ...]

_MAX_OBJECT_COUNT = 2048
_NUMBER_TYPES = frozenset([float, int, bool, np.float64])
_PLAIN_TYPES = (np.ndarray, list, tuple, dict, int, float, np.generic)

_last_match: tuple[Any, Columns | None] = None, None  # of `_has_columns`


def _wrap_table(x: object) -> Any:
    """Return `x` as a narwhals DataFrame or Series, or None if it is neither."""
    if isinstance(x, _PLAIN_TYPES):
        return None
    import narwhals  # slow to import

    table: Any = narwhals.from_native(x, pass_through=True, allow_series=True)
    if isinstance(table, narwhals.LazyFrame):
        raise ValueError(f"got a lazy table ({type(x).__name__}): collect it first")
    return table if isinstance(table, narwhals.DataFrame | narwhals.Series) else None


def _is_series(table: Any) -> bool:
    return len(table.shape) == 1


def _is_record_list(x: object) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Mapping)


def get_column_names(x: Any) -> Columns | None:
    """Return the names in a DataFrame, a dict, a list of dicts or a structured array."""
    if isinstance(x, np.ndarray):
        names: Columns | None = x.dtype.names
        return names
    if isinstance(x, Mapping) or _is_record_list(x):
        return tuple(map(str, x if isinstance(x, Mapping) else x[0]))
    table = _wrap_table(x)
    return None if table is None or _is_series(table) else tuple(map(str, table.columns))


def get_series_labels(x: object) -> Columns | None:
    """Return the index of a Series that has one."""
    table = _wrap_table(x)
    if table is None or not _is_series(table):
        return None
    import narwhals

    index = narwhals.maybe_get_index(table)
    return None if index is None else tuple(map(str, index))


def validate_columns(value: Any, count: int | None = None) -> tuple[Columns | None, ...] | None:
    """Check stored column names: None, or a tuple with names or None for each of `count` arrays."""
    if value is None:
        return None
    if count not in (None, len(value)):
        raise ValueError(f"expected the column names of {count} inputs, got {len(value)}")
    return tuple(None if names is None else tuple(map(str, names)) for names in value)


def _find_positions(names: Iterable[object], columns: Columns, name: str) -> list[int]:
    labels = list(map(str, names))
    positions = {label: index for index, label in enumerate(labels)}
    if missing := [column for column in columns if column not in positions]:
        raise ValueError(f"{name} lacks the columns {missing}, which the network was fitted with")
    if len(positions) < len(labels):
        counts = Counter(labels)
        if repeated := [column for column in columns if counts[column] > 1]:
            raise ValueError(f"{name} has the columns {repeated} more than once")
    return [positions[column] for column in columns]


def _reject_columns(columns: Sequence[object], name: str) -> None:
    if columns:
        raise ValueError(
            f"the columns {list(columns)} of {name} are not numbers: encode them, for instance "
            "with get_dummies, or as seconds for dates and durations"
        )


def _has_columns(index: Any, columns: Columns) -> bool:
    """Reading a pandas Index is slow. It is immutable, and the rows of a frame share theirs."""
    global _last_match
    last_index, last_columns = _last_match
    if columns is not last_columns or not index.is_(last_index):
        if tuple(index.tolist()) != columns:
            return False
        _last_match = index, columns
    return True


def _read_numeric_pandas_frame(x: Any, columns: Columns | None = None) -> NDArray[Any] | None:
    """Return None for anything else. narwhals takes 0.1 ms per column to read a pandas frame."""
    frame_class: Any = getattr(sys.modules.get("pandas"), "DataFrame", ())
    if not isinstance(x, frame_class):
        return None
    if columns and not _has_columns(x.columns, columns):
        return None
    # With a boolean column, pandas converts to objects. For a few rows, that is still faster than
    # reading the dtypes.
    if len(x) * len(x.columns) <= _MAX_OBJECT_COUNT:  # `size` takes 3 us
        array: NDArray[Any] = x.to_numpy()
        if array.dtype == object and _are_numbers(array.ravel().tolist()):
            return array.astype(np.float64)
    else:
        dtypes = set(x.dtypes)
        is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
        array = x.to_numpy(np.result_type(*dtypes) if is_numeric else None)
    return array if array.dtype.kind in "biuf" else None


def _read_frame(table: Any, name: str, columns: Columns | None) -> NDArray[Any]:
    import narwhals

    labels = table.columns
    if columns is not None and tuple(labels) != columns:
        positions = _find_positions(labels, columns, name)
        if positions != list(range(len(labels))):
            table = table[:, positions]
    if (array := _read_numeric_pandas_frame(table.to_native())) is not None:
        return array
    schema = table.schema
    _reject_columns(
        [
            column
            for column, dtype in schema.items()
            if not (dtype.is_numeric() or dtype == narwhals.Boolean)
            and not (dtype == narwhals.Object and _are_numbers(table.get_column(column).to_list()))
        ],
        name,
    )
    if not schema:
        return np.empty(table.shape)
    return np.stack([_read_series(series, name) for series in table.iter_columns()], -1)


def _read_series(series: Any, name: str) -> NDArray[Any]:
    import narwhals

    dtype = series.dtype
    if dtype.is_temporal() or dtype == narwhals.String:
        _reject_columns([series.name], name)
    if dtype.is_decimal() or (dtype == narwhals.Boolean and series.null_count()):
        series = series.cast(narwhals.Float64)
    return _read_values(series.to_numpy(), name)


def _read_mapping(x: Mapping[Any, Any], name: str, columns: Columns | None) -> NDArray[Any]:
    labels: Sequence[Any] = list(x) if columns is None else columns
    try:
        values = [x[label] for label in labels]
    except KeyError:
        keys = list(x)
        values = [x[keys[position]] for position in _find_positions(keys, columns or (), name)]
    if _NUMBER_TYPES.issuperset(map(type, values)):
        return np.array(values, np.float64)
    arrays = [read_array(v, f"{name}[{label!r}]") for label, v in zip(labels, values, strict=True)]
    if len({array.shape for array in arrays}) > 1:
        shapes = {label: array.shape for label, array in zip(labels, arrays, strict=True)}
        raise ValueError(f"the columns of {name} must have one length, got the shapes {shapes}")
    return np.stack(arrays, -1)


def _are_numbers(values: Iterable[object]) -> bool:
    return all(
        issubclass(kind, numbers.Number | np.bool_ | None)
        and not issubclass(kind, np.timedelta64 | complex | np.complexfloating)
        for kind in set(map(type, values)) - _NUMBER_TYPES
    )


def _has_masked_values(x: Any) -> bool:
    if not isinstance(x, list | tuple):
        return bool(np.ma.is_masked(x))
    kinds = set(map(type, x))
    is_nested = any(issubclass(kind, list | tuple | np.ma.MaskedArray) for kind in kinds)
    return is_nested and any(map(_has_masked_values, x))


def _read_values(x: Any, name: str) -> NDArray[Any]:
    if "numpy.ma" in sys.modules and _has_masked_values(x):
        raise ValueError(f"{name} has masked values: fill or drop them first")
    try:
        array = np.asarray(x)
        if array.dtype == object and _are_numbers(array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}")
    return array


def _has_column_label(labels: Columns, column: str) -> bool:
    return column in labels and not column.isdecimal()  # an integer index numbers the rows


def read_array(x: Any, name: str = "x", columns: Columns | None = None) -> NDArray[Any]:
    """Return `x` as an array of real numbers, without a copy if it is one.

    Parameters
    ----------
    x : array_like, DataFrame, Series, dict or list of dicts
    name : str
        For error messages.
    columns : tuple of str, optional
        Labelled data is read in this order, and its other columns are ignored. A Series is then
        one row, unless there is one column and its index does not name that.
    """
    if isinstance(x, (np.ndarray, np.void)) and x.dtype.names:
        x = {column: x[column] for column in x.dtype.names}
    if isinstance(x, (dict, Mapping)):  # the test for dict is much faster
        if not x:
            raise ValueError(f"{name} is an empty dict")
        return _read_mapping(x, name, columns)
    if _is_record_list(x):
        columns = columns or get_column_names(x)
        return _read_values([read_array(row, name, columns) for row in x], name)
    if (array := _read_numeric_pandas_frame(x, columns)) is not None:
        return array
    if hasattr(x, "toarray"):
        raise ValueError(f"{name} is a sparse matrix: pass {name}.toarray(), or use cynn.sklearn")
    if (table := _wrap_table(x)) is None:
        return _read_values(x, name)
    if not _is_series(table):
        return _read_frame(table, name, columns)
    labels = get_series_labels(x) if columns else None
    if columns and labels and (len(columns) > 1 or _has_column_label(labels, columns[0])):
        values, positions = table.to_list(), _find_positions(labels, columns, name)
        return _read_mapping({labels[i]: values[i] for i in positions}, name, columns)
    return _read_series(table, name)


def read_stored_array(
    x: Any, name: str = "x", columns: Columns | None = None
) -> NDArray[Any] | DiskArray:
    """As `read_array`, but an h5py or Zarr array stays on disk."""
    if isinstance(x, _PLAIN_TYPES) or not is_disk_array(x) or not x.shape:
        return read_array(x, name, columns)
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, got dtype {x.dtype}")
    return x
