"""Learning-rate schedules for `Trainer.fit`.

A schedule is any function from the epochs trained so far, a fraction, to a factor on the
optimizer's `lr`. It is called for each step. These functions count from the Trainer's first epoch;
``schedule="cosine"`` spans the epochs of one call instead.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cynn.arguments import validate_real

__all__ = ["Schedule", "cosine", "exponential", "step"]

Schedule = Callable[[float], float]

_NEGLIGIBLE_FACTOR = 1e-12  # an update this much smaller is lost in float32 rounding
_MAX_SAMPLED_STEPS = 1000


def cosine(epochs: float, *, warmup: float = 0, final: float = 0) -> Schedule:
    """Rise linearly from 0.01 to 1, then decay along half a cosine.

    Parameters
    ----------
    epochs : float
        The epoch from which the factor is `final`.
    warmup : float
        The number of warm-up epochs.
    final : float
    """
    epochs = validate_real("the epochs of schedule=cosine(epochs)", epochs, above=0)
    warmup, final = (
        validate_real("warmup", warmup, 0, below=epochs),
        validate_real("final", final, 0),
    )

    def compute_factor(epoch: float) -> float:
        if epoch < warmup:
            return 0.01 + 0.99 * epoch / warmup
        progress = min((epoch - warmup) / (epochs - warmup), 1)
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2

    return compute_factor


def step(every: float, factor: float = 0.1) -> Schedule:
    """Multiply by `factor` after each `every` epochs.

    Parameters
    ----------
    every, factor : float
    """
    every, factor = validate_real("every", every, above=0), validate_real("factor", factor, 0, 1)
    return lambda epoch: float(factor ** (epoch // every))


def exponential(factor: float) -> Schedule:
    """Decay smoothly, by `factor` in each epoch.

    Parameters
    ----------
    factor : float
    """
    factor = validate_real("factor", factor, 0, 1)
    return lambda epoch: float(factor**epoch)


def compute_factors(schedule: Schedule | None, epochs: NDArray[np.number]) -> NDArray[np.float64]:
    """Return the factor on the learning rate at each of the fractional `epochs`."""
    if schedule is None:
        return np.ones(len(epochs))
    factors = np.array([schedule(float(epoch)) for epoch in epochs], np.float64)
    if factors.ndim != 1:
        raise ValueError(f"schedule must return a number, got shape {factors.shape[1:]}")
    is_valid = np.isfinite(factors) & (factors >= 0)
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"schedule must return a finite factor >= 0, got {factors[index]} at epoch "
            f"{epochs[index]:g}"
        )
    return factors


def check_nonzero(schedule: Schedule, first_epoch: int, last_epoch: int, step_count: int) -> None:
    """Raise if `schedule` is 0 throughout those epochs. `step_count` is per epoch, 0 if unknown."""
    step_count = step_count or _MAX_SAMPLED_STEPS
    total = (last_epoch - first_epoch) * step_count
    steps = np.linspace(0, total - 1, min(total, _MAX_SAMPLED_STEPS)).round()
    samples = (first_epoch + steps / step_count)[:, None]
    if total and all(compute_factors(schedule, epoch)[0] < _NEGLIGIBLE_FACTOR for epoch in samples):
        raise ValueError(
            f"schedule gives a learning rate of 0 for epochs {first_epoch + 1} to {last_epoch}, so "
            "nothing would be trained. A schedule function counts from the Trainer's first epoch; "
            'schedule="cosine" spans the epochs of this call'
        )
