from typing import final

from cynn.layers.activations import GELU, ReLU
from cynn.layers.attention import MultiheadAttention
from cynn.layers.containers import Container
from cynn.layers.dropout import Dropout
from cynn.layers.layer_norm import LayerNorm
from cynn.layers.linear import Linear
from cynn.seeding import Seed

@final
class TransformerEncoderLayer(Container):
    self_attn: MultiheadAttention
    linear1: Linear
    linear2: Linear
    norm1: LayerNorm
    norm2: LayerNorm
    activation: GELU | ReLU
    dropout: Dropout
    dropout1: Dropout
    dropout2: Dropout
    norm_first: bool
    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        *,
        dropout: float = 0.1,
        activation: str = "relu",
        norm_first: bool = False,
        causal: bool = False,
        layer_norm_eps: float = 1e-05,
        rng: Seed = None,
    ) -> None: ...
