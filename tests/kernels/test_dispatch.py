from pathlib import Path

import pytest

import cynn

INFO = cynn.build_info()
TESTS_DIRECTORY = Path(__file__).parents[1]
NUMERICAL_TESTS = [
    "layers/test_reference.py",
    "training/test_losses.py",
    "kernels/test_numerical_stability.py",
    "kernels/test_elementary.py",
    "kernels/test_derivatives.py",
    "kernels/test_matrix_products.py",
]


@pytest.mark.parametrize("isa", [isa for isa in INFO["supported_isas"] if isa != INFO["isa"]])
def test_numerical_tests_pass_on_each_isa(isa, python):
    arguments = [
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        *(str(TESTS_DIRECTORY / name) for name in NUMERICAL_TESTS),
    ]
    code = f"""
        import sys, cynn, pytest
        print(cynn.build_info()["isa"])
        sys.exit(pytest.main({arguments}))
    """
    assert python(code, CYNN_ISA=isa).startswith(isa)


def test_unknown_isa_raises(python):
    assert "this CPU runs only" in python("import cynn", check=False, CYNN_ISA="avx9").stderr
