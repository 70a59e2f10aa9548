"""An LSTM that learns an overdrive effect, and applies it block by block (`python -m audio`)."""

import numpy as np

import cynn
from audio.processor import Processor

__all__ = ["Processor", "apply_overdrive", "create_signals", "measure_error", "train_network"]


def create_signals(count, step_count, rng):
    """Return chords of three tones with slowly varying amplitudes, as (count, steps, 1)."""
    phases, envelope_phases = rng.uniform(0, 2 * np.pi, (2, count, 1, 3))
    frequencies, steps = np.exp(rng.uniform(-4, -1, (count, 1, 3))), np.arange(step_count)[:, None]
    tones = np.sin(frequencies * steps + phases) * np.sin(0.004 * steps + envelope_phases)
    return tones.mean(-1, keepdims=True).astype(np.float32)


def apply_overdrive(signals):
    """A high-pass filter, an asymmetric clipper and a low-pass filter."""
    result, bass, out = np.empty_like(signals), 0, 0
    for step in range(signals.shape[1]):
        bass += 0.05 * (signals[:, step] - bass)
        out += 0.3 * (np.tanh(6 * (signals[:, step] - bass) + 0.4) - np.tanh(0.4) - out)
        result[:, step] = out
    return result


def train_network(epochs):
    cynn.manual_seed(0)
    x = create_signals(256, 256, np.random.default_rng(0))
    network = cynn.Sequential(cynn.LSTM(1, 16), cynn.Linear(16, 1))
    trainer = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.Adam(2e-2))
    trainer.fit(
        x, apply_overdrive(x), epochs=epochs, batch_size=8, schedule="cosine", verbose=False
    )
    return network


def measure_error(actual, expected):
    """Return the ratio of the error's energy to the signal's."""
    return np.sum((actual - expected) ** 2) / np.sum(expected**2)
