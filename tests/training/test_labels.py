import copy

import numpy as np
import parts
import pytest
from parts import fit
from reference import assert_same_state

pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")

X = parts.blobs(60)[0]
Y = np.repeat([0, 1, 2], [10, 30, 20])

CLASS_WEIGHT_FORMS = {
    "pandas Series": lambda: 1 / pd.Series(Y).value_counts(),
    "float labels": lambda: 1 / pd.Series(Y.astype(float)).value_counts(),
    "categorical labels": lambda: 1 / pd.Series(Y, dtype="category").value_counts(),
    "MultiIndex": lambda: 1 / pd.DataFrame({"y": Y}).value_counts(),
    "one column": lambda: (1 / pd.Series(Y).value_counts()).to_frame(),
    "two columns": lambda: (1 / pd.Series(Y).value_counts()).reset_index(),
    "polars": lambda: pl.Series("y", Y).value_counts(sort=True).with_columns(
        count=1 / pl.col("count")
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", CLASS_WEIGHT_FORMS)
def test_class_weights_are_read_by_label(form):
    actual = parts.trainer()
    expected = copy.deepcopy(actual)
    fit(actual, X, Y, class_weight=CLASS_WEIGHT_FORMS[form]())
    fit(expected, X, Y, class_weight=[1 / 10, 1 / 30, 1 / 20])
    assert_same_state(actual.network, expected.network)


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        (pl.Series(Y).value_counts()["count"], "labels first"),
        (pd.Series([1, 2], index=[1, 1]), "label 1 twice"),
        (pd.Series([1, 2], index=["cat", "dog"]), "label of class_weight"),
        (pd.Series([1, -2]), r"class_weight\[1\]"),
        (pd.Series([1, None]), r"class_weight\[1\]"),
    ],
)
def test_invalid_class_weights(class_weight, message):
    with pytest.raises(ValueError, match=message):
        fit(parts.trainer(), X, Y, class_weight=class_weight)


def test_permuted_row_labels_are_refused():
    x, y, weights = pd.DataFrame(X), pd.Series(Y), pd.Series(1.0 + Y)
    trainer = parts.trainer()
    for name, call in [
        ("y", lambda: fit(trainer, x, y[::-1])),
        ("y", lambda: trainer.evaluate(x[::-1], y)),
        ("y", lambda: fit(trainer, X, Y, validation=(x, y[::-1]))),
        ("y", lambda: fit(trainer, [(x, y[::-1])])),
        ("sample_weight", lambda: fit(trainer, x, y, sample_weight=weights[::-1])),
        ("sample_weight", lambda: fit(trainer, X, y, sample_weight=weights[::-1])),
    ]:
        with pytest.raises(ValueError, match=f"index of {name} .* different order"):
            call()
    assert trainer.steps == 0


def test_equal_or_unrelated_row_labels_pair_by_position():
    trainer, x = parts.trainer(), pd.DataFrame(X, index=np.arange(60)[::-1] * 2)
    expected = trainer.evaluate(X, Y)
    for y in pd.Series(Y, index=x.index), pd.Series(Y), pl.Series(Y):
        assert trainer.evaluate(x, y) == expected
