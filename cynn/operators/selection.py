"""Which element of a sample each output element copies: indexing, transposing and broadcasting."""

import math
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cynn.engine.arrays import check_memory
from cynn.engine.requirements import Shape


class Runs(NamedTuple):
    """Output run `i` copies the source elements ``offsets[i] + stride * range(length)``."""

    offsets: NDArray[np.intp]
    length: int
    stride: int


class Selection(NamedTuple):
    """`argument` is an index or a permutation, which count the batch axis, or a sample shape."""

    kind: Literal["index", "transpose", "broadcast"]
    argument: tuple[Any, ...]
    source_shape: Shape

    def apply(self, batch: NDArray[Any]) -> NDArray[Any]:
        if self.kind == "index":
            return np.asarray(batch[self.argument])
        if self.kind == "transpose":
            return batch.transpose(self.argument)
        return np.broadcast_to(batch, (len(batch), *self.argument))

    @property
    def key(self) -> Hashable:
        argument = tuple(
            (entry.shape, entry.dtype, entry.tobytes()) if isinstance(entry, np.ndarray) else entry
            for entry in self.argument
        )
        return self.kind, argument, self.source_shape

    def compute_indices(self) -> NDArray[np.intp]:
        """For each element of an output sample, its flat index in the source sample."""
        width = math.prod(self.source_shape)
        check_memory(8 * width, f"indexing a sample of shape {self.source_shape}")
        indices = self.apply(np.arange(width).reshape(1, *self.source_shape))[0]
        check_memory(24 * indices.size, f"indexing into a sample of shape {indices.shape}")
        return np.asarray(indices)

    def compute_runs(self) -> Runs:
        """The longest runs of equal length and stride."""
        indices = self.compute_indices()
        for axis in range(indices.ndim):
            runs = indices.reshape(math.prod(indices.shape[:axis]), -1)
            strides = np.diff(runs)
            if strides.size and (strides == strides.flat[0]).all():
                return Runs(runs[:, 0].copy(), runs.shape[1], int(strides.flat[0]))
        return Runs(indices.ravel().copy(), 1, 1)
