import numpy as np
import pytest
from audio import Processor, apply_overdrive, create_signals, measure_error, train_network

import cynn


def test_stream_reproduces_the_effect():
    frozen = train_network(epochs=10).freeze((None, 1))
    signal = create_signals(1, 2000, np.random.default_rng(1))
    processor = Processor(frozen, 64)
    out = np.concatenate([processor.run(part) for part in np.split(signal.ravel(), [1, 700])])
    np.testing.assert_allclose(out, frozen.predict(signal).ravel(), atol=1e-4)
    assert measure_error(out, apply_overdrive(signal).ravel()) < 0.02
    processor.reset()
    np.testing.assert_allclose(processor.run(signal.ravel()), out, atol=1e-4)


def test_network_of_the_wrong_size_is_reported():
    with pytest.raises(ValueError, match="one float32 to one"):
        Processor(cynn.Linear(1, 2).freeze((None, 1)), 64).run(np.ones(8, np.float32))
