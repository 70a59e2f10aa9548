"""The nodes of an ONNX graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

type Array = NDArray[Any]


@dataclass(eq=False)
class Node:
    """A converter pops each attribute that it implements, so that none is silently ignored."""

    op_type: str  # with its domain, unless that is the default one
    inputs: list[str]
    outputs: list[str]  # "" for one that nothing reads
    opset: int
    attributes: dict[str, Any] = field(default_factory=dict)
    proto: NodeProto | None = None

    @classmethod
    def from_proto(cls, proto: NodeProto, opset: int) -> Self:
        if proto.op_type == "ConstantFill":
            proto = _upgrade_constant_fill(proto)
        is_standard = proto.domain in ("", "ai.onnx")
        op_type = proto.op_type if is_standard else f"{proto.domain}.{proto.op_type}"
        attributes = {item.name: helper.get_attribute_value(item) for item in proto.attribute}
        return cls(op_type, list(proto.input), list(proto.output), opset, attributes, proto)

    def copy(self) -> Self:
        return replace(self, attributes=dict(self.attributes))

    def pop_attribute(self, name: str, default: Any = None) -> Any:
        value = self.attributes.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def pop_choice(self, name: str, *choices: Any) -> Any:
        """Return an attribute that must be one of `choices`. The first is the default."""
        value = self.pop_attribute(name, choices[0])
        if value not in choices:
            raise ValueError(f"the attribute {name}={value!r} is not supported")
        return value

    def pop_list(self, name: str, operand: Array | None) -> list[Any]:
        """Return a list that is an attribute in old opsets and the input `operand` in new ones."""
        return list(self.pop_attribute(name, ()) if operand is None else operand.ravel().tolist())


def _upgrade_constant_fill(proto: NodeProto) -> NodeProto:
    """Before opset 9, exporters wrote zero initial states with this experimental operator."""
    attributes = {item.name: helper.get_attribute_value(item) for item in proto.attribute}
    if {"value": 0, "dtype": 1} | attributes != {"value": 0, "dtype": 1, "input_as_shape": 1}:
        return proto
    return helper.make_node("ConstantOfShape", proto.input, proto.output)


def read_tensor(tensor: TensorProto) -> Array:
    if tensor.data_location == TensorProto.EXTERNAL:
        raise ValueError(f"the data of {tensor.name!r} is in another file: pass the model's path")
    return numpy_helper.to_array(tensor)


def find_required_nodes(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """Return the nodes that `outputs` depend on, in their order."""
    required_nodes, required_names = [], set(outputs)
    for node in reversed(nodes):
        if required_names.intersection(node.outputs):
            required_nodes.append(node)
            required_names.update(filter(None, node.inputs))
    return required_nodes[::-1]
