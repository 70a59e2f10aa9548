import inspect
import pickle

import numpy as np
import pytest

import cynn

pytest.importorskip("sklearn")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

from scipy import sparse  # noqa: E402
from sklearn import datasets, model_selection, neural_network, pipeline, preprocessing  # noqa: E402
from sklearn.utils.estimator_checks import parametrize_with_checks  # noqa: E402

from cynn.sklearn import MLPClassifier, MLPRegressor  # noqa: E402

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 5))
TASKS = {
    "binary": ("MLPClassifier", np.where(X[:, 0] > 0, "yes", "no"), {}),
    "multiclass": ("MLPClassifier", X[:, :3].argmax(1), {}),
    "multilabel": ("MLPClassifier", 1 * (X[:, :3] > 0), {}),
    "regression": ("MLPRegressor", X[:, 0] * X[:, 1], {}),
    "multi-output": ("MLPRegressor", X[:, :3] ** 2, {}),
    "poisson": ("MLPRegressor", RNG.poisson(np.exp(X[:, :2] / 2)), {"loss": "poisson"}),
}
SETTINGS = [
    {},
    {"shuffle": False, "alpha": 1.0, "activation": "logistic", "epsilon": 1e-2},
    {"solver": "sgd", "learning_rate": "invscaling", "activation": "tanh"},
    {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.1, "n_iter_no_change": 2},
    {"solver": "sgd", "nesterovs_momentum": False, "early_stopping": True, "n_iter_no_change": 3},
    {"solver": "lbfgs", "alpha": 0.5, "max_iter": 8},
]


def create_estimator_pair(class_name, **settings):
    settings = {"hidden_layer_sizes": (9, 7), "batch_size": 50, "max_iter": 20} | settings
    return [
        getattr(module, class_name)(**settings, random_state=0)
        for module in (cynn.sklearn, neural_network)
    ]


@parametrize_with_checks([MLPClassifier(max_iter=100), MLPRegressor(max_iter=100)])
def test_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("class_name", ["MLPClassifier", "MLPRegressor"])
def test_signatures_match_scikit_learn(class_name):
    cynn_model, sklearn_model = (
        inspect.signature(type(estimator)).parameters
        for estimator in create_estimator_pair(class_name)
    )
    assert all(
        (p.default, p.kind) == (cynn_model[name].default, cynn_model[name].kind)
        for name, p in sklearn_model.items()
    )
    assert list(cynn_model)[:3] == list(sklearn_model)[:3]


@pytest.mark.parametrize("weights", [None, RNG.uniform(0, 3, 120)], ids=["", "weighted"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("task", TASKS)
def test_fit_matches_scikit_learn(task, settings, weights):
    class_name, y, extra = TASKS[task]
    cynn_model, sklearn_model = (
        estimator.fit(X, y, weights)
        for estimator in create_estimator_pair(class_name, **settings, **extra)
    )
    for name in [name for name in vars(sklearn_model) if name.endswith("_") and name[0] != "_"]:
        actual, expected = getattr(cynn_model, name), getattr(sklearn_model, name)
        if name in ("coefs_", "intercepts_"):
            actual, expected = (np.concatenate(arrays, None) for arrays in (actual, expected))
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, 1e-6, 1e-9, err_msg=name)
        else:
            np.testing.assert_equal(actual, expected, name)
    method = "predict_proba" if class_name == "MLPClassifier" else "predict"
    np.testing.assert_allclose(
        getattr(cynn_model, method)(X), getattr(sklearn_model, method)(X), 1e-6, 1e-9
    )
    assert cynn_model.score(X, y) == pytest.approx(sklearn_model.score(X, y))


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_loss_clipping_matches_scikit_learn(load):
    cynn_model, sklearn_model = (
        estimator.fit(*load(return_X_y=True))
        for estimator in create_estimator_pair("MLPClassifier")
    )
    assert cynn_model.loss_curve_ == pytest.approx(sklearn_model.loss_curve_, 1e-3)


def test_partial_fit_warm_start_and_assigned_weights():
    cynn_model, sklearn_model = create_estimator_pair("MLPClassifier")
    y = TASKS["multiclass"][1]
    for model in cynn_model, sklearn_model:
        model.partial_fit(X, y, classes=[0, 1, 2])
        model.coefs_ = [weight / 2 for weight in model.coefs_]
        model.intercepts_[0] = np.ones(9)
        model.coefs_[1][0] = 0
    cynn_model = pickle.loads(pickle.dumps(cynn_model))
    for model in cynn_model, sklearn_model:
        model.partial_fit(X[y > 0], y[y > 0])
        model.set_params(warm_start=True, max_iter=3).fit(X, y)
    assert cynn_model.loss_curve_ == pytest.approx(sklearn_model.loss_curve_)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sparse_input_and_float32(solver):
    x, y = (X * (X > 0)).astype(np.float32), TASKS["multiclass"][1]
    dense, other = (
        create_estimator_pair("MLPClassifier", solver=solver)[0].fit(data, y)
        for data in (x, sparse.csc_array(x))
    )
    # The sparse product sums in another order. test_sparse_input.py compares in float64.
    actual = other.predict_proba(sparse.coo_array(x))
    np.testing.assert_allclose(actual, dense.predict_proba(x), rtol=0, atol=1e-4)
    assert dense.coefs_[0].dtype == dense.predict_proba(x).dtype == actual.dtype == np.float32


def test_reordered_columns():
    table = pytest.importorskip("pandas").DataFrame(X[:, :2], columns=["a", "b"])
    with pytest.raises(ValueError, match="same order"):
        MLPRegressor(max_iter=1).fit(table, X[:, 2]).predict(table[["b", "a"]])


def test_dropout_batch_norm_and_class_weight_options():
    y = 1 * (X[:, 0] > 1)
    options = {
        "activation": "gelu",
        "dropout": 0.2,
        "batch_norm": True,
        "batch_size": 17,
        "random_state": 0,
    }
    weighted = MLPClassifier(class_weight={0: 1, 1: 5}, **options).fit(X, y)
    assert weighted.loss_curve_ == MLPClassifier(**options).fit(X, y, 1 + 4 * y).loss_curve_
    np.testing.assert_allclose(
        weighted.network_.freeze(5).predict(X), weighted.predict_proba(X)[:, 1:]
    )
    assert weighted.predict(X)[y == 1].all() and not weighted.predict(X)[X[:, 0] < 0].any()


def test_failed_fit_preserves_fitted_model():
    model = MLPClassifier(max_iter=2).fit(X, TASKS["binary"][1])
    before = model.predict(X)
    with pytest.raises(ValueError):
        model.set_params(class_weight={"absent": 1}).fit(X, TASKS["multiclass"][1])
    np.testing.assert_array_equal(model.predict(X), before)


def test_grid_search_in_two_processes():
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), MLPClassifier(random_state=0))
    search = model_selection.GridSearchCV(steps, {"mlpclassifier__alpha": [1e-4, 1]}, n_jobs=2)
    assert search.fit(*datasets.load_wine(return_X_y=True)).best_score_ > 0.95
