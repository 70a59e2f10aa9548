"""Hand-written graphs against ONNX Runtime."""

import contextlib
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close

import cynn
from cynn.graph.passes import simplify
from cynn.graph.tracer import trace_network

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from onnx_graphs import (
    IMAGE,
    SIZE_DEPENDENT_GRAPHS,
    SIZE_INDEPENDENT_GRAPHS,
    TABLE,
    create_inputs,
    parse_model,
    run_onnxruntime,
)

GRAPHS = SIZE_INDEPENDENT_GRAPHS | SIZE_DEPENDENT_GRAPHS
OTHER_SIZES = [{"H": 8, "W": 8, "T": 12}, {"H": 6, "W": 9, "T": 5}, {"H": 10, "W": 7, "T": 30}]


def predict_by_name(network, model, inputs):
    outputs = network.predict(inputs if len(inputs) > 1 else next(iter(inputs.values())))
    return outputs if len(model.graph.output) > 1 else {model.graph.output[0].name: outputs}


def assert_outputs_close(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], 1e-12 if actual[name].dtype == float else 1e-5)


def import_graph(name):
    model = parse_model(*GRAPHS[name])
    inputs = create_inputs(model)
    return model, inputs, cynn.onnx.from_onnx(model, {k: x.shape[1:] for k, x in inputs.items()})


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_matches_onnxruntime_after_saving_and_freezing(name, tmp_path):
    model, inputs, network = import_graph(name)
    expected, shapes = run_onnxruntime(model, inputs), {k: x.shape[1:] for k, x in inputs.items()}
    cynn.save(network, tmp_path / "network.cynn")
    frozen = network.freeze(shapes if len(shapes) > 1 else shapes.popitem()[1])
    for copy in network, cynn.load(tmp_path / "network.cynn"), pickle.loads(pickle.dumps(frozen)):
        assert_outputs_close(predict_by_name(copy, model, inputs), expected)


@pytest.mark.parametrize("name", SIZE_INDEPENDENT_GRAPHS)
def test_open_axes_work_at_other_sizes(name):
    model, _, imported_with_shape = import_graph(name)
    for network in imported_with_shape, cynn.onnx.from_onnx(model):
        for sizes in OTHER_SIZES:
            inputs = create_inputs(model, **sizes)
            expected = run_onnxruntime(model, inputs)
            assert_outputs_close(predict_by_name(network, model, inputs), expected)


@pytest.mark.parametrize("name", SIZE_DEPENDENT_GRAPHS)
def test_size_dependent_network_refuses_other_sizes(name):
    model, _, network = import_graph(name)
    for sizes in OTHER_SIZES:
        with pytest.raises(ValueError, match="expects"):
            predict_by_name(network, model, create_inputs(model, **sizes))


@pytest.mark.parametrize("name", SIZE_DEPENDENT_GRAPHS)
def test_size_dependent_graph_needs_sample_shape(name):
    with pytest.raises(ValueError, match="pass sample_shape"):
        cynn.onnx.from_onnx(parse_model(*GRAPHS[name]))


@pytest.mark.parametrize("name", ["reflect", "pad and crop", "reductions", "fractional linear"])
def test_imported_operators_have_correct_gradients(name):
    _, inputs, network = import_graph(name)
    cynn.testing.check_gradients(network, inputs["x"][:1].astype(float))


@pytest.mark.parametrize(
    ("name", "count"), [("trunk", 2), ("channels last", 0), ("sub-pixel", 3), ("lstm", 0)]
)
def test_no_transposes_between_layers(name, count):
    _, inputs, network = import_graph(name)
    graph = simplify(trace_network(network, [inputs["x"].shape[1:]]))
    assert sum(node.operation._is_permutation for node in graph.nodes) == count


@pytest.mark.parametrize("name", ["reflect", "pad and crop", "padding value", "reductions", "tile"])
def test_imported_operators_export_again(name):
    model, inputs, network = import_graph(name)
    exported = cynn.onnx.to_onnx(network, inputs["x"].shape[1:])
    (actual,) = run_onnxruntime(exported, {exported.graph.input[0].name: inputs["x"]}).values()
    assert_close(actual, run_onnxruntime(model, inputs)["y"], 1e-5)


