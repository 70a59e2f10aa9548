"""Layers, losses and optimizers written in Python."""

import copy

import numpy as np
import parts
import pytest
from parts import fit
from reference import assert_close

import cynn

X, Y = parts.blobs()


def test_python_subclasses_match_builtin_classes():
    python_net = parts.mlp(parts.Dense(8, 8), cynn.Tanh()).astype(np.float64)
    compiled_net = parts.mlp(cynn.Linear(8, 8), cynn.Tanh()).astype(np.float64)
    for name, value in python_net.state().items():
        compiled_net.state()[name][...] = value
    options = {"epochs": 2, "rng": 0, "sample_weight": 1 + Y, "validation": 0.2}
    first = fit(parts.trainer(python_net, parts.LogLoss(), parts.Momentum(0.01)), **options)
    second = fit(parts.trainer(compiled_net, optimizer=cynn.SGD(0.01, momentum=0.9)), **options)
    assert first["val_loss"] == pytest.approx(second["val_loss"], 1e-10)
    assert_close(python_net.predict(X), compiled_net.predict(X), 1e-10)


@pytest.mark.parametrize(
    ("cls", "method"),
    [
        (parts.Dense, "_forward"),
        (parts.Dense, "_backward"),
        (parts.LogLoss, "_backward"),
        (parts.Momentum, "_update"),
    ],
)
def test_subclass_exceptions_propagate_and_preserve_state(cls, method, monkeypatch):
    trainer, error = parts.python_trainer(), OSError("raised by the subclass")
    fit(trainer)
    snapshot = copy.deepcopy(trainer)

    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(cls, method, fail)
        fit(trainer)
    assert caught.value is error
    assert fit(trainer) == fit(snapshot)


@pytest.mark.parametrize("result", [None, np.ones(3), (np.ones((90, 8)), {}), np.ones((90, 9))])
def test_invalid_backward_result_raises(result, monkeypatch):
    monkeypatch.setattr(parts.Dense, "_backward", lambda *_: result)
    with pytest.raises(ValueError, match="dense"):
        parts.python_trainer().step(X, Y)


def test_backward_can_read_layer_output():
    class PythonTanh(cynn.Layer):
        def _forward(self, x):
            return np.tanh(x)

        def _backward(self, x, next_grad):
            return next_grad * (1 - self.out**2)

    python_net = parts.mlp(PythonTanh())
    compiled_net = cynn.Sequential(
        copy.deepcopy(python_net[0]), cynn.Tanh(), copy.deepcopy(python_net[2])
    )
    out = python_net[1].forward(np.ones((90, 8)))
    for net in python_net, compiled_net:
        parts.trainer(net, optimizer=cynn.SGD(0.1)).step(X, Y)
    assert_close(python_net[0].weight, compiled_net[0].weight, 1e-5)
    assert python_net[1].out is out


def test_resize_hook_runs_only_when_batch_size_changes(monkeypatch):
    sizes, resize, layer = [], parts.Dense._resize, parts.Dense(4, 2)
    monkeypatch.setattr(parts.Dense, "_resize", lambda self, n: sizes.append(n) or resize(self, n))
    for rows in 5, 5, 7:
        layer.forward(X[:rows])
    layer.resize(7)
    assert sizes == [5, 7]


def test_overridden_forward_and_hidden_children_raise():
    class Overrides(cynn.Sequential):
        def forward(self, x):
            return 2 * super().forward(x)

    hidden_child_layer = parts.Dense(4, 3)
    hidden_child_layer.inner = cynn.Linear(1, 1)
    for net, message in (
        (Overrides(parts.mlp()), "overrides forward"),
        (hidden_child_layer, "'inner'"),
    ):
        with pytest.raises(ValueError, match=message):
            parts.trainer(net).step(X, Y)


class SquaredError(cynn.Loss):
    scale = 1

    def _forward(self, prediction, y):
        return self.scale * (prediction[:, 0] - y) ** 2

    def _backward(self, prediction, y):
        return 2 * self.scale * (prediction - y[:, None])


def test_standardised_integer_targets_are_not_rounded():
    net = cynn.Sequential(cynn.Linear(4, 1), cynn.Standardize(1, 3).inverse())
    trainer = parts.trainer(net, SquaredError(), cynn.SGD(0))
    assert trainer.step(X, Y) == trainer.step(X, Y.astype(float))


def test_loss_attributes_are_saved(tmp_path):
    trainer = parts.trainer(loss=SquaredError())
    trainer.loss.scale = 5
    cynn.save(trainer, tmp_path / "run")
    assert cynn.load(tmp_path / "run", SquaredError).loss.scale == 5


class MeanCentering(cynn.Layer):
    def __init__(self):
        self.views, self.limits = [self.add_parameter("mean", np.zeros(8), trained=False)], (0, 1)

    def _forward(self, x):
        if self.train_mode:
            self.views[0][...] = x.mean(0)
        return x - self.mean

    def _backward(self, x, next_grad):
        return next_grad


def test_running_statistics_are_copied_and_rolled_back():
    trainer = copy.deepcopy(parts.trainer(parts.mlp(MeanCentering())))
    trainer.step(X, Y)
    mean = trainer.network[1].mean.copy()
    with pytest.raises(ValueError, match=r"x\[0, 0\]"):
        trainer.step(X * np.nan, Y)
    assert mean.all() and (trainer.network[1].mean == mean).all()


@pytest.mark.parametrize("rows", [5, 90])
def test_predict_between_forward_and_backward(rows):
    class SavesInput(parts.Dense):
        def _forward(self, x):
            self.x = x
            return super()._forward(x)

        def _backward(self, x, next_grad):
            return super()._backward(self.x, next_grad * self.buffer)

    layer = SavesInput(4, 3)
    out = layer.forward(X)
    layer.predict(-X[:rows])
    layer.backward(X, np.ones((90, 3)))
    assert_close(layer.grad_weight, out.T @ X / 90, 1e-5)


def test_save_rejects_unserializable_state(tmp_path):
    late_parameter_layer, holder = parts.Dense(2, 2), parts.Dense(2, 2)
    late_parameter_layer.add_parameter("extra", 1)
    holder.inner = cynn.Linear(2, 2)
    for layer, message in (late_parameter_layer, "constructor"), (holder, "'inner'"):
        with pytest.raises(ValueError, match=message):
            cynn.save(layer, tmp_path / "layer")
    with pytest.raises(ValueError, match="constructor"):
        copy.deepcopy(late_parameter_layer)
    with pytest.raises(ValueError, match="container"):
        type("Doubles", (cynn.Sequential,), {"_forward": lambda self, x: 2 * x})()


def test_integer_targets_reach_a_loss_exactly_or_are_refused():
    class Recording(cynn.Loss):
        def _forward(self, prediction, y):
            self.first_target = y.flat[0]
            return prediction[:, 0]

        def _backward(self, prediction, y):
            return np.ones_like(prediction)

    x, y, loss = np.ones((2, 1)), np.full((2, 1), 2**24 + 1), Recording()
    with pytest.raises(ValueError, match=r"below 2\*\*24"):
        cynn.Trainer(cynn.Linear(1, 1), loss, cynn.Adam()).step(x, y)
    cynn.Trainer(cynn.Linear(1, 1).astype(np.float64), loss, cynn.Adam()).step(x, y)
    assert loss.first_target == 2**24 + 1
