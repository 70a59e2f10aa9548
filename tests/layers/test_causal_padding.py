import numpy as np
import pytest

import cynn


@pytest.mark.parametrize(("kernel_size", "dilation", "stride"), [(1, 1, 1), (3, 4, 1), (2, 3, 2)])
def test_causal_padding_prepends_zeros(kernel_size, dilation, stride):
    options = {"dilation": dilation, "stride": stride, "rng": 0}
    causal = cynn.Conv1d(2, 3, kernel_size, padding="causal", **options)
    unpadded = cynn.Conv1d(2, 3, kernel_size, **options)
    x = np.random.default_rng(0).standard_normal((2, 7, 2))
    padded = np.pad(x, [(0, 0), (dilation * (kernel_size - 1), 0), (0, 0)])
    np.testing.assert_allclose(causal.predict(x), unpadded.predict(padded), atol=1e-6)
    assert causal.config()["padding"] == ((dilation * (kernel_size - 1), 0),)


def test_only_conv1d_accepts_causal_padding():
    with pytest.raises(ValueError, match="padding"):
        cynn.Conv2d(1, 1, 3, padding="causal")
    with pytest.raises(ValueError, match="padding"):
        cynn.MaxPool1d(3, padding="causal")
