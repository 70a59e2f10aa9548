from typing import Any, final

from numpy.typing import NDArray

from cynn.layers.base import Layer
from cynn.layers.initializers import Init
from cynn.seeding import Seed

@final
class Linear(Layer):
    weight: NDArray[Any]
    bias: NDArray[Any]
    grad_weight: NDArray[Any]
    grad_bias: NDArray[Any]
    in_features: int
    out_features: int
    has_bias: bool
    is_transposed: bool
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        init: Init = "he_normal",
        rng: Seed = None,
    ) -> None: ...
    def _get_transpose(self) -> Linear: ...
    def _transfer_parameters(self, owner: Layer, prefix: str) -> None: ...
