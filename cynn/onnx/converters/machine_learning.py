"""The operators of the domain ai.onnx.ml that surround scikit-learn's networks."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from cynn.onnx.converters.elementwise import Operand, apply_binary, check_numeric
from cynn.onnx.converters.indexing import concatenate_values, take_indices
from cynn.onnx.converters.registry import ALL_INPUTS, register_converter
from cynn.onnx.nodes import Array, Node
from cynn.onnx.values import Value


def _read_features(x: Operand) -> Value:
    if not isinstance(x, Value) or x.rank != 2:
        raise ValueError("its inputs must be computed tensors of shape (batch, features)")
    check_numeric(x)
    return replace(x.move_batch_axis(0), element_type=TensorProto.FLOAT)


@register_converter("ai.onnx.ml.Scaler", integer_inputs=(0,))
def convert_scaler(node: Node, x: Value) -> Value:
    centered = apply_binary(
        "subtract", _read_features(x), np.array(node.pop_attribute("offset", 0))
    )
    return apply_binary("multiply", centered, np.array(node.pop_attribute("scale", 1)))


@register_converter(
    "ai.onnx.ml.FeatureVectorizer", computed_inputs=ALL_INPUTS, integer_inputs=ALL_INPUTS
)
def convert_feature_vectorizer(node: Node, *inputs: Operand) -> Value:
    values = [_read_features(x) for x in inputs]
    node.pop_choice("inputdimensions", [x.shape[1] for x in values])
    values[0].state.depends_on_input_shapes = True  # it would truncate or pad other widths
    return concatenate_values(values, 1)


@register_converter("ai.onnx.ml.ArrayFeatureExtractor", integer_inputs=(0,))
def convert_feature_extractor(_: Node, x: Value, indices: Array) -> Value:
    return take_indices(x, x.normalize_axis(-1), indices.ravel())


@register_converter("ai.onnx.ml.ZipMap")
def convert_zip_map(node: Node, x: Value) -> Value:
    """Return the probabilities, in the order of the labels that would be their keys."""
    node.pop_attribute("classlabels_int64s")
    node.pop_attribute("classlabels_strings")
    return x
