"""The reference: a cluster of 13 Lennard-Jones atoms, in reduced units."""

import numpy as np

TIME_STEP = 0.005


def compute_energies_and_forces(positions):
    offsets = positions[:, :, None] - positions[:, None]
    squares = (offsets**2).sum(-1) + np.diag(np.full(13, np.inf))
    attraction = squares**-3
    energies = 2 * (attraction**2 - attraction).sum((1, 2))
    forces = np.einsum("cij,cijk->cik", 24 * (2 * attraction**2 - attraction) / squares, offsets)
    return {"energy": energies, "forces": forces}


def create_icosahedron():
    """Return the ground state."""
    ratio = (1 + 5**0.5) / 2
    shell = [np.roll([0, a, b * ratio], k) for a in (-1, 1) for b in (-1, 1) for k in range(3)]
    return 1.082 / np.hypot(1, ratio) * np.array([[0, 0, 0], *shell])


def sample_clusters(count, temperature, rng):
    """Return positions and velocities after short runs under an Andersen thermostat."""
    x = np.tile(create_icosahedron(), (count, 1, 1))
    for step in range(200):
        if step % 25 == 0:
            v = rng.normal(0, temperature**0.5, x.shape)
        v += TIME_STEP * compute_energies_and_forces(x)["forces"]
        x += TIME_STEP * v
    return x, v - v.mean(1, keepdims=True)
