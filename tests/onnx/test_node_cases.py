"""ONNX's own test cases: each one matches or is refused."""

import collections
import copy
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import cynn

onnx = pytest.importorskip("onnx")


def freeze_inputs(case, computed_count):
    """Return the case's model, with its inputs after the first `computed_count` as constants."""
    model = copy.deepcopy(case.model)
    pairs = list(zip(model.graph.input, case.data_sets[0][0], strict=True))
    for declaration, value in pairs[computed_count:]:
        is_proto = isinstance(value, onnx.TensorProto)
        array = onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, declaration.name))
    return model


def check_case(case, computed_count):
    """Return whether the case is imported."""
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    model = freeze_inputs(case, computed_count)
    try:
        network = cynn.onnx.from_onnx(model)
    except ValueError:
        return False
    inputs = [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in inputs
    ]
    arrays = dict(zip([item.name for item in graph.input], inputs, strict=True))
    x = arrays if network._input_structure.keys else inputs[0]
    if 0 in inputs[0].shape[1:]:  # a declared size of 0 is imported as an open axis
        with pytest.raises(ValueError, match="each >= 1"):
            network.predict(x)
        return False
    actual = network.predict(x)
    for result, expected in zip(
        actual.values() if len(outputs) > 1 else [actual], outputs, strict=True
    ):
        is_proto = isinstance(expected, onnx.TensorProto)
        expected = onnx.numpy_helper.to_array(expected) if is_proto else expected
        assert result.shape == expected.shape, case.name
        np.testing.assert_allclose(result, expected, case.rtol, 1e-6, err_msg=case.name)
    return True


def test_node_cases_match_or_raise():
    from onnx.backend.test.case.node import collect_testcases

    from cynn.onnx.converters import CONVERTERS

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    counts = collections.Counter()
    for case in cases:
        graph = case.model.graph
        op_types = [f"{node.domain}.{node.op_type}".lstrip(".") for node in graph.node]
        is_tensor = all(item.type.HasField("tensor_type") for item in graph.input)
        if len(op_types) == 1 and op_types[0] in CONVERTERS and is_tensor:
            results = [check_case(case, count) for count in {1, len(graph.input)}]
            counts["match" if any(results) else "refused"] += 1
    print(onnx.__version__, counts)
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    assert counts["match"] >= int(re.search(r"(\d+)\s+match", manual)[1])
