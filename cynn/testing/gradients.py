"""Compare the gradients of a layer or a loss with central differences."""

import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cynn.engine.arrays import as_numeric_array
from cynn.engine.primitives import CheckIndices
from cynn.graph.passes import simplify
from cynn.graph.tracer import trace_network
from cynn.layers.base import Layer
from cynn.layers.python_layer import forbid_input_mutation
from cynn.seeding import Seed
from cynn.testing.differences import NotSmooth, ScalarFunction, Variable, check_variables
from cynn.testing.partial_gradients import check_partial_gradients
from cynn.training.losses import Loss

type Array = NDArray[Any]
type Inputs = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]

_MIN_ROWS = 3
# Relative changes of the parameters. The later ones serve if the earlier leave the layer's domain.
_PERTURBATIONS = (-0.25, 0.25, -0.01, 0.01)


def _flatten_arrays(structure: Any, template: Any) -> list[Any]:
    """Return the leaves of an array, list or dict, in the order of `template`'s."""
    if isinstance(template, Mapping):
        return [structure[key] for key in template]
    return list(structure) if isinstance(template, list | tuple) else [structure]


def _map_arrays(function: Callable[[Any], Any], structure: Any) -> Any:
    if isinstance(structure, Mapping):
        return {key: function(array) for key, array in structure.items()}
    if isinstance(structure, list | tuple):
        return [function(array) for array in structure]
    return function(structure)


def _name_inputs(x: Any) -> list[str]:
    if isinstance(x, Mapping):
        return [f"x[{key!r}]" for key in x]
    return [f"x[{index}]" for index in range(len(x))] if isinstance(x, list) else ["x"]


def _are_equal(first: Any, second: Any) -> bool:
    pairs = zip(_flatten_arrays(first, first), _flatten_arrays(second, first), strict=True)
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _get_integer_inputs(layer: Layer, x: Any) -> Collection[int]:
    """Return the flat indices of the inputs that have no gradient, such as indices and lengths."""
    graph = simplify(trace_network(layer, [array.shape[1:] for array in layer._read_inputs(x)]))
    values = {
        node.inputs[0].value for node in graph.nodes if isinstance(node.operation, CheckIndices)
    }
    for node in reversed(graph.nodes):
        if any(y.value in values for y in node.outputs):
            values.update(tensor.value for tensor in node.inputs)
    return [index for index, tensor in enumerate(graph.inputs) if tensor.value in values]


def _prepare_inputs(layer: Layer, x: Any, rng: np.random.Generator) -> Any:
    """Return copies with at least _MIN_ROWS rows, in float64 unless they are integer inputs."""
    x = layer._input_structure.unflatten(layer._read_inputs(x))
    integer_inputs, arrays = _get_integer_inputs(layer, x), []
    for index, (name, array) in enumerate(zip(_name_inputs(x), _flatten_arrays(x, x), strict=True)):
        if not array.ndim or not len(array):
            raise ValueError(f"{name} must be a batch of at least one row, got shape {array.shape}")
        extra_rows = array[:1].repeat(max(0, _MIN_ROWS - len(array)), axis=0)
        if index not in integer_inputs:
            extra_rows = extra_rows * rng.uniform(0.5, 1.5, extra_rows.shape)
        dtype = array.dtype if index in integer_inputs else np.float64
        arrays.append(np.ascontiguousarray(np.concatenate([array, extra_rows]), dtype))
    remaining = iter(arrays)
    return _map_arrays(lambda _: next(remaining), x)


class _Gradients(NamedTuple):
    inputs: dict[str, Array]
    parameters: dict[str, Array]  # means over the batch


class _LayerCheck:
    """The check at one value of the input and the parameters."""

    def __init__(self, layer: Layer, x: Any, rng: np.random.Generator) -> None:
        self.layer, self.x = layer, x
        self.settings = [(child, child._settings) for _, child in layer._list_layers()]
        # A layer with a generator of its own repeats its output only when copied.
        self.copies_layer = False
        trial = copy.deepcopy(self)
        self.copies_layer = not _are_equal(trial.run_forward(), trial.run_forward())
        output = self.run_forward()
        self.is_finite = all(np.isfinite(array).all() for array in _flatten_arrays(output, output))
        self.next_grad = _map_arrays(lambda array: rng.standard_normal(array.shape), output)

    def restore_settings(self) -> None:
        """Make Dropout repeat its mask."""
        for layer, settings in self.settings:
            layer._restore(settings)

    def run_forward(self) -> Any:
        self.restore_settings()
        return (copy.deepcopy(self.layer) if self.copies_layer else self.layer).forward(self.x)

    def concatenate_outputs(self, output: Any) -> Array:
        return np.concatenate(_flatten_arrays(output, self.next_grad), axis=None)

    def run_backward(self, layer: Layer, x: Any, next_grad: Any) -> _Gradients:
        gradients = _flatten_arrays(layer.backward(x, next_grad), x)
        integer_inputs = _get_integer_inputs(layer, x)
        inputs = {
            name: np.array(gradient)
            for index, (name, gradient) in enumerate(zip(_name_inputs(x), gradients, strict=True))
            if index not in integer_inputs
        }
        return _Gradients(inputs, _map_arrays(np.copy, layer.gradients()))

    def compute_gradients(self) -> _Gradients:
        """Run `backward` twice: it must repeat itself, accumulate, and leave its arguments."""
        self.restore_settings()
        layer = copy.deepcopy(self.layer)
        layer.clear_grad()
        x, next_grad = _map_arrays(np.copy, self.x), _map_arrays(np.copy, self.next_grad)
        with forbid_input_mutation():
            layer.forward(x)
            if not _are_equal(x, self.x):
                raise AssertionError(f"forward of {layer.name} changed its input")
            first, second = (self.run_backward(layer, x, next_grad) for _ in range(2))
        if not (_are_equal(x, self.x) and _are_equal(next_grad, self.next_grad)):
            raise AssertionError(f"backward of {layer.name} changed its input")
        for factor, expected, actual in zip((1, 2), first, second, strict=True):
            for name in expected:
                if not np.allclose(actual[name], factor * expected[name], 1e-9, 1e-12, True):
                    raise AssertionError(f"a second backward of {layer.name} is wrong for {name}")
        return first

    def run(self, check: Callable[[ScalarFunction, list[Variable]], None], context: str) -> None:
        gradients = self.compute_gradients()
        inputs = dict(zip(_name_inputs(self.x), _flatten_arrays(self.x, self.x), strict=True))
        variables = [Variable(name, inputs[name], grad) for name, grad in gradients.inputs.items()]
        row_count = len(next(iter(inputs.values())))
        layers = dict(self.layer._list_layers())
        for name, value in self.layer.parameters().items():
            if layers[name[: name.rfind(".") + 1]].trainable:
                variables.append(Variable(name, value, gradients.parameters[name], 1 / row_count))
        function = ScalarFunction(
            self.layer.name,
            lambda: self.concatenate_outputs(self.run_forward()),
            self.concatenate_outputs(self.next_grad),
            context,
        )
        check(function, variables)


