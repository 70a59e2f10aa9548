"""The state of random number generators, as plain values."""

import random
from typing import Any

import numpy as np

from cynn.arguments import validate_integer

type AnyGenerator = np.random.Generator | np.random.RandomState | random.Random

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)

_BIT_GENERATORS: dict[str, type[np.random.BitGenerator]] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def get_generator_state(generator: AnyGenerator) -> dict[str, Any]:
    if isinstance(generator, np.random.Generator):
        return {"class": "Generator", "state": generator.bit_generator.state}
    if isinstance(generator, np.random.RandomState):
        return {"class": "RandomState", "state": generator.get_state(legacy=False)}
    return {"class": "Random", "state": generator.getstate()}


def create_generator(description: dict[str, Any]) -> AnyGenerator:
    state = description["state"]
    if description["class"] == "Random":
        generator = random.Random(0)
        generator.setstate(state)
        return generator
    # NumPy uses these as indices without checking them.
    validate_integer("the generator's pos", state["state"].get("pos", 0), 0, 624)
    validate_integer("the generator's buffer_pos", state.get("buffer_pos", 0), 0, 4)
    bit_generator = _BIT_GENERATORS[state["bit_generator"]](0)
    if description["class"] == "Generator":
        bit_generator.state = state
        return np.random.Generator(bit_generator)
    random_state = np.random.RandomState(bit_generator)
    random_state.set_state(state)
    return random_state
