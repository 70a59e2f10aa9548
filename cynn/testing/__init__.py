"""Property-test layers: a gradient check, and Hypothesis strategies (extra ``testing``)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cynn.extras import require
from cynn.testing.differences import NotSmooth
from cynn.testing.gradients import check_gradients

if TYPE_CHECKING:
    from cynn.testing.graph_strategies import graphs
    from cynn.testing.strategies import cases, inputs, layers, networks, shapes

__all__ = [
    "NotSmooth",
    "cases",
    "check_gradients",
    "graphs",
    "inputs",
    "layers",
    "networks",
    "shapes",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cynn.testing' has no attribute {name!r}")
    require("hypothesis", "testing")
    module = "graph_strategies" if name == "graphs" else "strategies"
    return getattr(import_module(f"cynn.testing.{module}"), name)