def _iterate_perturbed_layers(layer: Layer, rng: np.random.Generator) -> Iterator[Layer]:
    """Initial values hide errors: a missing factor of 1, or a missing term of 0."""
    trained = layer.parameters()
    # An untrained array that is not constant may hold indices or a mask.
    names = [
        name
        for name, value in layer.state().items()
        if name in trained or (value == 0).all() or (value == 1).all()
    ]
    for perturbation in _PERTURBATIONS if names else ():
        perturbed = copy.deepcopy(layer)
        state = perturbed.state()
        for value in (state[name] for name in names):
            change = perturbation * rng.uniform(0.2, 1, value.shape)
            value += np.where(value == 0, -change, value * change)
        yield perturbed


def _check_layer(
    layer: Layer,
    x: Any,
    check: Callable[[ScalarFunction, list[Variable]], None],
    rng: np.random.Generator,
) -> None:
    layer = layer.astype(np.float64)
    x = _prepare_inputs(layer, x, rng)
    layer_check = _LayerCheck(copy.deepcopy(layer), x, rng)
    if not layer_check.is_finite:
        raise AssertionError(f"the output of {layer.name} is not finite")
    layer_check.run(check, "")
    check_partial_gradients(layer, x)

    failure = None
    for perturbed in _iterate_perturbed_layers(layer, rng):
        with np.errstate(all="ignore"):
            layer_check = _LayerCheck(perturbed, x, rng)
        try:
            if not layer_check.is_finite:
                raise NotSmooth(f"the output of {layer.name} is not finite near its parameters")
            layer_check.run(check, ", with perturbed parameters")
            return
        except NotSmooth as error:
            failure = error
    if failure is not None:
        raise failure


def _check_loss(
    loss: Loss,
    prediction: Any,
    y: ArrayLike,
    check: Callable[[ScalarFunction, list[Variable]], None],
    rng: np.random.Generator,
) -> None:
    prediction = np.array(as_numeric_array(prediction, "prediction"), np.float64, order="C")
    weights = rng.uniform(0.5, 1.5, prediction.shape[:1])  # unequal, to detect mixed rows
    value, gradient = loss.compute(prediction, y, weights)
    if not np.isfinite(value):
        raise AssertionError(f"the value of {loss.name} is not finite")
    function = ScalarFunction(
        loss.name, lambda: np.array([loss(prediction, y, weights)]), np.array([len(prediction)])
    )
    check(function, [Variable("prediction", prediction, gradient)])


def check_gradients(
    layer: Layer | Loss,
    x: Inputs,
    y: ArrayLike | None = None,
    *,
    tolerance: float = 1e-6,
    samples: int = 256,
    rng: Seed = 0,
) -> None:
    """Check the gradients of a layer or a loss against central differences, in float64.

    A layer is copied, and checked in its current mode at its own parameters and at perturbed ones.
    The check uses a random `next_grad`, calls `backward` twice, and detects a modified input.

    Parameters
    ----------
    layer : Layer or Loss
    x : array_like of shape (batch, ...), or a list or dict of arrays
        What `forward` takes; a batch of under three rows gets random rows added. For a loss, the
        prediction.
    y : array_like, optional
        The targets of a loss.
    tolerance : float
        Relative to the largest gradient element.
    samples : int
        Of a larger array, this many elements are checked: the first, the last and random ones.
    rng : int or numpy.random.Generator

    Raises
    ------
    AssertionError
        Naming the parameter, the index and both values.
    NotSmooth
        If `x` is at a kink or a tie. Under Hypothesis, the example is drawn again instead.
    """
    generator = np.random.default_rng(rng)
    check = partial(check_variables, tolerance=tolerance, sample_count=samples, rng=generator)
    try:
        if isinstance(layer, Loss) and y is not None:
            _check_loss(layer, x, y, check, generator)
        elif isinstance(layer, Layer) and y is None:
            _check_layer(layer, x, check, generator)
        else:
            raise ValueError(
                "check_gradients takes (layer, x) or (loss, prediction, y); "
                f"got {type(layer).__name__} {'without' if y is None else 'with'} y"
            )
    except NotSmooth:
        hypothesis = sys.modules.get("hypothesis")
        if hypothesis and hypothesis.currently_in_test_context():
            hypothesis.reject()
        raise
