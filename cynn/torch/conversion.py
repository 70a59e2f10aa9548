"""`from_torch`: trace a module, decide which input shapes the result is valid for, and check it."""

import contextlib
import copy
import inspect
import pickle
import random
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

import cynn
from cynn.engine.requirements import Shape
from cynn.layers.copying import Rebuild
from cynn.layers.shapes import Rotation
from cynn.operators.rank import needs_rank_check
from cynn.structure import SINGLE, Structure
from cynn.torch import networks
from cynn.torch.checks import check_outputs, check_traceable
from cynn.torch.graph import Graph, RankError, Symbol, UnknownSizeError
from cynn.torch.parameters import LayerCache, to_array, torch
from cynn.torch.tracing import Tracer

_RANKS = 2, 3, 4, 5  # tried in turn if there is no example
_TRIAL_FACTOR = 16  # an axis is tried at this multiple of its size, which keeps its divisors
_EXAMPLE_REQUIRED_MESSAGE = "pass example_input, a batch like those that the module takes"


class ConversionError(ValueError):
    """`priority` is highest for the trace that best explains why no rank works."""

    def __init__(self, cause: Exception, tracer: Tracer) -> None:
        location = tracer.location
        modules = [entry for entry in location if entry.endswith(")")][-1:] or ["module"]
        operations = [entry for entry in location[-1:] if not entry.endswith(")")]
        reason = cause if isinstance(cause, ValueError) else f"{type(cause).__name__}: {cause}"
        super().__init__(f"cannot convert {' in '.join(operations + modules)}: {reason}")
        self.needs_example = isinstance(cause, UnknownSizeError)
        # Such a module may accept this rank, and compute something else for it.
        self.is_rank_specific = tracer.reads_rank and not isinstance(cause, RankError)
        self.priority = tracer.operation_count, not isinstance(cause, RankError)


def _get_random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))


