"""Tables are read by column name, and what is not a number is refused by name."""

import copy
import datetime
import pickle

import numpy as np
import pytest
from reference import assert_same_state

import cynn

COLUMNS = {"a": [1.0, 2, 4, 0], "b": [5.0, 3, 0, 1]}
X, Y = np.transpose(list(COLUMNS.values())), np.arange(4.0)


@pytest.fixture(params=["pandas", "polars"])
def frame(request):
    return pytest.importorskip(request.param).DataFrame


def create_trainer(outputs=1):
    network = cynn.Sequential(cynn.Linear(2, 3, rng=0), cynn.Tanh(), cynn.Linear(3, outputs, rng=1))
    return cynn.Trainer(network, cynn.Huber(), cynn.Adam(), rng=0)


def train_by_hand(trainer, x):
    trainer.network.backward(x, trainer.network.forward(x))


TRAINING_CALLS = {
    "step": lambda trainer, x: trainer.step(x, Y),
    "fit": lambda trainer, x: trainer.fit(x, Y, verbose=False),
    "batches": lambda trainer, x: trainer.fit([(x, Y)], verbose=False),
    "by hand": train_by_hand,
}


@pytest.mark.parametrize("train", TRAINING_CALLS.values(), ids=TRAINING_CALLS)
def test_columns_are_stored_and_matched_by_name(frame, train, tmp_path):
    trainer, reference = create_trainer(), create_trainer()
    reordered = frame({"b": COLUMNS["b"], "id": list("wxyz"), "a": COLUMNS["a"]})
    for x in frame(COLUMNS), reordered:
        train(trainer, x)
        train(reference, X)
    assert_same_state(trainer.network, reference.network)
    assert trainer.evaluate(reordered, Y) == reference.evaluate(X, Y)

    network, expected = trainer.network, reference.network.predict(X)
    cynn.save(network, tmp_path / "network")
    for copied in (
        network,
        network[:],
        cynn.load(tmp_path / "network"),
        pickle.loads(pickle.dumps(network.freeze(2))),
    ):
        np.testing.assert_allclose(copied.predict(reordered), expected, 1e-6)
    frozen = network.freeze(2)
    np.testing.assert_array_equal(frozen.jacobian(reordered), frozen.jacobian(X))


def test_other_labelled_forms(frame):
    trainer = create_trainer()
    trainer.step(frame(COLUMNS), Y)
    network, expected = trainer.network, trainer.network.predict(X)
    records = [{"b": b, "a": a, "note": "text"} for a, b in X.tolist()]
    structured = np.rec.fromarrays([COLUMNS["b"], COLUMNS["a"]], names="b,a")
    for batch in dict(reversed(COLUMNS.items())), records, structured:
        np.testing.assert_array_equal(network.predict(batch), expected)
    series = pytest.importorskip("pandas").Series(records[1])
    for row in records[1], series, structured[1]:
        np.testing.assert_allclose(network.predict(row), expected[1], 1e-6)


def test_only_the_missing_column_is_named(frame):
    trainer = create_trainer()
    trainer.step(frame(COLUMNS), Y)
    for x in frame({"a": COLUMNS["a"], "c": COLUMNS["b"]}), {"a": 1.0}:
        with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
            trainer.network.predict(x)


def test_input_columns_can_be_reset(frame):
    trainer = create_trainer()
    trainer.step(frame(COLUMNS), Y)
    assert trainer.network.input_columns == ("a", "b")
    trainer.network.input_columns = None
    trainer.step(frame({"c": COLUMNS["a"], "d": COLUMNS["b"]}), Y)
    assert trainer.network.input_columns == ("c", "d")


def test_a_failed_fit_remembers_no_columns(frame):
    trainer = create_trainer()
    with pytest.raises(ValueError, match="NaN"):
        trainer.fit(frame(COLUMNS), Y * np.nan)
    assert trainer.network.input_columns is None


@pytest.mark.parametrize("as_batches", [False, True])
def test_validation_data_follows_the_training_columns(frame, as_batches):
    data = [[(frame(COLUMNS), Y)]] if as_batches else [frame(COLUMNS), Y]
    histories = [
        create_trainer().fit(*data, validation=(x, Y), verbose=False)
        for x in (X, frame(dict(reversed(COLUMNS.items()))))
    ]
    assert histories[0] == histories[1]


