"""Run a layer that is written in Python, and check what it returns."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cynn.engine.arrays import as_numeric_array
from cynn.engine.python_operation import PythonContext, PythonOperation
from cynn.engine.requirements import OpContext, Requirements, Shape
from cynn.engine.schedule import Role
from cynn.layers.attributes import contains_parameter_view, find_unregistered_layers

if TYPE_CHECKING:
    from cynn.layers.base import Layer

Array = NDArray[Any]

_checks_input_mutation = ContextVar("guards_inputs", default=False)


def validate_result(description: str, value: Any, shape: Shape, dtype: DTypeLike) -> Array:
    """Return a copy of what Python code returned, which must have exactly that shape."""
    if value is None or np.shape(value) != shape:
        actual = "None" if value is None else f"shape {np.shape(value)}"
        raise ValueError(f"{description} must have shape {shape}, got {actual}")
    return np.array(as_numeric_array(value, description), dtype, order="C")


@contextmanager
def forbid_input_mutation() -> Iterator[None]:
    """Raise AssertionError if `_forward` or `_backward` mutates its arguments."""
    token = _checks_input_mutation.set(True)
    try:
        yield
    finally:
        _checks_input_mutation.reset(token)


def _call_method(layer: Layer, method: str, *arrays: Array) -> Any:
    copies = [array.copy() for array in arrays] if _checks_input_mutation.get() else []
    result = getattr(layer, method)(*arrays)
    if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(copies, arrays, strict=False)):
        raise AssertionError(f"{method} of {layer.name} changed its input")
    return result


def _call_forward(layer: Layer, x: Array, out_shape: Shape | None = None) -> Array:
    layer._set_batch_size(len(x))
    out = _call_method(layer, "_forward", x)
    shape = (len(x), *(np.shape(out)[1:] if out_shape is None else out_shape))
    return validate_result(f"the result of {layer.name}'s _forward", out, shape, x.dtype)


def _call_backward(layer: Layer, x: Array, next_grad: Array) -> tuple[Array, dict[str, Array]]:
    shape = x.shape
    layer._set_batch_size(len(x))
    result = _call_method(layer, "_backward", x, next_grad)
    grad, sums = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    shapes = {p.name: p.storage.shape for p in layer._get_parameters() if p.trained}
    if not isinstance(sums, dict) or sums.keys() != shapes.keys():
        raise ValueError(
            f"{layer.name}'s _backward must return the input's gradient and a dict with the "
            f"gradients of {list(shapes)}"
        )
    return validate_result(f"the input's gradient from {layer.name}", grad, shape, x.dtype), {
        name: validate_result(f"the gradient of {layer.name}'s {name}", sums[name], shape, x.dtype)
        for name, shape in shapes.items()
    }


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, int | float | str | np.generic | FunctionType)


@contextmanager
def _preserve_last_forward(layer: Layer, restores: bool) -> Iterator[None]:
    """Restore what the layer saved for `backward` or, where that is impossible, invalidate it."""
    attributes, state = getattr(layer, "__dict__", {}), layer._layer_state
    original, batch_size = dict(attributes), state.batch_size
    mutable = [value for value in original.values() if not _is_immutable(value)]
    restores = restores and all(isinstance(value, np.ndarray) for value in mutable)
    contents = [(array, array.copy()) for array in mutable if restores and array.flags.writeable]
    try:
        yield
    finally:
        if restores:
            attributes.clear()
            attributes.update(original)
            state.batch_size = batch_size
            for array, content in contents:
                array[...] = content
        elif mutable or any(original.get(name) is not value for name, value in attributes.items()):
            state.tape = None


@contextmanager
def _override_mode(layer: Layer, training: bool, restores: bool = False) -> Iterator[None]:
    """Use the layer for something other than its own `forward` and `backward`."""
    with layer._lock:
        state = layer._layer_state
        train_mode, state.train_mode = state.train_mode, training
        try:
            with _preserve_last_forward(layer, restores) if state.tape else nullcontext():
                yield
        finally:
            state.train_mode = train_mode


def probe_output_shape(layer: Layer, shape: Shape) -> Shape:
    """Find the output's shape by calling the layer, on copies of whatever it could change."""
    with layer._lock:
        attributes, state = getattr(layer, "__dict__", {}), layer._layer_state
        original, modes = dict(attributes), (state.train_mode, state.batch_size)
        statistics = [
            (p.storage, p.storage.copy()) for p in layer._get_parameters() if not p.trained
        ]
        memo = {id(layer): layer}
        try:
            for name, value in original.items():
                if not contains_parameter_view(value, layer):
                    with suppress(Exception):  # a file or a lock, for example
                        attributes[name] = copy.deepcopy(value, memo)
            state.train_mode = False
            with np.errstate(all="ignore"):
                x = np.ones((layer.batch_size or 2, *shape), layer.dtype)
                return _call_forward(layer, x).shape[1:]
        finally:
            attributes.clear()
            attributes.update(original)
            state.train_mode, state.batch_size = modes
            for storage, values in statistics:
                storage[...] = values


