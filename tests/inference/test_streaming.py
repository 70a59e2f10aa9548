import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close

import cynn

TOLERANCES = {np.float32: 2e-5, np.float64: 1e-12}
dtypes = st.sampled_from(list(TOLERANCES))
block_sizes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 40, 300]), min_size=1, max_size=8)


def randomize_parameters(network):
    rng = np.random.default_rng(0)
    for name, array in network.state().items():
        if name.endswith("bias"):
            array[...] = rng.normal(size=array.shape)
    return network


def create_causal_network(features=1, outputs=1):
    return randomize_parameters(
        cynn.Sequential(
            cynn.Conv1d(features, 6, 3, padding="causal"),
            cynn.Tanh(),
            cynn.Residual(cynn.Conv1d(6, 6, 2, dilation=5, padding="causal")),
            cynn.Linear(6, outputs),
        )
    )


def process_blocks(frozen, x, sizes):
    state, bounds = frozen.create_state(), [0, *np.cumsum(sizes), len(x)]
    return np.concatenate([frozen.process(x[a:b], state) for a, b in pairwise(bounds)])


def assert_streams(network, step_shape, sizes=(1, 1, 5, 0, 1, 30), dtype=np.float64):
    network = network.astype(dtype)
    x = np.random.default_rng(0).normal(size=(sum(sizes) + 3, *step_shape)).astype(dtype)
    actual = process_blocks(network.freeze((None, *step_shape)), x, sizes)
    assert_close(actual, network.predict(x[None])[0], TOLERANCES[dtype])


