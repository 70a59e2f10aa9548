"""What every layer has: parameters, modes, streams, copies and the ways to run it."""

import copy
import threading
from collections.abc import Mapping
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cynn import tables
from cynn.arguments import validate_dtype, validate_integer, validate_real, validate_sample_shape
from cynn.engine.locks import TryLock
from cynn.engine.parameter import Parameter
from cynn.engine.requirements import OpContext, Requirements
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers import copying, python_layer, streams, summary, tape
from cynn.seeding import rebuilding
from cynn.signatures import ConstructorSignature
from cynn.structure import SINGLE, Structure

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject_GenericSetAttr
from libc.string cimport memset

from cynn.engine.arrays cimport as_numeric_array
from cynn.layers.predictor cimport Signature
from cynn.layers.runtime cimport LayerState, Runtime

cnp.import_array()


cdef inline LayerState get_state(Layer layer):
    return <LayerState>layer._layer_state


cdef inline Runtime get_runtime(Layer layer):
    with cython.critical_section(layer):
        runtime = layer.runtime
    if runtime is None:
        runtime = Runtime(layer)
        with cython.critical_section(layer):
            layer.runtime = runtime
    return <Runtime>runtime


cdef class Layer(Operation):
    """The base of all layers and networks.

    A layer written in Python calls `add_parameter` in its constructor, and overrides `_forward`
    and `_backward`.

    Attributes
    ----------
    dtype : numpy.dtype
    """

    __signature__ = ConstructorSignature()
    # How many tensors `_trace` takes, or None if it checks that itself.
    _input_counts = (1,)
    # It is a Model, in which a tensor may have any number of readers.
    _is_graph = False

    def __cinit__(self, *args: Any, **kwargs: Any) -> None:
        rebuild = rebuilding.get()
        self.dtype = rebuild.dtype if rebuild else np.dtype(np.float32)
        self.declared, self.arguments = {}, (args, kwargs)
        self._layer_state, self._lock = LayerState(), threading.RLock()

    def __init__(self) -> None:
        if self.is_built:  # compiled code trusts the sizes that the first call set
            raise RuntimeError(f"{self.name} is already built")
        self.is_built = True

    @property
    def name(self) -> str:
        """The layer's type and sizes."""
        return type(self).__name__.lower()

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def config(self) -> dict[str, Any]:
        """Return the keyword arguments that build this layer again.

        By default, those that its constructor got.
        """
        return copying.bind_arguments(self, *self.arguments)

    def __call__(self, *inputs: Any) -> Any:
        """Add this layer to the graph of a `Model`, and return its output.

        Parameters
        ----------
        *inputs : Tensor
            A `Model` with several inputs also takes its list or dict of them.

        Returns
        -------
        Tensor, or a list or dict of them
        """
        from cynn.model.tensor import call_layer  # avoids a circular import

        return call_layer(self, inputs)

    # Parameters

    def add_parameter(self, name: str, value: ArrayLike, *, trained: bool = True) -> NDArray[Any]:
        """Declare a parameter. It becomes the attribute `name`, and ``grad_<name>``.

        Parameters
        ----------
        name : str
        value : array_like
            Its initial value.
        trained : bool
            If false, it is saved and copied with the layer, but has no gradient.

        Returns
        -------
        numpy.ndarray
            A live view.
        """
        array = as_numeric_array(value, name)
        view = self._declare(name, np.shape(array), trained)
        view[...] = array
        return view

    def _declare(self, name: str, shape: tuple[int, ...], trained: bool = True,
                 **options: Any) -> NDArray[Any]:
        if not name.isidentifier() or hasattr(self, name):
            raise ValueError(f"{name!r} cannot name a new parameter of {type(self).__name__}")
        if rebuilding.get():
            rebuilding.get().reserve_elements(shape)
        self._register_parameter(Parameter(name, shape, trained=trained,
                                           **{"dtype": self.dtype, **options}))
        return self.declared[name].value

    def _register_parameter(self, parameter: Parameter) -> None:
        self.declared[parameter.name] = parameter
        get_state(self).parameter_count = len(self.declared)

    def _get_parameters(self) -> tuple[Parameter, ...]:
        return tuple(self.declared.values())

    def __getattr__(self, name: str) -> Any:
        if name in self.declared:
            return self.declared[name].value
        parameter = self.declared.get(name.removeprefix("grad_"))
        if parameter is not None and parameter.trained:
            return parameter.grad
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        trained = [name for name, parameter in self.declared.items() if parameter.trained]
        return [*object.__dir__(self), *self.declared, *[f"grad_{name}" for name in trained]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name.removeprefix("grad_") not in self.declared:
            PyObject_GenericSetAttr(self, name, value)
            return
        view, array = getattr(self, name), as_numeric_array(value, name)
        if np.shape(array) not in (view.shape, ()):
            raise ValueError(f"{name} of {self.name} has shape {view.shape}, got {np.shape(array)}")
        view[...] = array

    def _get_children(self) -> dict[str, Layer]:
        return {}

    def _list_layers(self) -> list[tuple[str, Layer]]:
        """This layer and all within it, each once, with the prefix of its parameters' names."""
        layers, stack = {}, [("", self)]
        while stack:
            prefix, layer = stack.pop()
            if id(layer) not in layers:
                layers[id(layer)] = prefix, layer
                stack += [(f"{prefix}{key}.", child)
                          for key, child in reversed(layer._get_children().items())]
        return list(layers.values())

    def _get_named_parameters(self) -> dict[str, Parameter]:
        return {prefix + parameter.name: parameter
                for prefix, layer in self._list_layers() for parameter in layer._get_parameters()}

    def _get_try_lock(self, *optimizers: Any) -> TryLock:
        return TryLock([*get_runtime(self).states, *[entry._flag for entry in optimizers]])

    def parameters(self) -> dict[str, NDArray[Any]]:
        """Return live views of the trained parameters, by name."""
        return {name: p.value for name, p in self._get_named_parameters().items() if p.trained}

    def gradients(self) -> dict[str, NDArray[Any]]:
        """Return live views of the parameters' gradients, under the same names."""
        return {name: p.grad for name, p in self._get_named_parameters().items() if p.trained}

    def state(self) -> dict[str, NDArray[Any]]:
        """Return live views of all parameters, running statistics and other untrained ones too."""
        return {name: p.value for name, p in self._get_named_parameters().items()}

    def load_state(self, mapping: Mapping[str, ArrayLike]) -> None:
        """Set every array of `state`. If any name or shape differs, none changes.

        Parameters
        ----------
        mapping : mapping of str to array_like
        """
        views = self.state()
        missing = [name for name in views if name not in mapping]
        unexpected = [name for name in mapping if name not in views]
        if missing or unexpected:
            raise ValueError(f"the state of {self.name} lacks {missing[:5]} and has the unexpected "
                             f"names {unexpected[:5]}")
        arrays = {}
        for name, view in views.items():
            source = as_numeric_array(mapping[name], f"the state {name!r}")
            with np.errstate(over="ignore"):
                arrays[name] = np.array(source, view.dtype)  # a copy: it may be another view
            if arrays[name].shape != view.shape:
                raise ValueError(f"the state {name!r} has shape {arrays[name].shape}, expected "
                                 f"{view.shape}")
            if (np.isinf(arrays[name]) != np.isinf(source)).any():
                raise ValueError(f"the state {name!r} is outside the {view.dtype} range")
        with get_runtime(self).lock:
            for name, view in views.items():
                view[...] = arrays[name]

    def clear_grad(self) -> None:
        """Zero the parameters' gradients."""
        cdef Layer layer
        cdef cnp.ndarray grad
        for layer in get_runtime(self).layers:
            for parameter in layer.declared.values():
                grad = parameter.grad_storage
                memset(cnp.PyArray_DATA(grad), 0, cnp.PyArray_NBYTES(grad))

    def update(self, optimizer: Optimizer) -> None:
        """Take one step of `optimizer` on the gradients that `backward` has accumulated."""
        if not hasattr(optimizer, "_update_network"):
            raise ValueError(f"optimizer must be a cynn.Optimizer, got {type(optimizer).__name__}")
        optimizer._update_network(self)

    def write(self, stream: BinaryIO) -> None:
        """Write the parameters to a binary stream, as bare little-endian float32."""
        streams.write(self, stream)

    def read(self, stream: BinaryIO) -> None:
        """Read what `write` wrote. A short stream raises ValueError and changes nothing."""
        streams.read(self, stream)

    def _check_streamable(self) -> None:
        """Raise ValueError if rounding the parameters to float32 would change the output."""

    def _get_stream_views(self) -> list[NDArray[Any]]:
        """Views of this layer's own parameters, ordered as a stream holds them."""
        return [parameter.storage for parameter in self._get_parameters()]

    # Modes

    @property
    def train_mode(self) -> bool:
        """Whether `forward` computes in training mode."""
        return get_state(self).train_mode

    def set_train_mode(self, flag: bool) -> None:
        """Choose training or evaluation mode for `forward`, here and in all layers within."""
        for _, layer in self._list_layers():
            get_state(layer).train_mode = flag

    @property
    def trainable(self) -> bool:
        """Whether training changes this layer. Setting it applies to all sublayers."""
        return get_state(self).trainable

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        for _, layer in self._list_layers():
            get_state(layer).trainable = flag

    @property
    def _is_trainable(self) -> bool:
        return get_state(self).trainable

    @property
    def lr_scale(self) -> float:
        """A factor on the optimizer's learning rate. Setting it applies to all sublayers."""
        return get_state(self).lr_scale

    @lr_scale.setter
    def lr_scale(self, value: float) -> None:
        value = validate_real("lr_scale", value, 0)
        for _, layer in self._list_layers():
            get_state(layer).lr_scale = value

    @property
    def batch_size(self) -> int:
        """The row count of the last `forward` or `resize`."""
        return get_state(self).batch_size

    def resize(self, batch_size: int) -> None:
        """Set the batch size, here and in all layers within. `forward` does so by itself."""
        for _, layer in self._list_layers():
            layer._set_batch_size(validate_integer("batch_size", batch_size, 0))

    def _set_batch_size(self, Py_ssize_t batch_size: int) -> None:
        cdef LayerState state = get_state(self)
        if batch_size != state.batch_size:
            previous, state.batch_size = state.batch_size, batch_size
            try:
                self._resize(batch_size)
            except BaseException:
                state.batch_size = previous
                raise

    def _resize(self, batch_size: int) -> None:
        """Called when the batch size changes."""

    # Column names

    @property
    def input_columns(self) -> Any:
        """The column names that tables are read by, or None; for each input, if there are several.

        Training on a table sets them. Assign None to train on other columns.
        """
        return self._input_structure.unflatten(self._get_input_columns())

    @input_columns.setter
    def input_columns(self, names: Any) -> None:
        structure = self._input_structure
        leaves = ([None] * structure.leaf_count if names is None
                  else structure.flatten(names, "input_columns"))
        for _, layer in self._list_layers():
            layer._clear_columns()
        self._set_input_columns([leaf if leaf is None else tuple(map(str, leaf))
                                 for leaf in leaves])

    def _clear_columns(self) -> None:
        self._column_names = None

    def _get_input_columns(self) -> list[tuple[str, ...] | None]:
        return list(self._column_names or [None] * self._input_structure.leaf_count)

    def _set_input_columns(self, columns: list[tuple[str, ...] | None]) -> None:
        self._column_names = tuple(columns) if any(columns) else None

    def _get_output_columns(self) -> list[tuple[str, ...] | None]:
        """For each output, the column names of the targets that it was trained on."""
        count, names = self._output_structure.leaf_count, self._target_column_names
        return list(names) if names and len(names) == count else [None] * count

    def _read_inputs(self, x: Any, allows_disk_arrays: bool = False) -> list[NDArray[Any]]:
        """The arrays of `x` in order, without a copy or a change of dtype where possible."""
        structure = get_runtime(self).input_structure
        cdef list leaves = [x] if structure is SINGLE else structure.flatten(x, "x")
        for leaf in leaves:
            if not cnp.PyArray_CheckExact(leaf) or not (cnp.PyArray_ISFLOAT(leaf)
                                                        or cnp.PyArray_ISINTEGER(leaf)):
                break
        else:
            return leaves
        read = tables.read_stored_array if allows_disk_arrays else tables.read_array
        return [read(leaf, name, columns) for leaf, name, columns in zip(
            leaves, structure.name_leaves("x"), self._get_input_columns())]

    def _record_input_columns(self, x: Any) -> None:
        """Keep the column names of `x`, which this network has just been trained on."""
        leaves = get_runtime(self).input_structure.flatten(x, "x")
        known = self._get_input_columns()
        columns = [names or tables.get_column_names(leaf) for names, leaf in zip(known, leaves)]
        if columns != known:
            self._set_input_columns(columns)

    # Running

    @property
    def _runtime(self) -> Runtime:
        return get_runtime(self)

    @property
    def out(self) -> Any:
        """The read-only result of the last `forward`, or None."""
        return get_state(self).get_out()

    @out.setter
    def out(self, value: Any) -> None:
        get_state(self).set_out(value, None)

    @property
    def grad(self) -> Any:
        """The result of the last `backward`, or None."""
        return get_state(self).get_grad()

    @grad.setter
    def grad(self, value: Any) -> None:
        get_state(self).set_grad(value, None)

    def forward(self, x: ArrayLike) -> NDArray[Any]:
        """Compute a batch in the current mode, and record it for `backward`.

        Parameters
        ----------
        x : array_like of shape (batch, ...)

        Returns
        -------
        numpy.ndarray
            Read-only, and also kept as `out`.
        """
        return tape.run_forward(self, get_runtime(self), self._read_inputs(x))

    def backward(self, x: ArrayLike, next_grad: ArrayLike) -> NDArray[Any]:
        """Return the gradient of the input, and add the batch's mean to the parameters'.

        Parameters
        ----------
        x : array_like
            What the last `forward` got.
        next_grad : array_like
            The gradient of each row's own loss with respect to `out`.

        Returns
        -------
        numpy.ndarray
            Also kept as `grad`.
        """
        grad = tape.run_backward(self, get_runtime(self), self._read_inputs(x), next_grad)
        if not cnp.PyArray_CheckExact(x) or not cnp.PyArray_ISNUMBER(x):
            self._record_input_columns(x)
        return grad

    def predict(self, x: ArrayLike) -> NDArray[Any]:
        """Compute in evaluation mode. It changes nothing, and threads may call it at once.

        Parameters
        ----------
        x : array_like
            Any number of rows, or one sample if it cannot be read as a batch.

        Returns
        -------
        numpy.ndarray
        """
        cdef Runtime runtime = get_runtime(self)
        cdef Signature signature = runtime.predictor.match_last(x)
        if signature is not None and runtime.is_unstructured:
            return runtime.predictor.run_array(signature, x, None)
        arrays = self._read_inputs(x, True)
        signature = runtime.predictor.find_signature(arrays)
        return runtime.output_structure.unflatten(
            runtime.predictor.run(signature, arrays, None, NULL))

    def freeze(self, sample_shape: Any = None) -> Frozen:
        """Return an immutable snapshot for fast prediction.

        Parameters
        ----------
        sample_shape : tuple of int or None, optional
            The shape of one input, without the batch axis; None is an axis of any length. A list
            or dict of shapes for several inputs. A `Model` defaults to its inputs' shapes.

        Returns
        -------
        Frozen
        """
        from cynn.inference.frozen import Frozen  # avoids a circular import

        return Frozen(self, sample_shape)

    def summary(self, sample_shape: Any = None) -> summary.Summary:
        """Return a table of each layer's output shape, parameters and FLOPs for one sample.

        Parameters
        ----------
        sample_shape : tuple of int, optional
            As for `freeze`, with every size given.
        """
        return summary.summarize(self, self._read_sample_shapes(sample_shape))

    def _read_sample_shapes(self, sample_shape: Any, allows_open_axes: bool = False) -> tuple[Any]:
        """The shape of each input, from an argument in the inputs' structure."""
        if sample_shape is None:
            shapes = self._declared_shapes
            if shapes is None:
                raise ValueError(f"{self.name} needs sample_shape, the shape of one input")
        else:
            shapes = self._input_structure.flatten(sample_shape, "sample_shape")
        return tuple([validate_sample_shape(shape, allows_open_axes) for shape in shapes])

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy that computes in float32 or float64."""
        with copying.Rebuild(validate_dtype(dtype)):
            return copy.deepcopy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = type(self), self.config(), self.dtype
        return copying.rebuild, arguments, copying.get_pickle_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        copying.restore(self, state)

    # What subclasses override

    @classmethod
    def _from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    @property
    def _settings(self) -> dict[str, Any]:
        """What a copy needs beside the constructor's arguments and the parameters."""
        cdef LayerState state = get_state(self)
        optional = {"lr_scale": None if state.lr_scale == 1 else state.lr_scale,
                    "columns": self._column_names, "target_columns": self._target_column_names}
        return {"train_mode": state.train_mode, "trainable": state.trainable,
                **{key: value for key, value in optional.items() if value is not None}}

    def _restore(self, settings: dict[str, Any]) -> None:
        cdef LayerState state = get_state(self)
        state.train_mode, state.trainable = settings["train_mode"], settings["trainable"]
        state.lr_scale = validate_real("lr_scale", settings.get("lr_scale", 1), 0)
        self._column_names = tables.validate_columns(settings.get("columns"),
                                                     self._input_structure.leaf_count)
        self._target_column_names = tables.validate_columns(settings.get("target_columns"))

    @property
    def _input_structure(self) -> Structure:
        return SINGLE

    @property
    def _output_structure(self) -> Structure:
        return SINGLE

    @property
    def _declared_shapes(self) -> tuple[tuple[int | None, ...], ...] | None:
        """The sample shapes of a `Model`'s inputs."""
        return None

    def _forward(self, x: NDArray[Any]) -> ArrayLike:
        """Return the output for a batch."""
        raise NotImplementedError(f"{type(self).__name__} must override _forward")

    def _backward(self, x: NDArray[Any], next_grad: NDArray[Any]) -> Any:
        """Return the input's gradient, or that and {parameter's name: its gradient's sum}."""
        raise NotImplementedError(f"{type(self).__name__} must override _backward to be trained")

    @property
    def _is_python(self) -> bool:
        return type(self)._forward is not Layer._forward

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one output sample. Raises ValueError if the input's is invalid."""
        return python_layer.probe_output_shape(self, shape) if self._is_python else shape

    def _get_requirements(self, op_context: OpContext) -> Requirements:
        return python_layer.get_requirements(self, op_context)

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Add this layer's nodes to the graph, and return its outputs."""
        return tracer.apply(self, x, shape=self._output_shape(x.shape))

    def _check_call(self, input_count: int, allows_overrides: bool) -> None:
        if self._input_counts is not None and input_count not in self._input_counts:
            raise ValueError(f"{self.name} takes {' or '.join(map(str, self._input_counts))} "
                             f"input(s), got {input_count}")
        for method in () if allows_overrides else ("forward", "backward"):
            if getattr(type(self), method) is not getattr(Layer, method):
                raise ValueError(f"{type(self).__name__} overrides {method}, which training and "
                                 f"predict never call: override _{method} of a Layer")

    def _make_shape_error(self, expected: str, shape: tuple[int, ...],
                          hint: str = "") -> ValueError:
        return ValueError(f"{self.name} expects {expected}, got samples of shape {shape}{hint}")

    def _check_features(self, shape: tuple[int, ...], features: int) -> tuple[int, ...]:
        if shape[len(shape) - 1:] != (features,):
            raise self._make_shape_error(f"{features} features on the last axis", shape)
        return shape
