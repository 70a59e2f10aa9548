"""`check_gradients` accepts correct layers and detects injected faults."""

import numpy as np
import pytest
from hypothesis import given

import cynn
from cynn.testing import NotSmooth, check_gradients, inputs


class Gain(cynn.Layer):
    def __init__(self, features, fault=None):
        self.fault = fault
        self.add_parameter("gain", np.linspace(1, 2, features))

    def _forward(self, x):
        if self.fault == "writes to x":
            x *= self.gain
            return x
        self.calls = 0
        return x * self.gain

    def _backward(self, x, next_grad):
        grad, total = next_grad * self.gain, (x * next_grad).sum(0)
        self.calls += 1
        if self.fault == "wrong sign":
            grad = -grad
        if self.fault == "missing batch mean":
            total *= len(x)
        if self.fault == "skipped tail":
            grad[:, 16:] = 0
        if self.fault == "stateful backward":
            total *= self.calls
        if self.fault == "NaN":
            total[3] = np.nan
        return grad, {"gain": total}


@given(inputs((17,)))
def test_check_gradients_accepts_correct_layer(x):
    check_gradients(Gain(17), x)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong sign", r"x\[0, 0\] in gain is -?\d.* but -?\d"),
        ("missing batch mean", r"gain\[0\]"),
        ("skipped tail", r"x\[\d, 16\]"),
        ("writes to x", "changed its input"),
        ("stateful backward", "second backward"),
        ("NaN", r"gain\[3\] in gain is nan"),
    ],
)
def test_check_gradients_detects_fault(fault, message, rng):
    with pytest.raises(AssertionError, match=message):
        check_gradients(Gain(17, fault), rng.normal(size=(1, 17)))


def test_nondifferentiable_point_raises_not_smooth():
    with pytest.raises(NotSmooth, match="kink"):
        check_gradients(cynn.ReLU(), np.array([[1.0, 0, 2]] * 3))


def test_check_gradients_supports_stochastic_layer(rng):
    class Noise(cynn.Layer):
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def _forward(self, x):
            self.factor = self.rng.normal(size=x.shape)
            return x * self.factor

        def _backward(self, x, next_grad):
            return next_grad * self.factor

    check_gradients(Noise(), rng.normal(size=(3, 2)))
