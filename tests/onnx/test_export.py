"""Exported networks against ONNX Runtime."""

import collections
import importlib
import pkgutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close

import cynn
from cynn.engine.operation import Operation
from cynn.layers.activations import Activation
from cynn.operators.elementwise import Unary
from cynn.testing import graphs, layers

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

DIFFERENTIABLE_KINDS = [
    "Linear", "Sigmoid", "Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "Softplus", "Swish",
    "HardSwish", "Mish", "Identity", "Softmax", "LogSoftmax", "LayerNorm", "Standardize",
    "Residual", "Flatten", "Reshape", "ChannelsLast", "ChannelsFirst",
]  # fmt: skip


def run_onnxruntime(model, arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {x.name: a for x, a in zip(model.graph.input, arrays, strict=True)})


def check_export(network, arrays):
    arrays = [np.asarray(array, np.float32) for array in arrays]
    inputs, outputs = network._input_structure, network._output_structure
    model = cynn.onnx.to_onnx(network, inputs.unflatten([array.shape[1:] for array in arrays]))
    onnx.checker.check_model(model, full_check=True)
    x = inputs.unflatten(arrays)
    exact = outputs.flatten(network.astype(np.float64).predict(x), "exact")
    rounded = outputs.flatten(network.predict(x), "rounded")
    for row_count in 1, len(arrays[0]):
        results = run_onnxruntime(model, [array[:row_count] for array in arrays])
        for actual, expected, single in zip(results, exact, rounded, strict=True):
            # Some networks amplify float32 rounding, so allow for cynn's own float32 error.
            tolerance = 1e-4 * max(1, abs(expected).max()) + 10 * abs(single - expected).max()
            assert_close(actual, expected[:row_count], tolerance, 1)
    return model


def count_operators(model):
    return collections.Counter(node.op_type for node in model.graph.node)


@settings(max_examples=2 * settings.default.max_examples)
@given(graphs([*DIFFERENTIABLE_KINDS, "BatchNorm", "Dropout", "Conv", "AvgPool", "MaxPool"]))
def test_random_models_match_onnxruntime(case):
    check_export(*case)


@pytest.mark.parametrize("order", [1, 2])
@given(data=st.data())
def test_random_derivatives_match_onnxruntime(order, data):
    check_export(*data.draw(graphs(DIFFERENTIABLE_KINDS, derivative_order=order)))


def check_derivatives(function, batch):
    x = cynn.Input(batch.shape[1:])
    y = function(x)
    first = cynn.gradient(np.sin(y), x)
    check_export(cynn.Model(x, [y, first, cynn.gradient(np.sin(first), x)]), [batch])


