"""Assigned weights, failed fits, warm starts and pickles from cynn 0.1.0."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import cynn

pytest.importorskip("sklearn")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

from scipy import sparse  # noqa: E402
from sklearn import datasets, neural_network  # noqa: E402

from cynn.sklearn import MLPClassifier, MLPRegressor  # noqa: E402

X = np.random.default_rng(0).normal(size=(120, 5))
Y = X[:, 0] * X[:, 1]
SETTINGS = {"hidden_layer_sizes": (9, 7), "max_iter": 5, "batch_size": 40, "random_state": 0}


def fit_regressor(module=cynn.sklearn, **settings):
    return module.MLPRegressor(**SETTINGS | settings).fit(X, Y)


@pytest.mark.parametrize("name", ["coefs_", "intercepts_"])
def test_assignment_leaves_earlier_arrays_unchanged(name):
    model = fit_regressor()
    expected, saved = model.predict(X), getattr(model, name)
    setattr(model, name, [np.zeros_like(array) for array in saved])
    assert not np.allclose(model.predict(X), expected)
    setattr(model, name, saved)
    np.testing.assert_array_equal(model.predict(X), expected)

    item = getattr(model, name)[1]
    getattr(model, name)[1] = np.zeros_like(item)
    assert not np.allclose(model.predict(X), expected)
    getattr(model, name)[1] = item
    np.testing.assert_array_equal(model.predict(X), expected)


def test_held_lists_behave_as_in_scikit_learn():
    predictions = []
    for module in cynn.sklearn, neural_network:
        model = fit_regressor(module)
        weights, biases = model.coefs_, model.intercepts_
        weights[0] = weights[0] / 2
        biases[0] = biases[0] + 1
        weights[0][1] = 0
        weights[1] *= 3
        model.coefs_ = [array + 0.1 for array in weights]
        weights[2] = weights[2] * 0  # no longer the model's list
        biases[2][...] = 5
        predictions.append(model.predict(X))
    np.testing.assert_allclose(*predictions)


def test_assignment_of_wrong_shape_changes_nothing():
    model = fit_regressor()
    expected = model.predict(X)
    with pytest.raises(ValueError, match="shapes"):
        model.coefs_ = [np.zeros((5, 9)), np.zeros((9, 7)), np.zeros((1, 7))]
    np.testing.assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_diverged_fit_restores_model_and_optimizer(method, convert):
    model = fit_regressor(solver="sgd", warm_start=True, dropout=0.1, batch_norm=True)
    expected, y = copy.deepcopy(model), Y.copy()
    y[-1] = 1e200  # in the last batch, after two updates
    with pytest.raises(ValueError, match="non-finite"):
        getattr(model.set_params(shuffle=False), method)(convert(X), y)
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    for estimator in model, expected:
        estimator.set_params(shuffle=True).partial_fit(X, Y)
    assert (model.loss_curve_, model.t_) == (expected.loss_curve_, expected.t_)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [({"solver": "sgd", "learning_rate_init": 1}, 30), ({"solver": "lbfgs"}, 1e200)],
)
def test_diverged_warm_start_restores_history(settings, scale):
    model = fit_regressor(warm_start=True, activation="identity")
    expected = model.predict(X), list(model.loss_curve_)
    with pytest.raises(ValueError, match="non-finite"):
        model.set_params(max_iter=100, **settings).fit(X, scale * Y)
    np.testing.assert_equal((model.predict(X), model.loss_curve_), expected)


def test_failed_first_partial_fit_does_not_record_classes():
    model = MLPClassifier()
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X * np.nan, Y > 0, classes=[False, True])
    assert list(model.partial_fit(X, X[:, :3].argmax(1), classes=[0, 1, 2]).classes_) == [0, 1, 2]


@pytest.mark.parametrize("settings", [{"activation": "tanh"}, {"solver": "sgd", "alpha": 1.0}])
def test_set_params_reaches_warm_start_as_in_scikit_learn(settings):
    actual, expected = (
        fit_regressor(module, warm_start=True).set_params(**settings).fit(X, Y).loss_curve_
        for module in (cynn.sklearn, neural_network)
    )
    assert actual == pytest.approx(expected)


def test_set_params_adds_and_removes_dropout_and_batch_norm():
    model = fit_regressor(warm_start=True).set_params(dropout=0.2, batch_norm=True).fit(X, Y)
    assert isinstance(model.network_[1], cynn.BatchNorm) and model.network_[3].p == 0.2
    expected = model.predict(X)
    model.set_params(dropout=0.0, batch_norm=False, learning_rate_init=1e-12).fit(X, Y)
    assert len(model.network_) == 5
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-8)


def test_warm_start_rejects_other_layer_sizes():
    with pytest.raises(ValueError, match="hidden_layer_sizes"):
        fit_regressor(warm_start=True).set_params(hidden_layer_sizes=(4, 7)).fit(X, Y)


@pytest.mark.parametrize("settings", [{"learning_rate_init": 1e-12}, {"epsilon": 1e12}])
def test_set_params_reaches_partial_fit(settings):
    model = fit_regressor()
    expected = model.predict(X)
    model.set_params(**settings).partial_fit(X, Y)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-8)


def test_changed_loss_reaches_partial_fit():
    actual, expected = (
        fit_regressor(module).set_params(loss="poisson")
        for module in (cynn.sklearn, neural_network)
    )
    expected.out_activation_ = "exp"
    del expected._optimizer
    losses = [model.partial_fit(X, abs(Y)).loss_ for model in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1])


def test_warm_start_with_early_stopping_keeps_new_training():
    x, y = datasets.load_digits(return_X_y=True)
    histories = []
    for module in cynn.sklearn, neural_network:
        model = module.MLPClassifier(
            (16,), warm_start=True, early_stopping=True, max_iter=1, random_state=0
        ).set_params(learning_rate_init=0.02)
        for _ in range(25):
            model.fit(x[:400] / 16, y[:400])
        histories.append(model.loss_curve_)
    assert histories[0] == pytest.approx(histories[1])


@pytest.mark.parametrize(("estimator_type", "y"), [(MLPRegressor, Y), (MLPClassifier, Y > 0)])
def test_nan_validation_score_is_no_improvement(estimator_type, y):
    class NanAfterFirstEpoch(estimator_type):
        def _compute_outputs(self, X):
            return super()._compute_outputs(X) * (np.nan if self.n_iter_ > 1 else 1)

    settings = SETTINGS | {"early_stopping": True, "n_iter_no_change": 2}
    model = NanAfterFirstEpoch(**settings | {"max_iter": 50}).fit(X, y)
    expected = estimator_type(**settings | {"max_iter": 1}).fit(X, y)
    assert model.n_iter_ == 4 and np.isnan(model.validation_scores_[1:]).all()
    assert model.best_validation_score_ == expected.best_validation_score_
    np.testing.assert_array_equal(model.coefs_[0], expected.coefs_[0])


@pytest.mark.parametrize(
    ("name", "method"), [("classifier", "predict_proba"), ("regressor", "predict")]
)
def test_released_early_stopping_pickle_resumes(name, method):
    path = Path(__file__).parents[1] / "data" / "released" / f"{name}_early_stopping.pickle"
    with np.load(path.with_suffix(".npz")) as arrays:
        expected = dict(arrays)
    x, y = expected["x"], expected["y"]
    model = pickle.loads(path.read_bytes())
    np.testing.assert_allclose(getattr(model, method)(x), expected["output"], atol=1e-9)
    model.set_params(early_stopping=False).partial_fit(x, y)
    actual = getattr(model, method)(x)
    np.testing.assert_allclose(actual, expected["output_after_partial_fit"], atol=1e-7)
    model = pickle.loads(path.read_bytes()).set_params(warm_start=True).fit(x, y)
    np.testing.assert_allclose(model.loss_curve_, expected["loss_curve_after_warm_start"], 1e-6)
