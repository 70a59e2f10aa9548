"""GEMV, GEMM and packing against NumPy. Every array ends at a guard page."""

import itertools

import numpy as np
import pytest

ACTIVATIONS = {
    ("identity",): lambda x: x,
    ("relu",): lambda x: np.maximum(x, 0),
    ("sigmoid",): lambda x: (1 + np.tanh(x / 2)) / 2,
    ("tanh",): np.tanh,
    ("clip", -1, 2): lambda x: x.clip(-1, 2),
}


@pytest.fixture
def sample_array(kernels, rng, dtype):
    """Multiples of 1/4, so that products are exact in any order of summation."""

    def sample(*shape, transposed=False):
        values = (rng.integers(-4, 5, shape) / 4).astype(dtype)
        if transposed:
            return kernels.copy_before_guard_page(values.T).T
        return kernels.copy_before_guard_page(values)

    return sample


@pytest.mark.parametrize("for_gemv", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_packing_writes_every_element(kernels, sample_array, for_gemv, transposed):
    for depth, columns in itertools.product([1, 3, 9, 37], [*range(1, 20), 33, 64, 70, 129]):
        b = sample_array(depth, columns, transposed=transposed)
        packed = kernels.pack(b, for_gemv)  # into a buffer of NaN
        np.testing.assert_array_equal(np.sort(packed[packed != 0]), np.sort(b[b != 0]))


@pytest.mark.parametrize("depth", [1, 2, 7, 8, 16, 23, 40, 64, 131])
def test_gemv_matches_numpy(kernels, sample_array, rng, dtype, depth):
    for columns in [*range(1, 18), *range(23, 129, 7), 24, 64, 96, 128, 160, 259]:
        x, b = sample_array(depth), sample_array(depth, columns, transposed=rng.random() < 0.5)
        weights = kernels.pack(b, for_gemv=True)
        for activation, function in ACTIVATIONS.items():
            out = sample_array(columns)
            bias = [None, out, sample_array(columns)][rng.integers(3)]
            expected = function(x.astype(np.float64) @ b + (0 if bias is None else bias))
            kernels.gemv(x, weights, bias, out, activation)
            np.testing.assert_allclose(out, expected, rtol=0, atol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("columns", [1, 3, 24, 64])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_gemv_propagates_nan(kernels, sample_array, columns, activation):
    x, out = sample_array(37), sample_array(columns)
    x[-1] = np.nan
    kernels.gemv(x, kernels.pack(sample_array(37, columns), for_gemv=True), None, out, activation)
    assert np.isnan(out).all()


@pytest.mark.parametrize("a_layout", ["rows", "transposed"])
@pytest.mark.parametrize("b_layout", ["rows", "transposed", "packed"])
def test_gemm_matches_numpy(kernels, sample_array, rng, dtype, a_layout, b_layout):
    shapes = itertools.product(
        [1, 2, 5, 8, 13, 32, 67], [1, 2, 3, 4, 5, 16, 35, 100], [1, 2, 3, 4, 6, 8, 10, 16, 21, 139]
    )
    large_shapes = [(1, 300, 333), (530, 300, 150), (1024, 70, 260), (600, 1100, 3), (9, 4200, 1)]
    for rows, depth, columns in [*shapes, *large_shapes]:
        a = sample_array(rows, depth, transposed=a_layout == "transposed")
        b = sample_array(depth, columns, transposed=b_layout == "transposed")
        has_bias, accumulate, has_margin, is_partitioned = rng.random(4) < [0.5, 0.3, 0.3, 0.3]
        bias = sample_array(columns) if has_bias else None
        activation = list(ACTIVATIONS)[rng.integers(len(ACTIVATIONS))]
        c = sample_array(rows, columns + 3 * has_margin)
        expected = c.astype(np.float64)
        product = a.astype(np.float64) @ b + (bias if has_bias else 0) + accumulate * c[:, :columns]
        expected[:, :columns] = ACTIVATIONS[activation](product)
        packed, partition_count = b_layout == "packed", 3 if is_partitioned else 1
        kernels.gemm(a, b, c[:, :columns], bias, activation, accumulate, packed, partition_count)
        np.testing.assert_allclose(
            c, expected, rtol=0, atol=4 * np.finfo(dtype).eps, err_msg=f"{rows}x{depth}x{columns}"
        )
