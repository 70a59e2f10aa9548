"""The table of converters, with the inputs that each one accepts."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cynn.onnx.values import Value

ALL_INPUTS = range(sys.maxsize)


class Converter(NamedTuple):
    """`function(node, *inputs)` takes a Value, a constant array or None for each input."""

    function: Callable[..., Value | list[Value]]
    computed_inputs: Sequence[int] = (0,)  # the others must be constants
    integer_inputs: Sequence[int] = ()  # the computed inputs that need not be floats
    shape_inputs: Sequence[int] = ()  # constants whose dependency flags `function` handles
    accepts_repeated_rows: bool = False  # in a constant that was expanded to the batch size
    accepts_merged_axes: bool = False  # see `Value.merges_leading_axes`


CONVERTERS: dict[str, Converter] = {}


def register_converter[F: Callable[..., Any]](*op_types: str, **options: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, Converter(function, **options)))
        return function

    return register