def check_unregistered_layers(layer: Layer) -> None:
    for name, inner in find_unregistered_layers(layer).items():
        if inner.parameters() and inner.trainable:
            raise ValueError(
                f"{layer.name} holds the layer {name!r}, whose parameters would not train: put it "
                "in a Sequential or a Model, or set its `trainable` to False"
            )


class _NodeCallbacks:
    """The forward and the backward of one node."""

    def __init__(self, layer: Layer, op_context: OpContext) -> None:
        self.layer, self.op_context = layer, op_context
        self.parameters = layer._get_parameters()
        # A layer that is called several times overwrites what it saved for each backward.
        self.saves_attributes = op_context.call_count > 1 and op_context.requires_backward
        self.saved_attributes: dict[str, Any] = {}

    def _enter(self, restores: bool) -> Any:
        if self.op_context.recording:
            return self.layer._lock
        return _override_mode(self.layer, self.op_context.training, restores)

    def _copy_attributes(self) -> dict[str, Any]:
        return {
            name: value.copy() if isinstance(value, np.ndarray) else value
            for name, value in getattr(self.layer, "__dict__", {}).items()
            if not contains_parameter_view(value, self.layer)
        }

    def forward(self, context: PythonContext) -> None:
        op_context = self.op_context
        with self._enter(not (op_context.training or op_context.requires_backward)):
            x = context.read(Role.INPUT, op_context.shape)
            context.write(Role.OUTPUT, _call_forward(self.layer, x, op_context.out_shape))
            if self.saves_attributes:
                self.saved_attributes = self._copy_attributes()

    def backward(self, context: PythonContext) -> None:
        layer, op_context = self.layer, self.op_context
        x = context.read(Role.INPUT, op_context.shape)
        next_grad = context.read(Role.OUTPUT_GRAD, op_context.out_shape)
        with self._enter(False):
            attributes = getattr(layer, "__dict__", {})
            latest = {
                name: attributes[name] for name in self.saved_attributes if name in attributes
            }
            out, layer.out = layer.out, context.read(Role.OUTPUT, op_context.out_shape)
            attributes.update(self.saved_attributes)
            try:
                grad, sums = _call_backward(layer, x, next_grad)
            finally:
                layer.out = out
                attributes.update(latest)
        if op_context.requires_input_grad:
            context.write(Role.INPUT_GRAD, grad)
        for index, parameter in enumerate(self.parameters):
            if parameter.trained and op_context.requires_parameter_grads:
                context.add_gradient(index, sums[parameter.name])


def get_requirements(layer: Layer, op_context: OpContext) -> Requirements:
    callbacks = _NodeCallbacks(layer, op_context)
    implementation = PythonOperation(callbacks.forward, callbacks.backward)
    return Requirements(op_context.width, lock=layer._lock, implementation=implementation)
