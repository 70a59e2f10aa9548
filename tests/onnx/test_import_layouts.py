"""Random chains of layout-sensitive operators and window geometries, against ONNX Runtime."""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close

import cynn

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from onnx_graphs import parse_model, run_onnxruntime

many_examples = settings(max_examples=5 * settings().max_examples)


def format_list(values):
    return "${" + ", ".join(map(str, values)) + "}"


def draw_factors(draw, count):
    sizes = []
    while count > 1 or draw(st.integers(0, 3)) == 3:
        sizes.append(draw(st.sampled_from([n for n in range(count, 0, -1) if count % n == 0])))
        count //= sizes[-1]
        if len(sizes) == 3:
            return [*sizes, count]
    return sizes


def draw_node(draw, shape):
    """Return a node's text, with X for its input, and its output shape. The batch size is None."""
    batch_axis, rank = shape.index(None), len(shape)
    axes = [axis for axis in range(rank) if axis != batch_axis]
    kind = draw(st.sampled_from(["Transpose", "Reshape", "Axis"] if axes else ["Reshape"]))
    if kind == "Transpose":
        order = draw(st.permutations(range(rank)))
        return f"Transpose<perm = {order}>(X)", [shape[axis] for axis in order]
    if kind == "Reshape":
        before = draw_factors(draw, math.prod(shape[:batch_axis]))
        new_shape = [*before, None, *draw_factors(draw, math.prod(shape[batch_axis + 1 :]))]
        target = [
            0 if shape[axis : axis + 1] == [size] and draw(st.booleans()) else size or -1
            for axis, size in enumerate(new_shape)
        ]
        if -1 not in target and draw(st.booleans()):
            target[draw(st.integers(0, len(target) - 1))] = -1
        return f"Reshape(X, {format_list(target)})", new_shape
    axis = draw(st.sampled_from(axes))
    size, trailing = shape[axis], "x1" * (rank - 1 - axis)
    choices = [
        (f"Softmax<axis = {axis}>(X)", [size]),
        (f"Mul(X, ${size}{trailing})", [size]),
        (f"Sub(X, ${size}{trailing})", [size]),
        (f"Concat<axis = {axis}>(X, X)", [2 * size]),
        (f"Slice(X, ${{-1}}, ${{-99}}, ${{{axis}}}, ${{-2}})", [(min(size, 98) + 1) // 2]),
        (f"Gather<axis = {axis}>(X, $(-1))", []),
        (f"Pad(X, ${{1, 0}}, , ${{{axis}}})", [size + 1]),
        (f"Unsqueeze(X, ${{{axis}}})", [1, size]),
        (f"ReduceMean<keepdims = 0>(X, ${{{axis}}})", []),
        (f"ReduceMax(X, ${{{axis}}})", [1]),
    ]
    text, sizes = draw(st.sampled_from(choices))
    return text, [*shape[:axis], *sizes, *shape[axis + 1 :]]


def check_at_several_shapes(model, shapes):
    """It must match at `shapes[0]`, and match or raise at the others."""
    network, rng = cynn.onnx.from_onnx(model, shapes[0]), np.random.default_rng(0)
    for shape in shapes:
        x, actual = rng.normal(size=(2, *shape)).astype(np.float32), None
        with contextlib.suppress(*[] if shape is shapes[0] else [ValueError]):
            actual = network.predict(x)
        if actual is not None:
            assert_close(actual, run_onnxruntime(model, {"x": x})["y"], 1e-5, 1 + abs(actual).max())


@many_examples
@given(st.data(), st.sampled_from(["N", "1"]), st.lists(st.integers(1, 4), min_size=3, max_size=3))
def test_random_chain_matches_or_refuses_other_sizes(data, batch, sample_shape):
    shape, body = [None, *sample_shape], "t0 = Identity(x) "
    for index in range(count := data.draw(st.integers(1, 5))):
        text, shape = draw_node(data.draw, shape)
        body += f"t{index + 1} = {text.replace('X', f't{index}')} "
    order = sorted(range(len(shape)), key=lambda axis: shape[axis] is not None)
    body += f"y = Transpose<perm = {order}>(t{count})"
    model = parse_model(body, f"float[{batch}, A, B, C] x")
    a, b, c = sample_shape
    check_at_several_shapes(model, [(a, b, c), (b, a, c), (a, c, b), (a, b, 2 * c), (a + 1, b, c)])


@pytest.mark.parametrize(
    "node",
    [
        "Softmax<axis = 1>(t)",
        "Slice(t, ${-1}, ${-99}, ${1}, ${-2})",
        "Pad(t, ${1, 0}, , ${1})",
        "LayerNormalization<axis = 1>(t, $2)",
        "Tile(t, ${1, 3, 1, 1})",
        "Concat<axis = 1>(t, $1x2x1x2)",
    ],
)
def test_fixed_batch_of_one_moves_off_the_axis_of_an_operator(node):
    body = f"s = Transpose<perm = [1, 0, 2, 3]>(x) t = Reshape(s, ${{1, 1, 1, 2}}) u = {node} "
    model = parse_model(body + "y = Identity(u)", "float[1, 1, 1, 2] x")
    check_at_several_shapes(model, [(1, 1, 2)])


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 0, 2, 3]])
def test_fixed_batch_of_one_moves_to_an_axis_that_a_reshape_keeps(order):
    body = f"s = Transpose<perm = {order}>(x) t = Reshape(s, ${{4, 1}}) y = Transpose(t)"
    check_at_several_shapes(parse_model(body, "float[1, 2, 2, 1] x"), [(2, 2, 1)])


