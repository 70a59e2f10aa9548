"""A leaky ReLU with trained slopes."""

from typing import Any

from cynn.arguments import validate_integer, validate_real
from cynn.engine.requirements import OpContext, Requirements
from cynn.operators import parameter_binary

cimport cython

from cynn.layers.base cimport Layer


@cython.final
cdef class PReLU(Layer):
    """``x`` where it is positive, and ``weight * x`` elsewhere.

    Parameters
    ----------
    num_parameters : int
        1 for one shared slope, or the size of the last axis for a slope per channel.
    init : float
        The initial slope.

    Attributes
    ----------
    weight : numpy.ndarray of shape (num_parameters,)
    """

    cdef readonly Py_ssize_t num_parameters
    cdef readonly double init

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        Layer.__init__(self)
        size = validate_integer("num_parameters", num_parameters)
        self.init = validate_real("init", init)
        self._declare("weight", (size,)).fill(self.init)
        self.num_parameters = size

    @property
    def name(self) -> str:
        return f"prelu {self.num_parameters}"

    @property
    def _core_axis_count(self) -> int:
        return int(self.num_parameters > 1)

    def config(self) -> dict[str, Any]:
        return {"num_parameters": self.num_parameters, "init": self.init}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.num_parameters == 1:
            return shape
        return self._check_features(shape, self.num_parameters)

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return parameter_binary.get_requirements(op_context, "prelu", self.num_parameters)
