"""Run a loss or an optimizer that is written in Python, and check what it returns."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cynn.engine.parameter import Parameter
from cynn.engine.python_operation import PythonContext, PythonOperation
from cynn.engine.requirements import OpContext, Requirements
from cynn.engine.schedule import Role
from cynn.layers.base import Layer
from cynn.layers.python_layer import validate_result

if TYPE_CHECKING:
    from cynn.training.losses import Loss
    from cynn.training.optimizers import Optimizer

Array = NDArray[Any]


def _evaluate_loss(loss: Loss, x: Array, y: Array) -> tuple[Array, Array]:
    losses = loss._forward(x.copy(), y.copy())
    return (
        validate_result(f"the losses from {loss.name}", losses, (len(x),), np.float64),
        validate_result(
            f"the gradient from {loss.name}", loss._backward(x.copy(), y.copy()), x.shape, x.dtype
        ),
    )


def _accepts_targets(loss: Loss, x: Array, y: Array) -> bool:
    try:
        with np.errstate(all="ignore"):
            _evaluate_loss(loss, x[[0, -1]], y[[0, -1]])
    except Exception:
        return False
    return True


def compute_loss(loss: Loss, x: Array, y: Array, weights: Array | None) -> tuple[float, Array]:
    """Return the weighted sum of the rows' losses, and each row's weighted gradient."""
    if y.shape != x.shape and y.size == x.size:
        # One output with 1-d targets. A loss may expect either shape, and `x - y` would broadcast.
        expects_column = loss._expects_target_column
        if expects_column is None:
            expects_column = loss._expects_target_column = not _accepts_targets(
                loss, x, y
            ) and _accepts_targets(loss, x, y.reshape(x.shape))
        y = y.reshape(x.shape) if expects_column else y
    losses, gradient = _evaluate_loss(loss, x, y)
    if weights is None:
        return float(losses.sum()), gradient
    weights = weights.ravel()
    return float(losses @ weights), np.ascontiguousarray((gradient.T * weights).T)


def _convert_to_integers(loss: Loss, y: Array) -> Array:
    """A plan stores targets in the network's dtype, which rounds large integers."""
    bit_count = np.finfo(y.dtype).nmant + 1
    if (abs(y) >= 2.0**bit_count).any():
        raise ValueError(
            f"the integer targets of {loss.name} must be below 2**{bit_count} in magnitude in a "
            f"{y.dtype} network: pass them as floats, or use astype(np.float64)"
        )
    return y.astype(np.int64)


def get_loss_requirements(loss: Loss, op_context: OpContext, integer_targets: bool) -> Requirements:
    def forward(context: PythonContext) -> None:
        x, y, *weights = (
            context.read(Role.INPUT, shape, index)
            for index, shape in enumerate(op_context.input_shapes)
        )
        y = _convert_to_integers(loss, y) if integer_targets else y
        total, gradient = compute_loss(loss, x, y, weights[0] if weights else None)
        context.write(Role.OUTPUT, gradient)
        context.add_loss(total)

    return Requirements(
        op_context.width,
        accumulator_size=1,
        lock=loss._loss_lock,
        implementation=PythonOperation(forward),
    )


def update_parameters(
    optimizer: Optimizer, entries: list[tuple[Layer, Parameter, Array]], scale: float, rate: float
) -> bool:
    """All parameters change or, after an exception or a result that is not finite, none."""
    results = []
    original_rate = optimizer.lr
    try:
        for layer, parameter, total in entries:
            value, optimizer.lr = parameter.value.copy(), rate * layer.lr_scale
            state = copy.deepcopy(optimizer._state.get((layer, parameter.name), {}))
            if optimizer._update(value, parameter.view(total) * scale, state) is not None:  # type: ignore[func-returns-value]
                raise ValueError(f"{optimizer.name}'s _update must change `value` in place")
            results.append((value, state))
    finally:
        optimizer.lr = original_rate
    if not all(np.isfinite(value).all() for value, _ in results):
        return False
    for (layer, parameter, _), (value, state) in zip(entries, results, strict=True):
        parameter.value[...] = value
        optimizer._state[layer, parameter.name] = state
    return True