def test_inner_cast_to_double_selects_float64():
    body = "a = Cast<to = 7>(x) b = Cast<to = 11>(a) c = Mul(b, b) d = Sub(c, b) "
    body += "y = Cast<to = 1>(d)"
    network = cynn.onnx.from_onnx(parse_model(body, "int32[N, 1] x"))
    assert network.predict(np.array([[2**24 + 1]], np.int32)).item() == (2**24 + 1) * 2**24


def test_chain_is_sequential_with_merged_constants():
    names = [type(layer).__name__ for layer in import_graph("policy")[2]]
    assert names == ["Standardize", "Unary", "Linear", "Swish", "CheckShape", "Index", "Tanh"]


def test_bias_is_not_merged_into_a_layer_with_another_reader():
    model = parse_model("a = MatMul(x, $6x6) b = Identity(a) c = Add(b, $6) y = Mul(a, c)", TABLE)
    network, inputs = cynn.onnx.from_onnx(model), create_inputs(model)
    assert list(network.parameters()) == ["0.weight"]
    assert_outputs_close(predict_by_name(network, model, inputs), run_onnxruntime(model, inputs))


def test_branches_that_do_not_nest_give_a_model():
    model = parse_model("a = Tanh(x) b = Add(x, a) c = Elu(a) y = Add(b, c)", TABLE)
    network, inputs = cynn.onnx.from_onnx(model), create_inputs(model)
    assert isinstance(network, cynn.Model)
    assert_outputs_close(predict_by_name(network, model, inputs), run_onnxruntime(model, inputs))


def test_network_starts_in_evaluation_mode():
    model = parse_model("a = BatchNormalization(x, $6, $6, $6, $+6) y = Dropout(a)", TABLE)
    inputs = create_inputs(model)
    actual = cynn.onnx.from_onnx(model).forward(inputs["x"])
    assert_close(actual, run_onnxruntime(model, inputs)["y"], 1e-5)


def test_outputs_select_inner_tensors_and_drop_unused_inputs():
    model = parse_model(*GRAPHS["passed state"])
    inputs = create_inputs(model)
    network = cynn.onnx.from_onnx(path_or_model=model, outputs="y")
    assert isinstance(network, cynn.Sequential)
    assert_close(network.predict(inputs["x"]), run_onnxruntime(model, inputs)["y"], 1e-5)
    outputs = cynn.onnx.from_onnx(model, outputs=["y", "a"]).predict(inputs["x"])
    assert list(outputs) == ["y", "a"]
    np.testing.assert_array_equal(outputs["a"], inputs["x"])


def test_scikit_learn_classifier_returns_probabilities():
    model = parse_model(
        "a = Cast<to = 1>(x) b = MatMul(a, $6x1) c = Add(b, $1x1) p = Sigmoid(c) "
        "q = Sub($(1.0), p) both = Concat<axis = 1>(q, p) i = ArgMax<axis = 1>(both) "
        "output_probability = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(both) "
        "j = ai.onnx.ml.ArrayFeatureExtractor(${4, 7}, i) output_label = Reshape(j, ${-1})",
        TABLE,
        "int64[N] output_label, seq(map(int64, float)) output_probability",
    )
    inputs = create_inputs(model)
    rows = run_onnxruntime(model, inputs)["output_probability"]
    actual = cynn.onnx.from_onnx(model).predict(inputs["x"])
    assert_close(actual, [[row[4], row[7]] for row in rows], 1e-5)


def test_refusal_lists_every_operator_and_the_outputs_that_work():
    model = parse_model(
        "mean = MatMul(x, $6x2) noise = RandomNormalLike(mean) a = Add(mean, noise) b = Atan(a) "
        "y = Floor(b) version = Identity(${3.0}) z = Tanh(mean)",
        TABLE,
        "version, y, z",
    )
    pattern = r"(?s)RandomNormalLike.*Atan.*Floor.*'version'.*constant.*outputs='z'"
    with pytest.raises(ValueError, match=pattern):
        cynn.onnx.from_onnx(model)
    with pytest.raises(ValueError, match="outputs='mean'"):
        cynn.onnx.from_onnx(model, outputs="y")
    assert isinstance(cynn.onnx.from_onnx(model, outputs="z"), cynn.Sequential)


