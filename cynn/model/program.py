"""A model's layer calls as a flat list, which can be traced, copied and saved."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cynn.arguments import validate_integer, validate_sample_shape
from cynn.graph import ir
from cynn.graph.tracer import Tracer
from cynn.layers.base import Layer
from cynn.model.tensor import Call, Input, Tensor


class Step(NamedTuple):
    """One call. Tensors are numbered: first the inputs, then each step's outputs."""

    target: str | Layer  # the key of a child layer, or an operator
    inputs: tuple[int, ...]


class Program(NamedTuple):
    input_shapes: tuple[tuple[int | None, ...], ...]
    input_names: tuple[str | None, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def trace(
        self, tracer: Tracer, layers: Mapping[str, Layer], inputs: Iterable[ir.Tensor]
    ) -> tuple[ir.Tensor, ...]:
        # Every tensor is a value of its own, so that `gradient` can tell them apart.
        tensors = [tracer.view(x) for x in inputs]
        for target, indices in self.steps:
            arguments = [tensors[index] for index in indices]
            if isinstance(target, str):
                outputs = tracer.call(layers[target], arguments, target)
            else:
                outputs = tracer.call(target, arguments)
            tensors += map(tracer.view, outputs)
        return tuple(tensors[index] for index in self.outputs)

    def to_config(self) -> dict[str, Any]:
        return self._asdict() | {"steps": [tuple(step) for step in self.steps]}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], layers: Mapping[str, Layer]) -> Program:
        """The inverse of `to_config`. It validates, since `config` may come from a file."""
        shapes = tuple(validate_sample_shape(shape, True) for shape in config["input_shapes"])
        steps, tensor_count = [], len(shapes)

        def validate_indices(indices: Iterable[int]) -> tuple[int, ...]:
            return tuple(validate_integer("a tensor", i, 0, tensor_count - 1) for i in indices)

        for target, indices in config["steps"]:
            layer = layers[target] if isinstance(target, str) else target
            if not isinstance(layer, Layer) or (layer is target and layer.state()):
                raise ValueError("a step of a Model must name a layer, or be an operator")
            steps.append(Step(target, validate_indices(indices)))
            tensor_count += layer._output_structure.leaf_count
        names = tuple(name and str(name) for name in config["input_names"])
        if not shapes or len(names) != len(shapes) or not config["outputs"]:
            raise ValueError("a Model needs an output, and inputs with one name each")
        return cls(shapes, names, tuple(steps), validate_indices(config["outputs"]))


def collect_calls(outputs: Iterable[Tensor]) -> tuple[list[Input], list[Call]]:
    """Return the inputs and the calls that `outputs` depend on, the calls in their order."""
    inputs: dict[int, Input] = {}
    calls: dict[int, Call] = {}
    stack = list(outputs)
    while stack:
        tensor = stack.pop()
        if isinstance(tensor, Input):
            inputs[id(tensor)] = tensor
        elif tensor._call and tensor._call.sequence_number not in calls:
            calls[tensor._call.sequence_number] = tensor._call
            stack += tensor._call.inputs
    return list(inputs.values()), [calls[number] for number in sorted(calls)]


def compile_program(
    inputs: Sequence[Input], outputs: Sequence[Tensor]
) -> tuple[Program, dict[str, Layer]]:
    """Return the program from `inputs` to `outputs`, and its layers, numbered by first call."""
    required_inputs, calls = collect_calls(outputs)
    input_indices = {id(tensor): index for index, tensor in enumerate(inputs)}
    if len(input_indices) < len(inputs):
        raise ValueError("inputs lists the same Input twice")
    for tensor in required_inputs:
        if id(tensor) not in input_indices:
            name = f" {tensor.name!r}" if tensor.name else ""
            raise ValueError(
                f"the outputs depend on the Input{name} of shape {tensor.sample_shape}, which "
                "inputs does not list"
            )
    first_indices: dict[int, int] = {}

    def number_tensors(tensors: Iterable[Tensor]) -> tuple[int, ...]:
        return tuple(
            first_indices[x._call.sequence_number] + x._output_index
            if x._call
            else input_indices[id(x)]
            for x in tensors
        )

    keys: dict[int, str] = {}
    layers, steps, tensor_count = {}, [], len(inputs)
    for call in calls:
        target: str | Layer = call.layer
        if not call.is_operator:
            target = keys.setdefault(id(call.layer), str(len(keys)))
            layers[target] = call.layer
        steps.append(Step(target, number_tensors(call.inputs)))
        first_indices[call.sequence_number] = tensor_count
        tensor_count += call.output_count
    shapes, names = tuple(x.sample_shape for x in inputs), tuple(x.name for x in inputs)
    return Program(shapes, names, tuple(steps), number_tensors(outputs)), layers
