import numpy as np
import pytest

pytest.importorskip("sklearn")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

from cynn.sklearn import MLPClassifier, MLPRegressor  # noqa: E402

X = np.random.default_rng(0).normal(size=(20, 2))
Y = X[:, 0]
DATES = np.datetime64("2020-01-01", "ms") + np.arange(20) * np.timedelta64(1, "D")


@pytest.fixture(params=["pandas", "polars"])
def library(request):
    return pytest.importorskip(request.param)


def test_column_names_are_checked(library):
    table = library.DataFrame({"a": X[:, 0], "b": X[:, 1]})
    model = MLPRegressor(max_iter=1, warm_start=True).fit(table, Y)
    assert list(model.feature_names_in_) == ["a", "b"]
    for method, arguments in (model.predict, ()), (model.fit, (Y,)), (model.partial_fit, (Y,)):
        with pytest.raises(ValueError, match="same order"):
            method(table[["b", "a"]], *arguments)
        with pytest.raises(ValueError, match="missing:\n- b"):
            method(table[["a"]], *arguments)


@pytest.mark.parametrize("values", [DATES, DATES - DATES[0]], ids=["datetime", "timedelta"])
def test_temporal_column_is_rejected_by_name(library, values):
    table = library.DataFrame({"a": Y, "time": values})
    model = MLPRegressor(max_iter=1).fit(library.DataFrame({"a": Y, "time": Y}), Y)
    with pytest.raises(ValueError, match=r"\['time'\] of X"):
        model.predict(table)
    with pytest.raises(ValueError, match=r"\['time'\] of X"):
        model.fit(table[["time"]], Y)
    with pytest.raises(ValueError, match=r"\['time'\] of y"):
        model.fit(X, table["time"])


@pytest.mark.parametrize("x", [DATES[:, None], [[date, 1.5] for date in DATES]])
def test_temporal_array_is_rejected(x):
    with pytest.raises(ValueError, match=r"\[0\] of X hold dates"):
        MLPRegressor().fit(x, Y)


@pytest.mark.parametrize("convert", [np.ma.asarray, list])
@pytest.mark.parametrize("name", ["X", "y", "sample_weight"])
@pytest.mark.parametrize("estimator_type", [MLPClassifier, MLPRegressor])
def test_masked_values_are_rejected(estimator_type, name, convert):
    arguments = {"X": X, "y": 1 * (Y > 0), "sample_weight": np.ones(20)}
    masked = np.ma.array(arguments[name], mask=False)
    model = estimator_type(max_iter=1).fit(**arguments | {name: convert(masked)})
    masked[3] = np.ma.masked
    with pytest.raises(ValueError, match=f"{name} has masked values"):
        model.fit(**arguments | {name: convert(masked)})
    if name == "X":
        with pytest.raises(ValueError, match="X has masked values"):
            model.predict(convert(masked))


@pytest.mark.parametrize("labels", [(7, 3), ("b", "a"), ("1", "0")])
def test_class_weight_is_read_by_label(labels):
    y = np.where(Y > 0, *labels)
    model = MLPClassifier(max_iter=2, random_state=0)
    expected = model.fit(X, y, np.where(Y > 0, 5, 1)).loss_curve_
    model.set_params(class_weight={labels[0]: 5, labels[1]: 1})
    assert model.fit(X, y).loss_curve_ == expected


def test_class_weight_series_is_rejected_as_in_scikit_learn():
    weights = pytest.importorskip("pandas").Series({1: 5, 0: 1})
    with pytest.raises(ValueError, match="class_weight"):
        MLPClassifier(class_weight=weights).partial_fit(X, 1 * (Y > 0), classes=[0, 1])