class Converter:
    """Works on a copy of the module, because `forward` may change it."""

    def __init__(self, module: Any, dtype: Any, inputs: Structure) -> None:
        self.module, self.dtype, self.inputs = copy.deepcopy(module), dtype, inputs
        self.outputs, self.layers = SINGLE, LayerCache(self.module)
        self._original_modes = self._get_modes()
        if not self.module.training:
            self.module.train()
        self._modes = {True: self._get_modes()}
        self.module.eval()
        self._modes[False] = self._get_modes()

    def _get_modes(self) -> dict[Any, bool]:
        return {child: child.training for child in self.module.modules()}

    def call_module(self, inputs: Sequence[Any], training: bool = False) -> Any:
        for child, mode in self._modes[training].items():
            child.training = mode
        if self.inputs.keys is None:
            return self.module(*inputs)
        return self.module(**self.inputs.unflatten(inputs))

    def _get_state_versions(self) -> list[tuple[int, int]]:
        tensors = (*self.module.buffers(), *self.module.parameters())
        return [(id(tensor), tensor._version) for tensor in tensors]

    def _trace(self, inputs: Sequence[tuple[int, Sequence[Shape], Any]], training: bool) -> Graph:
        graph = Graph(self.layers, training, self._modes[True])
        tracer = Tracer(graph, self.dtype, self._original_modes)
        for rank, trial_shapes, dtype in inputs:
            tracer.input_dtypes[graph.add_input(rank, trial_shapes)] = dtype
        versions, random_state = self._get_state_versions(), _get_random_state()
        try:
            result = tracer.trace_call(self.module, lambda x: self.call_module(x, training))
            if random_state != _get_random_state():
                raise ValueError("forward draws random numbers, other than through dropout")
            if versions != self._get_state_versions():
                raise ValueError("forward changes a buffer or a parameter")
            self._set_outputs(graph, result)
        except Exception as error:  # forward is the user's code, and may raise anything
            raise ConversionError(error, tracer) from error
        return graph

    def _set_outputs(self, graph: Graph, result: Any) -> None:
        self.outputs = Structure.from_value(result)
        leaves = self.outputs.flatten(result, "output")
        if not leaves or not all(isinstance(key, str) for key in self.outputs.keys or ()):
            raise ValueError(
                "forward must return at least one tensor, and any keys must be strings"
            )
        for y, name in zip(leaves, self.outputs.name_leaves("output"), strict=True):
            if not isinstance(y, Symbol) or y.batch_axis != 0:
                raise ValueError(
                    f"{name} is not a tensor with the batch axis first; forward must return one, "
                    "or a flat tuple, list or dict of them"
                )
            graph.outputs.append(y.to_layout().step)

    def convert(self, inputs: Sequence[tuple[int, Sequence[Shape], Any]]) -> Graph:
        """Each input is a rank, its trial sample shapes, and its dtype."""
        graph, evaluation = self._trace(inputs, True), self._trace(inputs, False)
        if graph.compute_signature((cynn.Dropout,)) != evaluation.compute_signature():
            raise ValueError(
                "cannot convert module: forward differs between two calls, or between training and "
                "evaluation mode, in more than dropout and BatchNorm"
            )
        self.layers.check_untied(layer for _, layer in graph.list_calls())
        return graph

    def is_chain(self, graph: Graph) -> bool:
        return networks.is_chain(graph, self.inputs, self.outputs)

    def convert_for_any_shape(self) -> tuple[Graph, bool]:
        """Return a graph for every rank that the module takes, and whether to check that rank."""
        graphs, errors = [], []
        for rank in _RANKS:
            try:
                graphs.append(self.convert([(rank, (), self.dtype)]))
            except ConversionError as error:
                if error.needs_example:
                    raise
                errors.append(error)
        if not graphs:
            raise max(errors, key=lambda error: error.priority)
        if any(error.is_rank_specific for error in errors):
            raise ValueError(
                f"forward depends on the rank of its input: {_EXAMPLE_REQUIRED_MESSAGE}"
            )
        *others, result = graphs
        # The rotations do nothing at rank 2. A Model takes one rank only.
        if not any(graph.needs_example for graph in graphs) and all(
            self.is_chain(result)
            and graph.compute_signature()
            == result.compute_signature((Rotation,) if graph.inputs[0].ndim == 2 else ())
            for graph in others
        ):
            layers = [layer for _, layer in result.list_calls()]
            return result, not others and needs_rank_check(layers, has_open_axes=False)
        ranks = " or ".join(str(graph.inputs[0].ndim) for graph in graphs)
        raise ValueError(
            f"the conversion depends on the shape of the input, which may have {ranks} axes: "
            f"{_EXAMPLE_REQUIRED_MESSAGE}"
        )

    def _convert_with_open_axes(
        self, examples: Sequence[Any], open_axes: Collection[tuple[int, int]]
    ) -> Graph:
        """An open axis is a pair of an index and the examples' size there."""
        inputs = []
        for x in examples:
            shape = tuple(x.shape[1:])
            trial = tuple(
                size * (_TRIAL_FACTOR if (axis, size) in open_axes else 1)
                for axis, size in enumerate(shape)
            )
            inputs.append((x.ndim, [shape, trial] if open_axes else [shape], x.dtype))
        return self.convert(inputs)

    def convert_for_examples(self, examples: Sequence[Any]) -> tuple[Graph, bool]:
        """Return a graph, and whether it is right only for the shapes of its inputs."""
        graph = self._convert_with_open_axes(examples, ())
        if self.is_chain(graph):
            with contextlib.suppress(ValueError):
                general, checks_rank = self.convert_for_any_shape()
                ignored = (Rotation,) if examples[0].ndim == 2 else ()
                if general.compute_signature(ignored) == graph.compute_signature(ignored):
                    return general, checks_rank
        # An axis takes any size if the conversion succeeds without knowing it.
        open_axes: list[tuple[int, int]] = []
        for axis in sorted({pair for x in examples for pair in enumerate(x.shape[1:])}):
            with contextlib.suppress(ValueError):
                graph = self._convert_with_open_axes(examples, [*open_axes, axis])
                open_axes.append(axis)
        return graph, True

    def create_network(self, graph: Graph, checks_shape: bool) -> cynn.Sequential | cynn.Model:
        calls = graph.list_calls()
        result: cynn.Sequential | cynn.Model
        if self.is_chain(graph):
            shape = networks.get_input_shapes(graph)[0]
            first = [networks.create_shape_check(shape)] if checks_shape else []
            layers = [*first, *(layer for _, layer in calls)] or [cynn.Identity()]
            result = cynn.Sequential(*layers)
        else:
            result = networks.create_model(graph, self.inputs, self.outputs)
        result.set_train_mode(self._original_modes[self.module])
        for step, layer in calls:
            layer.set_train_mode(step.train_mode)
        return result


