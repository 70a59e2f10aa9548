"""Every use that the estimators make of cynn's private interfaces."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cynn
from cynn import seeding
from cynn.layers.copying import Rebuild

type Array = NDArray[Any]

_seed_lock = threading.RLock()


def list_layers(network: cynn.Layer) -> list[cynn.Layer]:
    """Return `network` and every layer nested in it."""
    return [layer for _, layer in network._list_layers()]


def list_trainable_names(network: cynn.Layer) -> list[str]:
    """Return the keys of ``network.parameters()`` whose layers are trainable."""
    layers = dict(network._list_layers())
    return [name for name in network.parameters() if layers[name[: name.rfind(".") + 1]].trainable]


def replace_last_layer(
    model: cynn.Model, replace: Callable[[cynn.Layer], list[cynn.Layer]]
) -> cynn.Model:
    """Return `model` with its last call made to other layers, unless that is an operator's."""
    config, targets = model._get_graph_config(), [step.target for step in model._program.steps]
    if not targets or not isinstance(targets[-1], str) or targets.count(targets[-1]) > 1:
        return model
    index = int(targets[-1])
    layers = replace(config["layers"][index])
    if layers == [config["layers"][index]]:
        return model
    config["layers"][index] = cynn.Sequential(*layers)
    return cynn.Model._from_config(config)


def skip_initialization(dtype: np.dtype[Any]) -> AbstractContextManager[None]:
    """Make new layers start with zero weights of `dtype`, without drawing random numbers."""
    return Rebuild(dtype)


@contextmanager
def override_seed(seed: int) -> Iterator[None]:
    """Seed every ``rng=None``, then put the global generator back as it was."""
    with _seed_lock:
        previous = seeding.get_generator(None)
        try:
            cynn.manual_seed(seed)
            yield
        finally:
            cynn.manual_seed(previous)


def scale_loss(
    loss: cynn.Loss, value_scale: float, gradient_scale: float, max_value: float = np.inf
) -> cynn.Loss:
    """Scale the value and the gradient of `loss`, and clip a cross-entropy's value."""
    loss._scales = value_scale, gradient_scale, max_value
    return loss


def configure_trainer(trainer: cynn.Trainer, loss: cynn.Loss, alpha: float) -> None:
    """Select scikit-learn's formulas, which a pickled Trainer does not keep.

    A batch's objective is ``(sum(weights * losses) + alpha / 2 * sum(W**2)) / sum(weights)``.
    """
    trainer._options.l2, trainer._options.divide_by_weights = alpha, True
    trainer._objective.terms[0].loss._scales = loss._scales
    if isinstance(trainer.optimizer, cynn.Adam):
        trainer.optimizer._raw_eps = True  # eps is added before the bias correction


def run_batches(
    trainer: cynn.Trainer, x: Array, y: Array, weights: Array | None, order: Array, bounds: Array
) -> float:
    """Step on each ``order[bounds[i]:bounds[i + 1]]``. Return the sum of loss times row count."""
    arrays = [x, y] if weights is None else [x, y, weights]
    return trainer._run_batches(arrays, (False,), order, bounds, np.ones(len(bounds)))


def set_learning_rate(optimizer: cynn.Optimizer, learning_rate: float) -> None:
    """scikit-learn's velocity includes the rates at which it accumulated; cynn's does not."""
    for state in optimizer._state.values():
        if "velocity" in state and learning_rate:
            state["velocity"] *= optimizer.lr / learning_rate
    optimizer.lr = learning_rate


def save_training_state(
    network: cynn.Layer, optimizer: cynn.Optimizer | None
) -> Callable[[], None]:
    """Return a function that restores both in place, so that live views and plans stay valid."""
    settings = [(layer, layer._settings) for layer in list_layers(network)]
    arrays = list(network.state().values())
    if optimizer is not None:
        learning_rate = optimizer.lr
        arrays += [array for state in optimizer._state.values() for array in state.values()]
    copies = [array.copy(order="K") for array in arrays]

    def restore_state() -> None:
        for array, saved in zip(arrays, copies, strict=True):
            array[...] = saved
        for layer, saved_settings in settings:
            layer._restore(saved_settings)
        if optimizer is not None:
            optimizer.lr = learning_rate

    return restore_state
