"""Initial weights."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cynn.arguments import validate_choice
from cynn.engine.arrays import as_numeric_array
from cynn.seeding import Seed, get_generator, rebuilding

type Init = str | Callable[[tuple[int, ...], np.random.Generator], ArrayLike]

# The variance, from fan_in and fan_out.
_VARIANCES: dict[str, Callable[[float, float], float]] = {
    "he": lambda fan_in, _: 2 / fan_in,
    "glorot": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "lecun": lambda fan_in, _: 1 / fan_in,
}
NAMES = [f"{rule}_{form}" for rule in _VARIANCES for form in ("normal", "uniform")]
NAMES += ["orthogonal", "zeros"]


def _draw_orthogonal(
    rows: int, columns: int, generator: np.random.Generator
) -> NDArray[np.float64]:
    """Return a uniformly distributed matrix whose rows, or columns if fewer, are orthonormal."""
    q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.copysign(1, np.diagonal(r))  # LAPACK's choice of signs would bias the distribution
    return q if rows >= columns else q.T


def draw_fan_in_uniform(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float32]:
    """PyTorch's default for a Linear: uniform within 1 / sqrt(fan_in)."""
    return (2 * rng.random(shape, np.float32) - 1) / math.sqrt(math.prod(shape[1:]))


def initialize(
    weight: NDArray[Any], init: Init, rng: Seed, fans: tuple[float, float] | None = None
) -> None:
    """Fill a zeroed weight. `fans` defaults to the fan-in and fan-out of (out, in, *kernel)."""
    if rebuilding.get():
        return
    if callable(init):
        values = as_numeric_array(init(weight.shape, get_generator(rng)), "the result of init")
        if values.shape != weight.shape:
            raise ValueError(f"init must return shape {weight.shape}, got {values.shape}")
        weight[...] = values
    elif validate_choice("init", init, NAMES) == "orthogonal":
        matrix = _draw_orthogonal(len(weight), weight[0].size, get_generator(rng))
        weight[...] = matrix.reshape(weight.shape)
    elif init != "zeros":
        rule, form = init.split("_")
        fans = fans or (weight.size // weight.shape[0], weight.size // weight.shape[1])
        std, generator = math.sqrt(_VARIANCES[rule](*fans)), get_generator(rng)
        if form == "normal":
            weight[...] = std * generator.standard_normal(weight.shape, np.float32)
        else:
            weight[...] = std * math.sqrt(3) * (2 * generator.random(weight.shape, np.float32) - 1)
