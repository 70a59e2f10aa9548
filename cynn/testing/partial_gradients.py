"""Check a compiled layer when only some of its gradients are requested.

`backward` requests all of them. Training requests no input gradient from the first layer, and a
Jacobian no parameter gradients. What is not requested is not bound, so a layer that writes it
crashes the process: these checks run in a forked child.
"""

import faulthandler
import multiprocessing
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from cynn.layers.activations import LeakyReLU
from cynn.layers.base import Layer
from cynn.layers.containers import Sequential
from cynn.structure import SINGLE
from cynn.training.losses import MeanSquaredError
from cynn.training.optimizers import SGD
from cynn.training.trainer import Trainer

_RELATIVE_TOLERANCE = 1e-8  # of the largest gradient element, in float64


def _is_third_party_compiled(layer: Layer) -> bool:
    owner = next(kind for kind in type(layer).__mro__ if "_get_requirements" in vars(kind))
    return not owner.__module__.startswith("cynn.")


def _is_close(actual: list[Any], expected: list[Any]) -> bool:
    scale = max(1.0, *(abs(array).max() for array in expected))
    return all(
        np.allclose(a, b, 0, _RELATIVE_TOLERANCE * scale)
        for a, b in zip(actual, expected, strict=True)
    )


def _check_input_gradients(layer: Layer, x: Any) -> bool:
    layer.set_train_mode(False)
    structure, out = layer._input_structure, layer.forward(x)
    shapes = structure.unflatten([array.shape[1:] for array in layer._read_inputs(x)])
    expected, actual = layer.backward(x, out), layer.freeze(shapes).vjp(x, out)
    return _is_close(structure.flatten(actual, "x"), structure.flatten(expected, "x"))


def _check_parameter_gradients(layer: Layer, x: Any) -> bool:
    # A last layer that computes the identity keeps the loss from replacing one of `layer`'s.
    network = Sequential(layer, LeakyReLU(1)) if layer._output_structure == SINGLE else layer
    network.set_train_mode(True)
    network.trainable = True
    reference, loss = network.astype(np.float64), MeanSquaredError()
    structure = network._output_structure
    outputs = structure.flatten(reference.forward(x), "the output")
    targets = [np.cos(y) for y in outputs]
    reference.clear_grad()
    gradients = list(map(loss.gradient, outputs, targets, strict=True))
    reference.backward(x, structure.unflatten(gradients))
    reference.update(SGD(1))
    Trainer(network, loss, SGD(1), rng=0).step(x, structure.unflatten(targets))
    return _is_close([*network.parameters().values()], [*reference.parameters().values()])


def _run_child(check: Callable[[Layer, Any], bool], layer: Layer, x: Any, pipe: Connection) -> None:
    faulthandler.disable()
    try:
        pipe.send("" if check(layer, x) else "gives other values")
    except Exception as error:
        pipe.send(f"raises {error!r}")


def check_partial_gradients(layer: Layer, x: Any) -> None:
    """Raise AssertionError unless each combination agrees with `backward`. `layer` is float64."""
    layers = [inner for _, inner in layer._list_layers()]
    names = [inner.name for inner in layers if _is_third_party_compiled(inner)]
    checks = {}
    if names and not any(inner._is_python for inner in layers):
        checks["requires_parameter_grads"] = _check_input_gradients
    if names and layer.parameters():
        checks["requires_input_grad"] = _check_parameter_gradients
    context = multiprocessing.get_context("fork")
    for flag, check in checks.items():
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_run_child, args=(check, layer, x, sender))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child.start()  # cynn runs a forked child on one thread
        child.join()
        failure = receiver.recv() if receiver.poll() else f"crashes (exit code {child.exitcode})"
        if failure:
            raise AssertionError(
                f"{' or '.join(names)} {failure} when context.{flag} is false: run_backward must "
                "compute only the gradients that are requested"
            )
