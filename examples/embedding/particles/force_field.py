"""A network for the energy, whose gradient gives the forces."""

import numpy as np

import cynn
from particles.lennard_jones import compute_energies_and_forces

FIRST_ATOMS, SECOND_ATOMS = np.triu_indices(13, 1)


def create_force_field(mean_energy):
    """Sum one network over all pairs, so that symmetries of the cluster hold exactly."""
    positions = cynn.Input((13, 3))
    offsets = positions[:, FIRST_ATOMS] - positions[:, SECOND_ATOMS]
    distances = np.sqrt((offsets**2).sum(axis=-1, keepdims=True))
    pair_network = cynn.Sequential(
        cynn.Standardize(0.75, 0.2),
        cynn.Linear(1, 16), cynn.Swish(), cynn.Linear(16, 16), cynn.Swish(),
        cynn.Linear(16, 1, init="zeros"),
    )  # fmt: skip
    energy = pair_network(1 / distances).sum(axis=(1, 2)) + mean_energy
    return cynn.Model(positions, {"energy": energy, "forces": -cynn.gradient(energy, positions)})


def train_force_field(positions, force_weight, epochs):
    """With a `force_weight` of 0, it learns from the energies alone."""
    cynn.manual_seed(0)
    targets = compute_energies_and_forces(positions)
    model = create_force_field(targets["energy"].mean())
    losses = {name: cynn.MeanSquaredError() for name in targets}
    trainer = cynn.Trainer(model, losses, cynn.Adam(1e-2), loss_weights={"forces": force_weight})
    trainer.fit(positions, targets, epochs=epochs, batch_size=16, schedule="cosine", verbose=False)
    return model


def measure_force_error(model, positions):
    """Return the root mean square error of a force component."""
    expected = compute_energies_and_forces(positions)["forces"]
    return np.sqrt(np.mean((model.predict(positions)["forces"] - expected) ** 2))
