import numpy as np
import pytest
from particles import Mix, simulate
from particles.force_field import measure_force_error, train_force_field
from particles.lennard_jones import TIME_STEP, compute_energies_and_forces, sample_clusters

import cynn
from cynn.testing import check_gradients


@pytest.fixture(scope="module")
def clusters():
    return sample_clusters(80, 0.2, np.random.default_rng(0))


@pytest.fixture(scope="module")
def model(clusters):
    return train_force_field(clusters[0][16:], 10, epochs=800)


def test_training_on_forces_lowers_their_error(clusters, model):
    baseline = train_force_field(clusters[0][16:], 0, epochs=800)
    errors = [measure_force_error(network, clusters[0][:16]) for network in (model, baseline)]
    assert errors[0] < min(0.1, errors[1] / 2)


def test_simulation_follows_the_reference(clusters, model, tmp_path):
    cynn.save(model, tmp_path / "force_field")
    frozen, (x, v) = cynn.load(tmp_path / "force_field").freeze(), (a[:16] for a in clusters)
    actual, _ = simulate(frozen, x, v, TIME_STEP, 50)
    np.testing.assert_array_equal(actual, simulate(frozen, x, v, TIME_STEP, 50, threads=8)[0])
    for _ in range(50):
        v = v + TIME_STEP / 2 * compute_energies_and_forces(x)["forces"]
        x = x + TIME_STEP * v
        v = v + TIME_STEP / 2 * compute_energies_and_forces(x)["forces"]
    np.testing.assert_allclose(actual, x, atol=0.01)


def test_simulation_conserves_energy(clusters, model):
    _, energies = simulate(model.freeze(), *(a[:2] for a in clusters), TIME_STEP, 2000)
    assert np.ptp(energies, axis=1).max() < 0.03


def test_network_of_the_wrong_size_is_reported(clusters):
    with pytest.raises(ValueError, match="39 inputs"):
        simulate(cynn.Linear(3, 2).freeze((3,)), *clusters, TIME_STEP, 1)


def test_compiled_layer_trains_and_saves(tmp_path):
    x, layer = np.random.default_rng(0).normal(size=(50, 4)), Mix(4)
    trainer = cynn.Trainer(layer, cynn.MeanSquaredError(), cynn.Adam(0.1))
    trainer.fit(x, x[:, ::-1], epochs=200, verbose=False)
    np.testing.assert_allclose(layer.predict(x), x[:, ::-1], atol=0.05)
    check_gradients(layer, x)
    cynn.save(layer, tmp_path / "mix")
    np.testing.assert_array_equal(cynn.load(tmp_path / "mix", [Mix]).predict(x), layer.predict(x))
