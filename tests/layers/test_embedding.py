import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cynn
from cynn.testing import check_gradients

SIZES = st.sampled_from([1, 2, 3, 8, 17, 70])
DTYPES = st.sampled_from([np.float32, np.float64])


@given(SIZES, SIZES, st.lists(SIZES, max_size=2), st.booleans(), DTYPES, st.integers(1, 3))
def test_embedding_matches_pytorch(count, width, shape, has_padding, dtype, thread_count):
    torch = pytest.importorskip("torch")
    cynn.set_num_threads(thread_count)
    rng, padding_idx = np.random.default_rng(0), -1 if has_padding else None
    layer = cynn.Embedding(count, width, padding_idx=padding_idx).astype(dtype)
    indices = rng.integers(count, size=(5, *shape))
    next_grad = rng.integers(-8, 8, (5, *shape, width)) / 4  # sums are exact
    weight = torch.tensor(layer.weight, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.embedding(torch.tensor(indices), weight, padding_idx)
    expected.backward(torch.tensor(next_grad))
    np.testing.assert_array_equal(layer.forward(indices), expected.detach())
    assert not layer.backward(indices, next_grad).any()
    np.testing.assert_allclose(layer.grad_weight, weight.grad / 5, rtol=2 * np.finfo(dtype).eps)


def test_check_gradients_skips_integer_inputs(rng):
    tokens, lengths = cynn.Input(5), cynn.Input(())
    model = cynn.Model(
        [tokens, lengths], cynn.GlobalAvgPool()(cynn.Embedding(7, 3)(tokens), lengths)
    )
    # A perturbed index or length would raise. One row makes the check add rows of its own.
    for rows in 1, 4:
        for dtype in np.int64, np.float32:
            x = [rng.integers(7, size=(rows, 5)), rng.integers(1, 6, rows)]
            check_gradients(model, [array.astype(dtype) for array in x])


def test_padding_entry_stays_zero_in_training():
    layer = cynn.Embedding(4, 3, padding_idx=-3)
    before = layer.weight.copy()
    trainer = cynn.Trainer(layer, cynn.MeanSquaredError(), cynn.Adam())
    trainer.step(np.arange(4), np.ones((4, 3)))
    assert layer.padding_idx == 1
    assert not layer.weight[1].any()
    assert (layer.weight != before)[[0, 2, 3]].all()


@pytest.mark.parametrize("index", [-1, 7, 2.5, np.nan, np.inf, 2**32 + 1])
def test_invalid_index_raises_before_any_change(index):
    layer, x = cynn.Embedding(7, 3), np.zeros((4, 2))
    before, x[2, 1] = layer.weight.copy(), index
    trainer = cynn.Trainer(layer, cynn.MeanSquaredError(), cynn.Adam())
    for call in layer.predict, layer.forward, lambda x: trainer.step(x, np.ones((4, 2, 3))):
        with pytest.raises(ValueError, match=r"row 2|x\[2, 1\]"):
            call(x)
    np.testing.assert_array_equal(layer.weight, before)


def test_largest_table_has_exact_indices():
    layer = cynn.Embedding(2**24, 1)
    indices = np.arange(2**24 - 3, 2**24)
    np.testing.assert_array_equal(layer.predict(indices), layer.weight[indices])
    with pytest.raises(ValueError, match="row 0"):
        layer.predict(np.array([2**24 + 1]))
    with pytest.raises(ValueError, match="num_embeddings must be"):
        cynn.Embedding(2**24 + 1, 1)


@given(SIZES, SIZES, st.integers(0, 2), DTYPES, st.integers(1, 3))
def test_positional_embedding_adds_leading_entries(steps, width, extra, dtype, thread_count):
    cynn.set_num_threads(thread_count)
    layer = cynn.PositionalEmbedding(steps + extra, width).astype(dtype)
    x, next_grad = np.random.default_rng(0).normal(size=(2, 5, steps, width)).astype(dtype)
    np.testing.assert_array_equal(layer.forward(x), x + layer.weight[:steps])
    np.testing.assert_array_equal(layer.backward(x, next_grad), next_grad)
    expected = np.pad(next_grad.mean(axis=0), [(0, extra), (0, 0)])
    np.testing.assert_allclose(layer.grad_weight, expected, atol=8 * np.finfo(dtype).eps)
    check_gradients(layer, x, samples=8)


@pytest.mark.parametrize("shape", [(6, 3), (5, 4), (3,), (2, 2, 3), ()])
def test_positional_embedding_rejects_other_shapes(shape):
    with pytest.raises(ValueError, match=r"\(steps, 3\) with at most 5 steps"):
        cynn.PositionalEmbedding(5, 3).forward(np.ones((2, *shape)))


def test_embedding_streams_but_positional_embedding_does_not(rng):
    frozen = cynn.Sequential(cynn.Embedding(7, 3), cynn.GRU(3, 2)).freeze((None,))
    indices, state = rng.integers(7, size=9), frozen.create_state()
    blocks = [frozen.process(block, state) for block in np.split(indices, [1, 5])]
    np.testing.assert_allclose(np.concatenate(blocks), frozen.predict(indices[None])[0], atol=1e-6)
    with pytest.raises(ValueError, match="cannot stream PositionalEmbedding"):
        cynn.PositionalEmbedding(1000, 3).freeze((None, 3)).create_state()
