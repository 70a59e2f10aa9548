"""One rule for each PyTorch function, tensor method and module that is not traced through.

A function's rule has its name and its parameters' names, and gets a `Symbol` for each tensor.
"""

from collections.abc import Callable
from typing import Any

from cynn.torch.rules import arithmetic, layers, sequences, shapes

FUNCTION_RULES: dict[str, Callable[..., Any]] = (
    shapes.RULES | arithmetic.RULES | layers.RULES | sequences.RULES
)
MODULE_RULES: dict[type, Callable[..., Any]] = layers.MODULE_RULES | sequences.MODULE_RULES