def _read_examples(example_input: Any) -> tuple[Structure, list[Any]]:
    structure = Structure.from_value(example_input)
    leaves = structure.flatten(example_input, "example_input")
    for x, name in zip(leaves, structure.name_leaves("example_input"), strict=True):
        if not isinstance(x, torch.Tensor | np.ndarray) or not x.ndim or 0 in x.shape:
            raise ValueError(f"{name} must be a tensor or an array with a batch axis and elements")
    if not leaves:
        raise ValueError("example_input must hold at least one tensor")
    examples = [torch.tensor(x.copy()) if isinstance(x, np.ndarray) else x.detach() for x in leaves]
    return SINGLE if structure == Structure(1) else structure, examples


def _find_dtype(module: Any, examples: Sequence[Any]) -> Any:
    dtypes = {x.dtype for x in module.parameters()}
    dtypes = dtypes or {x.dtype for x in examples[:1] if x.is_floating_point()} or {torch.float32}
    if dtypes not in ({torch.float32}, {torch.float64}):
        raise ValueError(f"expected float32 or float64 parameters, got {sorted(map(str, dtypes))}")
    return dtypes.pop()


def _check_single_input(module: Any) -> None:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    if len(names) > 1:
        raise ValueError(f"forward takes {names}: pass example_input, with one batch for each")


def from_torch(module: Any, example_input: Any = None) -> cynn.Sequential | cynn.Model:
    """Copy a module into a network that takes and returns the same arrays, and trains as it does.

    The module, its modes and PyTorch's random state are left unchanged.

    Parameters
    ----------
    module : torch.nn.Module
    example_input : tensor or array, or a tuple or dict of them, optional
        A batch for `forward`: its positional or keyword arguments, each with the batch axis first.
        The result is checked against the module on it. It is required where the conversion depends
        on the input's rank or sizes.

    Returns
    -------
    cynn.Sequential or cynn.Model
        A `Sequential` for a chain of layers.

    Raises
    ------
    ValueError
        Naming the module, the function or the setting that cynn does not have.
    """
    if not isinstance(module, torch.nn.Module):
        raise ValueError(f"expected a torch.nn.Module, got {type(module).__name__}")
    check_traceable(module)
    inputs, examples = (SINGLE, []) if example_input is None else _read_examples(example_input)
    dtype = _find_dtype(module, examples)
    examples = [x.to(dtype) if x.is_floating_point() else x for x in examples]
    with torch.random.fork_rng(devices=[]):
        with torch.enable_grad(), Rebuild(np.dtype(str(dtype).removeprefix("torch."))):
            converter = Converter(module, dtype, inputs)
            if not examples:
                _check_single_input(module)
                return converter.create_network(*converter.convert_for_any_shape())
            network = converter.create_network(*converter.convert_for_examples(examples))
        with torch.no_grad():
            expected = converter.call_module([x.clone() for x in examples])
    outputs = converter.outputs
    check_outputs(
        outputs.flatten(network.predict(inputs.unflatten(list(map(to_array, examples)))), "output"),
        [to_array(y.detach()) for y in outputs.flatten(expected, "output")],
        outputs.name_leaves("output"),
    )
    return network
