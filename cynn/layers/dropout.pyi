from typing import final

from cynn.layers.base import Layer
from cynn.seeding import Seed

@final
class Dropout(Layer):
    p: float
    def __init__(self, p: float = 0.5, *, rng: Seed = None) -> None: ...
