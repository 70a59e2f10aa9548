import numpy as np
import pytest

import cynn
from cynn.testing import NotSmooth, check_gradients


class Affine(cynn.Layer):
    """(x + shift) * gain, whose initial parameters hide both faults."""

    def __init__(self, fault=None, trained=True):
        self.fault = fault
        self.add_parameter("gain", np.ones(5), trained=trained)
        self.add_parameter("shift", np.zeros(5))

    def _forward(self, x):
        return (x + self.shift) * self.gain

    def _backward(self, x, next_grad):
        shifted = x if self.fault == "missing shift" else x + self.shift
        sums = {"gain": (shifted * next_grad).sum(0), "shift": (next_grad * self.gain).sum(0)}
        grad = next_grad if self.fault == "missing gain" else next_grad * self.gain
        return grad, {name: sums[name] for name in self.parameters()}


@pytest.mark.parametrize(
    ("fault", "trained"), [("missing gain", True), ("missing gain", False), ("missing shift", True)]
)
def test_fault_hidden_by_initial_parameters_is_detected(fault, trained, rng):
    with pytest.raises(AssertionError, match="perturbed parameters"):
        check_gradients(Affine(fault, trained), rng.normal(size=(4, 5)))


def test_checked_layer_is_unchanged(rng):
    layer = Affine().astype(np.float64)
    check_gradients(layer, rng.normal(size=(4, 5)))
    assert (layer.gain == 1).all() and not layer.shift.any() and not layer.grad_gain.any()


def test_perturbation_stays_in_parameter_domain(rng):
    class Root(cynn.Layer):
        def __init__(self):
            self.add_parameter("value", np.full(3, 1.01))

        def _forward(self, x):
            return x * np.sqrt(self.value - 1)

        def _backward(self, x, next_grad):
            root = np.sqrt(self.value - 1)
            return next_grad * root, {"value": (next_grad * x / (2 * root)).sum(0)}

    check_gradients(Root(), rng.normal(size=(4, 3)))


def test_layer_that_is_not_trainable_passes(rng):
    network = cynn.Sequential(cynn.Linear(3, 4), cynn.Tanh(), cynn.Linear(4, 2))
    network[0].trainable = False
    check_gradients(network, rng.normal(size=(4, 3)))


class Log(cynn.Layer):
    def __init__(self, factor=1.0):
        self.factor = factor

    def _forward(self, x):
        return np.log(x)

    def _backward(self, x, next_grad):
        return self.factor * next_grad / x


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e-3, 1, 1e9])
def test_step_follows_element_magnitude(scale, rng):
    x = scale * rng.uniform(0.5, 2, (4, 3))
    check_gradients(Log(), x)
    for factor in 0, 1.0001:
        with pytest.raises(AssertionError, match="central differences"):
            check_gradients(Log(factor), x)


@pytest.mark.parametrize(
    ("mean", "std", "target_mean", "target_std"),
    [([1e5, 0.01], [1e4, 0.001], 1e3, 140), ([1.7e9, 0], [20, 1e-6], 0, 1), (0, [1, 1], 5.4e6, 10)],
    ids=["table", "timestamps", "offset targets"],
)
def test_network_in_physical_units_passes(mean, std, target_mean, target_std, rng):
    table = rng.normal(mean, std, (200, 2))
    network = cynn.Sequential(
        cynn.Standardize.from_data(table),
        cynn.Linear(2, 32),
        cynn.Tanh(),
        cynn.Linear(32, 1),
        cynn.Standardize([target_mean], [target_std]).inverse(),
    )
    check_gradients(network, table[:8])


def test_elements_that_are_zero_or_tiny_pass():
    x = np.array([[0, 1e-300, 1e-12, 1.0]] * 3)
    check_gradients(cynn.Sequential(cynn.Linear(4, 3), cynn.Sigmoid()), x)


class LogCosh(cynn.Loss):
    def __init__(self, factor=1.0):
        self.factor = factor

    def _forward(self, prediction, y):
        return np.log(np.cosh(prediction - y)).sum(1)

    def _backward(self, prediction, y):
        return self.factor * np.tanh(prediction - y)


@pytest.mark.parametrize(
    "loss_type",
    [LogCosh, cynn.MeanSquaredError, cynn.Huber, cynn.BinaryCrossEntropy, cynn.Poisson],
)
def test_correct_loss_passes(loss_type, rng):
    prediction = rng.normal(size=(6, 3)).astype(np.float32)
    check_gradients(loss_type(), prediction, rng.uniform(size=(6, 3)))


def test_loss_with_labels_passes(rng):
    check_gradients(cynn.CrossEntropy(), rng.normal(size=(4, 3)), [0, 2, 1, 1])


def test_wrong_loss_fails(rng):
    with pytest.raises(AssertionError, match=r"prediction\[0, 0\] in LogCosh"):
        check_gradients(LogCosh(1 / 3), *rng.normal(size=(2, 6, 3)))


def test_loss_at_kink_is_not_smooth():
    class Hinge(cynn.Loss):
        def _forward(self, prediction, y):
            return np.maximum(prediction - y, 0).sum(1)

        def _backward(self, prediction, y):
            return 1.0 * (prediction > y)

    with pytest.raises(NotSmooth):
        check_gradients(Hinge(), [[1.0, 2.0]], [[1.0, 0.0]])


def test_targets_are_required_for_losses_only():
    with pytest.raises(ValueError, match="without y"):
        check_gradients(LogCosh(), np.ones((3, 2)))
    with pytest.raises(ValueError, match="with y"):
        check_gradients(cynn.Tanh(), np.ones((3, 2)), np.ones((3, 2)))


class Double(cynn.Layer):
    def __init__(self, derivative):
        self.derivative = derivative

    def _forward(self, x):
        return 2 * x

    def _backward(self, x, next_grad):
        return self.derivative * next_grad


def create_product_and_sum(keys, derivative=2):
    """Two inputs and two outputs, in lists or in dicts."""

    def pack_values(*values):
        return list(values) if keys == (0, 1) else dict(zip(keys, values, strict=True))

    a, b = cynn.Input(3), cynn.Input(3)
    return cynn.Model(pack_values(a, b), pack_values(a * b, (a + Double(derivative)(b)).sum(1)))


@pytest.mark.parametrize("row_count", [1, 4])
@pytest.mark.parametrize(("keys", "name"), [((0, 1), r"x\[1\]"), (("a", "b"), r"x\['b'\]")])
def test_several_inputs_and_outputs(keys, name, row_count, rng):
    arrays = list(rng.normal(size=(2, row_count, 3)))
    x = arrays if keys == (0, 1) else dict(zip(keys[::-1], arrays, strict=True))
    check_gradients(create_product_and_sum(keys), x)
    with pytest.raises(AssertionError, match=name + r"\[0, 0\]"):
        check_gradients(create_product_and_sum(keys, 1), x)


@pytest.mark.parametrize("row_count", [1, 4])
def test_list_of_rows_is_one_batch(row_count, rng):
    check_gradients(cynn.BatchNorm(3), list(rng.normal(size=(row_count, 3))))
