import numpy as np

from audio import Processor, apply_overdrive, create_signals, measure_error, train_network

frozen = train_network(epochs=100).freeze((None, 1))
signal = create_signals(1, 48_000, np.random.default_rng(1))
out = Processor(frozen, block_steps=64).run(signal.ravel())
print(f"error-to-signal ratio: {measure_error(out, apply_overdrive(signal).ravel()):.3%}")
print(f"largest difference from predict: {abs(out - frozen.predict(signal).ravel()).max():.1e}")
