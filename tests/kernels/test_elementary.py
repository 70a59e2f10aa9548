"""exp, log, sin, cos, pow and tanh over the full range of each dtype, against NumPy."""

import numpy as np
import pytest

SAMPLE_COUNT = 100_003
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for overflow and NaN


def get_special_values(dtype):
    info = np.finfo(dtype)
    values = [0, 0.5, 1, 1.5, 2, 3, 1 + info.eps, 1 - info.epsneg, 1 / info.eps - 0.5]
    values += [1 / info.eps + 1, 2 / info.eps, info.smallest_subnormal, info.tiny, info.max]
    values = np.array([*values, np.inf, np.nan], dtype)
    return np.concatenate([values, -values])


def sample_all_exponents(rng, dtype):
    """Random bit patterns."""
    return np.frombuffer(rng.bytes(SAMPLE_COUNT * np.dtype(dtype).itemsize), dtype)


def assert_within_ulps(actual, function, arguments, max_ulps):
    dtype = actual.dtype
    precise_dtype = np.float64 if dtype == np.float32 else np.longdouble
    expected = function(*(argument.astype(precise_dtype) for argument in arguments)).astype(dtype)
    is_finite, is_number = np.isfinite(expected), ~np.isnan(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))
    np.testing.assert_array_max_ulp(actual[is_finite], expected[is_finite], max_ulps)


@pytest.mark.parametrize(
    ("name", "max_ulps"), [("exp", 1), ("log", 1), ("sqrt", 1), ("abs", 0), ("sin", 3), ("cos", 3)]
)
def test_unary_function_matches_numpy(kernels, rng, dtype, name, max_ulps):
    log_max = np.log(np.finfo(dtype).max)
    samples = [
        get_special_values(dtype),
        sample_all_exponents(rng, dtype),
        rng.uniform(-1.2, 1.1, SAMPLE_COUNT) * log_max,
        rng.uniform(-4, 4, SAMPLE_COUNT),
        np.arange(5000) * (np.pi / 2),  # the hardest arguments for the reduction of sin and cos
        rng.integers(1, 700_000, SAMPLE_COUNT) * (np.pi / 2),
    ]
    x = np.concatenate(samples, dtype=dtype)
    assert_within_ulps(kernels.activate((name,), x), getattr(np, name), [x], max_ulps)


def test_sin_of_one_lane_is_independent_of_other_lanes(kernels, rng, dtype):
    x = rng.uniform(-100, 100, 1000).astype(dtype)
    expected = kernels.activate(("sin",), x)
    x[::2] = 1e20
    np.testing.assert_array_equal(kernels.activate(("sin",), x)[1::2], expected[1::2])


def test_pow_special_cases_match_numpy(kernels, dtype):
    arguments = [grid.ravel() for grid in np.meshgrid(*[get_special_values(dtype)] * 2)]
    assert_within_ulps(kernels.apply_binary("pow", *arguments), np.power, arguments, 2)


def test_pow_is_accurate_up_to_overflow(kernels, rng, dtype):
    bases = [sample_all_exponents(rng, dtype), rng.uniform(0.5, 2, SAMPLE_COUNT)]
    base = np.concatenate([*bases, rng.normal(1, 1e-4, SAMPLE_COUNT)], dtype=dtype)
    log_result = rng.uniform(-1.2, 1.1, base.size) * np.log(np.finfo(dtype).max)
    exponent = (log_result / np.log(abs(base))).astype(dtype)
    for arguments in (base, exponent), (-base, exponent.round()):
        assert_within_ulps(kernels.apply_binary("pow", *arguments), np.power, arguments, 3)


@pytest.mark.parametrize("exponent", [*range(-9, 10), 0.5, -1.5, 101])
def test_constant_power_matches_numpy(kernels, rng, dtype, exponent):
    x = np.concatenate([get_special_values(dtype), rng.normal(0, 2, 1000)], dtype=dtype)
    arguments = [x, np.full_like(x, exponent)]
    max_ulps = 8 if exponent < -2 else 4
    assert_within_ulps(kernels.activate(("power", exponent), x), np.power, arguments, max_ulps)


def test_tanh_is_accurate_and_bounded(kernels, rng, dtype):
    samples = [get_special_values(dtype), sample_all_exponents(rng, dtype)]
    x = np.concatenate([*samples, np.linspace(-20, 20, 10 * SAMPLE_COUNT)], dtype=dtype)
    actual = kernels.activate(("tanh",), x)
    expected = np.tanh(x.astype(np.float64))
    info = np.finfo(dtype)
    np.testing.assert_allclose(actual, expected, rtol=5 * info.eps, atol=info.tiny)
    assert np.nanmax(abs(actual)) == 1
    assert (abs(actual[abs(x) > (9 if dtype == np.float32 else 20)]) == 1).all()
