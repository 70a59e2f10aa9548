"""The transformer's encoder block, composed of other layers."""

from typing import Any

from cynn.arguments import validate_choice, validate_integer, validate_real
from cynn.engine.primitives import Add
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.activations import GELU, ReLU
from cynn.layers.attention import MultiheadAttention
from cynn.layers.dropout import Dropout
from cynn.layers.initializers import draw_fan_in_uniform
from cynn.layers.layer_norm import LayerNorm
from cynn.layers.linear import Linear
from cynn.layers.padding import ZeroPadding, trace_lengths
from cynn.seeding import Seed, get_generator

cimport cython

from cynn.layers.base cimport Layer
from cynn.layers.containers cimport Container

cdef dict ACTIVATIONS = {"relu": ReLU, "gelu": GELU}
# The two residual branches, each as its normalisation and its chain of children.
cdef dict BRANCHES = {
    "norm1": ("self_attn", "dropout1"),
    "norm2": ("linear1", "activation", "dropout", "linear2", "dropout2"),
}


@cython.final
cdef class TransformerEncoderLayer(Container):
    """Self-attention and then a feed-forward network, each with a residual and a `LayerNorm`.

    It takes ``(batch, steps, d_model)``. In a `Model`, ``layer(x, lengths)`` ignores each row's
    steps from its length on, and outputs zeros there.

    Parameters
    ----------
    d_model : int
    nhead : int
        A divisor of `d_model`.
    dim_feedforward : int
    dropout : float
        Applied to the attention weights, to the hidden activations and to each branch's output.
    activation : {"relu", "gelu"}
    norm_first : bool
        Normalise each branch's input, not each residual sum.
    causal : bool
        Each step attends only to itself and to earlier steps.
    layer_norm_eps : float
    rng : int or numpy.random.Generator, optional

    Attributes
    ----------
    self_attn : MultiheadAttention
    linear1, linear2 : Linear
    norm1, norm2 : LayerNorm
    dropout, dropout1, dropout2 : Dropout
    activation : ReLU or GELU
    """

    _input_counts = (1, 2)

    cdef readonly bint norm_first

    def __init__(self, d_model: int, nhead: int, dim_feedforward: int, *, dropout: float = 0.1,
                 activation: str = "relu", norm_first: bool = False, causal: bool = False,
                 layer_norm_eps: float = 1e-5, rng: Seed = None) -> None:
        Layer.__init__(self)
        if validate_integer("d_model", d_model) % validate_integer("nhead", nhead):
            raise ValueError(f"d_model must be divisible by nhead; got {d_model=} and {nhead=}")
        hidden_size = validate_integer("dim_feedforward", dim_feedforward)
        activation_class = ACTIVATIONS[validate_choice("activation", activation, ACTIVATIONS)]
        # A padded step is constant, so its normalisation would divide by a zero eps.
        eps, rng = validate_real("layer_norm_eps", layer_norm_eps, 1e-30), get_generator(rng)
        self._set_children({
            "self_attn": MultiheadAttention(d_model, nhead, causal=causal, dropout=dropout,
                                            rng=rng),
            "linear1": Linear(d_model, hidden_size, init=draw_fan_in_uniform, rng=rng),
            "linear2": Linear(hidden_size, d_model, init=draw_fan_in_uniform, rng=rng),
            "norm1": LayerNorm(d_model, eps=eps),
            "norm2": LayerNorm(d_model, eps=eps),
            "activation": activation_class(),
            **{key: Dropout(dropout, rng=rng) for key in ("dropout", "dropout1", "dropout2")},
        })
        self.norm_first = norm_first

    def __getattr__(self, name: str) -> Any:
        if name not in self.children:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.children[name]

    def __dir__(self) -> list[str]:
        return [*Layer.__dir__(self), *self.children]

    @property
    def name(self) -> str:
        if not self.children:
            return "transformerencoderlayer"
        return self.self_attn.name.replace("multiheadattention", "transformerencoderlayer")

    def config(self) -> dict[str, Any]:
        attention = self.self_attn
        return {"d_model": attention.embed_dim, "nhead": attention.num_heads,
                "dim_feedforward": self.linear1.out_features, "dropout": self.dropout.p,
                "activation": type(self.activation).__name__.lower(), "norm_first": self.norm_first,
                "causal": attention.causal, "layer_norm_eps": self.norm1.eps}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[1:] != (self.self_attn.embed_dim,):
            raise self._make_shape_error(f"(steps, {self.self_attn.embed_dim})", shape)
        return shape

    def _trace(self, tracer: Tracer, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        self._output_shape(x.shape)
        length_inputs = [] if lengths is None else [trace_lengths(self, tracer, x, lengths)]
        if length_inputs:
            x = tracer.apply(ZeroPadding(), x, *length_inputs)
        for norm, branch in BRANCHES.items():
            y = x
            for key in (norm, *branch) if self.norm_first else branch:
                (y,) = tracer.call(self.children[key], [y, *length_inputs * (key == "self_attn")],
                                   key)
            x = tracer.apply(Add(), x, y)
            if not self.norm_first:
                (x,) = tracer.call(self.children[norm], [x], norm)
        return tracer.apply(ZeroPadding(), x, *length_inputs) if length_inputs else x
