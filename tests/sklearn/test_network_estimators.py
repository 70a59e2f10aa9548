import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cynn

pytest.importorskip("sklearn")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

from sklearn import base, model_selection, pipeline, preprocessing  # noqa: E402
from sklearn.utils.estimator_checks import parametrize_with_checks  # noqa: E402

from cynn.sklearn import MLPRegressor, NetworkClassifier, NetworkRegressor  # noqa: E402

X = np.random.default_rng(0).normal(size=(120, 4))
LABELS = {
    "binary": np.where(X[:, 0] > 0, "yes", "no"),
    "multiclass": X[:, :3].argmax(1),
    "multilabel": 1 * (X[:, :3] > 0),
}


def build_network(feature_count, output_count, width=32, dropout=0, dtype=np.float32):
    return cynn.Sequential(
        cynn.Linear(feature_count, width),
        cynn.ReLU(),
        *([cynn.Dropout(dropout)] if dropout else []),
        cynn.Linear(width, output_count),
    ).astype(dtype)


@parametrize_with_checks(
    [
        NetworkClassifier(build_network),
        NetworkRegressor(build_network),
    ]
)
def test_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("task", LABELS)
def test_final_activation_does_not_change_fit(task, dtype, solver):
    x = X.astype(np.float32)

    def fit_classifier(build):
        settings = {"solver": solver, "learning_rate_init": 0.03, "max_iter": 30}
        return NetworkClassifier(build, random_state=0, **settings).fit(x, LABELS[task])

    def build_nested(layer_type, *counts):
        *layers, last = build_network(*counts, dtype=dtype)
        return cynn.Sequential(*layers, cynn.Sequential(last, layer_type()))

    expected = fit_classifier(partial(build_network, dtype=dtype))
    assert expected.score(X, LABELS[task]) > 0.9 and expected.network_.dtype == dtype
    for layer_type in cynn.Softmax, cynn.LogSoftmax, cynn.Sigmoid:
        actual = fit_classifier(partial(build_nested, layer_type))
        np.testing.assert_array_equal(actual.predict_proba(X), expected.predict_proba(X))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_regressor_trains_on_standardized_targets(solver):
    x, y = 1e4 + 128 * X, 1e6 + 1024 * X[:, 0]

    def build(*counts):
        output_scaler = cynn.Standardize([1e6], [1024]).inverse()
        return cynn.Sequential(cynn.Standardize(1e4, 128), build_network(*counts), output_scaler)

    model, reference = (
        NetworkRegressor(function, solver=solver, max_iter=10, random_state=0)
        for function in (build, build_network)
    )
    expected = reference.fit(X, X[:, 0]).predict(X)
    np.testing.assert_allclose((model.fit(x, y).predict(x) - 1e6) / 1024, expected, atol=1e-8)
    assert model.loss_ == pytest.approx(reference.loss_)
    with pytest.raises(ValueError, match="Standardize"):
        model.set_params(loss="poisson").fit(x, y)


def test_regressor_keeps_final_sigmoid():
    def build(feature_count, output_count):
        return cynn.Sequential(cynn.Linear(feature_count, output_count), cynn.Sigmoid())

    y = 1 / (1 + np.exp(-3 * X[:, 0]))
    assert NetworkRegressor(build, solver="lbfgs", random_state=0).fit(X, y).score(X, y) > 0.999


def test_random_state_seeds_layers_without_using_global_generator():
    expected_weight = cynn.Linear(3, 3).weight
    cynn.manual_seed(0)
    build, y = partial(build_network, dropout=0.3), LABELS["multiclass"]

    def fit_losses(seed):
        return NetworkClassifier(build, max_iter=3, random_state=seed).fit(X, y).loss_curve_

    losses = fit_losses(1)
    fit_losses(None)
    np.testing.assert_array_equal(cynn.Linear(3, 3).weight, expected_weight)
    assert fit_losses(1) == losses != fit_losses(2)


def test_shared_network_is_not_trained():
    network = cynn.Linear(4, 1)
    expected = network.weight.copy()
    model = NetworkRegressor(lambda *_: network, max_iter=2).fit(X, X[:, 0])
    np.testing.assert_array_equal(network.weight, expected)
    assert not np.array_equal(model.network_[0].weight, expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda *_: None, r"build_network\(4, 1\) must return a cynn.Layer"),
        (lambda *_: cynn.Linear(4, 2), r"shape \(2,\), expected \(1,\)"),
        (partial(build_network, dropout=0.1), "dropout needs"),
    ],
)
def test_unusable_network_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        NetworkClassifier(build, solver="lbfgs").fit(X, LABELS["binary"])


def test_lbfgs_leaves_exact_batch_norm_statistics():
    model = MLPRegressor(solver="lbfgs", batch_norm=True, max_iter=5).fit(X, X[:, 0])
    hidden, batch_norm = model.network_[0].predict(X), model.network_[1]
    np.testing.assert_allclose(batch_norm.running_mean, hidden.mean(0), 1e-9, 1e-12)
    np.testing.assert_allclose(batch_norm.running_var, hidden.var(0), 1e-9)


def test_pipeline_grid_search_clone_and_pickle():
    y = LABELS["multiclass"]
    classifier = NetworkClassifier(build_network, learning_rate_init=0.03, random_state=0)
    builders = [partial(build_network, width=1), partial(build_network, dropout=0.1)]
    search = model_selection.GridSearchCV(
        pipeline.make_pipeline(preprocessing.StandardScaler(), classifier),
        {"networkclassifier__build_network": builders},
        cv=2,
    ).fit(X, y)
    assert search.best_index_ == 1 and search.best_score_ > 0.85
    expected = search.best_estimator_[-1]
    scaled = search.best_estimator_[0].transform(X)
    assert base.clone(expected).fit(scaled, y).loss_curve_ == expected.loss_curve_
    actual = pickle.loads(pickle.dumps(expected))
    assert actual.partial_fit(X, y).loss_ == expected.partial_fit(X, y).loss_


def test_mixed_table_example(python):
    pytest.importorskip("pandas")
    output = python((Path(__file__).parents[2] / "examples" / "mixed_table.py").read_text())
    accuracy, baseline = map(float, re.findall(r"([\d.]+)%", output))
    assert accuracy > 92 and baseline < 65