@given(st.data(), dtypes, block_sizes, st.booleans(), st.booleans())
def test_convolution_in_blocks_equals_predict(data, dtype, sizes, bias, is_explicit):
    groups = data.draw(st.sampled_from([1, 1, 2, 11]))
    inputs, outputs = (groups * data.draw(st.sampled_from([1, 1, 3, 20])) for _ in range(2))
    kernel, dilation = data.draw(st.integers(1, 5)), data.draw(st.sampled_from([1, 2, 9, 200]))
    padding = (dilation * (kernel - 1), 0) if is_explicit else "causal"
    layer = cynn.Conv1d(
        inputs, outputs, kernel, dilation=dilation, padding=padding, groups=groups, bias=bias
    )
    activation = data.draw(st.sampled_from([cynn.Identity, cynn.Tanh, cynn.GELU]))()
    assert_streams(
        randomize_parameters(cynn.Sequential(layer, activation)), (inputs,), sizes, dtype
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_depthwise_convolution(dtype):
    layer = cynn.Conv1d(19, 19, 4, dilation=3, padding="causal", groups=19)
    assert_streams(randomize_parameters(cynn.Sequential(layer, cynn.ReLU())), (19,), dtype=dtype)


@given(dtypes, block_sizes)
def test_stepwise_layers_around_convolutions(dtype, sizes):
    network = cynn.Sequential(
        cynn.Standardize([1, 2, 3], [2, 1, 4]), create_causal_network(3, 300), cynn.Mish(),
        cynn.Linear(300, 300), cynn.Dropout(), cynn.LayerNorm(300),
        cynn.Conv1d(300, 4, 2, padding="causal"), cynn.BatchNorm(4), cynn.Softmax(),
    )  # fmt: skip
    assert_streams(network, (3,), sizes, dtype)


def create_model(function, features=4):
    x = cynn.Input((None, features))
    return cynn.Model(x, function(x))


def apply_shared_layer(x):
    layer = cynn.Conv1d(4, 4, 3, padding="causal")
    return layer(layer(x))


STEPWISE_FUNCTIONS = {
    "identity": lambda x: x,
    "shared": apply_shared_layer,
    "slices": lambda x: x[..., :2] * np.sin(x[:, :, 2:]) + x[:, :, [3, 0]],
    "mask": lambda x: x[..., np.array([True, False, True, True])],
    "constant": lambda x: x * np.arange(4) - np.ones((1, 1, 4)),
    "sum": lambda x: (x - x.mean(axis=2, keepdims=True)).sum(axis=-1) + x[..., 0],
    "concatenate": lambda x: cynn.concatenate([x, cynn.Linear(4, 3)(x)]),
    "transpose": lambda x: cynn.Reshape(-1, 2, 2)(x).transpose(0, 1, 3, 2),
    "gradient": lambda x: cynn.gradient(cynn.Tanh()(cynn.LayerNorm(4)(x)), x),
}


@pytest.mark.parametrize("name", STEPWISE_FUNCTIONS)
def test_tensor_operators(name):
    assert_streams(create_model(STEPWISE_FUNCTIONS[name]), (4,))


REFUSED_FUNCTIONS = [
    ("Conv1d.*not causal", cynn.Conv1d(4, 4, 3, padding="same")),
    ("Conv1d.*not causal", cynn.Conv1d(4, 4, 30)),
    ("Conv1d.*not causal", cynn.Conv1d(4, 4, 3, dilation=2, padding=(2, 0))),
    ("Conv1d.*stride", cynn.Conv1d(4, 4, 3, stride=2, padding=(2, 0))),
    ("MaxPool1d", cynn.MaxPool1d()),
    ("AvgPool1d", cynn.AvgPool1d(3, stride=1, padding=1)),
    ("GlobalAvgPool", cynn.GlobalAvgPool()),
    ("MultiheadAttention", cynn.MultiheadAttention(4, 2, causal=True)),
    ("PositionalEmbedding", cynn.PositionalEmbedding(100, 4)),
    ("GroupNorm", cynn.GroupNorm(2, 4)),
    ("Upsample", cynn.Upsample(2)),
    ("ConvTranspose1d", cynn.ConvTranspose1d(4, 4, 3, padding=1)),
    ("LSTM", cynn.LSTM(4, 4, bidirectional=True)),
    ("GRU", cynn.GRU(4, 8, return_sequences=False)),
    ("Flatten", cynn.Flatten()),
    ("Reshape", cynn.Reshape(-1, 2)),
    ("Reshape", cynn.Reshape(8, -1)),
    ("ChannelsFirst", cynn.ChannelsFirst()),
    ("Index", lambda x: x[:, -1]),
    ("Index", lambda x: x[:, ::-1]),
    ("Index", lambda x: x[..., ::-1, :]),
    ("Index", lambda x: x[:, :1_000_000]),
    ("Index", lambda x: x[:, -1_000_000:]),
    ("Sum", lambda x: x - x.mean(axis=1, keepdims=True)),
    ("Transpose", lambda x: x.transpose(0, 2, 1).transpose(0, 2, 1)),
    ("Concatenate", lambda x: cynn.concatenate([x, x], 1)),
    ("Softmax.*mixes steps", lambda x: cynn.Softmax()(x[..., 0])),
    ("LayerNorm.*mixes steps", lambda x: cynn.LayerNorm(8)(x[..., 0])),
    ("multiply.*index of a step", lambda x: x * np.arange(8)[:, None]),
    ("Standardize.*index of a step", cynn.Standardize(np.ones((8, 4)), 1)),
]


@pytest.mark.parametrize(("message", "function"), REFUSED_FUNCTIONS)
def test_refuses_by_name_what_is_not_causal(message, function):
    frozen = create_model(function).freeze()
    for create in frozen.create_state, frozen.workspace:
        with pytest.raises(ValueError, match=f"cannot stream .*{message}"):
            create()


def test_refusal_gives_the_path():
    inner = cynn.Sequential(cynn.Tanh(), cynn.Conv1d(2, 2, 3, padding=1))
    with pytest.raises(ValueError, match=r'Conv1d \(conv1d 2 -> 2, 3\) in layer "1.1"'):
        cynn.Sequential(cynn.Linear(1, 2), inner).freeze((None, 1)).create_state()


@pytest.mark.parametrize("shape", [(5, 1), (1, None), (None, None)])
def test_needs_one_open_axis_in_front(shape):
    with pytest.raises(ValueError, match="None as its first size"):
        cynn.Tanh().freeze(shape).create_state()


@pytest.mark.parametrize("outputs", [1, 3])
def test_forms_of_a_block(outputs, rng):
    frozen, x = create_causal_network(1, outputs).freeze((None, 1)), rng.normal(size=12)
    expected, state = frozen.predict(x[:, None]), frozen.create_state()
    features = (3,) if outputs == 3 else ()
    blocks = [x[:4, None], x[4:8], x[8:8], x[8:9], x[9], list(x[10:])]
    results = [frozen.process(block, state) for block in blocks]
    step_axes = [(4,), (0,), (1,), (), (2,)]
    assert [y.shape for y in results] == [(4, outputs), *(axis + features for axis in step_axes)]
    assert_close(np.concatenate(results, None), expected.ravel(), 1e-5)


def test_single_steps_and_reset(rng):
    frozen, x = create_causal_network(3, 2).freeze((None, 3)), rng.normal(size=(20, 6))[:, ::2]
    state = frozen.create_state()
    first = np.array([frozen.process(step, state) for step in x])
    assert_close(first, frozen.predict(x), 1e-5)
    state.reset()
    np.testing.assert_array_equal([frozen.process(step, state) for step in x], first)


def test_out_may_overlap_block(rng):
    frozen = create_causal_network().freeze((None, 1))
    buffer = rng.normal(size=700).astype(np.float32)
    for out in buffer[:600], buffer[100:]:
        expected = frozen.predict(buffer[:600, None]).ravel()
        assert frozen.process(buffer[:600], frozen.create_state(), out) is out
        assert_close(out, expected, 1e-5)


def test_several_inputs_and_outputs(rng):
    audio, gain = cynn.Input((None, 2)), cynn.Input((None,))
    hidden = create_causal_network(2, 3)(audio) * gain[..., None]
    model = cynn.Model({"audio": audio, "gain": gain}, [hidden, hidden.sum(axis=-1)])
    frozen, x = model.freeze(), {"audio": rng.normal(size=(9, 2)), "gain": np.arange(9)}
    state, out = frozen.create_state(), [np.empty((4, 3), np.float32), np.empty(4, np.float32)]
    first, empty, step, last = (
        frozen.process({name: array[key] for name, array in x.items()}, state, target)
        for key, target in [(slice(4), None), (slice(0), None), (4, None), (slice(5, 9), out)]
    )
    for index, expected in enumerate(frozen.predict(x)):
        parts = [first[index], empty[index], step[index][None], last[index]]
        assert_close(np.concatenate(parts), expected, 1e-5)
    with pytest.raises(ValueError, match="block must have shape"):
        frozen.process(x | {"gain": np.ones(8)}, state)


def test_float64_is_centered_before_narrowing():
    network = cynn.Sequential(cynn.Standardize(1.7e9, 10), create_causal_network())
    x = 1.7e9 + np.arange(20.0)[:, None]
    actual = process_blocks(network.freeze((None, 1)), x, [1, 5])
    assert_close(actual, network.astype(np.float64).predict(x[None])[0], 1e-5)


def test_failed_call_leaves_state_unchanged(rng):
    frozen, x = create_causal_network(2, 2).freeze((None, 2)), rng.normal(size=(10, 2))
    state, read_only = frozen.create_state(), np.empty((10, 2), np.float32)
    read_only.flags.writeable = False
    first = frozen.process(x[:5], state)
    for message, arguments in [
        ("block must have shape", (x.T, state)),
        ("block must have shape", (x[None], state)),
        ("numbers|numeric|text", ([["a", "b"]], state)),
        ("out must be", (x, state, np.empty((10, 2)))),
        ("out must be", (x, state, np.empty((9, 2), np.float32))),
        ("out must be", (x, state, read_only)),
        ("create_state", (x, None)),
        ("another frozen network", (x, cynn.StreamState.__new__(cynn.StreamState))),
    ]:
        with pytest.raises(ValueError, match=message):
            frozen.process(*arguments)
    with pytest.raises(ValueError, match="another frozen network"):
        pickle.loads(pickle.dumps(frozen)).process(x, state)
    assert_close(np.concatenate([first, frozen.process(x[5:], state)]), frozen.predict(x), 1e-5)


def test_threads_share_a_network(rng):
    frozen, signals = create_causal_network().freeze((None, 1)), rng.normal(size=(6, 3000, 1))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: process_blocks(frozen, x, [1, 299] * 9), signals))
    assert_close(np.array(results), frozen.predict(signals), 1e-5)


