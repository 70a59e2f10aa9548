# cython: language_level=3, boundscheck=False, wraparound=False
# cython: freethreading_compatible=True
"""Velocity Verlet integration, with the network called inside this module's own prange."""

import numpy as np

from cython.parallel cimport prange, threadid

from cynn cimport embed

cdef enum:
    COORDINATE_COUNT = 39  # 13 atoms
    OUTPUT_SIZE = 1 + COORDINATE_COUNT  # the energy, and then the forces
    MAX_THREADS = 64


cdef int integrate(embed.Workspace* workspace, float* x, float* v, float dt, double* energies,
                   Py_ssize_t step_count) noexcept nogil:
    """Advance one cluster of unit masses, and record its total energy at each time."""
    cdef float out[OUTPUT_SIZE]
    cdef float* forces = &out[1]
    cdef Py_ssize_t step, i
    for step in range(step_count + 1):
        if embed.predict_raw(workspace, sizeof(float), x, COORDINATE_COUNT, out, OUTPUT_SIZE):
            return 1
        energies[step] = out[0]
        for i in range(COORDINATE_COUNT):
            if step > 0:
                v[i] += dt / 2 * forces[i]
            energies[step] += v[i] * v[i] / 2
            if step < step_count:
                v[i] += dt / 2 * forces[i]
                x[i] += dt * v[i]
    return 0


def simulate(frozen, positions, velocities, float dt, size_t step_count, int threads=2):
    """Return the final positions, (clusters, 13, 3), and the energies, (clusters, steps + 1)."""
    cdef float[:, :, ::1] x = np.array(positions, np.float32, order="C")
    cdef float[:, :, ::1] v = np.array(velocities, np.float32, order="C")
    if not np.shape(x) == np.shape(v) == (len(x), 13, 3):
        raise ValueError("positions and velocities must both have shape (clusters, 13, 3)")
    cdef double[:, ::1] energies = np.empty((len(x), step_count + 1))
    threads = max(1, min(threads, <int>MAX_THREADS))
    cdef embed.Network* network = embed.open_network(frozen)
    cdef embed.Workspace* storage[MAX_THREADS]
    cdef embed.Workspace** workspaces = storage  # one per thread
    cdef Py_ssize_t i
    cdef int failure_count = 0, open_count = 0
    try:
        while open_count < threads:
            workspaces[open_count] = embed.open_workspace(network, 1)
            open_count += 1
        for i in prange(x.shape[0], num_threads=threads, nogil=True):
            failure_count += integrate(workspaces[threadid()], &x[i, 0, 0], &v[i, 0, 0], dt,
                                       &energies[i, 0], step_count)
    finally:
        for i in range(open_count):
            embed.close_workspace(workspaces[i])
        embed.close_network(network)
    if failure_count:
        raise ValueError("the network must be float32, with 39 inputs and 40 outputs")
    return np.asarray(x), np.asarray(energies)