@pytest.mark.parametrize(
    ("target", "shapes"),
    [([0, 1, 4, 0], [(2, 2, 1), (2, 1, 2)]), ([0, 6, -1, 2], [(2, 2, 3), (3, 2, 3)])],
)
def test_reshape_refuses_what_onnx_refuses(target, shapes):
    model = parse_model(f"y = Reshape(x, {format_list(target)})", "float[N, A, B, C] x")
    check_at_several_shapes(model, shapes)


def test_batch_with_other_channels_is_not_read_as_one_sample():
    model = parse_model("y = Sub(x, $2x1x1)", "float[N, A, B, C] x")
    network = cynn.onnx.from_onnx(model, (2, 2, 1))
    with pytest.raises(ValueError, match="standardize"):
        network.predict(np.ones((2, 3, 2, 1), np.float32))


@many_examples
@given(st.data(), st.integers(1, 4), st.integers(1, 3), st.integers(4, 9))
def test_random_window_matches_or_refuses_other_sizes(data, kernel, stride, size):
    op_type = data.draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]))
    pads = data.draw(st.lists(st.integers(0, kernel - 1), min_size=2, max_size=2))
    choices = [f"pads = {pads}"]
    if kernel >= stride:  # otherwise the total padding can be negative, and runtimes disagree
        choices += ['auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"']
    attributes = f"kernel_shape = [{kernel}], strides = [{stride}], "
    attributes += (padding := data.draw(st.sampled_from(choices)))
    if "Pool" in op_type and padding == choices[0]:
        attributes += f", ceil_mode = {data.draw(st.integers(0, 1))}"
    if op_type == "AveragePool":
        attributes += f", count_include_pad = {data.draw(st.integers(0, 1))}"
    if op_type == "ConvTranspose" and padding == choices[0]:
        attributes += f", output_padding = [{data.draw(st.integers(0, stride - 1))}]"
    weight = f", $2x2x{kernel}, $2" if "Conv" in op_type else ""
    model = parse_model(f"y = {op_type}<{attributes}>(x{weight})", "float[N, 2, T] x")
    check_at_several_shapes(model, [(2, size), (2, size + 1), (2, size + 2)])
