"""Facts about this build."""

import os
from typing import Any

from cynn.engine.threads import get_num_threads, has_openmp
from cynn.kernels.dispatch import ISA, supported_isas

__version__ = "0.2.0"


def build_info() -> dict[str, Any]:
    """Describe this build and what it uses on this machine.

    Returns
    -------
    dict
        "version"; "isa", the instruction set in use, and "supported_isas"; "openmp"; "threads".
    """
    return {
        "version": __version__,
        "isa": ISA,
        "supported_isas": supported_isas(),
        "openmp": has_openmp(),
        "threads": get_num_threads(),
    }


def get_include() -> str:
    """Return the directory of cynn.h, for C and C++ extensions, and of cynn.f90, for Fortran."""
    return os.path.join(os.path.dirname(__file__), "include")
