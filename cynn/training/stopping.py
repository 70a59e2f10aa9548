"""Early stopping."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.arguments import validate_choice, validate_integer
from cynn.layers.base import Layer


class EarlyStoppingState:
    """The best epoch so far, its loss and a copy of the network's state. Checkpoints store it."""

    def __init__(
        self,
        loss: float = math.inf,
        epoch: int | None = None,
        state: dict[str, NDArray[Any]] | None = None,
    ) -> None:
        self.loss, self.epoch, self.state = loss, epoch, state or {}

    def record_if_best(self, network: Layer, loss: float, epoch: int) -> None:
        """Record `network` if `loss` is the lowest so far. NaN never is."""
        if loss < self.loss:
            # One dict update, which neither a signal nor another thread can split.
            vars(self).update(loss=loss, epoch=epoch, state=copy_state(network))

    def restore(self, network: Layer) -> None:
        assign_state(network, self.state)


def copy_state(network: Layer) -> dict[str, NDArray[Any]]:
    return {name: np.array(value) for name, value in network.state().items()}


def assign_state(network: Layer, state: Mapping[str, NDArray[Any]]) -> None:
    """Copy `state` into `network`. A KeyboardInterrupt is raised only once all of it is there."""
    views = network.state()
    try:
        for name, value in state.items():
            views[name][...] = value
    except KeyboardInterrupt:
        assign_state(network, state)
        raise


class StoppingRule:
    """The history entry that early stopping follows, and for how many epochs it may not improve.

    `default_modes` has each history entry, with "min", "max" or None for a user's function.
    """

    def __init__(
        self,
        max_stale_epochs: int,
        monitor: str | None,
        mode: str | None,
        default_modes: Mapping[str, str | None],
    ) -> None:
        self.max_stale_epochs = validate_integer("patience", max_stale_epochs)
        if monitor is None:
            monitor = "val_loss" if "val_loss" in default_modes else "loss"
        self.monitor = validate_choice("monitor", monitor, default_modes)
        mode = default_modes[monitor] if mode is None else mode
        if mode is None:
            raise ValueError(f'monitor={monitor!r} requires monitor_mode="min" or "max"')
        self.mode = validate_choice("monitor_mode", mode, ["min", "max"])

    def get_loss(self, results: Mapping[str, float]) -> float:
        """Return the monitored value, negated if higher is better."""
        return results[self.monitor] if self.mode == "min" else -results[self.monitor]


def __getattr__(name: str) -> type[EarlyStoppingState]:
    """Resolve the class name in estimator pickles from cynn 0.1.0."""
    if name == "Best":
        return EarlyStoppingState
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
