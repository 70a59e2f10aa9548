"""A parameter's storage, and the views of it that users see."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.engine.arrays import allocate


class Parameter:
    """One array of a layer. Its memory never moves: plans hold its address.

    Parameters
    ----------
    name : str
    shape : tuple of int
        As users see it.
    dtype : numpy.dtype
    trained : bool
    order : tuple of int, optional
        The axes of `shape` in the order in which they are stored.
    statistic : bool
        Untrained. Its batch value is in the GradientBuffer, and is reduced with the gradients.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        trained: bool,
        order: tuple[int, ...] | None = None,
        statistic: bool = False,
    ) -> None:
        order = order or tuple(range(len(shape)))
        self.name, self.trained, self.statistic = name, trained, statistic
        self.storage = allocate(tuple(shape[axis] for axis in order), dtype)
        self.grad_storage = allocate(self.storage.shape if trained else (0,), dtype)
        self._axes = tuple(order.index(axis) for axis in range(len(shape)))

    def view(self, stored: NDArray[Any]) -> NDArray[Any]:
        """An array that is laid out like the storage, as users see it."""
        return stored.reshape(self.storage.shape).transpose(self._axes)

    @property
    def value(self) -> NDArray[Any]:
        return self.view(self.storage)

    @property
    def grad(self) -> NDArray[Any]:
        return self.view(self.grad_storage)
