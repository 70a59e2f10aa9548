"""Embeddings, attention and masked pooling together: training, sharing, storing and freezing."""

import copy
import pickle

import numpy as np
import pytest

import cynn
from cynn.testing import check_gradients

CLASSES = [
    cynn.Embedding,
    cynn.PositionalEmbedding,
    cynn.MultiheadAttention,
    cynn.TransformerEncoderLayer,
]


def create_classifier(dropout=0.0):
    """Its embedding and its encoder layer are each called twice."""
    tokens, lengths = cynn.Input((None,)), cynn.Input(())
    embedding = cynn.Embedding(11, 12)
    block = cynn.TransformerEncoderLayer(12, 3, 20, dropout=dropout, activation="gelu")
    x = cynn.PositionalEmbedding(40, 12)(embedding(tokens) + embedding(10 - tokens))
    x = cynn.MultiheadAttention(12, 2, causal=True)(block(block(x, lengths), lengths), lengths)
    return cynn.Model([tokens, lengths], cynn.Linear(12, 3)(cynn.GlobalAvgPool()(x, lengths)))


@pytest.fixture
def batch(rng):
    return [rng.integers(11, size=(24, 37)), rng.integers(1, 38, 24)], rng.integers(3, size=24)


def test_shared_layers_match_central_differences(batch):
    model = create_classifier(0.2)
    model.set_train_mode(True)
    check_gradients(model, [array[:3] for array in batch[0]], samples=8)


@pytest.mark.parametrize("thread_count", [1, 2, 5])
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_step_equals_manual_protocol(batch, dropout, thread_count):
    cynn.set_num_threads(thread_count)
    (x, y), model = batch, create_classifier(dropout).astype(np.float64)
    manual, loss, optimizer = copy.deepcopy(model), cynn.CrossEntropy(), cynn.SGD(0.1)
    manual.set_train_mode(True)
    trainer = cynn.Trainer(model, loss, cynn.SGD(0.1))
    for _ in range(2):
        trainer.step(x, y)
        manual.clear_grad()
        manual.backward(x, loss.gradient(manual.forward(x), y))
        manual.update(optimizer)
    for name, value in model.parameters().items():
        np.testing.assert_allclose(value, manual.parameters()[name], atol=1e-12, err_msg=name)


def test_stored_copies_continue_training_identically(batch, tmp_path):
    trainer = cynn.Trainer(create_classifier(0.2), cynn.CrossEntropy(), cynn.Adam())
    trainer.step(*batch)
    cynn.save(trainer, tmp_path / "trainer.cynn")
    copies = [cynn.load(tmp_path / "trainer.cynn"), pickle.loads(pickle.dumps(trainer))]
    expected = [trainer.step(*batch) for _ in range(2)]
    for restored in copies:
        assert [restored.step(*batch) for _ in range(2)] == expected


def test_frozen_network_takes_any_number_of_steps(batch):
    model = create_classifier(0.2)
    frozen, (tokens, lengths) = pickle.loads(pickle.dumps(model.freeze())), batch[0]
    expected = model.predict([tokens, lengths])
    np.testing.assert_allclose(frozen.predict([tokens, lengths]), expected, atol=1e-5)
    for row, length in enumerate(lengths[:4]):
        actual = frozen.predict([tokens[row : row + 1, :length], lengths[row : row + 1]])
        np.testing.assert_allclose(actual[0], expected[row], atol=1e-5)


def test_untrainable_attention_keeps_its_parameters(rng):
    layer = cynn.TransformerEncoderLayer(8, 2, 4)
    layer.self_attn.trainable = False
    before = copy.deepcopy(layer.parameters())
    cynn.Trainer(layer, cynn.MeanSquaredError(), cynn.SGD(0.1)).step(*rng.normal(size=(2, 3, 5, 8)))
    for name, value in layer.parameters().items():
        assert (value == before[name]).all() == name.startswith("self_attn"), name


def test_summary_counts_each_parameter_once():
    layer = cynn.TransformerEncoderLayer(8, 2, 4)
    count = sum(value.size for value in layer.parameters().values())
    assert str(count) in str(layer.summary((5, 8))).splitlines()[-1]


def test_masked_mean_ignores_padding(rng):
    x, lengths = cynn.Input((9, 21)), cynn.Input(())
    model = cynn.Model([x, lengths], cynn.GlobalAvgPool()(x, lengths))
    lengths = np.arange(1, 10)
    is_valid = (np.arange(9) < lengths[:, None])[..., None]
    x, next_grad = np.where(is_valid, rng.normal(size=(9, 9, 21)), np.nan), rng.normal(size=(9, 21))
    np.testing.assert_allclose(model.forward([x, lengths]), np.nanmean(x, axis=1), atol=1e-6)
    expected = is_valid * (next_grad / lengths[:, None])[:, None]
    np.testing.assert_allclose(model.backward([x, lengths], next_grad)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("length", [0, 38, 1.5, -1])
def test_invalid_length_names_its_row(batch, length):
    (tokens, lengths), y = batch
    lengths, model = lengths.astype(float), create_classifier()
    lengths[5], before = length, copy.deepcopy(model.parameters())
    with pytest.raises(ValueError, match=r"lengths of .* from 1 to 37, but row 5"):
        cynn.Trainer(model, cynn.CrossEntropy(), cynn.Adam()).step([tokens, lengths], y)
    np.testing.assert_equal(model.parameters(), before)


@pytest.mark.parametrize("layer_class", CLASSES)
def test_uninitialized_layer_raises(layer_class):
    with pytest.raises((ValueError, AttributeError)):
        layer_class.__new__(layer_class).forward(np.zeros((2, 3, 4)))
