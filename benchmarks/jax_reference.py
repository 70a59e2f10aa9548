"""A cynn network and its training step in JAX and optax, from the same weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, nn

ACTIVATIONS = {
    "ReLU": nn.relu, "Tanh": jnp.tanh, "Sigmoid": nn.sigmoid, "LeakyReLU": nn.leaky_relu,
    "ELU": nn.elu, "GELU": lambda x: nn.gelu(x, False), "Softplus": nn.softplus, "Swish": nn.silu,
    "HardSwish": nn.hard_swish, "Mish": nn.mish, "Flatten": lambda x: x.reshape(len(x), -1),
    "GlobalAvgPool": lambda x: x.mean(tuple(range(1, x.ndim - 1))),
}  # fmt: skip
LOSSES = {
    "CrossEntropy": optax.softmax_cross_entropy_with_integer_labels,
    "BinaryCrossEntropy": optax.sigmoid_binary_cross_entropy,
    "MeanSquaredError": optax.squared_error,
    "MeanAbsoluteError": lambda x, y: abs(x - y),
    "Huber": optax.huber_loss,
}


class Model(NamedTuple):
    apply: Callable  # (parameters, statistics, x) -> output; it updates `statistics` in place
    parameters: dict
    statistics: dict


def apply_layer(layer, name, parameters, statistics, x):
    class_name = type(layer).__name__
    if class_name == "Sequential":
        for index, child in enumerate(layer):
            x = apply_layer(child, f"{name}{index}.", parameters, statistics, x)
        return x
    if class_name == "Residual":
        return x + apply_layer(layer.body, f"{name}body.", parameters, statistics, x)
    if class_name in ACTIVATIONS:
        return ACTIVATIONS[class_name](x)
    if class_name == "Linear":
        return x @ parameters[name + "weight"] + parameters[name + "bias"]
    if class_name.endswith("Norm"):
        axes = -1 if class_name == "LayerNorm" else tuple(range(x.ndim - 1))
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        for key, batch in ((name + "running_mean", mean), (name + "running_var", variance)):
            if key in statistics:
                statistics[key] = 0.9 * statistics[key] + 0.1 * batch.ravel()
        normalized = (x - mean) * lax.rsqrt(variance + layer.eps)
        return normalized * parameters[name + "gamma"] + parameters[name + "beta"]
    config = layer.config()
    if class_name.startswith("Conv"):
        order = ("NHWC", "HWIO", "NHWC") if x.ndim == 4 else ("NWC", "WIO", "NWC")
        settings = {"dimension_numbers": order, "feature_group_count": layer.groups}
        out = lax.conv_general_dilated(
            x, parameters[name + "weight"], config["stride"], config["padding"], **settings
        )
        return out + parameters[name + "bias"]
    window = (1, *config["kernel_size"], 1)
    if class_name.startswith("Max"):
        return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
    return lax.reduce_window(x, 0.0, lax.add, window, window, "VALID") / np.prod(window)


def convert_weight(value):
    """Move PyTorch's leading (out, in) axes to the end, as (in, out)."""
    return np.moveaxis(value, (0, 1), (-1, -2)) if value.ndim > 1 else value


def convert_network(network):
    state = {name: jnp.array(convert_weight(value)) for name, value in network.state().items()}
    parameters = {name: state.pop(name) for name in network.parameters()}
    return Model(partial(apply_layer, network, ""), parameters, state)


def create_training_step(model, loss, cynn_optimizer):
    """Return `update(state, batch) -> (state, loss)` and the initial state."""
    config = cynn_optimizer.config()
    optimizer = {
        "Adam": lambda: optax.adam(config["lr"]),
        "AdamW": lambda: optax.adamw(config["lr"], weight_decay=config["weight_decay"]),
        "SGD": lambda: optax.sgd(config["lr"], config["momentum"] or None),
    }[cynn_optimizer.name]()

    def objective(parameters, statistics, x, y):
        statistics = dict(statistics)
        return LOSSES[loss.name](model.apply(parameters, statistics, x), y).mean(), statistics

    def update(state, batch):
        parameters, statistics, moments = state
        differentiate = jax.value_and_grad(objective, has_aux=True)
        (value, statistics), grads = differentiate(parameters, statistics, *batch)
        updates, moments = optimizer.update(grads, moments, parameters)
        return (optax.apply_updates(parameters, updates), statistics, moments), value

    return update, (model.parameters, model.statistics, optimizer.init(model.parameters))