def test_state_in_use_by_another_thread_raises():
    frozen = create_causal_network().freeze((None, 1))
    state, x, errors = frozen.create_state(), np.ones(200_000, np.float32), []

    def process_until_collision(_):
        for _ in range(1000):
            if errors:
                return
            try:
                frozen.process(x, state)
            except RuntimeError as error:
                errors.append(error)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(process_until_collision, range(2)))
    assert "in use by another thread" in str(errors[0])


@pytest.mark.parametrize("features", [2, 600])  # the larger product is a stage of its own
def test_subnormals_are_flushed_only_during_the_call(features):
    layer = cynn.Linear(features, features)
    layer.weight = 1e-20 * np.eye(features)
    frozen, x = layer.freeze((None, features)), np.full((4, features), 1e-20, np.float32)
    assert not frozen.process(x, frozen.create_state()).any()
    assert (x * x).all()


@given(st.sampled_from(["LSTM", "GRU"]), st.sampled_from([1, 5, 16, 40]), dtypes, block_sizes)
def test_recurrent_layers_in_blocks_equal_predict(class_name, hidden_size, dtype, sizes):
    create_layer = getattr(cynn, class_name)
    network = cynn.Sequential(
        create_layer(2, hidden_size), cynn.Conv1d(hidden_size, 3, 2, padding="causal"),
        cynn.PReLU(3), create_layer(3, 4), cynn.Linear(4, 1),
    )  # fmt: skip
    assert_streams(network, (2,), sizes, dtype)


