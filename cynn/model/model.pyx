"""A network of any topology."""

import inspect
from typing import Any, Self

from cynn.arguments import matches_shape
from cynn.graph import ir
from cynn.graph.tracer import Tracer
from cynn.model.program import Program, compile_program
from cynn.model.tensor import Input, Tensor
from cynn.structure import Structure

from cynn.layers.base cimport Layer
from cynn.layers.containers cimport Container


cdef tuple flatten_tensors(value: Any, str name, kind: type):
    structure = Structure.from_value(value)
    tensors = structure.flatten(value, name)
    if not tensors or not all([isinstance(tensor, kind) for tensor in tensors]) or not all(
            [isinstance(key, str) for key in structure.keys or ()]):
        raise ValueError(f"{name} must be a cynn.{kind.__name__}, a list of them or a dict from "
                         f"strings to them; got {[type(tensor).__name__ for tensor in tensors]}")
    return structure, tensors


cdef object read_structure(stored: Any, Py_ssize_t leaf_count):
    length, keys = stored
    structure = Structure(length, None if keys is None else tuple(map(str, keys)))
    if structure.leaf_count != leaf_count or (keys is not None and len(set(keys)) != length):
        raise ValueError(f"a Model's structure {stored!r} does not describe {leaf_count} arrays")
    return structure


cdef class Model(Container):
    """The layers and operators between some `Input` tensors and some outputs.

    Arrays, gradients, targets and losses come in the structure of `inputs` or `outputs`. A layer
    that is called several times shares its parameters, and its gradients add up.

    Parameters
    ----------
    inputs : Input, or a list or dict of them
    outputs : Tensor, or a list or dict of them
    """

    _input_counts = None
    _is_graph = True

    cdef readonly object _program
    cdef object inputs, outputs  # Structures

    def __init__(self, inputs: Any, outputs: Any) -> None:
        Layer.__init__(self)
        self.inputs, input_tensors = flatten_tensors(inputs, "inputs", Input)
        self.outputs, output_tensors = flatten_tensors(outputs, "outputs", Tensor)
        self._program, layers = compile_program(input_tensors, output_tensors)
        self._set_children(layers)
        if not self._has_own_constructor:
            self.arguments = (), {}  # the symbolic graph is no longer needed

    def config(self) -> dict[str, Any]:
        if self._has_own_constructor:
            return Layer.config(self)
        return self._get_graph_config()

    def _get_graph_config(self) -> dict[str, Any]:
        return {"layers": self.layers, "inputs": tuple(self.inputs), "outputs": tuple(self.outputs),
                "program": self._program.to_config()}

    @classmethod
    def _from_config(cls, config: dict[str, Any]) -> Self:
        if inspect.isfunction(cls.__init__):
            return cls(**config)
        cdef Model model = cls.__new__(cls)
        Layer.__init__(model)
        model._set_children({str(index): layer for index, layer in enumerate(config["layers"])})
        model._program = Program.from_config(config["program"], model.children)
        model.inputs = read_structure(config["inputs"], len(model._program.input_shapes))
        model.outputs = read_structure(config["outputs"], len(model._program.outputs))
        return model

    @property
    def layers(self) -> list[Layer]:
        """The layers, in the order of their first calls. Their parameters' names count them."""
        return list(self.children.values())

    def __repr__(self) -> str:
        lines = "".join([f"\n{layer!r}" for layer in self.layers]).replace("\n", "\n  ")
        return f"<{self.name}{lines}>"

    @property
    def _input_structure(self) -> Structure:
        return self.inputs

    @property
    def _output_structure(self) -> Structure:
        return self.outputs

    @property
    def _declared_shapes(self) -> tuple[tuple[int | None, ...], ...]:
        return self._program.input_shapes

    def _get_input_columns(self) -> list[tuple[str, ...] | None]:
        columns = Layer._get_input_columns(self)
        for target, indices in self._program.steps:
            if isinstance(target, str) and min(indices) < len(columns):
                for index, names in zip(indices, self.children[target]._get_input_columns()):
                    if index < len(columns):
                        columns[index] = columns[index] or names
        return columns

    def _get_output_columns(self) -> list[tuple[str, ...] | None]:
        inherited = [None] * len(self._program.input_shapes)
        for target, _ in self._program.steps:
            inherited += (self.children[target] if isinstance(target, str)
                          else target)._get_output_columns()
        return [names or inherited[index]
                for names, index in zip(Layer._get_output_columns(self), self._program.outputs)]

    def _trace(self, tracer: Tracer, *inputs: ir.Tensor) -> tuple[ir.Tensor, ...]:
        program = self._program
        if len(inputs) != len(program.input_shapes):
            raise ValueError(f"{self.name} takes {len(program.input_shapes)} input(s), got "
                             f"{len(inputs)}")
        labels = self.inputs.name_leaves("x")
        for x, shape, name, label in zip(inputs, program.input_shapes, program.input_names, labels):
            if not matches_shape(x.shape, shape):
                raise self._make_shape_error(f"{name or label} to have samples of shape {shape}",
                                             x.shape)
        return program.trace(tracer, self.children, inputs)
