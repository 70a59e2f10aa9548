from typing import Any, final

from numpy.typing import NDArray

from cynn.engine.operation import Operation
from cynn.layers.containers import Container
from cynn.layers.dropout import Dropout
from cynn.layers.linear import Linear
from cynn.seeding import Seed

@final
class ScaledDotProductAttention(Operation):
    num_heads: int
    causal: bool
    dropout: Dropout | None
    def __init__(self, num_heads: int, causal: bool, dropout: Dropout | None) -> None: ...

@final
class MultiheadAttention(Container):
    in_proj_weight: NDArray[Any]
    in_proj_bias: NDArray[Any]
    grad_in_proj_weight: NDArray[Any]
    grad_in_proj_bias: NDArray[Any]
    embed_dim: int
    num_heads: int
    causal: bool
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        causal: bool = False,
        dropout: float = 0.0,
        rng: Seed = None,
    ) -> None: ...
    @property
    def out_proj(self) -> Linear: ...
    @property
    def dropout(self) -> Dropout: ...
