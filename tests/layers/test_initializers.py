import numpy as np
import pytest

import cynn


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (cynn.Linear, (7, 3)),
        (cynn.Linear, (3, 7)),
        (cynn.Linear, (1, 1)),
        (cynn.Conv1d, (2, 9, 3)),
        (cynn.Conv2d, (3, 4, 2)),
    ],
)
def test_orthogonal_weights_have_unit_singular_values(kind, sizes):
    weight = kind(*sizes, init="orthogonal", rng=0).weight
    np.testing.assert_allclose(np.linalg.svdvals(weight.reshape(len(weight), -1)), 1, atol=1e-6)
    np.testing.assert_array_equal(kind(*sizes, init="orthogonal", rng=0).weight, weight)


def test_orthogonal_weights_have_unbiased_signs():
    layers = [cynn.Linear(3, 3, init="orthogonal", rng=seed) for seed in range(200)]
    assert np.abs(np.mean([layer.weight for layer in layers], axis=0)).max() < 0.15
