"""Which rule exports each operation."""

from collections.abc import Callable
from typing import Any

import cynn
from cynn.engine.primitives import Add, CheckIndices, Fill
from cynn.graph.ir import Node
from cynn.layers.activations import Activation, ActivationDerivatives
from cynn.layers.attention import ScaledDotProductAttention
from cynn.layers.convolution.layers import Convolution, TransposedConvolution
from cynn.layers.padding import MaskedMean, ZeroPadding
from cynn.layers.pooling import Pool
from cynn.layers.recurrent import Recurrent
from cynn.layers.shapes import Rotation
from cynn.layers.softmax import Normalizing
from cynn.onnx.export import layers, operators, sequences
from cynn.onnx.export.builder import Builder
from cynn.operators.concatenate import Concatenate
from cynn.operators.elementwise import Binary, ParameterProduct
from cynn.operators.gather import Gather
from cynn.operators.interpolation import Interpolate

# A rule reads the node's inputs from the builder, and writes its outputs there.
type Rule = Callable[[Builder, Any, Node], None]

RULES: dict[type, Rule] = {
    Activation: operators.export_activation,
    ActivationDerivatives: operators.export_activation_derivatives,
    Add: operators.export_add,
    Binary: operators.export_binary,
    CheckIndices: operators.export_identity,
    Concatenate: operators.export_concatenation,
    Fill: operators.export_fill,
    Gather: operators.export_gather,
    Normalizing: operators.export_softmax,
    Rotation: operators.export_rotation,
    cynn.Dropout: operators.export_identity,
    cynn.Linear: layers.export_linear,
    ParameterProduct: layers.export_parameter_product,
    cynn.Standardize: layers.export_standardize,
    cynn.LayerNorm: layers.export_layer_norm,
    cynn.BatchNorm: layers.export_batch_norm,
    Convolution: layers.export_convolution,
    TransposedConvolution: layers.export_transposed_convolution,
    Interpolate: layers.export_interpolation,
    cynn.PReLU: layers.export_prelu,
    cynn.GroupNorm: layers.export_group_norm,
    Pool: layers.export_pool,
    cynn.GlobalAvgPool: layers.export_global_pool,
    Recurrent: sequences.export_recurrent,
    ScaledDotProductAttention: sequences.export_attention,
    ZeroPadding: sequences.export_zero_padding,
    MaskedMean: sequences.export_masked_mean,
    cynn.Embedding: sequences.export_embedding,
    cynn.PositionalEmbedding: sequences.export_positional_embedding,
}


def find_rule(operation_type: type) -> Rule | None:
    """A subclass from outside cynn has no rule: it may compute something else than its base."""
    if not operation_type.__module__.startswith("cynn."):
        return None
    return next((RULES[base] for base in operation_type.__mro__ if base in RULES), None)
