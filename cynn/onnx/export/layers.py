"""Rules for dense, normalization and spatial layers, which ONNX computes channels-first."""

from typing import Any

import numpy as np

from cynn.graph.ir import Node, Tensor
from cynn.layers.upsampling import Upsample
from cynn.onnx.export.builder import Builder, Expression, Order, get_channels_first_order, permute
from cynn.onnx.export.operators import arrange_constant


def add_parameters(builder: Builder, layer: Any) -> list[Expression]:
    return [builder.add_parameter(parameter) for parameter in layer._get_parameters()]


def apply_channels_first(
    builder: Builder, node: Node, op_type: str, *operands: Any, **attributes: Any
) -> None:
    order = get_channels_first_order(node.inputs[0].shape)
    x = builder.read(node.inputs[0], order)
    builder.write(node.outputs[0], x.apply(op_type, *operands, **attributes), order)


def export_linear(builder: Builder, layer: Any, node: Node) -> None:
    weight, *bias = layer._get_parameters()
    matrix = builder.add_parameter(weight, weight.value.T)
    if layer.is_transposed:
        matrix = matrix.apply("Transpose", perm=[1, 0])
    result = builder.read(node.inputs[0]).apply("MatMul", matrix)
    builder.write(node.outputs[0], result + builder.add_parameter(*bias) if bias else result)


def export_parameter_product(builder: Builder, operation: Any, node: Node) -> None:
    factor = builder.add_parameter(operation.parameter)
    builder.write(node.outputs[0], builder.read(node.inputs[0]) * factor)


def export_standardize(builder: Builder, layer: Any, node: Node) -> None:
    order = builder.get_order(node.inputs[0])
    x = builder.read(node.inputs[0], order)
    # The float64 mean is the sum of two float32 terms, if the second can change the result.
    center = layer.mean.astype(np.float32)
    remainder = layer.mean - center
    terms = [] if layer.is_linear else [center]
    if terms and (abs(remainder) > np.finfo(np.float32).eps * layer.std).any():
        terms.append(remainder)
    std = arrange_constant(layer.std, order)
    if layer.inverted:
        x = x * std
        for term in reversed(terms):
            x = x + arrange_constant(term, order)
    else:
        for term in terms:
            x = x - arrange_constant(term, order)
        x = x / std
    builder.write(node.outputs[0], x, order)


def export_layer_norm(builder: Builder, layer: Any, node: Node) -> None:
    x, parameters = builder.read(node.inputs[0]), add_parameters(builder, layer)
    builder.write(node.outputs[0], x.apply("LayerNormalization", *parameters, epsilon=layer.eps))


def export_batch_norm(builder: Builder, layer: Any, node: Node) -> None:
    parameters = add_parameters(builder, layer)
    apply_channels_first(
        builder, node, "BatchNormalization", *parameters, epsilon=layer.eps, momentum=layer.momentum
    )


def _describe_window(layer: Any, node: Node) -> dict[str, Any]:
    shape = node.inputs[0].shape
    axes = layer._window.get_axes(shape)[3 - len(shape) :]
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": [axis.pad_before for axis in axes] + [axis.pad_after for axis in axes],
    }


def export_convolution(builder: Builder, layer: Any, node: Node) -> None:
    window = _describe_window(layer, node) | {"dilations": list(layer._window.dilation)}
    parameters = add_parameters(builder, layer)
    apply_channels_first(builder, node, "Conv", *parameters, **window, group=layer.groups)


def export_pool(builder: Builder, layer: Any, node: Node) -> None:
    window = _describe_window(layer, node)
    if not layer._is_max_pool:
        window["count_include_pad"] = int(layer.config()["count_include_pad"])
    apply_channels_first(
        builder, node, "MaxPool" if layer._is_max_pool else "AveragePool", **window
    )


def export_global_pool(builder: Builder, layer: Any, node: Node) -> None:
    x: Tensor = node.inputs[0]
    pooled = builder.read(x, get_channels_first_order(x.shape)).apply("GlobalAveragePool")
    builder.write(node.outputs[0], pooled.apply("Flatten"))


def export_transposed_convolution(builder: Builder, layer: Any, node: Node) -> None:
    sliding, window = layer._window, _describe_window(layer, node)
    order = get_channels_first_order(node.inputs[0].shape)
    x, rank = builder.read(node.inputs[0], order), len(sliding.stride)
    # ONNX Runtime needs output_padding < stride. Each zero appended to the input adds a stride.
    zero_counts, output_padding = np.divmod(sliding.output_padding, sliding.stride)
    if zero_counts.any():
        x = x.apply("Pad", [0] * (rank + 4) + zero_counts.tolist())
    window |= {"dilations": list(sliding.dilation), "output_padding": output_padding.tolist()}
    result = x.apply("ConvTranspose", *add_parameters(builder, layer), **window, group=layer.groups)
    builder.write(node.outputs[0], result, order)


def export_interpolation(builder: Builder, operation: Any, node: Node) -> None:
    (x,), (out,), axis = node.inputs, node.outputs, operation.axis
    if not operation.is_adjoint:
        scales = np.ones(1 + len(x.shape))
        scales[2 + axis] = operation.factor
        mode = "align_corners" if operation.align_corners else "half_pixel"
        apply_channels_first(
            builder,
            node,
            "Resize",
            None,
            scales,
            mode="linear",
            coordinate_transformation_mode=mode,
        )
        return
    # ONNX has no adjoint of Resize, so multiply by the transpose of the interpolation matrix.
    size = out.shape[axis]
    upsample = Upsample(operation.factor, mode="linear", align_corners=operation.align_corners)
    matrix = upsample.predict(np.eye(size)[None])[0]
    order = (*(other for other in range(len(x.shape)) if other != axis), axis)
    builder.write(out, builder.read(x, order).apply("MatMul", matrix), order)


def _broadcast_channels(parameter: Expression, order: Order) -> Expression:
    """Align a parameter for a sample's last axis with that axis's position in `order`."""
    trailing_count = order[::-1].index(len(order) - 1) if order else 0
    axes = list(range(1, 1 + trailing_count))
    return parameter.apply("Unsqueeze", axes) if axes else parameter


def export_prelu(builder: Builder, layer: Any, node: Node) -> None:
    order = builder.get_order(node.inputs[0])
    slope = _broadcast_channels(add_parameters(builder, layer)[0], order)
    builder.write(node.outputs[0], builder.read(node.inputs[0], order).apply("PRelu", slope), order)


def export_group_norm(builder: Builder, layer: Any, node: Node) -> None:
    # GroupNormalization needs opset 21.
    (x,), count = node.inputs, layer.num_groups
    order = get_channels_first_order(x.shape)
    groups = builder.read(x, order).reshape((count, x.value.width // count))
    groups = groups.apply(
        "InstanceNormalization", np.ones(count), np.zeros(count), epsilon=layer.eps
    )
    gamma, beta = (_broadcast_channels(entry, order) for entry in add_parameters(builder, layer))
    builder.write(node.outputs[0], groups.reshape(permute(x.shape, order)) * gamma + beta, order)
