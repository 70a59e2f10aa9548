"""Fuse the subgraphs into which exporters decompose a layer.

In a pattern, a tuple is an operator and its inputs, "x" is any computed tensor, another string
is any constant, and a number is that scalar.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cynn.onnx.constants import Constant
from cynn.onnx.nodes import Node

type Bindings = dict[str, str]  # from a pattern's variables to tensor names


def _list_halved_products(gate: Any) -> list[Any]:
    return [
        ("Mul", ("Mul", "x", gate), 0.5),
        ("Mul", ("Mul", "x", 0.5), gate),
        ("Mul", "x", ("Mul", gate, 0.5)),
    ]


def _create_tanh_gate(cube: Any) -> Any:
    inner = ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))
    return ("Add", ("Tanh", inner), 1)


_SCALED = [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))]
_CUBES = [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))]
_CENTERED = ("Sub", "x", ("ReduceMean", "x"))
_NORMALIZED = ("Div", _CENTERED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTERED, 2)), "eps")))
_GROUPED = ("InstanceNormalization", ("Reshape", "x", "grouping"), "ones", "zeros")

_PATTERNS: list[tuple[Any, str, dict[str, Any]]] = [
    (("Mul", "x", ("Sigmoid", "x")), "Swish", {}),
    (("Mul", "x", ("Tanh", ("Softplus", "x"))), "Mish", {}),
    (("Mul", "x", ("HardSigmoid", "x")), "HardSwish", {}),
    (("Where", ("Greater", "x", 20), "x", ("Softplus", "x")), "Softplus", {}),
    (("Log", ("Softmax", "x")), "LogSoftmax", {}),
    *((p, "Gelu", {}) for z in _SCALED for p in _list_halved_products(("Add", ("Erf", z), 1))),
    *(
        (p, "Gelu", {"approximate": "tanh"})
        for c in _CUBES
        for p in _list_halved_products(_create_tanh_gate(c))
    ),
    (_NORMALIZED, "LayerNormalization", {}),
    (("Reshape", _GROUPED, ("Shape", "x")), "GroupNormalization", {}),
    (("Reshape", _GROUPED, "shape"), "GroupNormalization", {}),
]


def _matches_operator(node: Node, pattern: tuple[Any, ...]) -> bool:
    if (node.op_type, len(node.inputs)) != (pattern[0], len(pattern) - 1):
        return False
    attributes = node.attributes
    match node.op_type:
        case "HardSigmoid":
            is_sixth = math.isclose(attributes.get("alpha", 0), 1 / 6, rel_tol=1e-6)
            return is_sixth and attributes.get("beta", 0.5) == 0.5
        case "ReduceMean":
            return attributes.get("axes") == [-1] and attributes.get("keepdims", 1) == 1
        case "Softmax" | "InstanceNormalization":
            return True  # the fused node takes their attributes
        case "Reshape" | "Shape":
            return attributes in ({}, {"allowzero": 0}, {"start": 0})
    return not attributes


class PatternMatcher:
    def __init__(self, nodes: Sequence[Node], constants: Mapping[str, Constant]) -> None:
        self._producers = {node.outputs[0]: node for node in nodes}
        self._arrays = {name: constant.array for name, constant in constants.items()}

    def _match(self, pattern: Any, name: str, bindings: Bindings) -> Iterator[Bindings]:
        if isinstance(pattern, str):
            if bindings.get(pattern, name) == name and (name in self._arrays) == (pattern != "x"):
                yield bindings | {pattern: name}
        elif not isinstance(pattern, tuple):
            array = self._arrays.get(name)
            is_scalar = array is not None and array.shape in ((), (1,)) and array.dtype.kind in "fi"
            if is_scalar and math.isclose(self._arrays[name].item(), pattern, rel_tol=1e-6):
                yield bindings
        elif (node := self._producers.get(name)) and _matches_operator(node, pattern):
            yield from self._match_all(pattern[1:], node.inputs, bindings)
            if node.op_type in ("Add", "Mul"):
                yield from self._match_all(pattern[1:], node.inputs[::-1], bindings)

    def _match_all(self, patterns: Any, names: list[str], bindings: Bindings) -> Iterator[Bindings]:
        if not names:
            yield bindings
            return
        for extended in self._match(patterns[0], names[0], bindings):
            yield from self._match_all(patterns[1:], names[1:], extended)

    def fuse_node(self, node: Node) -> Node:
        """Return one node for the pattern that ends at `node`, or else `node`."""
        for pattern, op_type, attributes in _PATTERNS:
            for bindings in self._match(pattern, node.outputs[0], {}):
                arrays = {key: self._arrays[name] for key, name in bindings.items() if key != "x"}
                if op_type in ("LogSoftmax", "GroupNormalization"):
                    attributes = self._producers[node.inputs[0]].attributes
                if "eps" in arrays:
                    if arrays["eps"].shape not in ((), (1,)):
                        continue
                    attributes = {"epsilon": arrays["eps"].item()}
                if "grouping" in arrays:
                    count = arrays["ones"].size
                    is_identity_affine = (arrays["ones"] == 1).all() and not arrays["zeros"].any()
                    if not is_identity_affine or arrays["grouping"].tolist() != [0, count, -1]:
                        continue
                    attributes = attributes | {"num_groups": count}
                inputs = [
                    bindings["x"],
                    *(["", "", bindings["shape"]] if "shape" in arrays else []),
                ]
                return Node(op_type, inputs, node.outputs, node.opset, dict(attributes))
        return node
