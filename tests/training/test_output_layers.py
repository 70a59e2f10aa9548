"""A loss never misreads the network's last layer."""

import numpy as np
import parts
import pytest

import cynn

X, Y = parts.blobs()


@pytest.mark.parametrize(
    ("head", "loss", "y"),
    [
        (cynn.Softmax, cynn.CrossEntropy(), Y),
        (cynn.Sigmoid, cynn.BinaryCrossEntropy(), np.eye(3)[Y]),
    ],
)
def test_a_loss_on_logits_refuses_probabilities(head, loss, y):
    network = cynn.Sequential(parts.mlp(), head(), cynn.Identity())
    for prediction in network.forward(X), network.predict(X), network.freeze(4).predict(X)[:]:
        for call in loss, loss.gradient:
            with pytest.raises(ValueError, match=rf"takes logits.*{head.__name__}"):
                call(prediction, y)
    logits = network[0].forward(X)
    assert loss(logits, y) == pytest.approx(cynn.Trainer(network, loss, cynn.SGD(0)).step(X, y))


def test_log_probabilities_by_hand_equal_the_step():
    network, loss = cynn.Sequential(parts.mlp(), cynn.LogSoftmax()), cynn.CrossEntropy()
    stepped = network.astype(np.float32)
    network.backward(X, loss.gradient(network.forward(X), Y))
    network.update(cynn.SGD(1))
    cynn.Trainer(stepped, loss, cynn.SGD(1)).step(X, Y)
    np.testing.assert_allclose(network[0][0].weight, stepped[0][0].weight, atol=1e-5)


@pytest.mark.parametrize(
    ("head", "loss"),
    [
        (cynn.Standardize(50, 10).inverse(), cynn.Poisson()),
        (cynn.Softplus(), cynn.Poisson()),
        (cynn.Softmax(), cynn.BinaryCrossEntropy()),
    ],
)
def test_a_last_layer_in_other_units_is_refused(head, loss):
    network, y = cynn.Sequential(parts.mlp(), head), np.eye(3)[Y]
    trainer = cynn.Trainer(network, loss, cynn.Adam())
    for call in (
        trainer.step,
        trainer.fit,
        trainer.evaluate,
        lambda x, y: loss(network.forward(x), y),
    ):
        with pytest.raises(ValueError, match=f"{loss.name} takes"):
            call(X, y)


class LogCosh(cynn.Loss):
    def _forward(self, prediction, y):
        return np.log(np.cosh(prediction - y)).sum(1)

    def _backward(self, prediction, y):
        return np.tanh(prediction - y)


@pytest.mark.parametrize("rows", [1, 2, 90])
def test_a_python_loss_takes_one_dimensional_targets(rows):
    x, y, network = X[:rows], Y[:rows] / 2, parts.mlp(outputs=1)
    expected = np.log(np.cosh(network.predict(x)[:, 0] - y)).mean()
    trainer = cynn.Trainer(network, LogCosh(), cynn.SGD(0))
    actual = trainer.step(x, y), trainer.evaluate(x, y)["loss"], LogCosh()(network.predict(x), y)
    assert actual == pytest.approx([expected] * 3, 1e-5)
