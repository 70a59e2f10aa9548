"""Full-batch L-BFGS on live parameter arrays, through SciPy (extra ``lbfgs``)."""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cynn.arguments import validate_integer, validate_real
from cynn.extras import require

type Array = NDArray[np.floating]
type LossAndGradients = Callable[[], tuple[float, Sequence[Array]]]

_LINE_SEARCH_FAILED = 2  # SciPy's status


class LbfgsResult(NamedTuple):
    """The outcome of `minimize_lbfgs`."""

    loss: float  # at the parameters that were left
    iteration_count: int
    evaluation_count: int
    converged: bool  # a tolerance was met, as opposed to a limit or a failed line search
    message: str


@cache
def _get_blas_controller() -> Any:
    """Scanning the loaded libraries takes milliseconds. Call it after importing SciPy."""
    return require("threadpoolctl", "lbfgs").ThreadpoolController().select(user_api="blas")


class _SingleThreadedBlas:
    """Keeps BLAS workers from spinning on the cores that the network's OpenMP threads use.

    The limit is process-wide, so the last of several overlapping calls restores it.
    """

    def __init__(self) -> None:
        self.lock, self.user_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.user_count:
                self.limiter = _get_blas_controller().limit(limits=1)
            self.user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.user_count -= 1
            if not self.user_count:
                self.limiter.restore_original_limits()


_single_threaded_blas = _SingleThreadedBlas()


class _FlatObjective:
    """The loss as a function of one float64 vector. It records the best finite point."""

    def __init__(self, parameters: Sequence[Array], evaluate: LossAndGradients) -> None:
        self.parameters, self.evaluate = parameters, evaluate
        self.offsets = np.cumsum([0, *(array.size for array in parameters)]).tolist()
        self.initial_point, self.gradient = np.empty(self.offsets[-1]), np.empty(self.offsets[-1])
        self.gradient_views = self.split_vector(self.gradient)
        for view, array in zip(self.split_vector(self.initial_point), parameters, strict=True):
            view[...] = array
        self.best_point, self.best_loss = self.initial_point, math.inf
        self.rejection_loss: float | None = None

    def split_vector(self, vector: Array) -> list[Array]:
        """Return a view for each parameter, transposed if that is, so that copies are linear."""
        return [
            vector[start : start + array.size].reshape(
                array.shape, order="F" if array.flags.f_contiguous else "C"
            )
            for array, start in zip(self.parameters, self.offsets, strict=False)
        ]

    def assign_parameters(self, point: Array) -> None:
        with np.errstate(over="ignore"):  # a trial point may exceed the float32 range
            for array, view in zip(self.parameters, self.split_vector(point), strict=True):
                array[...] = view

    def __call__(self, point: Array) -> tuple[float, Array]:
        self.assign_parameters(point)
        loss, gradients = self.evaluate()
        shapes = [gradient.shape for gradient in gradients]
        if shapes != (expected := [array.shape for array in self.parameters]):
            raise ValueError(f"the gradients have shapes {shapes}, expected {expected}")
        for view, gradient in zip(self.gradient_views, gradients, strict=True):
            view[...] = gradient
        loss = float(loss)
        if not (math.isfinite(loss) and np.isfinite(self.gradient).all()):
            if self.rejection_loss is None:
                raise FloatingPointError(
                    f"the loss ({loss:g}) or a gradient is not finite at the initial parameters"
                )
            # SciPy stops at NaN or infinity, but backtracks from a loss above every iterate's.
            return self.rejection_loss, np.zeros_like(self.gradient)
        if self.rejection_loss is None:
            self.rejection_loss = loss + abs(loss) + 1
        if loss <= self.best_loss:
            self.best_point, self.best_loss = point, loss  # SciPy passes a new array each time
        return loss, self.gradient


def minimize_lbfgs(
    parameters: Sequence[Array],
    compute_loss_and_gradients: LossAndGradients,
    *,
    max_iterations: int,
    max_evaluations: int | None = None,
    history_size: int = 10,
    gradient_tolerance: float = 0.0,
    loss_tolerance: float = 0.0,
) -> LbfgsResult:
    """Minimize a deterministic loss by changing `parameters` in place.

    It leaves the iterate with the lowest finite loss, or the initial values if anything raises.
    With the default tolerances it runs until rounding prevents progress, whatever the loss's scale.

    Parameters
    ----------
    parameters : sequence of numpy.ndarray
        Writable float32 or float64 arrays that do not overlap.
    compute_loss_and_gradients : callable
        Returns the loss, and a gradient for each parameter, at the parameters' current values.
        It may reuse its gradient arrays. A non-finite result makes the line search backtrack.
    max_iterations : int
    max_evaluations : int, optional
        Checked after each iteration.
    history_size : int
        The number of correction pairs. Each takes 16 bytes per parameter element.
    gradient_tolerance : float
        Stop when no gradient element exceeds this in magnitude.
    loss_tolerance : float
        Stop when an iteration lowers the loss by at most ``loss_tolerance * max(abs(loss), 1)``.

    Returns
    -------
    LbfgsResult

    Raises
    ------
    FloatingPointError
        If the loss or a gradient is not finite at the initial parameters.
    """
    if max_evaluations is None:
        max_evaluations = sys.maxsize
    options = {
        "maxiter": validate_integer("max_iterations", max_iterations, 1, sys.maxsize),
        "maxfun": validate_integer("max_evaluations", max_evaluations, 1, sys.maxsize),
        "maxcor": validate_integer("history_size", history_size, 1, 10_000),
        "gtol": validate_real("gradient_tolerance", gradient_tolerance, 0),
        "ftol": validate_real("loss_tolerance", loss_tolerance, 0),
    }
    if not any(array.size for array in parameters):
        raise ValueError("L-BFGS needs at least one trainable parameter")
    optimize = require("scipy.optimize", "lbfgs")
    objective = _FlatObjective(parameters, compute_loss_and_gradients)
    try:
        with _single_threaded_blas:
            result = optimize.minimize(
                objective, objective.initial_point, method="L-BFGS-B", jac=True, options=options
            )
        # After a failed line search, SciPy's result may not be a point with a finite loss.
        is_iterate = result.status != _LINE_SEARCH_FAILED and result.fun != objective.rejection_loss
        objective.assign_parameters(result.x if is_iterate else objective.best_point)
    except BaseException:
        objective.assign_parameters(objective.initial_point)
        raise
    loss = float(result.fun) if is_iterate else objective.best_loss
    return LbfgsResult(loss, result.nit, result.nfev, bool(result.success), result.message)
