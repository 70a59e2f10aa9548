"""The data of `fit` and `evaluate`: lists of input and target arrays, read a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cynn.arguments import validate_real
from cynn.disk_arrays import DiskArray
from cynn.engine.arrays import as_numeric_array
from cynn.tables import read_stored_array
from cynn.training.communicator import Communicator
from cynn.training.labels import check_row_order
from cynn.training.objective import Objective

Array = NDArray[Any]
type StoredArray = Array | DiskArray

BLOCK_VALUES = 1 << 18  # converted at a time, so that they stay in cache until they are used

# Rows on disk pass through a buffer of at most BUFFER_BYTES and 1 / BUFFER_COUNT of the data.
# Up to BUFFER_COUNT buffers, an epoch shuffles as in memory, and reads the file once per buffer.
# Beyond that it reads the file once: each buffer is filled from RUNS_PER_BUFFER or more random
# runs of consecutive rows, and then shuffled.
BUFFER_BYTES = 64 << 20
BUFFER_COUNT = 8
RUNS_PER_BUFFER = 32


def check_finite(name: str, block: Array, first_row: int = 0) -> None:
    """Raise ValueError with the index of the first NaN or infinity. `first_row` offsets it."""
    is_finite = np.isfinite(block)
    if not is_finite.all():
        row, *columns = np.unravel_index(is_finite.argmin(), block.shape)
        index = ", ".join(map(str, [first_row + row, *columns]))
        raise ValueError(f"{name}[{index}] is NaN, infinite or outside the {block.dtype} range")


def validate_weights(name: str, weights: object, count: int, signed: bool = False) -> Array:
    array = as_numeric_array(weights, name).astype(np.float64)
    if array.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} must have shape ({count},), got {array.shape}")
    check_finite(name, array)
    if not signed and (array < 0).any():
        raise ValueError(f"{name}[{np.argmax(array < 0)}] is negative")
    return array.ravel()


class Batch(NamedTuple):
    """Rows in memory, in the dtypes that the user gave."""

    inputs: list[Array]
    targets: list[Array]
    weights: Array | None = None

    @property
    def row_count(self) -> int:
        return len(self.targets[0])

    @property
    def arrays(self) -> list[Array]:
        return [*self.inputs, *self.targets, *([] if self.weights is None else [self.weights])]

    def select_rows(self, rows: slice | Array) -> Batch:
        inputs, targets = [x[rows] for x in self.inputs], [y[rows] for y in self.targets]
        return Batch(inputs, targets, None if self.weights is None else self.weights[rows])

    def split_rows(self, row_count: int) -> Iterator[Batch]:
        for start in range(0, self.row_count, row_count):
            yield self.select_rows(slice(start, start + row_count))


def convert_arguments(
    objective: Objective,
    x: object,
    y: object,
    weights: object,
    *,
    signed_weights: bool = False,
    allows_empty: bool = False,
) -> tuple[list[StoredArray], list[StoredArray], Array | None]:
    """Return the user's objects as inputs, targets and weights. Arrays on disk stay there."""
    structure, target_leaves = objective.network._input_structure, objective.flatten_targets(y)
    weights_name = "weights" if signed_weights else "sample_weight"
    names = [*structure.name_leaves("x"), *objective.target_names, weights_name]
    leaves = [*structure.flatten(x, "x"), *target_leaves, weights]
    # A table that is split by key into several arrays keeps its index only in `x` or `y`.
    check_row_order({"x": x, "y": y} | dict(zip(names, leaves, strict=True)))
    inputs: list[StoredArray] = [*objective.network._read_inputs(x, True)]
    columns = objective.get_target_columns(target_leaves)
    targets = list(
        map(read_stored_array, target_leaves, objective.target_names, columns, strict=True)
    )
    shapes = [array.shape for array in inputs + targets]
    row_counts = {shape[0] if shape else -1 for shape in shapes}
    if len(row_counts) > 1 or min(row_counts) < (not allows_empty):
        raise ValueError(
            "x and y must have the same number of rows, and at least one; got shapes "
            + " and ".join(map(str, shapes))
        )
    if weights is None:
        return inputs, targets, None
    return inputs, targets, validate_weights(weights_name, weights, shapes[0][0], signed_weights)


def convert_batch(
    objective: Objective, x: object, y: object, weights: object = None, allows_empty: bool = False
) -> Batch:
    """Return the arguments of one step as arrays in memory. The weights may be negative."""
    inputs, targets, array = convert_arguments(
        objective, x, y, weights, signed_weights=True, allows_empty=allows_empty
    )
    return Batch([x[:] for x in inputs], [y[:] for y in targets], array)


def count_row_values(array: StoredArray) -> int:
    return math.prod(array.shape[1:])


