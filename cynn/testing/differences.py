"""Compare analytic gradients with central differences, at a step that suits each element."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]

_RELATIVE_STEP = 1e-5  # balances the truncation error, its square, against rounding, 1e-16 over it
_MAX_RELATIVE_STEP = 1e-2
_STEP_RATIO = 8
_MAX_REFINEMENTS = 10  # 8**10 takes a timestamp's step from hours to microseconds


class NotSmooth(ValueError):
    """Finite differences do not converge at this point: it is at a kink or a tie."""


class Variable(NamedTuple):
    name: str
    value: Array  # live: the function reads it
    gradient: Array  # of `scale` times the function
    scale: float = 1.0


class ScalarFunction:
    """``sum(compute_outputs() * weights)``. `name` and `context` appear in error messages."""

    def __init__(
        self, name: str, compute_outputs: Callable[[], Array], weights: Array, context: str = ""
    ) -> None:
        self.name, self.context = name, context
        self.compute_outputs, self.weights = compute_outputs, weights
        self.outputs = compute_outputs()
        self.rounding_error = math.ulp(1) * math.hypot(*(self.outputs * weights).tolist())

    def compute_differences(self, variable: Variable, index: tuple[int, ...], step: float) -> Array:
        """Return the backward and the forward difference quotient."""
        array, original, quotients = variable.value, variable.value[index], []
        for signed_step in (-step, step):
            array[index] = original + signed_step
            change = np.sum((self.compute_outputs() - self.outputs) * self.weights)
            quotients.append(change / (array[index] - original))
        array[index] = original
        return np.array([variable.scale * quotient for quotient in quotients])


def _choose_steps(magnitude: float, min_step: float) -> tuple[list[float], list[float]]:
    """Return the initial steps for an element, and their refinements.

    The function may vary on the scale of the element (a logarithm), of 1 (an element that is small
    by chance) or of much less (a timestamp). Below `min_step`, rounding exceeds the tolerance.
    """
    min_step = max(min_step, _STEP_RATIO**2 * math.ulp(magnitude))
    relative_step = max(_RELATIVE_STEP * (magnitude or 1), min_step)
    refinements = [relative_step / _STEP_RATIO**level for level in range(1, _MAX_REFINEMENTS + 1)]
    absolute_step = _RELATIVE_STEP * max(1, magnitude / 100)
    return [relative_step, absolute_step], [step for step in refinements if step >= min_step]


def _check_element(
    function: ScalarFunction, variable: Variable, index: tuple[int, ...], max_error: float
) -> None:
    @cache
    def compute_differences(step: float) -> Array:
        return function.compute_differences(variable, index, step)

    actual = variable.gradient[index]
    min_step = variable.scale * function.rounding_error / max_error if max_error else math.inf
    magnitude = abs(float(variable.value[index]))
    max_step = _MAX_RELATIVE_STEP * max(1, magnitude)
    initial_steps, refinements = _choose_steps(magnitude, min(min_step, max_step))
    # A constant function's gradients are rounding noise, which not even the largest step resolves.
    max_error = max(max_error, variable.scale * function.rounding_error / max_step)
    steps = []
    for step in initial_steps + refinements:
        differences = compute_differences(step)
        if step in refinements and not differences.any():  # the step may have been rounded away
            break
        if abs(actual - differences.mean()) <= max_error:
            return
        steps.append(step)
    # Gradients that are all far too small inflate min_step, which then skips the relative step.
    if (step := _RELATIVE_STEP * magnitude) and compute_differences(step).all():
        steps.append(step)

    label = f"{variable.name}{list(index)} in {function.name}"
    for step in steps:
        coarse, fine = compute_differences(step), compute_differences(step / _STEP_RATIO)
        error = abs(actual - coarse.mean()) if np.isfinite(actual) else math.inf
        has_converged = abs(fine.mean() - coarse.mean()) <= error / 4
        # The one-sided quotients of a smooth function approach one another as the step shrinks.
        if has_converged and np.ptp(fine) <= max(error, np.ptp(coarse)) / 2:
            raise AssertionError(
                f"the gradient of {label} is {actual:.9g} by backward, but {coarse.mean():.9g} by "
                f"central differences{function.context}"
            )
    raise NotSmooth(
        f"central differences do not converge for {label}{function.context}: it lies at a kink or "
        "a tie. Try another x"
    )


def check_variables(
    function: ScalarFunction,
    variables: list[Variable],
    tolerance: float,
    sample_count: int,
    rng: np.random.Generator,
) -> None:
    """Check the first, the last and `sample_count` random elements of each variable."""
    gradients = [variable.gradient for variable in variables]
    maxima = [abs(array).max(initial=0, where=np.isfinite(array)) for array in gradients]
    max_error = tolerance * float(max(maxima, default=0))
    for variable in variables:
        size = variable.value.size
        order = np.r_[0, size - 1, rng.permutation(size)][: 2 + sample_count]
        for flat_index in dict.fromkeys(order.tolist()) if size else ():
            index = tuple(map(int, np.unravel_index(flat_index, variable.value.shape)))
            with np.errstate(all="ignore"):  # a step may leave the function's domain
                _check_element(function, variable, index, max_error)
