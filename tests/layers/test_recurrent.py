"""LSTM and GRU against PyTorch and central differences, with and without lengths."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, assert_same_state

import cynn
from cynn.testing import check_gradients

KINDS = [cynn.LSTM, cynn.GRU]
TOLERANCES = {np.float32: 2e-5, np.float64: 1e-12}
THREADS = st.sampled_from([1, 2, 3])


@st.composite
def recurrent_layers(draw):
    return draw(st.sampled_from(KINDS))(
        draw(st.sampled_from([1, 2, 3, 8, 19])),
        draw(st.sampled_from([1, 2, 3, 4, 7, 8, 9, 16, 23, 32, 33, 40, 64, 70])),
        return_sequences=draw(st.booleans()),
        bidirectional=draw(st.booleans()),
        rng=draw(st.integers(0, 99)),
    )


def create_padded_model(layer):
    x, lengths = cynn.Input((None, layer.input_size)), cynn.Input(())
    return cynn.Model([x, lengths], layer(x, lengths))


def run_pytorch(layer, x, lengths, next_grad):
    """Return the output, the input's gradient and the parameters' gradients, in float64."""
    torch = pytest.importorskip("torch")
    module = getattr(torch.nn, type(layer).__name__)(
        layer.input_size, layer.hidden_size, bidirectional=layer.bidirectional
    ).double()
    parameters = {name.replace("_l0", ""): value for name, value in module.named_parameters()}
    assert list(parameters) == list(layer.parameters())
    for name, value in parameters.items():
        value.data.copy_(torch.tensor(getattr(layer, name)))
    x, rnn = torch.tensor(x, dtype=torch.float64, requires_grad=True), torch.nn.utils.rnn
    sequences, final = module(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    if layer.return_sequences:
        out = rnn.pad_packed_sequence(sequences, True, total_length=x.shape[1])[0]
    else:
        out = torch.cat(list(final[0] if isinstance(final, tuple) else final), dim=1)
    out.backward(torch.tensor(next_grad, dtype=torch.float64))
    grads = {name: value.grad.numpy() for name, value in parameters.items()}
    return out.detach().numpy(), x.grad.numpy(), grads


def assert_matches_pytorch(layer, rows, steps, is_padded):
    rng, tolerance = np.random.default_rng(rows + steps), TOLERANCES[layer.dtype.type]
    x = rng.normal(0, 2, (rows, steps, layer.input_size)).astype(layer.dtype)
    lengths = rng.integers(1, steps + 1, rows) if is_padded else np.full(rows, steps)
    is_padding = np.arange(steps) >= lengths[:, None]
    x[is_padding] = np.nan
    network, inputs = (create_padded_model(layer), [x, lengths]) if is_padded else (layer, x)
    out = network.forward(inputs)
    next_grad = rng.normal(size=out.shape).astype(layer.dtype)
    expected, expected_grad, expected_grads = run_pytorch(layer, x, lengths, next_grad)
    if layer.return_sequences:
        assert not out[is_padding].any()
        next_grad[is_padding] = np.nan
    grad = network.backward(inputs, next_grad)
    grad = grad[0] if is_padded else grad

    assert_close(out, expected, tolerance)
    assert_close(grad, expected_grad, tolerance)
    assert not grad[is_padding].any()
    scale = max(abs(value).max() for value in expected_grads.values())
    for name, mean in layer.gradients().items():
        assert_close(mean * rows, expected_grads[name], tolerance, scale)
    assert_close(network.predict(inputs), expected, tolerance)
    frozen = network.freeze(None if is_padded else x.shape[1:])
    assert_close(frozen.predict(inputs), expected, tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("is_padded", [False, True])
@given(
    layer=recurrent_layers(),
    rows=st.sampled_from([1, 2, 3, 7, 25, 53]),
    steps=st.sampled_from([1, 2, 5, 18]),
    threads=THREADS,
)
def test_matches_pytorch(dtype, is_padded, layer, rows, steps, threads):
    cynn.set_num_threads(threads)
    assert_matches_pytorch(layer.astype(dtype), rows, steps, is_padded)


@pytest.mark.parametrize("kind", KINDS)
def test_saturated_float32_gates_have_small_absolute_error(kind):
    layer, x = kind(1, 1), np.linspace(-30, 30, 2401, dtype=np.float32).reshape(-1, 1, 1)
    layer.weight_ih[:, 0] = [-1, 0.5, 1, -0.5][: len(layer.weight_ih)]
    expected, expected_grad, _ = run_pytorch(layer, x, np.ones(len(x)), np.ones_like(x))
    assert_close(layer.forward(x), expected, 1e-6, 1)
    assert_close(layer.backward(x, np.ones_like(x)), expected_grad, 1e-6, 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("input_size", "hidden_size", "rows", "steps"),
    [(5, 12, 1, 450), (1, 8, 2, 450), (300, 161, 101, 6), (300, 161, 1, 6)],
)
def test_long_and_wide_inputs_match_pytorch(kind, dtype, input_size, hidden_size, rows, steps):
    layer = kind(input_size, hidden_size, bidirectional=True).astype(dtype)
    assert_matches_pytorch(layer, rows, steps, is_padded=rows > 1)


@settings(max_examples=settings.default.max_examples // 3 + 2)
@given(layer=recurrent_layers(), steps=st.integers(1, 6))
def test_matches_central_differences(layer, steps):
    x = np.random.default_rng(0).normal(size=(3, steps, layer.input_size))
    check_gradients(layer, x, samples=16)


@settings(max_examples=settings.default.max_examples // 3 + 2)
@given(layer=recurrent_layers(), rows=st.sampled_from([1, 5, 130]), threads=THREADS)
def test_trainer_step_equals_manual_protocol(layer, rows, threads):
    cynn.set_num_threads(threads)
    layer, manual = layer.astype(np.float64), layer.astype(np.float64)
    rng, loss = np.random.default_rng(0), cynn.MeanSquaredError()
    x = rng.normal(size=(rows, 11, layer.input_size))
    y = rng.normal(size=layer.predict(x).shape)
    trainer, optimizer = cynn.Trainer(layer, loss, cynn.SGD(0.5)), cynn.SGD(0.5)
    for _ in range(2):
        trainer.step(x, y)
        manual.clear_grad()
        manual.backward(x, loss.gradient(manual.forward(x), y))
        manual.update(optimizer)
    for name, value in layer.parameters().items():
        assert_close(value, manual.parameters()[name], 1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_shared_layer_accumulates_gradients(kind, rng):
    layer, x = kind(5, 5), cynn.Input((4, 5))
    check_gradients(cynn.Model(x, layer(layer(x))), rng.normal(size=(3, 4, 5)), samples=32)


@pytest.mark.parametrize("kind", KINDS)
def test_untrainable_layer_passes_gradients_back(kind, rng):
    network = cynn.Sequential(cynn.Linear(2, 3), kind(3, 4)).astype(np.float64)
    expected, initial = network.astype(np.float64), network.astype(np.float64)
    network[1].trainable = False
    x, y = rng.normal(size=(6, 5, 2)), rng.normal(size=(6, 5, 4))
    for trained in network, expected:
        cynn.Trainer(trained, cynn.MeanSquaredError(), cynn.SGD(0.5)).step(x, y)
    assert_close(network[0].weight, expected[0].weight, 1e-12)
    assert_same_state(network[1], initial[1])


@pytest.mark.parametrize("kind", KINDS)
def test_saving_and_pickling_keep_the_layer(kind, rng, tmp_path):
    layer = kind(3, 5, return_sequences=False, bidirectional=True)
    x = rng.normal(size=(4, 6, 3))
    cynn.save(layer, tmp_path / "layer.cynn")
    for copy in cynn.load(tmp_path / "layer.cynn"), pickle.loads(pickle.dumps(layer)):
        assert copy.config() == layer.config()
        assert_same_state(copy, layer)
        np.testing.assert_array_equal(copy.predict(x), layer.predict(x))


@pytest.mark.parametrize("kind", KINDS)
def test_initial_parameters_are_uniform_and_seeded(kind):
    layer = kind(50, 100, bidirectional=True, rng=1)
    assert_same_state(layer, kind(50, 100, bidirectional=True, rng=1))
    assert not np.array_equal(layer.bias_ih, layer.bias_hh)
    for value in layer.parameters().values():
        assert 0.09 < abs(value).max() <= 0.1 + 1e-8
        assert value.std() == pytest.approx(0.1 / 3**0.5, rel=0.1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 4])
def test_decaying_state_never_becomes_subnormal(kind, rows):
    layer = kind(1, 3)
    layer.bias_ih = layer.bias_hh = layer.weight_hh = 0
    x = np.zeros((rows, 400, 1), np.float32)
    x[:, 0] = 1
    magnitudes = abs(layer.predict(x))
    assert magnitudes[:, 100].min() > 0 and not magnitudes[:, -1].any()
    assert magnitudes[magnitudes > 0].min() >= np.finfo(np.float32).tiny


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_saturated_update_gate_holds_the_state_exactly(dtype):
    layer = cynn.GRU(1, 1).astype(dtype)
    layer.weight_ih = [[0], [100], [1]]
    x = np.ones((1, 1000, 1))
    x[0, 0] = -1
    out = layer.predict(x)
    assert out[0, 0, 0] != 0 and (out == out[0, 0]).all()


@pytest.mark.parametrize("length", [0, 5, 1.5, -1, np.nan])
def test_invalid_length_is_reported_by_row(length):
    model = create_padded_model(cynn.GRU(2, 3))
    with pytest.raises(ValueError, match=r"lengths of gru 2 -> 3 .* 1 to 4, but row 1 has"):
        model.predict([np.zeros((3, 4, 2)), np.array([4, length, 1])])


@pytest.mark.parametrize("kind", KINDS)
def test_invalid_arguments_raise(kind):
    with pytest.raises(ValueError, match="hidden_size"):
        kind(3, 0)
    with pytest.raises(ValueError, match=r"\(steps, 3\)"):
        kind(3, 4).forward(np.zeros((2, 5, 4)))
    with pytest.raises(ValueError):
        kind(3, 4).forward(np.zeros((2, 0, 3)))
    with pytest.raises(ValueError, match=r"one length for each row, got samples of shape \(5,\)"):
        kind(3, 4)(cynn.Input((5, 3)), cynn.Input(5))
    with pytest.raises(ValueError, match="constructor"):
        kind.__new__(kind).forward(np.zeros((2, 5, 4)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{"bidirectional": True}, {"return_sequences": False}])
def test_streaming_refuses_noncausal_layer(kind, options):
    with pytest.raises(ValueError, match=f"{kind.__name__.lower()} 2 -> 3 is not causal"):
        kind(2, 3, **options)._create_streaming_operation()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("input_size", "hidden_size"), [(1, 8), (5, 40)])
def test_stream_equals_predict(kind, input_size, hidden_size, rng):
    frozen = kind(input_size, hidden_size).freeze((None, input_size))
    x, state = rng.normal(size=(700, input_size)).astype(np.float32), frozen.create_state()
    blocks = [frozen.process(block, state) for block in np.split(x, [1, 2, 4, 7, 71, 72])]
    assert_close(np.concatenate(blocks), frozen.predict(x[None])[0], 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 6e-7), (np.float64, 1e-15)])
@pytest.mark.parametrize("gate", ["update", "new"])
def test_gates_are_accurate_and_bounded(dtype, tolerance, gate):
    x = np.append(np.linspace(-20, 20, 20001), [-1e30, 1e30]).astype(dtype)
    layer = cynn.GRU(1, 1).astype(dtype)
    layer.bias_hh = 0
    if gate == "new":  # the update gate is 0, so out = tanh(x)
        layer.weight_ih, layer.bias_ih = [[0], [0], [1]], [0, -100, 0]
        expected = np.tanh(x.astype(float))
    else:  # the new gate is 1, so out = 1 - sigmoid(x)
        layer.weight_ih, layer.bias_ih = [[0], [1], [0]], [0, 0, 100]
        expected = np.exp(-np.logaddexp(0, x.astype(float)))
    out = layer.predict(x[:, None, None]).ravel()
    assert_close(out, expected, tolerance)
    assert (out.min(), out.max()) == (expected.min(), expected.max())


@pytest.mark.parametrize("kind", KINDS)
def test_memory_is_bounded_in_inference_and_linear_in_training(kind):
    def measure_peak_bytes(steps, training):
        layer, x = kind(3, 16, return_sequences=False), np.ones((4, steps, 3), np.float32)
        trainer = cynn.Trainer(layer, cynn.MeanSquaredError(), cynn.SGD(0.1))
        tracemalloc.start()
        try:
            trainer.step(x, np.zeros((4, 16))) if training else layer.predict(x)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    added_input_bytes = 4 * 18_000 * 3 * 4
    assert measure_peak_bytes(20_000, False) - measure_peak_bytes(2000, False) < added_input_bytes
    assert 5 < measure_peak_bytes(20_000, True) / measure_peak_bytes(2000, True) < 10.5