@dataclass(eq=False)
class Dataset:
    """The rows `rows`, in ascending order, of arrays that other data sets may share."""

    inputs: list[StoredArray]
    targets: list[StoredArray]
    weights: Array | None
    rows: Array

    @classmethod
    def from_arguments(
        cls, objective: Objective, x: object, y: object, weights: object = None
    ) -> Dataset:
        inputs, targets, array = convert_arguments(objective, x, y, weights)
        return cls(inputs, targets, array, np.arange(inputs[0].shape[0]))

    def __post_init__(self) -> None:
        arrays = self.inputs + self.targets
        self.stored_row_count = arrays[0].shape[0]
        self.block_row_count = max(1, BLOCK_VALUES // max(1, sum(map(count_row_values, arrays))))
        self.buffer_row_count = self.run_row_count = self.block_row_count
        disk_arrays = [array for array in arrays if not isinstance(array, np.ndarray)]
        self.is_on_disk = bool(disk_arrays)
        if self.is_on_disk:
            row_bytes = sum(count_row_values(array) * array.dtype.itemsize for array in arrays)
            limit = min(
                BUFFER_BYTES // max(1, row_bytes), -(-self.stored_row_count // BUFFER_COUNT)
            )
            self.buffer_row_count = max(limit, self.block_row_count)
            # A read decompresses entire chunks, so reads are aligned with them if they fit.
            chunk_row_count = max((array.chunks or (1,))[0] for array in disk_arrays)
            aligned = max(1, self.block_row_count // chunk_row_count) * chunk_row_count
            self.run_row_count = min(aligned, self.buffer_row_count)

    def read_rows(self, rows: Array) -> Batch:
        """Return a copy of those rows, in that order."""
        inputs = [self._gather_rows(x, rows) for x in self.inputs]
        targets = [self._gather_rows(y, rows) for y in self.targets]
        return Batch(inputs, targets, None if self.weights is None else self.weights[rows])

    def read_sample(self) -> Batch:
        """Return one row, for its shapes and dtypes."""
        return self.read_rows(np.arange(1))

    def _gather_rows(self, array: StoredArray, rows: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array[rows]
        result = np.empty((len(rows), *array.shape[1:]), array.dtype)
        order = np.argsort(rows)
        boundaries = 1 + np.flatnonzero(np.diff(rows[order] // self.run_row_count))
        for positions in np.split(order, boundaries) if len(rows) else ():
            start, stop = int(rows[positions[0]]), int(rows[positions[-1]]) + 1
            result[positions] = array[start:stop][rows[positions] - start]
        return result

    def iterate_blocks(self) -> Iterator[Batch]:
        """Yield `rows` in order, in blocks that do not depend on where the arrays are stored."""
        step = max(1, self.buffer_row_count // self.block_row_count) * self.block_row_count
        for start in range(0, len(self.rows), step):
            rows = self.rows[start : start + step]
            if self.is_on_disk or rows[-1] - rows[0] >= len(rows):
                yield from self.read_rows(rows).split_rows(self.block_row_count)
            else:  # consecutive rows in memory need no copy
                view = slice(rows[0], rows[-1] + 1)
                weights = None if self.weights is None else self.weights[view]
                yield Batch(
                    [x[view] for x in self.inputs], [y[view] for y in self.targets], weights
                )

    def shuffle_rows(self, rng: np.random.Generator) -> Array:
        """Return `rows` in a random order; see BUFFER_BYTES."""
        if not self.is_on_disk or len(self.rows) <= BUFFER_COUNT * self.buffer_row_count:
            return rng.permutation(self.rows)
        run_row_count = max(1, min(self.run_row_count, self.buffer_row_count // RUNS_PER_BUFFER))
        runs = np.split(self.rows, 1 + np.flatnonzero(np.diff(self.rows // run_row_count)))
        order = np.concatenate([runs[index] for index in rng.permutation(len(runs))])
        for start in range(0, len(order), self.buffer_row_count):
            rng.shuffle(order[start : start + self.buffer_row_count])
        return order

    def split_validation(
        self, fraction: float, seed: int, communicator: Communicator
    ) -> tuple[Dataset, Dataset]:
        """Return the training rows and a random `fraction` of validation rows.

        The ranks' rows are numbered as `mpi.shard` interleaves them, so the split does not
        depend on the number of ranks.
        """
        fraction = validate_real("validation", fraction, above=0, below=1)
        row_counts = communicator.all_gather(len(self.rows))
        total = sum(row_counts)
        validation_count = max(1, math.ceil(round(fraction * total, 6)))
        if validation_count == total:
            raise ValueError(f"validation={fraction} leaves none of the {total} rows to train on")
        is_validation = np.zeros(total, bool)
        is_validation[np.random.default_rng(seed).permutation(total)[:validation_count]] = True
        global_rows = sum(
            np.minimum(np.arange(len(self.rows)) + (rank < communicator.rank), row_count)
            for rank, row_count in enumerate(row_counts)
        )
        mask = is_validation[global_rows]
        return replace(self, rows=self.rows[~mask]), replace(self, rows=self.rows[mask])

    def compute_checksum(self) -> int:
        """Return a sum of row hashes modulo 2**64: the rows' order and dtype do not change it."""
        checksum, multiplier = 0, np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
        for block in self.iterate_blocks():
            hashes = np.zeros(block.row_count, np.uint64)
            weights = [] if block.weights is None else [block.weights]
            for array in block.inputs + block.targets + weights:
                bits = array.reshape(block.row_count, -1).astype(np.float64).view(np.uint64)
                bits ^= bits >> 32
                hashes += bits @ (np.arange(1, 2 * bits.shape[1], 2, dtype=np.uint64) * multiplier)
                hashes = (hashes ^ hashes >> 29) * multiplier
            checksum += int(hashes.sum())
        return checksum % 2**64
