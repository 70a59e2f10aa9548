from typing import Any, final

from numpy.typing import NDArray

from cynn.layers.base import Layer
from cynn.seeding import Seed

@final
class Embedding(Layer):
    weight: NDArray[Any]
    grad_weight: NDArray[Any]
    num_embeddings: int
    embedding_dim: int
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        rng: Seed = None,
    ) -> None: ...
    @property
    def padding_idx(self) -> int | None: ...

@final
class PositionalEmbedding(Layer):
    weight: NDArray[Any]
    grad_weight: NDArray[Any]
    max_length: int
    embedding_dim: int
    def __init__(self, max_length: int, embedding_dim: int, *, rng: Seed = None) -> None: ...
