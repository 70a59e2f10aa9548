import numpy as np
import parts
import pytest
from hypothesis import given
from reference import assert_close

import cynn
from cynn.testing import cases

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def run_onnxruntime(model, x):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: x})[0]


@given(cases())
def test_export_round_trip_with_dynamic_batch(case):
    net, x = case[0], case[1].astype(np.float32)
    model, expected = cynn.onnx.to_onnx(net, x.shape[1:]), net.astype(np.float64).predict(x)
    onnx.checker.check_model(model, full_check=True)
    # Some networks amplify float32 rounding, so scale the tolerance by cynn's float32 error.
    tolerance = 1e-4 * max(1, abs(expected).max()) + 10 * abs(net.predict(x) - expected).max()
    assert_close(run_onnxruntime(model, x), expected, tolerance, 1)
    assert_close(run_onnxruntime(model, x[:1]), expected[:1], tolerance, 1)
    assert_close(cynn.onnx.from_onnx(model).predict(x), expected, tolerance, 1)


def test_python_layer_export_raises():
    with pytest.raises(ValueError, match="Dense"):
        cynn.onnx.to_onnx(parts.Dense(2, 2), (2,))
