"""Attention and the encoder layer against PyTorch and central differences."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cynn
from cynn.testing import check_gradients

# Around one vector, one block of queries, and the length up to which the weights are saved.
STEPS = st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 33, 65, 128, 131])
HEAD_DIMS = st.sampled_from([1, 2, 3, 4, 8, 9, 16, 20])
SEEDS = st.integers(0, 2**32 - 1)


def randomize(layer, rng):
    for value in layer.parameters().values():
        value[...] = rng.normal(0, value.shape[-1] ** -0.5, value.shape).astype(np.float32)
    return layer


def add_lengths_input(layer, width):
    x, lengths = cynn.Input((None, width)), cynn.Input(())
    return cynn.Model([x, lengths], layer(x, lengths))


@st.composite
def attention_layers(draw, dropout=0.0):
    """Pairs of a layer and its width."""
    heads, causal = draw(st.integers(1, 3)), draw(st.booleans())
    width = heads * draw(HEAD_DIMS)
    if width < 3 or draw(st.booleans()):  # LayerNorm of two features is almost a step function
        layer = cynn.MultiheadAttention(width, heads, causal=causal, dropout=dropout, rng=0)
    else:
        layer = cynn.TransformerEncoderLayer(
            width,
            heads,
            draw(st.integers(1, 20)),
            dropout=dropout,
            activation=draw(st.sampled_from(["relu", "gelu"])),
            norm_first=draw(st.booleans()),
            causal=causal,
            rng=0,
        )
    return randomize(layer, np.random.default_rng(draw(SEEDS))), width


def run_pytorch(layer, x, lengths, next_grad):
    """Return the output, the input gradient and the mean parameter gradients."""
    torch = pytest.importorskip("torch")
    config = layer.config()
    causal, steps = config.pop("causal"), x.shape[1]
    is_attention = isinstance(layer, cynn.MultiheadAttention)
    module_class = getattr(torch.nn, type(layer).__name__)
    module = module_class(**config, batch_first=True, dtype=torch.float64)
    module.load_state_dict(
        {
            name.replace("gamma", "weight").replace("beta", "bias"): torch.tensor(value)
            for name, value in layer.parameters().items()
        }
    )
    x = torch.tensor(x, requires_grad=True)
    padding = torch.arange(steps) >= torch.tensor(lengths)[:, None]
    mask = torch.ones(steps, steps, dtype=torch.bool).triu(1) if causal else None
    if is_attention:
        out, _ = module(x, x, x, key_padding_mask=padding, attn_mask=mask)
    else:
        out = module(x, mask, padding)
    out = out.masked_fill(padding[..., None], 0)
    out.backward(torch.tensor(next_grad))
    gradients = [parameter.grad.numpy() / len(x) for parameter in module.parameters()]
    return out.detach().numpy(), x.grad.numpy(), *gradients


def run_cynn(network, x, next_grad):
    network.clear_grad()
    out, grad = network.forward(x), network.backward(x, next_grad)
    grad = grad[0] if isinstance(grad, list) else grad
    return out.copy(), grad.copy(), *map(np.copy, network.gradients().values())


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-4)])
@given(attention_layers(), STEPS, st.integers(1, 5), st.booleans(), st.integers(1, 3), SEEDS)
def test_matches_pytorch(dtype, tolerance, case, steps, rows, has_lengths, thread_count, seed):
    cynn.set_num_threads(thread_count)
    layer, width = case[0].astype(dtype), case[1]
    rng = np.random.default_rng(seed)
    x, next_grad = rng.normal(size=(2, rows, steps, width))
    lengths = rng.integers(1, steps + 1, rows) if has_lengths else np.full(rows, steps)
    network, inputs = (add_lengths_input(layer, width), [x, lengths]) if has_lengths else (layer, x)
    expected = run_pytorch(layer, x, lengths, next_grad)
    actual = run_cynn(network, inputs, next_grad)
    pairs = [*zip(actual, expected, strict=True), (network.predict(inputs), expected[0])]
    for result, reference in pairs:
        np.testing.assert_allclose(
            result, reference, rtol=0, atol=tolerance * max(1, abs(reference).max())
        )


@pytest.mark.parametrize("dropout", [0, 0.3])
@settings(max_examples=settings.default.max_examples // 3 + 2)
@given(data=st.data(), steps=STEPS, has_lengths=st.booleans(), seed=SEEDS)
def test_matches_central_differences(dropout, data, steps, has_lengths, seed):
    layer, width = data.draw(attention_layers(dropout))
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, steps, width))
    if has_lengths:
        layer, x = add_lengths_input(layer, width), [x, rng.integers(1, steps + 1, 3)]
    layer.set_train_mode(True)
    check_gradients(layer, x, samples=8)


@pytest.mark.parametrize("fill_value", [np.nan, np.inf, -1e38])
@settings(max_examples=settings.default.max_examples // 3 + 2)
@given(attention_layers(), STEPS, SEEDS)
def test_padding_values_affect_nothing(fill_value, case, steps, seed):
    layer, width = case
    model, rng = add_lengths_input(layer, width), np.random.default_rng(seed)
    x, next_grad = rng.normal(size=(2, 4, steps, width))
    lengths = rng.integers(1, steps + 1, 4)
    is_padded = np.arange(steps) >= lengths[:, None]
    expected = run_cynn(model, [x, lengths], next_grad)
    x[is_padded] = next_grad[is_padded] = fill_value
    actual = run_cynn(model, [x, lengths], next_grad)
    for result, reference in zip(actual, expected, strict=True):
        assert np.isfinite(result).all()
        np.testing.assert_array_equal(result, reference)
    assert not actual[0][is_padded].any()
    assert not actual[1][is_padded].any()
    for row, length in enumerate(lengths):
        unpadded_out = layer.predict(x[row : row + 1, :length])[0]
        np.testing.assert_allclose(actual[0][row, :length], unpadded_out, atol=2e-5)


@pytest.mark.parametrize("fill_value", [np.nan, np.inf, 7])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_causal_output_does_not_depend_on_later_steps(dtype, fill_value, rng):
    layer = cynn.TransformerEncoderLayer(18, 2, 7, causal=True).astype(dtype)
    x = rng.normal(size=(1, 70, 18)).repeat(70, axis=0)
    expected = layer.predict(x)
    is_later = np.triu(np.ones((70, 70), bool), 1)
    x[is_later] = fill_value
    np.testing.assert_array_equal(layer.predict(x)[~is_later], expected[~is_later])


def test_nan_reaches_every_step_that_attends_to_it(rng):
    x = rng.normal(size=(1, 40, 8))
    x[0, 21, 3] = np.nan
    assert np.isnan(cynn.MultiheadAttention(8, 2).predict(x)).all()
    assert np.isnan(cynn.MultiheadAttention(8, 2, causal=True).predict(x)[0, 21:]).all()


def test_large_scores_do_not_overflow(rng):
    layer, x = cynn.MultiheadAttention(8, 2), 1e4 * rng.normal(size=(2, 20, 8))
    np.testing.assert_allclose(layer.predict(x), layer.astype(np.float64).predict(x), atol=0.1)


def create_weight_probe(steps, dtype=np.float32):
    """On one-hot steps, its output is the matrix of attention weights, which are uniform."""
    layer = cynn.MultiheadAttention(steps, 1, dropout=0.25, rng=1).astype(dtype)
    layer.in_proj_weight = np.vstack([np.zeros((2 * steps, steps)), np.eye(steps)])
    layer.out_proj.weight = np.eye(steps)
    layer.set_train_mode(True)
    return layer


def test_dropout_masks_the_attention_weights():
    layer, x = create_weight_probe(70), np.eye(70)[None].repeat(6, axis=0)
    np.testing.assert_allclose(layer.predict(x), 1 / 70, rtol=1e-6)
    first, second = layer.forward(x).copy(), layer.forward(x).copy()
    mask = first != 0
    np.testing.assert_allclose(first[mask], 1 / 70 / 0.75, rtol=1e-6)
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    for other in second != 0, *(np.roll(mask, 1, axis) for axis in range(3)):
        assert (mask & other).mean() == pytest.approx(0.75**2, abs=0.015)


@pytest.mark.parametrize(("dtype", "thread_count"), [(np.float64, 1), (np.float32, 3)])
def test_dropout_mask_is_independent_of_dtype_and_thread_count(dtype, thread_count):
    x = np.eye(70)[None].repeat(6, axis=0)
    cynn.set_num_threads(1)
    expected = create_weight_probe(70).forward(x) != 0
    cynn.set_num_threads(thread_count)
    np.testing.assert_array_equal(create_weight_probe(70, dtype).forward(x) != 0, expected)


@pytest.mark.parametrize("training", [False, True])
def test_memory_is_linear_in_the_length(training):
    def measure_peak_bytes(steps):
        layer, x = cynn.MultiheadAttention(4, 1), np.zeros((1, steps, 4), np.float32)
        trainer = cynn.Trainer(layer, cynn.MeanSquaredError(), cynn.SGD(0.1))
        tracemalloc.start()
        trainer.step(x, x) if training else layer.predict(x)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(8)  # imports
    assert 2 < measure_peak_bytes(4000) / measure_peak_bytes(500) < 9


def test_parameter_names_are_pytorchs():
    names = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"]
    assert list(cynn.MultiheadAttention(4, 2).parameters()) == names
    layer = cynn.TransformerEncoderLayer(4, 2, 6)
    assert list(layer.parameters())[:4] == [f"self_attn.{name}" for name in names]
    assert layer.self_attn.in_proj_weight.shape == (12, 4)
    assert layer.linear1.weight.shape == layer.linear2.weight.T.shape == (6, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cynn.MultiheadAttention(10, 4), "divisible by num_heads"),
        (lambda: cynn.MultiheadAttention(8, 0), "num_heads must be"),
        (lambda: cynn.MultiheadAttention(8, 2, dropout=2), "dropout must be"),
        (lambda: cynn.TransformerEncoderLayer(10, 4, 8), "divisible by nhead"),
        (lambda: cynn.TransformerEncoderLayer(8, 4, 8, activation="tanh"), "activation must be"),
        (lambda: cynn.MultiheadAttention(8, 2).forward(np.ones((2, 8))), r"\(steps, 8\)"),
        (lambda: cynn.TransformerEncoderLayer(8, 2, 4).forward(np.ones((2, 3, 7))), "steps, 8"),
        (lambda: cynn.MultiheadAttention(8, 2)(cynn.Input((3, 8)), cynn.Input(3)), "one length"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_attention_follows_the_mode_of_its_dropout(rng):
    layer, x = cynn.MultiheadAttention(8, 2, dropout=0.5), rng.random((1, 5, 8))
    layer.set_train_mode(False)
    layer.dropout.set_train_mode(True)
    assert not np.allclose(layer.forward(x), layer.predict(x))