def test_invalid_index_names_the_step_and_leaves_state_unchanged(rng):
    frozen = cynn.Sequential(cynn.Embedding(9, 3), cynn.LSTM(3, 2)).freeze((None,))
    state, x = frozen.create_state(), rng.integers(9, size=600)
    first = frozen.process(int(x[0]), state)
    with pytest.raises(ValueError, match="row 600 has 9"):
        frozen.process([*x, 9], state)
    assert_close(np.vstack([first, frozen.process(x[1:], state)]), frozen.predict(x[None])[0], 1e-5)


def test_refuses_lengths():
    x, lengths = cynn.Input((None, 2)), cynn.Input(())
    with pytest.raises(ValueError, match=r"cannot stream GRU.*length"):
        cynn.Model([x, lengths], cynn.GRU(2, 3)(x, lengths)).freeze().create_state()


@pytest.mark.parametrize("core_axis_count", [None, 0, 1, 2])
def test_unknown_operation_streams_only_if_it_declares_its_core_axes(core_axis_count):
    class Unknown(cynn.Layer):
        _core_axis_count = core_axis_count

        def _get_requirements(self, op_context):
            return cynn.Requirements(cycles=1)

        def _output_shape(self, shape):
            return shape

    frozen = Unknown().freeze((None, 3))
    if core_axis_count in (0, 1):
        assert isinstance(frozen.create_state(), cynn.StreamState)
    else:
        with pytest.raises(ValueError, match="cannot stream Unknown"):
            frozen.create_state()
