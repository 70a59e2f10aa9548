import numpy as np
import pytest

import cynn

pytest.importorskip("sklearn")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

from scipy import sparse  # noqa: E402
from sklearn import neural_network  # noqa: E402

from cynn.sklearn import MLPRegressor, NetworkRegressor  # noqa: E402

RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(90, 12)) * (RNG.random((90, 12)) < 0.3)
X, WEIGHTS = sparse.csr_array(DENSE), RNG.uniform(0, 3, 90)
TASKS = {
    "binary": ("MLPClassifier", DENSE.sum(1) > 0, {}),
    "multiclass": ("MLPClassifier", DENSE[:, :3].argmax(1), {"early_stopping": True}),
    "multilabel": ("MLPClassifier", 1 * (DENSE[:, :3] > 0), {}),
    "linear": ("MLPRegressor", DENSE[:, :2], {"hidden_layer_sizes": ()}),
    "poisson": ("MLPRegressor", RNG.poisson(2, (90, 2)), {"loss": "poisson"}),
}
SETTINGS = {"batch_size": 40, "max_iter": 3, "alpha": 0.5, "random_state": 0}
SOLVERS = ["adam", "sgd", "lbfgs"]


@pytest.fixture
def forbid_densifying(monkeypatch):
    for matrix_type in sparse.csr_array, sparse.csc_array:

        def convert_labels_only(matrix, toarray=matrix_type.toarray):
            assert matrix.shape[1] != X.shape[1], "X was densified"
            return toarray(matrix)

        monkeypatch.setattr(matrix_type, "toarray", convert_labels_only)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["", "weighted"])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("task", TASKS)
def test_fit_matches_scikit_learn_without_densifying(task, solver, weights, forbid_densifying):
    class_name, y, extra = TASKS[task]
    settings = SETTINGS | {"hidden_layer_sizes": (6, 5), "solver": solver} | extra
    actual, expected = (
        getattr(module, class_name)(**settings).fit(X, y, weights)
        for module in (cynn.sklearn, neural_network)
    )
    assert actual.loss_ == pytest.approx(expected.loss_, 1e-9)
    method = "predict_proba" if class_name == "MLPClassifier" else "predict"
    for x in X, X.tocsc(), X[:1], sparse.csr_array(DENSE[:2] + 1), X.astype(int):
        np.testing.assert_allclose(
            getattr(actual, method)(x), getattr(expected, method)(x), 1e-7, 1e-9
        )


def test_sparse_and_dense_batches_share_optimizer_and_dropout():
    settings = SETTINGS | {"dropout": 0.2, "batch_norm": True, "batch_size": 89}
    actual, expected = MLPRegressor(**settings), MLPRegressor(**settings)
    for x in X, DENSE, X:
        actual.partial_fit(x, WEIGHTS)
        expected.partial_fit(DENSE, WEIGHTS)
    np.testing.assert_allclose(actual.predict(X), expected.predict(DENSE), atol=1e-7)


def build_frozen_stem(feature_count, output_count):
    stem = cynn.Sequential(cynn.Linear(feature_count, 5, bias=False).astype(float), cynn.Tanh())
    stem.trainable = False
    return cynn.Sequential(stem, cynn.Linear(5, output_count).astype(float))


def build_standardized(feature_count, output_count):
    return cynn.Sequential(
        cynn.Standardize(np.ones(feature_count), 2),
        cynn.Linear(feature_count, output_count),
        cynn.Standardize([1.5], [0.1]).inverse(),
    ).astype(float)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("build_network", [build_frozen_stem, build_standardized])
def test_custom_network_matches_dense_fit(build_network, solver):
    actual, expected = (
        NetworkRegressor(build_network, solver=solver, **SETTINGS).fit(x, WEIGHTS).predict(x)
        for x in (X, DENSE)
    )
    np.testing.assert_allclose(actual, expected, 1e-9)
