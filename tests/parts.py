"""Networks, data and Python subclasses shared by several test files."""

import re

import numpy as np

import cynn


def mlp(*hidden_layers, inputs=4, outputs=3):
    return cynn.Sequential(cynn.Linear(inputs, 8), *hidden_layers, cynn.Linear(8, outputs))


def trainer(network=None, loss=None, optimizer=None, **options):
    network = mlp(cynn.BatchNorm(8), cynn.ReLU(), cynn.Dropout(0.2)) if network is None else network
    return cynn.Trainer(
        network, loss or cynn.CrossEntropy(), optimizer or cynn.Adam(0.01), **options
    )


def blobs(rows=90, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % 3
    return (rng.normal(size=(rows, 4)) + 3 * np.eye(4)[y]).astype(np.float32), y


class Dense(cynn.Layer):
    """Linear, in Python, with a buffer that depends on the batch size."""

    def __init__(self, inputs, outputs):
        self.add_parameter("weight", np.sin(np.arange(inputs * outputs)).reshape(outputs, inputs))
        self.add_parameter("bias", np.zeros(outputs))

    def _resize(self, batch_size):
        self.buffer = np.empty((batch_size, len(self.bias)), self.dtype)

    def _forward(self, x):
        return np.add(x @ self.weight.T, self.bias, out=self.buffer)

    def _backward(self, x, next_grad):
        return next_grad @ self.weight, {"weight": next_grad.T @ x, "bias": next_grad.sum(0)}


class LogLoss(cynn.Loss):
    def _forward(self, prediction, y):
        return np.log(np.exp(prediction).sum(1)) - prediction[np.arange(len(y)), y]

    def _backward(self, prediction, y):
        return np.exp(prediction) / np.exp(prediction).sum(1, keepdims=True) - np.eye(3)[y]


class Momentum(cynn.Optimizer):
    def __init__(self, lr, momentum=0.9):
        super().__init__(lr)
        self.momentum = momentum

    def _update(self, value, grad, state):
        state["velocity"] = self.momentum * state.get("velocity", 0) + grad
        value -= self.lr * state["velocity"]


def python_trainer():
    net = mlp(Dense(8, 8), cynn.Dropout(0.1))
    return trainer(net, LogLoss(), Momentum(0.001), clip_norm=3)


def fit(trainer, x=None, y=None, **options):
    return trainer.fit(*(blobs() if x is None else (x, y)), verbose=False, **options)


def extract_snippets(page, language="python"):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