def test_target_columns_are_reordered(frame):
    trainer = create_trainer(2)
    trainer.step(X, frame(COLUMNS))
    reference, reordered = copy.deepcopy(trainer), frame(dict(reversed(COLUMNS.items())))
    assert trainer.evaluate(X, reordered) == reference.evaluate(X, X)
    assert trainer.step(X, reordered) == reference.step(X, X)
    with pytest.raises(ValueError, match=r"y lacks the columns \['b'\]"):
        trainer.step(X, frame({"a": COLUMNS["a"], "c": COLUMNS["b"]}))


def test_each_input_of_a_model_has_its_own_columns(frame):
    left, right = cynn.Input(2), cynn.Input(2)
    model = cynn.Model([left, right], cynn.Linear(4, 1)(cynn.concatenate([left, right])))
    other = {"c": COLUMNS["b"], "d": COLUMNS["a"]}
    cynn.Trainer(model, cynn.Huber(), cynn.Adam()).step([frame(COLUMNS), frame(other)], Y)
    reordered = [frame(dict(reversed(columns.items()))) for columns in (COLUMNS, other)]
    np.testing.assert_array_equal(model.predict(reordered), model.predict([X, X[:, ::-1]]))


@pytest.mark.parametrize(
    "values",
    [
        [datetime.datetime(2020, 1, day) for day in range(1, 5)],
        [datetime.date(2020, 1, day) for day in range(1, 5)],
        [datetime.timedelta(days) for days in range(4)],
        ["1", "2", "3", "4"],
    ],
)
def test_columns_that_are_not_numbers_are_named(frame, values):
    table, trainer = frame({"a": COLUMNS["a"], "when": values}), create_trainer(2)
    for call in (
        lambda: trainer.network.predict(table),
        lambda: trainer.step(table, X),
        lambda: trainer.fit(X, table),
        lambda: cynn.Standardize.from_data(table),
        lambda: cynn.Standardize.from_data(table["when"]),
    ):
        with pytest.raises(ValueError, match=r"'when'|real numbers"):
            call()
    with pytest.raises(ValueError, match=r"\['when'\] of x"):
        trainer.network.predict(table)


def test_dates_in_an_object_array_are_refused():
    with pytest.raises(ValueError, match="real numbers"):
        cynn.Linear(2, 1).predict([[np.datetime64("2020-01-01"), 1.0]])


def test_masked_values_are_refused_at_any_depth():
    masked, trainer = np.ma.masked_equal(X, 4), create_trainer(2)
    for rows in masked, list(masked), tuple(masked), [list(row) for row in masked]:
        for x, y in (rows, X), (X, rows):
            with pytest.raises(ValueError, match="masked"):
                trainer.step(x, y)
    assert trainer.steps == 0


@pytest.mark.parametrize("dtype", [bool, np.uint8, float])
def test_indicator_columns_are_left_as_they_are(frame, dtype, rng):
    rare, numbers = (np.arange(500) == 7).astype(dtype), rng.normal(5, 3, 500)
    table = frame({"rare": rare, "number": numbers})
    scaled = cynn.Standardize.from_data(table).predict(table)
    np.testing.assert_array_equal(scaled[:, 0], rare)
    assert scaled[:, 1].std() == pytest.approx(1, 1e-5)


def test_standardize_reads_two_series_by_label():
    series = pytest.importorskip("pandas").Series
    layer = cynn.Standardize(series({"a": 1.0, "b": 2.0}), series({"b": 4.0, "a": 3.0}))
    assert layer.std.tolist() == [3, 4]


@pytest.mark.parametrize("row_count", [1, 3000])
def test_mixed_numeric_columns_are_read_exactly(row_count):
    pandas = pytest.importorskip("pandas")
    index = np.arange(row_count)
    columns = {"time": 1_700_000_001 + index, "flag": index % 2 == 0, "value": np.float32(index)}
    actual = cynn.Identity().astype(np.float64).predict(pandas.DataFrame(columns))
    assert np.array_equal(actual, np.column_stack([*columns.values()]))
