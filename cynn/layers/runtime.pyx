"""What a layer needs in order to run, in a form that compiled code reads without Python calls."""

from functools import partial
from typing import Any

from cynn.graph.ir import Graph
from cynn.graph.passes import simplify
from cynn.graph.tracer import trace_network
from cynn.structure import SINGLE

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize

from cynn.engine.locks cimport get_item


@cython.final
cdef class LayerState(LockFlag):
    """One layer's modes and last results."""

    def __cinit__(self) -> None:
        self.train_mode = self.trainable = True
        self.lr_scale = 1

    cdef void set_out(self, object value, object tape) noexcept:
        with cython.critical_section(self):
            self.out, self.out_tape = value, tape

    cdef void set_grad(self, object value, object tape) noexcept:
        with cython.critical_section(self):
            self.grad, self.grad_tape = value, tape

    def get_out(self) -> Any:
        with cython.critical_section(self):
            value, tape = self.out, self.out_tape
        if tape is not None:
            value = tape.read_out(self)
            self.set_out(value, None)
        return value

    def get_grad(self) -> Any:
        with cython.critical_section(self):
            value, tape = self.grad, self.grad_tape
        if tape is not None:
            value = tape.read_grad(self)
            self.set_grad(value, None)
        return value


def _trace_for_prediction(network: Layer, shapes: tuple[tuple[int, ...], ...]) -> Graph:
    return simplify(trace_network(network, shapes))


@cython.final
cdef class Runtime:
    """A network's layers, lock and plans. It is made when the network first runs."""

    def __cinit__(self, network: Layer) -> None:
        self.layers = tuple([layer for _, layer in network._list_layers()])
        self.states = tuple([<LayerState?>layer._layer_state for layer in self.layers])
        self.input_structure = network._input_structure
        self.output_structure = network._output_structure
        self.is_unstructured = self.input_structure == self.output_structure == SINGLE
        self.lock, self.executor = TryLock(self.states), Executor()
        self.predictor = Predictor(partial(_trace_for_prediction, network), network.dtype, False,
                                   self.executor)

    cdef bytes get_modes(self, bint includes_train_mode):
        """A byte for each layer, of what a plan depends on. It is part of the plan's cache key."""
        cdef Py_ssize_t i, count = len(self.states)
        cdef bytes modes = PyBytes_FromStringAndSize(NULL, count)
        for i in range(count):
            PyBytes_AS_STRING(modes)[i] = encode_modes(<LayerState>get_item(self.states, i),
                                                       includes_train_mode)
        return modes


cdef inline char encode_modes(LayerState state, bint includes_train_mode) noexcept:
    return (state.trainable | (includes_train_mode and state.train_mode) << 1
            | (state.parameter_count & 31) << 2)
