"""Train, save and simulate. It writes force_field.cynn and force_field.png."""

import matplotlib.pyplot as plt
import numpy as np

import cynn
from particles import simulate
from particles.force_field import measure_force_error, train_force_field
from particles.lennard_jones import TIME_STEP, compute_energies_and_forces, sample_clusters

STEP_COUNT = 20_000

rng = np.random.default_rng(0)
training_positions, _ = sample_clusters(256, 0.25, rng)
positions, velocities = sample_clusters(200, 0.2, rng)
expected_forces = compute_energies_and_forces(positions)["forces"].ravel()
figure, (force_axes, energy_axes) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")

print(f"RMS force: {expected_forces.std():.3f}")
for label, force_weight in ("energies alone", 0), ("energies and forces", 10):
    model = train_force_field(training_positions, force_weight, epochs=400)
    print(f"RMS force error, trained on {label}: {measure_force_error(model, positions):.4f}")
    errors = model.predict(positions)["forces"].ravel() - expected_forces
    force_axes.plot(expected_forces, errors, ".", markersize=2, label=label)

cynn.save(model, "force_field.cynn")
frozen = cynn.load("force_field.cynn").freeze()
_, energies = simulate(frozen, positions[:4], velocities[:4], TIME_STEP, STEP_COUNT)
drifts = energies[:, -1000:].mean(1) - energies[:, :1000].mean(1)
print(f"energy drift over {STEP_COUNT} steps: {abs(drifts).max():.1e} of {energies.mean():.1f}")

force_axes.set(xlabel="Lennard-Jones force", ylabel="error", title="Forces on unseen clusters")
force_axes.legend(title="trained on", markerscale=5)
energy_axes.plot((energies - energies.mean(1, keepdims=True)).T, linewidth=0.3)
energy_axes.set(xlabel="step", ylabel="total energy - its mean", title="Four simulations")
energy_axes.locator_params("x", nbins=4)
figure.savefig("force_field.png")
