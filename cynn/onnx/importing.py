"""`from_onnx`: choose a model's inputs, outputs, shapes and dtype, and convert its graph."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

import cynn
from cynn.arguments import validate_sample_shape
from cynn.graph.tracer import trace_network
from cynn.layers.copying import Rebuild
from cynn.model.program import collect_calls
from cynn.onnx.assembly import build_network
from cynn.onnx.constants import Constant
from cynn.onnx.conversion import GraphConverter
from cynn.onnx.converters.elementwise import INTEGER_TYPES
from cynn.onnx.nodes import Node, find_required_nodes, read_tensor
from cynn.onnx.values import FLOAT_TYPES, MAX_SAMPLE_SIZE, ImportState, Value, check_sample_size
from cynn.seeding import draw_seed

type OpenShape = tuple[int | None, ...]
type SampleShape = int | Sequence[int | None]

_MIN_OPSET = 6
# Shared weights are copied into each layer, so the parameters can outnumber the file's bytes.
_MIN_PARAMETER_BUDGET, _PARAMETERS_PER_BYTE = 1 << 25, 64
_PROBE_SIZES = (384, 3 << 16)  # for open axes: multiples of usual strides, then a long signal


def _read_opset(model: onnx.ModelProto) -> int:
    versions = [item.version for item in model.opset_import if item.domain in ("", "ai.onnx")]
    if versions and versions[0] < _MIN_OPSET:
        raise ValueError(f"opset {versions[0]} is older than {_MIN_OPSET}")
    return versions[0] if versions else _MIN_OPSET


def _select_outputs(model: onnx.ModelProto, outputs: str | Sequence[str] | None) -> list[str]:
    graph = model.graph
    names = [output.name for output in graph.output]
    if outputs is None:
        is_classifier = len(names) == 2 and names[0] in ("label", "output_label")
        # scikit-learn's labels are classes, such as strings, looked up from the probabilities.
        if is_classifier and graph.output[0].type.tensor_type.elem_type not in FLOAT_TYPES:
            return names[1:]
        outputs = names
    selected = [outputs] if isinstance(outputs, str) else list(dict.fromkeys(outputs))
    known = {*names, *(item.name for item in graph.input)}
    known.update(name for node in graph.node for name in node.output)
    if not selected or not (known - {""}).issuperset(selected):
        raise ValueError(
            f"outputs must name tensors of the model, such as {names}; got {outputs!r}"
        )
    return selected


def _read_declared_shape(declaration: onnx.ValueInfoProto) -> OpenShape:
    """With the batch axis. It is empty if the rank is not declared."""
    tensor_type = declaration.type.tensor_type
    if tensor_type.elem_type not in (*FLOAT_TYPES, *INTEGER_TYPES):
        type_name = TensorProto.DataType.Name(tensor_type.elem_type)
        raise ValueError(f"the input {declaration.name!r} has the unsupported type {type_name}")
    return tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor_type.shape.dim)


def _select_shapes(
    declared_shapes: dict[str, OpenShape],
    sample_shape: SampleShape | Mapping[str, SampleShape] | None,
    input_names: list[str],
) -> dict[str, OpenShape]:
    """The sample shape of each required input."""
    if sample_shape is not None and not isinstance(sample_shape, Mapping):
        if len(declared_shapes) != 1:
            raise ValueError(f"sample_shape must be a dict with keys from {list(declared_shapes)}")
        sample_shape = dict.fromkeys(declared_shapes, sample_shape)
    overrides = sample_shape or {}
    if unknown := [name for name in overrides if name not in input_names]:
        raise ValueError(f"sample_shape has the key {unknown[0]!r}; the inputs are {input_names}")
    shapes = {}
    for name, declared in declared_shapes.items():
        if name not in overrides and not declared:
            raise ValueError(f"the input {name!r} declares no batch axis: pass sample_shape")
        shapes[name] = validate_sample_shape(overrides.get(name, declared[1:]), True)
        if declared and len(shapes[name]) != len(declared) - 1:
            raise ValueError(
                f"sample_shape for {name!r} must have {len(declared) - 1} sizes, without the batch "
                f"axis; got {shapes[name]}"
            )
    return shapes


def _list_cast_types(nodes: Sequence[Node], input_names: Iterable[str]) -> list[int]:
    """The element types to which tensors are cast, apart from constants and shapes."""
    computed_names, types = set(input_names), []
    for node in nodes:
        if node.op_type != "Shape" and computed_names.intersection(node.inputs):
            computed_names.update(filter(None, node.outputs))
            types += [node.attributes.get("to", 0)] if node.op_type == "Cast" else []
    return types


class Importer:
    def __init__(self, model: onnx.ModelProto, outputs: str | Sequence[str] | None) -> None:
        graph, opset = model.graph, _read_opset(model)
        self._outputs = _select_outputs(model, outputs)
        all_nodes = [Node.from_proto(proto, opset) for proto in graph.node]
        definitions = [name for node in all_nodes for name in node.outputs if name]
        definitions += {item.name for item in graph.input} | {t.name for t in graph.initializer}
        if len(set(definitions)) < len(definitions):
            raise ValueError("it defines a tensor name twice")
        self._nodes = find_required_nodes(all_nodes, self._outputs)
        names = {*self._outputs, *(name for node in self._nodes for name in node.inputs if name)}
        self._constants = {
            item.name: Constant(read_tensor(item))
            for item in graph.initializer
            if item.name in names
        }
        self.input_names = [item.name for item in graph.input if item.name not in self._constants]
        inputs = [item for item in graph.input if item.name in names - self._constants.keys()]
        self.declared_shapes = {item.name: _read_declared_shape(item) for item in inputs}
        self._element_types = {item.name: item.type.tensor_type.elem_type for item in inputs}
        types = [item.type.tensor_type.elem_type for item in (*inputs, *graph.output)]
        is_double = TensorProto.DOUBLE in types + _list_cast_types(self._nodes, self._element_types)
        self._dtype = np.dtype(np.float64 if is_double else np.float32)
        self._parameter_budget = _MIN_PARAMETER_BUDGET + _PARAMETERS_PER_BYTE * sum(
            [item.array.nbytes for item in self._constants.values()]
            + [node.proto.ByteSize() for node in self._nodes if node.proto]
        )

    def _get_fixed_batch_size(self) -> int | None:
        sizes = {name: shape[0] for name, shape in self.declared_shapes.items() if shape}
        if len(fixed_sizes := set(sizes.values()) - {None}) > 1:
            raise ValueError(
                f"the inputs' first axes must all be the batch axis, got sizes {sizes}"
            )
        return fixed_sizes.pop() if fixed_sizes else None

    def _convert(self, shapes: dict[str, OpenShape], probe_size: int) -> cynn.Layer:
        """Convert the graph with `probe_size` for each None in `shapes`."""
        open_shapes = {
            name: tuple(
                None if declared is None else size
                for size, declared in zip(
                    shape, self.declared_shapes[name][1:] or [None] * len(shape), strict=True
                )
            )
            for name, shape in shapes.items()
        }
        state = ImportState(
            self._get_fixed_batch_size(),
            any(None in shape for shape in open_shapes.values()),
            np.random.default_rng(draw_seed(None)),
            constants=dict(self._constants),
        )
        inputs, values = {}, {}
        for name, shape in shapes.items():
            sizes = [size or probe_size for size in shape]
            check_sample_size(sizes)
            inputs[name] = cynn.Input(sizes, name)
            order = tuple(range(len(shape) + 1))
            values[name] = Value(inputs[name], order, state, self._element_types[name])
        nodes = [node.copy() for node in self._nodes]
        outputs = GraphConverter(state, values).convert_graph(nodes, self._outputs)
        if not state.depends_on_input_shapes:
            for name, tensor in inputs.items():
                tensor.sample_shape = open_shapes[name]
        elif any(None in shape for shape in shapes.values()):
            raise ValueError("its layers depend on the sizes of its input")
        # An input may have been read for its shape alone.
        used_inputs = collect_calls(outputs.values())[0]
        inputs = {name: tensor for name, tensor in inputs.items() if tensor in used_inputs}
        network = build_network(inputs, outputs, state.depends_on_input_shapes)
        if any(None in shapes[name] for name in inputs):  # it must not be tied to `probe_size`
            trace_network(network, [tuple(n or 2 * probe_size for n in shapes[k]) for k in inputs])
        return network

    def create_network(self, shapes: dict[str, OpenShape]) -> cynn.Layer:
        open_shapes = {name: shape for name, shape in shapes.items() if None in shape}
        errors: list[ValueError] = []
        for probe_size in _PROBE_SIZES if open_shapes else _PROBE_SIZES[:1]:
            sizes = [math.prod(n or probe_size for n in shape) for shape in open_shapes.values()]
            if errors and max(sizes) > MAX_SAMPLE_SIZE:
                break
            try:
                with Rebuild(self._dtype, self._parameter_budget), np.errstate(all="ignore"):
                    return self._convert(shapes, probe_size)
            except ValueError as error:
                errors.append(error)
        if open_shapes:
            raise ValueError(
                f"{errors[0]}\nThe open sizes in {open_shapes} were tried as {_PROBE_SIZES[0]} and "
                f"{2 * _PROBE_SIZES[0]}: pass sample_shape if the model needs particular ones"
            ) from errors[0]
        raise errors[0]


def from_onnx(
    path_or_model: str | os.PathLike[str] | onnx.ModelProto,
    sample_shape: SampleShape | Mapping[str, SampleShape] | None = None,
    *,
    outputs: str | Sequence[str] | None = None,
) -> cynn.Layer:
    """Import a graph of supported operators as a trainable network, in evaluation mode.

    The network takes and returns the same arrays as the model, at any batch size. Several inputs or
    outputs are dicts by name.

    Parameters
    ----------
    path_or_model : path or onnx.ModelProto
        The first axis of each input and output is the batch.
    sample_shape : tuple of int, or a dict of them by input name, optional
        An input's other sizes, if the model leaves them open and its layers depend on them.
    outputs : str or sequence of str, optional
        The names of the tensors to return, which may be inner ones. The nodes and inputs that they
        do not depend on are dropped. By default the model's outputs, without a classifier's labels.

    Returns
    -------
    cynn.Sequential or cynn.Model
        A Sequential for a chain of layers and residual blocks.

    Raises
    ------
    ValueError
        Listing every operator that is not supported, and the `outputs` that would work.
    """
    model = path_or_model
    if not isinstance(model, onnx.ModelProto):
        try:
            model = onnx.load(os.fspath(model), format="protobuf")
        except (DecodeError, onnx.checker.ValidationError, ValueError, TypeError) as error:
            raise ValueError(f"cannot read {model!r} as an ONNX model: {error}") from error
    try:
        importer = Importer(model, outputs)
        shapes = _select_shapes(importer.declared_shapes, sample_shape, importer.input_names)
        network = importer.create_network(shapes)
    except Exception as error:  # a malformed model can fail in any way inside onnx or NumPy
        raise ValueError(
            f"cannot import this ONNX model: {error}".replace(": \n", ":\n")
        ) from error
    network.set_train_mode(False)
    return network
