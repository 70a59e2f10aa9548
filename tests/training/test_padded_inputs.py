"""Training accepts NaN in an input only where the network never reads it."""

import copy

import numpy as np
import pytest

import cynn

ENCODERS = {
    "attention": lambda x, lengths: cynn.MultiheadAttention(4, 2)(x, lengths),
    "transformer": lambda x, lengths: cynn.TransformerEncoderLayer(4, 2, 8)(x, lengths),
    "lstm": lambda x, lengths: cynn.LSTM(4, 4)(x, lengths),
    "gru": lambda x, lengths: cynn.GRU(4, 2, bidirectional=True)(x, lengths),
    "none": lambda x, lengths: x,
}


def create_trainer(encode):
    x, lengths = cynn.Input((6, 4)), cynn.Input(())
    pooled = cynn.GlobalAvgPool()(encode(x, lengths), lengths)
    model = cynn.Model([x, lengths], cynn.Linear(4, 1)(pooled))
    return cynn.Trainer(model, cynn.MeanSquaredError(), cynn.Adam(), rng=0)


def create_data(fill_value):
    rng, lengths = np.random.default_rng(0), 1 + np.arange(20) % 6
    x = rng.normal(size=(20, 6, 4))
    x[np.arange(6) >= lengths[:, None]] = fill_value
    return [x, lengths], rng.normal(size=(20, 1))


@pytest.mark.parametrize("fill_value", [np.nan, np.inf])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_fit_ignores_the_padding(encoder, fill_value):
    actual = create_trainer(ENCODERS[encoder])
    expected = copy.deepcopy(actual)
    actual.fit(*create_data(fill_value), epochs=2)
    expected.fit(*create_data(0), epochs=2)
    np.testing.assert_equal(actual.network.parameters(), expected.network.parameters())


@pytest.mark.parametrize("method", ["fit", "step"])
def test_error_names_the_nan_before_the_length(method):
    x, y = create_data(np.nan)
    x[0][9, 3, 2] = np.nan
    with pytest.raises(ValueError, match=r"x\[0\]\[9, 3, 2\] is NaN"):
        getattr(create_trainer(ENCODERS["transformer"]), method)(x, y)


@pytest.mark.parametrize("method", ["fit", "step"])
def test_padding_that_a_layer_reads_must_be_finite(method):
    trainer = create_trainer(lambda x, lengths: cynn.LSTM(4, 4)(x, lengths) + cynn.Linear(4, 4)(x))
    with pytest.raises(ValueError, match=r"x\[0\]\[0, 1, 0\] is NaN"):
        getattr(trainer, method)(*create_data(np.nan))