@pytest.mark.parametrize("kind", DIFFERENTIABLE_KINDS)
@settings(max_examples=settings.default.max_examples // 10 + 1)
@given(data=st.data())
def test_first_and_second_derivatives_of_each_layer(kind, data):
    batch = 2 * np.random.default_rng(0).normal(size=(5, 3, 4))
    check_derivatives(data.draw(layers((3, 4), [kind])), batch)


@pytest.mark.parametrize(
    "function",
    [
        cynn.GELU("tanh"), np.exp, np.log, np.sqrt, np.sin, np.cos, np.tanh, np.square,
        lambda x: abs(x - 1), lambda x: x**-1.5, lambda x: x**1, lambda x: x.clip(0.8, None),
        lambda x: np.maximum(x, x[:, :1]), lambda x: x[..., -1], lambda x: x[:, 2, -1],
        lambda x: x[:, ::-2, None, 1:], lambda x: x[:, [0, 0, 2], [1, 1, 3]],
        lambda x: x[:, np.eye(3, 4, dtype=bool)], lambda x: x[:, :, None] * x[:, None],
        lambda x: x.transpose(0, 2, 1)[:, 1:].sum(1), lambda x: x.mean((1, 2)),
    ],
)  # fmt: skip
def test_first_and_second_derivatives_of_each_operator(function, rng):
    check_derivatives(function, rng.uniform(0.5, 1.5, (5, 3, 4)))


def check_sequence_layer(layer, shape, has_lengths):
    rng = np.random.default_rng(0)
    for parameter in layer.parameters().values():
        parameter[...] = rng.normal(0, 0.5, parameter.shape)
    x, lengths = rng.normal(size=(6, *shape)), rng.integers(1, shape[0] + 1, 6)
    if not has_lengths:
        return check_export(layer, [x])
    x[np.arange(shape[0]) >= lengths[:, None]] = np.nan
    inputs = [cynn.Input(shape), cynn.Input(())]
    return check_export(cynn.Model(inputs, layer(*inputs)), [x, lengths])


def test_names_come_from_keys_or_inputs():
    a, b = cynn.Input(2, name="position"), cynn.Input(2)

    def get_names(network, *arguments):
        model = cynn.onnx.to_onnx(network, *arguments)
        onnx.checker.check_model(model, full_check=True)
        return [x.name for x in (*model.graph.input, *model.graph.output)]

    assert get_names(cynn.ReLU(), (2,)) == ["input", "output"]
    assert get_names(cynn.Model([a, b], [a, a])) == ["position", "input_1", "output_0", "output_1"]
    model = cynn.Model({"a": a, "add_0": b}, {"sum": a + b})
    assert get_names(cynn.Sequential(model)) == ["a", "add_0", "sum"]
    with pytest.raises(ValueError, match="distinct"):
        cynn.onnx.to_onnx(cynn.Model({"state": a}, {"state": -a}))


def test_missing_sizes_ask_for_sample_shape():
    x = cynn.Input((None, 2))
    for network in cynn.ReLU(), cynn.Model(x, -x):
        with pytest.raises(ValueError, match="sample_shape"):
            cynn.onnx.to_onnx(network)


def test_shared_layer_has_one_initializer(rng):
    x, layer = cynn.Input(3), cynn.Linear(3, 3)
    y = layer(np.tanh(layer(x)))
    model = check_export(cynn.Model(x, [y, cynn.gradient(y, x)]), [rng.normal(size=(4, 3))])
    assert [t.name for t in model.graph.initializer if t.dims == [3, 3]] == ["0.weight"]


@pytest.mark.parametrize("channels", [1, 3])
def test_no_transposes_between_convolutions(channels, rng):
    x = cynn.Input((channels, 8, 8))
    a = cynn.ReLU()(cynn.BatchNorm(4)(cynn.Conv2d(channels, 4, 3)(cynn.ChannelsLast()(x))))
    b = cynn.Conv2d(4, 4, 3, padding=1)(a) * np.arange(4) + a * a.mean((1, 2), keepdims=True)
    y = cynn.Softmax()(cynn.Conv2d(6, 2, 1)(cynn.concatenate([b, a[..., :2]])))
    model = check_export(
        cynn.Model(x, cynn.ChannelsFirst()(y)), [rng.normal(size=(2, channels, 8, 8))]
    )
    assert not {"Transpose", "Reshape", "Expand"} & set(count_operators(model))


def test_standardize_keeps_the_float64_mean():
    x = (2.0**23 + np.arange(8.0))[:, None]  # exact in float32, unlike its mean
    layer = cynn.Standardize.from_data(x)
    (actual,) = run_onnxruntime(cynn.onnx.to_onnx(layer, (1,)), [x.astype(np.float32)])
    assert_close(actual, (x - x.mean()) / x.std(), 1e-6)


@pytest.mark.parametrize("layer_type", [cynn.LSTM, cynn.GRU])
@settings(max_examples=settings.default.max_examples // 2)
@given(st.integers(1, 5), st.integers(1, 5), st.booleans(), st.booleans(), st.booleans())
def test_recurrent_layers(layer_type, steps, size, return_sequences, bidirectional, has_lengths):
    layer = layer_type(3, size, return_sequences=return_sequences, bidirectional=bidirectional)
    check_sequence_layer(layer, (steps, 3), has_lengths)


SPATIAL_KINDS = ["ConvTranspose", "Upsample", "PixelShuffle", "PReLU", "GroupNorm"]


@pytest.mark.parametrize("kind", SPATIAL_KINDS)
@settings(max_examples=settings.default.max_examples // 2)
@given(data=st.data())
def test_spatial_layers(kind, data):
    shapes = [(3, 5, 4), (1, 2, 8)] + [(5, 4)] * (kind != "PixelShuffle")
    shape = data.draw(st.sampled_from(shapes))
    layer, batch = (
        data.draw(layers(shape, [kind])),
        np.random.default_rng(0).normal(size=(3, *shape)),
    )
    check_export(layer, [batch])
    if kind in ("Upsample", "PixelShuffle", "PReLU"):
        check_derivatives(layer, batch)
    pool = cynn.MaxPool1d(1) if len(shape) == 2 else cynn.MaxPool2d(1)
    network = cynn.Sequential(cynn.ChannelsLast(), layer, pool, cynn.ChannelsFirst())
    model = check_export(network, [np.moveaxis(batch, -1, 1)])
    assert count_operators(model)["Transpose"] <= (kind == "PixelShuffle")


@settings(max_examples=settings.default.max_examples // 2)
@given(st.integers(1, 5), st.sampled_from([1, 2, 4]), st.booleans(), st.booleans(), st.booleans())
def test_attention_layers(steps, head_count, causal, norm_first, has_lengths):
    for layer in (
        cynn.MultiheadAttention(8, head_count, causal=causal),
        cynn.TransformerEncoderLayer(8, head_count, 5, causal=causal, norm_first=norm_first),
    ):
        check_sequence_layer(layer, (steps, 8), has_lengths)


def test_embeddings_and_masked_mean(rng):
    network = cynn.Sequential(cynn.Embedding(7, 3), cynn.PositionalEmbedding(6, 3))
    check_export(network, [rng.integers(7, size=(3, 4))])
    check_sequence_layer(cynn.GlobalAvgPool(), (5, 3), has_lengths=True)


def test_causal_convolution(rng):
    check_export(cynn.Conv1d(2, 3, 3, dilation=2, padding="causal"), [rng.normal(size=(2, 7, 2))])


# Classes that never are a node of a traced and simplified graph in evaluation mode
BASE_CLASSES = {"Layer", "Container", "Primitive", "Rescaling", "ConvolutionBase"}
TRACED_TO_OTHER_OPERATIONS = {
    "Sequential", "Residual", "Model", "Flatten", "Reshape", "Arithmetic", "Index", "Transpose",
    "Sum", "Gradient", "View", "Upsample", "PixelShuffle", "MultiheadAttention",
    "TransformerEncoderLayer", "CheckShape", "ReshapeAxes", "Pad", "Max",
}  # fmt: skip
ADDED_BY_THE_PLANNER = {
    "RecurrentStream", "StreamingConvolution", "DirectTransposedConvolution", "ParameterBinary",
    "Copy", "Narrow", "Scale", "DirectConvolution", "WinogradConvolution", "PythonOperation",
    "PooledBatchNorm",
}  # fmt: skip


def list_subclasses(base):
    return {cls for child in base.__subclasses__() for cls in (child, *list_subclasses(child))}


def test_every_operation_has_a_rule_or_is_internal():
    from cynn.onnx.export.activations import FORMULAS
    from cynn.onnx.export.rules import find_rule

    packages = "cynn.engine", "cynn.layers", "cynn.model", "cynn.operators"
    for package in map(importlib.import_module, packages):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    classes = {
        cls
        for cls in list_subclasses(Operation)
        if cls.__module__.startswith("cynn.") and not cls.__module__.startswith("cynn.training")
    }
    without_rule = {cls.__name__ for cls in classes if find_rule(cls) is None}
    assert without_rule == BASE_CLASSES | TRACED_TO_OTHER_OPERATIONS | ADDED_BY_THE_PLANNER
    assert classes & list_subclasses(Activation) - {Unary} <= set(FORMULAS)
