from typing import Any, Self, final

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

from cynn.layers.base import Layer

@disjoint_base
class Rescaling(Layer):
    features: int
    def _get_affine(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]: ...
    def _get_relative_offset(self) -> float: ...

@final
class Standardize(Rescaling):
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    inverted: bool
    is_linear: bool
    columns: tuple[Any, ...]
    def __init__(
        self, mean: ArrayLike, std: ArrayLike, *, inverted: bool = False, columns: Any = None
    ) -> None: ...
    @classmethod
    def from_data(cls, x: ArrayLike) -> Self: ...
    def inverse(self) -> Standardize: ...
    def _get_inverse(self) -> Standardize: ...
    def _get_linear_part(self) -> Standardize: ...
