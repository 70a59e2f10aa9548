"""Files and pickles that cynn 0.1.0 wrote must load, predict and resume in every later version."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import cynn

RELEASED_DIRECTORY = Path(__file__).parents[1] / "data" / "released"
SUFFIXES = [".cynn", ".pickle"]


def load_released(filename):
    path = RELEASED_DIRECTORY / filename
    with np.load(path.with_suffix(".npz")) as arrays:
        expected = dict(arrays)
    if path.suffix == ".cynn":
        return cynn.load(path), expected
    return pickle.loads(path.read_bytes()), expected


def assert_matches(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def cancel_bias_noise(network, bias, x, expected):
    """Fit `bias`, which precedes a BatchNorm, to the expected output by Gauss-Newton iterations.

    Its exact gradient is 0, so Adam scales its rounding errors up to steps that depend on the CPU.
    """
    initial, step = bias.copy(), 1e-3
    for _ in range(4):
        center, output, columns = bias.copy(), network.predict(x), []
        for offset in step * np.eye(len(bias)):
            bias[...] = center + offset
            columns.append((network.predict(x) - output).ravel() / step)
        bias[...] = center + np.linalg.lstsq(np.transpose(columns), (expected - output).ravel())[0]
    assert np.abs(bias - initial).max() < 0.03  # 3 steps at a learning rate of 0.01


@pytest.mark.parametrize(
    "filename", ["table_network.cynn", "table_network.pickle", "image_frozen.pickle"]
)
def test_network_predicts(filename):
    network, expected = load_released(filename)
    assert_matches(network.predict(expected["x"]), expected["output"])


@pytest.mark.parametrize("resave", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["image_trainer", "table_trainer"])
def test_trainer_predicts_and_resumes(tmp_path, name, suffix, resave):
    trainer, expected = load_released(name + suffix)
    if resave:
        cynn.save(trainer, tmp_path / "checkpoint")
        trainer = cynn.load(tmp_path / "checkpoint")
    assert_matches(trainer.network.predict(expected["x"]), expected["output"])
    for _ in range(3):
        trainer.step(expected["x"], expected["y"])
    network, output = trainer.network, expected["output_after_3_steps"]
    if name == "image_trainer":
        cancel_bias_noise(network, network[1].bias, expected["x"], output)
    assert_matches(network.predict(expected["x"]), output)


@pytest.mark.parametrize(
    ("name", "method"), [("classifier", "predict_proba"), ("regressor", "predict")]
)
def test_estimator_predicts_and_resumes(name, method):
    pytest.importorskip("sklearn")
    estimator, expected = load_released(f"{name}.pickle")
    assert_matches(getattr(estimator, method)(expected["x"]), expected["output"])
    estimator.partial_fit(expected["x"], expected["y"])
    assert_matches(getattr(estimator, method)(expected["x"]), expected["output_after_partial_fit"])
