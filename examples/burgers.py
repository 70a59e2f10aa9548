"""Solve Burgers' equation with a physics-informed network. It needs SciPy, and matplotlib to plot.

u_t + u u_x = (0.01 / pi) u_xx   on [-1, 1] x [0, 1],   u(x, 0) = -sin(pi x),   u(+-1, t) = 0
"""

import argparse
import time

import numpy as np

import cynn

VISCOSITY = 0.01 / np.pi


def build_model():
    """Return a model from points (x, t) to u and to the equation's residual."""
    points = cynn.Input(2)
    x, t = points[:, :1], points[:, 1:]
    layers = []
    for width in 2, 24, 24, 24, 24:
        layers += [cynn.Linear(width, 24, init="glorot_normal"), cynn.Tanh()]
    network = cynn.Sequential(*layers, cynn.Linear(24, 1, init="glorot_normal"))
    # This form satisfies the initial and boundary conditions, so the loss is the residual alone.
    # It is also odd in x, as the problem is: otherwise the shock drifts from x = 0.
    odd = network(points) - network(points * [-1, 1])
    u = t * (1 - x * x) * odd - np.sin(np.pi * x)
    first = cynn.gradient(u, points)
    u_x, u_t = first[:, :1], first[:, 1:]
    u_xx = cynn.gradient(u_x, points)[:, :1]
    return cynn.Model(points, {"u": u, "residual": u_t + u * u_x - VISCOSITY * u_xx})


def create_points(count):
    """Return collocation points with x > 0, half of them near the shock that forms at x = 0.

    They lie on a lattice: random ones leave gaps, in which the network can violate the equation.
    """
    index = np.arange(count // 2) + 0.5
    x, t = index * (np.sqrt(5) - 1) / 2 % 1, index / len(index)
    return np.concatenate([np.column_stack([x, t]), np.column_stack([-0.02 * np.log(x), t])])


def compute_exact_solution(x, t):
    """Evaluate the Cole-Hopf integrals by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(150)
    y = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes)
    kernel = weights * np.exp(-np.cos(y) / (2 * np.pi * VISCOSITY))
    return -(np.sin(y) * kernel).sum(-1) / kernel.sum(-1)


def plot_solution(x, t, u, exact, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    profiles, errors = figure.subplots(1, 2)
    for index in 0, 25, 50, 100:
        profiles.plot(x[index], u[index], label=f"t = {t[index, 0]:g}")
        profiles.plot(x[index, ::8], exact[index, ::8], "k.", markersize=3)
    profiles.set(xlabel="x", ylabel="u", title="Network (lines) and Cole-Hopf (dots)")
    profiles.legend()
    figure.colorbar(errors.pcolormesh(x, t, abs(u - exact)))
    errors.set(xlabel="x", ylabel="t", title="Absolute error")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000, help="of Adam")
    parser.add_argument("--iterations", type=int, default=6000, help="of L-BFGS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", help="the path of the figure")
    arguments = parser.parse_args()

    cynn.manual_seed(arguments.seed)
    model, start_time = build_model(), time.perf_counter()
    trainer = cynn.Trainer(model, {"residual": cynn.MeanSquaredError()}, cynn.Adam(5e-3))
    points = create_points(256 * arguments.steps)
    zeros = {"residual": np.zeros(len(points))}
    trainer.fit(points, zeros, batch_size=256, schedule="cosine", verbose=False)
    points = create_points(6000)
    zeros = {"residual": np.zeros(len(points))}
    result = trainer.minimize(points, zeros, max_iterations=arguments.iterations)

    x, t = np.meshgrid(np.linspace(-1, 1, 513), np.linspace(0, 1, 101))
    u = model.predict(np.column_stack([x.ravel(), t.ravel()]))["u"].reshape(x.shape)
    exact = compute_exact_solution(x, t)
    print(f"mean squared residual {result.loss:.1e} after {result.iteration_count} iterations")
    print(f"relative L2 error {np.linalg.norm(u - exact) / np.linalg.norm(exact):.1e}")
    print(f"{time.perf_counter() - start_time:.0f} s")
    if arguments.plot:
        plot_solution(x, t, u, exact, arguments.plot)


if __name__ == "__main__":
    main()
