"""Layers made of layers."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from cynn.engine.primitives import Add
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.structure import SINGLE, Structure

MAX_NESTING_DEPTH: int = 32


cdef class Container(Layer):
    """The base of layers that hold others."""

    def __cinit__(self, *args: Any, **kwargs: Any) -> None:
        self.children = {}

    def _set_children(self, children: dict[str, Layer]) -> None:
        if self._is_python:
            raise ValueError(f"{type(self).__name__} is a container, whose _forward would never be "
                             "called: subclass Layer, and put that in a Sequential")
        for child in children.values():
            if not isinstance(child, Layer):
                hint = f": did you mean {child.__name__}()?" if isinstance(child, type) else ""
                raise ValueError(f"{type(self).__name__} holds layers, got {child!r}{hint}")
        inner = [child._list_layers() for child in children.values()]
        seen = {id(self)}
        for prefix, layer in [pair for layers in inner for pair in layers]:
            if id(layer) in seen and (layer is self or not self._is_graph):
                raise ValueError(f"one {layer.name} object is used twice in this network: create a "
                                 "second one or, to share its parameters, call it twice in a Model")
            if prefix.count(".") >= MAX_NESTING_DEPTH:
                raise ValueError(f"containers may nest at most {MAX_NESTING_DEPTH} deep")
            seen.add(id(layer))
        # Layers without parameters compute in whatever dtype reaches them.
        dtypes = {layer.dtype for layers in inner for _, layer in layers if layer._get_parameters()}
        if len(dtypes) > 1:
            raise ValueError("a network cannot mix float32 and float64 layers: use astype")
        if children:
            self.dtype = np.result_type(*(dtypes or {child.dtype for child in children.values()}))
        self.children, self.runtime = children, None

    def _get_children(self) -> dict[str, Layer]:
        return self.children

    @property
    def _has_own_constructor(self) -> bool:
        return inspect.isfunction(type(self).__init__)

    def __reduce__(self) -> tuple[Any, ...]:
        # A subclass's constructor makes children of its own; copies of these replace them.
        rebuild, arguments, state = Layer.__reduce__(self)
        return rebuild, arguments, state | {"children": self.children}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_children(dict(state["children"]))
        Layer.__setstate__(self, state)


cdef class Sequential(Container):
    """Layers applied one after another. It can be indexed, sliced and iterated.

    Parameters
    ----------
    *layers : Layer
        Each object may appear once. A slice shares its layers with the whole.
    """

    _input_counts = None

    def __init__(self, *layers: Layer) -> None:
        Layer.__init__(self)
        self._set_children({str(index): layer for index, layer in enumerate(layers)})

    def config(self) -> dict[str, Any]:
        return Layer.config(self) if self._has_own_constructor else {"layers": list(self)}

    @classmethod
    def _from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config) if inspect.isfunction(cls.__init__) else cls(*config["layers"])

    def __len__(self) -> int:
        return len(self.children)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.children.values())

    def __getitem__(self, index: int | slice) -> Any:
        result = operator.getitem(list(self), index)  # Cython's own indexing does not wrap around
        return Sequential(*result) if isinstance(index, slice) else result

    def __repr__(self) -> str:
        lines = "".join([f"\n{layer!r}" for layer in self]).replace("\n", "\n  ")
        return f"<{self.name}{lines}>"

    @property
    def _input_structure(self) -> Structure:
        return self.children["0"]._input_structure if self.children else SINGLE

    @property
    def _output_structure(self) -> Structure:
        return self.children[str(len(self) - 1)]._output_structure if self.children else SINGLE

    @property
    def _declared_shapes(self) -> tuple[tuple[int | None, ...], ...] | None:
        return self.children["0"]._declared_shapes if self.children else None

    def _get_input_columns(self) -> list[tuple[str, ...] | None]:
        for layer in self:
            columns = layer._get_input_columns()
            if any(columns) or layer._is_graph or has_trained_parameters(layer):
                if len(columns) == self._input_structure.leaf_count:
                    return columns
                break
        return Layer._get_input_columns(self)

    def _set_input_columns(self, columns: list[tuple[str, ...] | None]) -> None:
        # The first layer keeps them, so that a slice or an extension of this network has them too.
        if self.children:
            self.children["0"]._set_input_columns(columns)

    def _get_output_columns(self) -> list[tuple[str, ...] | None]:
        if self._target_column_names or not self.children:
            return Layer._get_output_columns(self)
        return self.children[str(len(self) - 1)]._get_output_columns()

    def _trace(self, tracer: Tracer, *inputs: Tensor) -> tuple[Tensor, ...]:
        structure = None
        for key, layer in self.children.items():
            expected = layer._input_structure
            if structure is not None and structure.keys and expected.keys:
                inputs = expected.flatten(structure.unflatten(inputs),
                                          f'the input of layer "{key}"')
            inputs, structure = tracer.call(layer, inputs, key), layer._output_structure
        return inputs


cdef bint has_trained_parameters(Layer layer) except -1:
    for parameter in layer.declared.values():
        if parameter.trained:
            return True
    for child in layer._get_children().values():
        if has_trained_parameters(child):
            return True
    return False


cdef class Residual(Container):
    """``body(x) + shortcut(x)``.

    Parameters
    ----------
    body : Layer
    shortcut : Layer, optional
        By default `x` itself.
    """

    def __init__(self, body: Layer, shortcut: Layer | None = None) -> None:
        Layer.__init__(self)
        self._set_children({"body": body} | ({} if shortcut is None else {"shortcut": shortcut}))

    def config(self) -> dict[str, Any]:
        return Layer.config(self) if self._has_own_constructor else dict(self.children)

    @property
    def body(self) -> Layer:
        return self.children["body"]

    @property
    def shortcut(self) -> Layer | None:
        return self.children.get("shortcut")

    def _get_input_columns(self) -> list[tuple[str, ...] | None]:
        inherited = [child._get_input_columns()[0] for child in self.children.values()]
        return [Layer._get_input_columns(self)[0] or next(filter(None, inherited), None)]

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor:
        branches = [tracer.call(child, [x], key) for key, child in self.children.items()] + [(x,)]
        body, shortcut = [" and ".join([str(y.shape) for y in outputs]) for outputs in branches[:2]]
        if body != shortcut or len(branches[0]) != 1:
            raise ValueError(f"{self.name} expects two branches with one output of the same shape, "
                             f"got {body} from the body and {shortcut} from the shortcut")
        return tracer.apply(Add(), branches[1][0], branches[0][0])
