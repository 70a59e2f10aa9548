"""The rules behind `to_onnx`: one for each operation of a traced graph."""
