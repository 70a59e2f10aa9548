from typing import Any

PREDICT_ADDRESS: int
PREDICT_CAPSULE: Any
API_ADDRESS: int
API_CAPSULE: Any

def get_ctypes_function(name: str) -> Any: ...
