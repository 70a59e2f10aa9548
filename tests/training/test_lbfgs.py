import numpy as np
import pytest

import cynn
from cynn.training.lbfgs import minimize_lbfgs

optimize = pytest.importorskip("scipy.optimize")
threadpoolctl = pytest.importorskip("threadpoolctl")


def create_rosenbrock(scale=1.0):
    point = np.array([-1.2, 1.0, 0.5])
    return point, lambda: (scale * optimize.rosen(point), [scale * optimize.rosen_der(point)])


@pytest.mark.parametrize("scale", [1, 1e-12])
def test_default_tolerances_do_not_depend_on_loss_scale(scale):
    point, evaluate = create_rosenbrock(scale)
    result = minimize_lbfgs([point], evaluate, max_iterations=200)
    np.testing.assert_allclose(point, 1, atol=1e-6)
    assert result.loss == evaluate()[0]


def test_options_reach_scipy():
    point, evaluate = create_rosenbrock()
    options = {"maxcor": 2, "gtol": 1e-2, "ftol": 1e-4}
    expected = optimize.minimize(
        optimize.rosen, point, jac=optimize.rosen_der, method="L-BFGS-B", options=options
    )
    result = minimize_lbfgs(
        [point],
        evaluate,
        max_iterations=200,
        history_size=2,
        gradient_tolerance=1e-2,
        loss_tolerance=1e-4,
    )
    assert result[:4] == (expected.fun, expected.nit, expected.nfev, True)
    np.testing.assert_array_equal(point, expected.x)


def test_parameters_may_have_any_layout(rng):
    parameters = [np.zeros((3, 4)).T, np.zeros((2, 3, 4)).transpose(2, 0, 1), np.zeros(())]
    targets = [rng.normal(size=array.shape) for array in parameters]

    def evaluate():
        errors = [array - target for array, target in zip(parameters, targets, strict=True)]
        return sum((error**2).sum() for error in errors) / 2, errors

    minimize_lbfgs(parameters, evaluate, max_iterations=10)
    for array, target in zip(parameters, targets, strict=True):
        np.testing.assert_allclose(array, target)


@pytest.mark.parametrize("invalid_loss", [np.nan, np.inf, -np.inf])
def test_line_search_backtracks_from_non_finite_loss(invalid_loss):
    point = np.array([0.01])

    def evaluate():
        if point[0] <= 0:
            return invalid_loss, [np.ones(1)]
        return 1000 * point[0] - np.log(point[0]), [1000 - 1 / point]

    minimize_lbfgs([point], evaluate, max_iterations=50)
    assert point[0] == pytest.approx(1e-3)


def test_non_finite_initial_loss_raises():
    with pytest.raises(FloatingPointError, match="initial parameters"):
        minimize_lbfgs([np.ones(2)], lambda: (np.nan, [np.ones(2)]), max_iterations=5)


def test_wrong_gradient_shape_raises():
    with pytest.raises(ValueError, match=r"shapes \[\(1,\)\], expected \[\(2,\)\]"):
        minimize_lbfgs([np.ones(2)], lambda: (1.0, [np.ones(1)]), max_iterations=5)


def test_interrupt_restores_parameters_and_blas_threads():
    point, evaluate = create_rosenbrock()
    initial_point, thread_counts = point.copy(), []
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")

    def evaluate_until_interrupt():
        thread_counts.append({library["num_threads"] for library in blas.info()})
        if len(thread_counts) == 6:
            raise KeyboardInterrupt
        return evaluate()

    with blas.limit(limits=2):
        expected = blas.info()
        with pytest.raises(KeyboardInterrupt):
            minimize_lbfgs([point], evaluate_until_interrupt, max_iterations=50)
        assert blas.info() == expected
    assert set.union(*thread_counts) <= {1}
    np.testing.assert_array_equal(point, initial_point)


def test_float32_network_reaches_small_loss():
    network = cynn.Sequential(cynn.Linear(1, 16), cynn.Tanh(), cynn.Linear(16, 1))
    x = np.linspace(-1, 1, 64, dtype=np.float32)[:, None]
    y, loss = np.sin(3 * x), cynn.MeanSquaredError()

    def evaluate():
        network.clear_grad()
        value, gradient = loss.compute(network.forward(x), y)
        network.backward(x, gradient)
        return value, list(network.gradients().values())

    parameters = list(network.parameters().values())
    result = minimize_lbfgs(parameters, evaluate, max_iterations=300, history_size=50)
    assert result.loss == evaluate()[0] < 1e-4  # float32 rounding stops it near 1e-5