@pytest.mark.parametrize(
    ("body", "inputs", "message"),
    [
        ("y = Relu<mystery = 1>(x)", TABLE, "mystery"),
        ("y = Softmax<axis = 0>(x)", TABLE, "batch axis"),
        ("y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", IMAGE, "dilations"),
        ("y = Reshape(x, ${-1, 2})", TABLE, "batch axis"),
        ("y = Reshape(x, ${6, -1})", TABLE, "batch axis"),
        ("y = Transpose(x)", TABLE, "batch must be axis 0"),
        ("y = Slice(x, ${0}, ${1000}, ${0})", TABLE, "batch axis"),
        ("y = Add(x, $251x6)", TABLE, "batch axis"),
        ("s = Shape<end = 1>(x) f = Cast<to = 1>(s) y = Div(x, f)", TABLE, "batch axis"),
        ("s = Shape<end = 1>(x) c = ConstantOfShape(s) y = Add(x, c)", "float[N, 1] x", "batch"),
        ("y = ArgMax<axis = 1>(x)", TABLE, "ArgMax"),
        ("a = Cast<to = 7>(x) y = Cast<to = 1>(a)", TABLE, "integer"),
        ("a = Cast<to = 10>(x) y = Cast<to = 1>(a)", TABLE, "FLOAT16"),
        ("a = Div(x, $(2)) y = Cast<to = 1>(a)", "int64[N, 6] x", "integer"),
        ("y = Identity(x)", "int64[N, 6] x", "integer"),
        ("y = Relu(x)", "float16[N, 6] x", "FLOAT16"),
        ("y = Add(x, z)", TABLE, "undefined"),
        ("y = Relu(x) y = Tanh(x)", TABLE, "twice"),
        ("c = ConstantOfShape(${100000, 100000}) y = Add(x, c)", TABLE, "limit"),
        ("c = Range($(0), $(99999999999), $(1)) y = Gather<axis = 1>(x, c)", TABLE, "limit"),
        ("c = Tile(${1.0}, ${99999999999}) y = Add(x, c)", TABLE, "limit"),
        ("y = Tile(x, ${1, 99999999999})", TABLE, "elements"),
        ("y = Pad(x, ${0, 0, 0, 99999999999})", TABLE, "elements"),
        ("y = Resize(x, , ${1.0, 1, 1e9, 1e9})", IMAGE, "elements"),
        ('y = Resize<mode = "cubic">(x, , ${1.0, 1, 2, 2})', IMAGE, "cubic"),
    ],
)
def test_unsupported_models_raise_with_cause(body, inputs, message):
    with pytest.raises(ValueError, match=message):
        cynn.onnx.from_onnx(parse_model(body, inputs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outputs": "missing"}, "outputs must name"),
        ({"outputs": []}, "outputs must name"),
        ({"sample_shape": (6,)}, "must be a dict"),
        ({"sample_shape": {"missing": (6,)}}, "'missing'"),
        ({"sample_shape": {"x": (2, 6)}}, "without the batch axis"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        cynn.onnx.from_onnx(parse_model(*GRAPHS["passed state"]), **arguments)


def test_new_process_loads_imported_operators(python, tmp_path):
    cynn.save(import_graph("padding value")[2], tmp_path / "network.cynn")
    assert python("import cynn; print(len(cynn.load('network.cynn')))").strip() == "3"


@given(st.data())
def test_corrupted_file_loads_or_raises_value_error(tmp_path, data):
    model = parse_model(*GRAPHS[data.draw(st.sampled_from(list(GRAPHS)))])
    content = bytearray(model.SerializeToString())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    (tmp_path / "model.onnx").write_bytes(content)
    with contextlib.suppress(ValueError):
        assert isinstance(cynn.onnx.from_onnx(tmp_path / "model.onnx"), cynn.Layer)
