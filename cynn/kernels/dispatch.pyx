"""Choose the kernels for this CPU.

A variant may use its instructions as soon as it is imported, so none is ever cimported.
"""

import os
from importlib import import_module
from importlib.util import find_spec

from cpython.pycapsule cimport PyCapsule_GetPointer

from cynn.kernels.cpu cimport has_avx2, has_avx512


def supported_isas() -> list[str]:
    """The instruction sets that were built and that this CPU runs, slowest first."""
    isas = ["baseline"] + ["avx2"] * bool(has_avx2()) + ["avx512"] * bool(has_avx512())
    return [isa for isa in isas if find_spec(f"cynn.kernels.variants.{isa}_32")]


cdef list available_isas = supported_isas()
if not available_isas:
    raise ImportError("this build of cynn has no kernels for this CPU: see CYNN_BUILD_ISAS")
ISA: str = os.environ.get("CYNN_ISA") or max(available_isas, key=available_isas.index)
if ISA not in available_isas:
    raise ImportError(f"CYNN_ISA is {ISA!r}, but this CPU runs only {available_isas}")

cdef dict tables = {}


cdef const Kernels* get_kernels(object dtype) except NULL:
    bits = 8 * dtype.itemsize
    if bits not in tables:
        tables[bits] = import_module(f"cynn.kernels.variants.{ISA}_{bits}").table
    return <const Kernels*>PyCapsule_GetPointer(tables[bits], "cynn.kernels")


def lanes(dtype: Any) -> int:
    """How many values of `dtype` fill one vector."""
    return get_kernels(dtype).lanes
