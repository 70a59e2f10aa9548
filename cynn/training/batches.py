"""Batches from an iterable, such as a PyTorch DataLoader."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cynn.disk_arrays import is_disk_array
from cynn.structure import SINGLE, Structure
from cynn.training.data import Batch, convert_batch
from cynn.training.objective import Objective

type Batches = Iterable[Sequence[Any]] | Callable[[], Iterable[Sequence[Any]]]


class BatchStream:
    """An iterable of (x, y) or (x, y, weights), or a function that returns one for each pass."""

    def __init__(
        self, objective: Objective, source: Any, name: str = "batch", is_trained_on: bool = False
    ) -> None:
        is_array = isinstance(source, np.ndarray | str) or is_disk_array(source)
        if is_array or not (callable(source) or isinstance(source, Iterable)):
            raise ValueError(
                "y is missing: without it, x must be an iterable of (x, y) batches or a function "
                f"that returns one, got {type(source).__name__}"
            )
        self.objective, self.source, self.name = objective, source, name
        self.is_trained_on = is_trained_on
        self.is_single_pass = isinstance(source, Iterator)

    def start_pass(self) -> tuple[Iterator[Batch], int]:
        """Return the batches, and their number or 0 if it is unknown."""
        iterable = self.source if isinstance(self.source, Iterable) else self.source()
        if not isinstance(iterable, Iterable):
            raise ValueError(
                f"the {self.name} function must return an iterable, got {type(iterable).__name__}"
            )
        return self._convert_batches(iterable), operator.length_hint(iterable)

    def _convert_batches(self, iterable: Iterable[Any]) -> Iterator[Batch]:
        index = -1
        for index, item in enumerate(iterable):
            if not isinstance(item, tuple | list) or len(item) not in (2, 3):
                length = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
                raise ValueError(
                    f"{self.name} {index} must be (x, y) or (x, y, weights), got "
                    f"{type(item).__name__}{length}"
                )
            try:
                batch = convert_batch(self.objective, *item)
            except ValueError as error:
                raise self.locate_error(error, index) from error
            yield batch
            if self.is_trained_on and not index:
                self.objective.record_columns(*item[:2])
        if index < 0:
            raise ValueError(
                f"the {self.name} iterable is empty or exhausted: an iterator lasts one pass, so "
                "pass a list, a DataLoader or a function that returns a new iterator"
            )

    def locate_error(self, error: ValueError | FloatingPointError, index: int) -> Exception:
        error_type = ValueError if isinstance(error, ValueError) else FloatingPointError
        return error_type(f"{self.name} {index}: {error}")


def is_batch_iterable(validation: object, structure: Structure) -> bool:
    """Whether `validation` holds batches, rather than a fraction, (x, y) or (x, y, weights)."""
    if not isinstance(validation, tuple | list):
        is_array = isinstance(validation, np.ndarray | str) or is_disk_array(validation)
        return not is_array and (callable(validation) or isinstance(validation, Iterable))
    if isinstance(validation, list) and len(validation) not in (2, 3):
        return True
    # In a tuple, a list is x or y as nested lists. In a list, it may be a DataLoader's batch.
    batch_types = (tuple,) if isinstance(validation, tuple) else (tuple, list)
    return all(
        isinstance(item, batch_types) and len(item) in (2, 3) and _is_input(item[0], structure)
        for item in validation
    )


def _is_input(value: object, structure: Structure) -> bool:
    """Whether `value` is the x of a batch, rather than one row or one array of an x."""
    if structure.length is not None and structure.keys is None:
        return isinstance(value, tuple | list) and all(_is_input(x, SINGLE) for x in value)
    return isinstance(value, Iterable) and not isinstance(value, tuple | list)
