"""Convert a graph node by node, and collect every reason for which it cannot be imported."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from cynn.model.tensor import Tensor
from cynn.onnx.constants import (
    BATCH_SIZE,
    FOLDABLE_OPERATORS,
    SAMPLE_SIZES,
    Constant,
    ConstantEvaluator,
)
from cynn.onnx.converters import CONVERTERS
from cynn.onnx.converters.registry import Converter
from cynn.onnx.converters.reshaping import get_onnx_shape
from cynn.onnx.nodes import Node, find_required_nodes
from cynn.onnx.patterns import PatternMatcher
from cynn.onnx.values import FLOAT_TYPES, ImportState, Value

_UNSUPPORTED = "the operator is not supported"
_MAX_SUGGESTED_OUTPUTS = 8


def _fold_shape(node: Node, x: Value) -> Constant:
    flags = np.full(x.rank, SAMPLE_SIZES, np.uint8)
    flags[x.batch_axis] = 0 if x.state.fixed_batch_size else BATCH_SIZE
    if x.merges_leading_axes:
        flags = np.array([flags[0] | flags[1], *flags[2:]])
    axes = slice(node.attributes.get("start"), node.attributes.get("end"))
    return Constant(np.array(get_onnx_shape(x), np.int64)[axes], flags[axes])


class GraphConverter:
    def __init__(self, state: ImportState, inputs: dict[str, Value]) -> None:
        self._state, self._constants, self._values = state, state.constants, dict(inputs)
        self._input_names = set(inputs)
        self._evaluator = ConstantEvaluator(sum(c.array.size for c in state.constants.values()))
        self._errors: dict[tuple[str, str], list[str]] = defaultdict(list)  # output names by cause
        self._constant_names = set(state.constants)  # with those that could not be folded
        self._failed_names: set[str] = set()
        self._failed_node_inputs: dict[str, None] = {}  # only the computed ones
        self._reader_counts: Counter[str] = Counter()

    def convert_graph(self, nodes: Sequence[Node], outputs: Sequence[str]) -> dict[str, Tensor]:
        """Return the tensors named `outputs`, or raise one ValueError that lists every cause."""
        remaining = []
        for node in find_required_nodes(nodes, outputs):
            if all(name in self._constants for name in node.inputs if name):
                self._process_node(node)
            else:
                remaining.append(node)
        matcher = PatternMatcher(remaining, self._constants)
        remaining = find_required_nodes([matcher.fuse_node(node) for node in remaining], outputs)
        self._reader_counts.update(outputs)
        for node in remaining:
            self._reader_counts.update(node.inputs if node.op_type != "Shape" else ())
        required_names = {*outputs, *(name for node in remaining for name in node.inputs)}
        for node in remaining:
            node.outputs = [name if name in required_names else "" for name in node.outputs]
            self._process_node(node)
        tensors = {}
        for name in outputs:
            try:
                if name not in self._failed_names:
                    tensors[name] = self._get_output(name)
            except ValueError as error:
                self._errors["output", str(error)].append(name)
        if self._errors:
            raise ValueError(self._describe_errors(list(tensors)))
        return tensors

    def _get_output(self, name: str) -> Tensor:
        if name not in self._values:
            raise ValueError("it is a constant" if name in self._constants else "it is undefined")
        value = self._values[name]
        if value.element_type not in FLOAT_TYPES:
            raise ValueError("it is an integer tensor")
        if value.merges_leading_axes:
            raise ValueError("it does not keep the batch axis")
        return value.move_batch_axis(0).to_onnx_layout().tensor

    def _describe_errors(self, valid_outputs: list[str]) -> str:
        lines = []
        for (op_type, cause), (first_name, *others) in self._errors.items():
            count = f" and {len(others)} more" if others else ""
            lines.append(f"\n- {op_type} ({first_name!r}{count}): {cause}")
        if not valid_outputs:
            for name in list(self._failed_node_inputs)[:_MAX_SUGGESTED_OUTPUTS]:
                try:
                    self._get_output(name)
                except ValueError:
                    continue
                valid_outputs.append(name)
        if valid_outputs:
            argument = valid_outputs if len(valid_outputs) > 1 else valid_outputs[0]
            lines.append(f"\noutputs={argument!r} would import the part that is supported")
        return "".join(lines)

    def _process_node(self, node: Node) -> None:
        is_constant = node.op_type == "Shape" or (
            node.op_type in FOLDABLE_OPERATORS
            and self._constant_names.issuperset(filter(None, node.inputs))
        )
        self._constant_names.update(node.outputs if is_constant else ())
        try:
            if self._failed_names.intersection(node.inputs):
                self._failed_names.update(filter(None, node.outputs))
                # Without its inputs, only the operator's name can be checked.
                if node.op_type not in CONVERTERS and not is_constant:
                    raise ValueError(_UNSUPPORTED)
            else:
                self._convert_node(node)
        except Exception as error:  # a malformed node can fail in any way inside onnx or NumPy
            self._errors[node.op_type, str(error)].append(next(filter(None, node.outputs)))
            self._failed_names.update(filter(None, node.outputs))
            computed_names = [name for name in node.inputs if name in self._values]
            self._failed_node_inputs |= {
                n: None for n in computed_names if n not in self._input_names
            }

    def _convert_node(self, node: Node) -> None:
        for name in filter(None, node.inputs):
            if name not in self._values and name not in self._constants:
                raise ValueError(f"its input {name!r} is undefined")
        values = {i: self._values[n] for i, n in enumerate(node.inputs) if n in self._values}
        if node.op_type == "CastLike" and list(values) == [1]:  # it reads only the element type
            dtype = np.float64 if values[1].element_type == TensorProto.DOUBLE else np.float32
            constant = self._constants[node.inputs[0]]
            if values[1].element_type not in FLOAT_TYPES:
                raise ValueError("a cast to an integer type is not supported")
            self._constants[node.outputs[0]] = constant._replace(array=constant.array.astype(dtype))
        elif not values:
            inputs = [self._constants[name] if name else None for name in node.inputs]
            results = self._evaluator.fold_node(node, inputs)
            self._constants.update((n, c) for n, c in zip(node.outputs, results, strict=True) if n)
        elif node.op_type == "Shape":
            self._constants[node.outputs[0]] = _fold_shape(node, values[0])
        elif node.op_type in CONVERTERS:
            self._run_converter(CONVERTERS[node.op_type], node, values)
        else:
            raise ValueError(_UNSUPPORTED)

    def _get_operand(self, converter: Converter, index: int, name: str, x: Value) -> Any:
        if name in self._values:
            value = self._values[name]
            if index not in converter.computed_inputs:
                raise ValueError(f"its input {index} must be a constant")
            if value.element_type not in FLOAT_TYPES and index not in converter.integer_inputs:
                raise ValueError("it is not supported on integer tensors")
            return value
        if not name:
            return None
        constant = self._constants[name]
        if index == 0 and len(converter.computed_inputs) == 1:
            raise ValueError("its input 0 must not be a constant")
        if index not in converter.shape_inputs:
            is_aligned = (
                converter.accepts_repeated_rows
                and not x.merges_leading_axes
                and (constant.find_batch_axis() == x.batch_axis - x.rank)
            )
            if constant.flags & BATCH_SIZE and not is_aligned:
                raise ValueError(f"its input {index} is computed from the batch axis of a shape")
            self._state.depends_on_input_shapes |= bool(constant.flags & SAMPLE_SIZES)
        return constant.array

    def _run_converter(self, converter: Converter, node: Node, values: dict[int, Value]) -> None:
        if not converter.accepts_merged_axes:
            values = {index: value.unmerge_batch_axis() for index, value in values.items()}
            self._values.update((node.inputs[index], value) for index, value in values.items())
        x = next(iter(values.values()))
        operands = [self._get_operand(converter, *item, x) for item in enumerate(node.inputs)]
        if any(value.merges_leading_axes for value in values.values()):
            forms = {(y.merges_leading_axes, y.rank, y.shape[:2]) for y in values.values()}
            if not converter.accepts_merged_axes or len(forms) > 1:
                raise ValueError("it is not supported after a Reshape that merges the batch axis")
        results = converter.function(node, *operands)
        if node.attributes:
            raise ValueError(f"the attribute {next(iter(node.attributes))} is not supported")
        results = results if isinstance(results, list) else [results]
        for index, name in enumerate(node.outputs):
            if name and index >= len(results):
                self._errors[node.op_type, f"its output {index} is not supported"].append(name)
                self._failed_names.add(name)
            elif name:
                self._values[name] = results[index]
                if self._reader_counts[name] > 1:
                    self._state.shared_tensors.add(results[index].tensor)
