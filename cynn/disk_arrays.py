"""h5py and Zarr arrays, which `numpy.asarray` would read whole."""

import sys
from typing import Any, Protocol, TypeIs

import numpy as np
from numpy.typing import NDArray

_DISK_ARRAY_CLASSES = {"h5py": "Dataset", "zarr": "Array"}


class DiskArray(Protocol):
    """An array in a file. Indexing it with a slice reads those rows."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None

    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


def is_disk_array(value: object) -> TypeIs[DiskArray]:
    # An instance exists only if its library is loaded, so nothing is imported here.
    return any(
        isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))
        for module_name, class_name in _DISK_ARRAY_CLASSES.items()
    )
