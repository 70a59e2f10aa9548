"""Where randomness comes from when no ``rng=`` is given."""

from contextvars import ContextVar
from typing import Any

import numpy as np

type Seed = int | np.random.Generator | None

# Copying or loading a layer runs its constructor, which must not advance the shared generator.
rebuilding: ContextVar[Any] = ContextVar("rebuilding", default=None)

_shared: np.random.Generator | None = None  # made on use: numpy.random is slow to import


def manual_seed(seed: Seed) -> None:
    """Seed the generator behind every ``rng=None``.

    Parameters
    ----------
    seed : int, numpy.random.Generator or None
        None seeds it from the operating system.
    """
    global _shared
    _shared = np.random.default_rng(seed)


def get_generator(rng: Seed) -> np.random.Generator:
    if rng is not None or rebuilding.get():
        return np.random.default_rng(rng)
    if _shared is None:
        manual_seed(None)
    assert _shared is not None
    return _shared


def draw_seed(rng: Seed) -> int:
    return int(get_generator(rng).integers(2**63))
