"""Rules for recurrent and attention modules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import cynn
from cynn.torch.graph import RankError, Symbol, Unavailable
from cynn.torch.parameters import to_array, torch
from cynn.torch.rules.arithmetic import Indices, check_settings, stack
from cynn.torch.rules.layers import dropout, layer_norm
from cynn.torch.rules.shapes import ALL, index, transpose

nn = torch.nn
_ENCODER_CHILDREN = {
    "self_attn": nn.MultiheadAttention,
    **dict.fromkeys(["linear1", "linear2"], nn.Linear),
    **dict.fromkeys(["norm1", "norm2"], nn.LayerNorm),
    **dict.fromkeys(["dropout", "dropout1", "dropout2"], nn.Dropout),
}


def _read_sequences(x: Symbol, batch_first: bool) -> Symbol:
    """Return `x` as ``(batch, steps, features)``."""
    if x.ndim != 3:
        raise RankError(f"expected sequences with 3 axes, got {x.ndim}")
    if x.batch_axis != (0 if batch_first else 1):
        raise ValueError(
            f"with {batch_first=} it would run across the batch axis, {x.batch_axis}; cynn's "
            "inputs have the batch axis first"
        )
    return _restore_axes(x, batch_first).to_layout()


def _restore_axes(x: Symbol, batch_first: bool) -> Symbol:
    return x if batch_first else transpose(x, 0, 1)


def _is_zero(state: Any) -> bool:
    if isinstance(state, tuple | list):
        return all(map(_is_zero, state))
    return state is None or (isinstance(state, Symbol) and state.step in state.graph.zeros)


def _run_recurrent(layer_type: Any, module: Any, x: Symbol, hx: Any = None) -> tuple[Symbol, Any]:
    check_settings(bias=(module.bias, [True]), proj_size=(module.proj_size, [0]))
    if not _is_zero(hx):
        raise ValueError("the initial state must be omitted, or come from torch.zeros")
    x, size, final_states = _read_sequences(x, module.batch_first), module.hidden_size, []
    for depth in range(module.num_layers):
        tensors = {
            name + suffix: getattr(module, f"{name}_l{depth}{suffix}")
            for suffix in ("", "_reverse")[: 1 + module.bidirectional]
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        }
        input_size = tensors["weight_ih"].shape[1]
        layer = x.graph.layers.get_layer(
            layer_type, tensors, input_size, size, bidirectional=module.bidirectional
        )
        x = dropout(x, module.dropout, module.training and depth > 0).apply(layer)
        if module.bidirectional:
            final_states += [
                index(x, (ALL, -1, slice(size))),
                index(x, (ALL, 0, slice(size, None))),
            ]
        else:
            final_states.append(index(x, (ALL, -1)))
    state: Any = stack(final_states)
    if layer_type is cynn.LSTM:
        state = state, Unavailable("cynn's LSTM does not return its final cell state, c_n")
    return _restore_axes(x, module.batch_first), state


def _convert_embedding(
    indices: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Symbol:
    check_settings(max_norm=(max_norm, [None]), scale_grad_by_freq=(scale_grad_by_freq, [False]))
    x: Symbol = indices.symbol if isinstance(indices, Indices) else indices
    layer = x.graph.layers.get_layer(
        cynn.Embedding, {"weight": weight}, *weight.shape, padding_idx=padding_idx
    )
    return x.apply(layer).with_layout([*x.order, x.ndim], x.batch_axis)


def _is_causal(mask: Any, padding_mask: Any, hint: bool | None) -> bool:
    if padding_mask is not None:
        raise ValueError("a key_padding_mask is not supported: cynn's attention takes lengths")
    if mask is None:
        if hint:
            raise ValueError("is_causal=True requires the causal mask")
        return False
    array = to_array(mask)
    scores = np.where(array, -np.inf, 0) if array.dtype == bool else array
    if not np.array_equal(scores, np.triu(np.full(scores.shape[-1:] * 2, -np.inf), 1)):
        raise ValueError("the attention mask must be the causal one")
    return True


def _get_attention_tensors(module: Any, prefix: str = "") -> dict[str, Any]:
    check_settings(
        kdim=(module.kdim, [module.embed_dim]),
        vdim=(module.vdim, [module.embed_dim]),
        add_bias_kv=(module.bias_k is not None, [False]),
        add_zero_attn=(module.add_zero_attn, [False]),
    )
    return dict(module.named_parameters(prefix))


def _convert_attention(
    module: Any,
    query: Symbol,
    key: Symbol,
    value: Symbol,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Symbol, Unavailable]:
    if not query is key is value:
        raise ValueError("cynn has self-attention only: query, key and value must be one tensor")
    layer = query.graph.layers.get_layer(
        cynn.MultiheadAttention,
        _get_attention_tensors(module),
        module.embed_dim,
        module.num_heads,
        causal=_is_causal(attn_mask, key_padding_mask, is_causal),
        dropout=module.dropout * query.graph.training_modes[module],
        rng=query.graph.layers.rng,
    )
    result = _read_sequences(query, module.batch_first).apply(layer)
    weights = Unavailable("cynn's attention does not return its weights")
    return _restore_axes(result, module.batch_first), weights


def _get_activation_name(activation: Any) -> str:
    if activation is nn.functional.relu or type(activation) is nn.ReLU:
        return "relu"
    if activation is nn.functional.gelu or (
        type(activation) is nn.GELU and activation.approximate == "none"
    ):
        return "gelu"
    raise ValueError(f"{activation=} is not supported")


def _convert_encoder_layer(
    module: Any,
    src: Symbol,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = False,
) -> Symbol:
    check_settings(
        **{name: (type(getattr(module, name)), [kind]) for name, kind in _ENCODER_CHILDREN.items()}
    )
    attention, modes = module.self_attn, src.graph.training_modes
    dropouts = module.dropout, module.dropout1, module.dropout2
    rates = {attention.dropout * modes[attention], *(child.p * modes[child] for child in dropouts)}
    if len(rates) > 1 or module.norm1.eps != module.norm2.eps:
        raise ValueError("its dropout rates must be equal, and so must its norms' eps")
    tensors = _get_attention_tensors(attention, "self_attn")
    for name in "linear1", "linear2":
        tensors |= dict(getattr(module, name).named_parameters(name))
    for name, norm in ("norm1", module.norm1), ("norm2", module.norm2):
        tensors |= {f"{name}.gamma": norm.weight, f"{name}.beta": norm.bias}
    layer = src.graph.layers.get_layer(
        cynn.TransformerEncoderLayer,
        tensors,
        attention.embed_dim,
        attention.num_heads,
        module.linear1.out_features,
        dropout=rates.pop(),
        activation=_get_activation_name(module.activation),
        norm_first=module.norm_first,
        causal=_is_causal(src_mask, src_key_padding_mask, is_causal),
        layer_norm_eps=module.norm1.eps,
        rng=src.graph.layers.rng,
    )
    result = _read_sequences(src, attention.batch_first).apply(layer)
    return _restore_axes(result, attention.batch_first)


def _run_encoder(
    module: Any,
    src: Symbol,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = None,
) -> Symbol:
    norm = module.norm
    check_settings(norm=(type(norm), [type(None), nn.LayerNorm]))
    for layer in module.layers:
        check_settings(layers=(type(layer), [nn.TransformerEncoderLayer]))
        src = _convert_encoder_layer(layer, src, mask, src_key_padding_mask, is_causal)
    if norm is None:
        return src
    return layer_norm(src, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


RULES: dict[str, Callable[..., Any]] = {"embedding": _convert_embedding}
MODULE_RULES: dict[type, Callable[..., Any]] = {
    nn.LSTM: partial(_run_recurrent, cynn.LSTM),
    nn.GRU: partial(_run_recurrent, cynn.GRU),
    nn.MultiheadAttention: _convert_attention,
    nn.TransformerEncoderLayer: _convert_encoder_layer,
    nn.TransformerEncoder: _run_encoder,
}
