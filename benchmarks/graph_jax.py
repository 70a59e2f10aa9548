"""The networks of graph_networks.py in JAX, with weights transposed to its layouts."""

from functools import partial

import jax
import jax.numpy as jnp
from graph_networks import VISCOSITY
from jax import lax, nn
from jax_reference import Model, convert_weight


def apply_linear(parameters, name, x):
    return x @ parameters[f"{name}weight"] + parameters[f"{name}bias"]


def apply_recurrent(parameters, x, kind, unroll, hidden_size, **_):
    """The input projection of all steps is one GEMM, outside the scan."""
    weight_ih, weight_hh, bias_ih, bias_hh = (
        parameters[f"recurrent.{name}_l0"]
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )

    def step_lstm(state, projected):
        h, c = state
        i, f, g, o = jnp.split(projected + h @ weight_hh, 4, -1)
        c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
        return (nn.sigmoid(o) * jnp.tanh(c), c), None

    def step_gru(state, projected):
        (h,) = state
        (x_r, x_z, x_n), (h_r, h_z, h_n) = (
            jnp.split(gates, 3, -1) for gates in (projected, h @ weight_hh + bias_hh)
        )
        n = jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)
        return (n + nn.sigmoid(x_z + h_z) * (h - n),), None

    zeros, projected = jnp.zeros((len(x), hidden_size)), x.swapaxes(0, 1) @ weight_ih + bias_ih
    if kind == "lstm":
        state, _ = lax.scan(step_lstm, (zeros, zeros), projected + bias_hh, unroll=unroll)
    else:
        state, _ = lax.scan(step_gru, (zeros,), projected, unroll=unroll)
    return apply_linear(parameters, "head.", state[0])


def apply_transformer(parameters, tokens, depth, head_count, **_):
    def normalize(name, x):
        normalized = nn.standardize(x, epsilon=1e-5)
        return normalized * parameters[f"{name}weight"] + parameters[f"{name}bias"]

    x = parameters["token_embedding.weight"][tokens] + parameters["position_embedding.weight"]
    for prefix in [f"blocks.{index}." for index in range(depth)]:
        projected = apply_linear(parameters, prefix + "self_attn.in_proj_", x)
        q, k, v = projected.reshape(*x.shape[:2], 3, head_count, -1).transpose(2, 0, 3, 1, 4)
        heads = nn.softmax(q * q.shape[-1] ** -0.5 @ k.mT) @ v
        heads = heads.swapaxes(1, 2).reshape(x.shape)
        x += apply_linear(parameters, prefix + "self_attn.out_proj.", heads)
        x = normalize(prefix + "norm1.", x)
        hidden = nn.relu(apply_linear(parameters, prefix + "linear1.", x))
        x = normalize(prefix + "norm2.", x + apply_linear(parameters, prefix + "linear2.", hidden))
    return apply_linear(parameters, "head.", x.mean(1))


def apply_unet(parameters, image, **_):
    def convolve(name, x):
        layouts, weight = ("NHWC", "HWIO", "NHWC"), parameters[f"{name}.weight"]
        out = lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=layouts)
        return out + parameters[f"{name}.bias"]

    skip = nn.relu(convolve("down.1", nn.relu(convolve("down.0", image))))
    x = lax.reduce_window(skip, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = nn.relu(convolve("down.3", nn.relu(convolve("down.2", x))))
    # With the stride equal to the kernel size, a transposed convolution is one GEMM.
    x = jnp.einsum("nhwi,yxoi->nhywxo", x, parameters["up.weight"]).reshape(skip.shape)
    x = jnp.concatenate([skip, x + parameters["up.bias"]], -1)
    return convolve("head", nn.relu(convolve("merge", x)))


def apply_scalar_mlp(parameters, depth, x):
    for index in range(depth):
        x = jnp.tanh(apply_linear(parameters, f"hidden.{index}.", x))
    return apply_linear(parameters, "head.", x)


def differentiate_reverse(function, x):
    value, vjp = jax.vjp(function, x)
    return value, vjp(jnp.ones_like(value))[0]


def apply_forces(parameters, x, depth, **_):
    compute_energy = partial(apply_scalar_mlp, parameters, depth)
    return jnp.concatenate(differentiate_reverse(compute_energy, x), 1)


def apply_burgers(parameters, points, use_reverse_mode, depth, **_):
    compute_u = partial(apply_scalar_mlp, parameters, depth)
    along_x, along_t = (jnp.broadcast_to(axis, points.shape) for axis in jnp.eye(2))
    if use_reverse_mode:  # forward over reverse
        compute_gradient = partial(differentiate_reverse, compute_u)
        (u, gradient), (u_x, hessian_row) = jax.jvp(compute_gradient, [points], [along_x])
        u_t, u_xx = gradient[:, 1:], hessian_row[:, :1]
    else:
        (u, u_x), (_, u_xx) = jax.jvp(
            lambda points: jax.jvp(compute_u, [points], [along_x]), [points], [along_x]
        )
        u_t = jax.jvp(compute_u, [points], [along_t])[1]
    return u_t + u * u_x - VISCOSITY * u_xx


# Where the fastest formulation depends on the sizes, both are timed.
FORMULATIONS = {
    "lstm": [partial(apply_recurrent, kind="lstm", unroll=count) for count in (1, 4)],
    "gru": [partial(apply_recurrent, kind="gru", unroll=count) for count in (1, 4)],
    "transformer": [apply_transformer],
    "unet": [apply_unet],
    "forces": [apply_forces],
    "burgers": [partial(apply_burgers, use_reverse_mode=flag) for flag in (False, True)],
}


def create_model(case, formulation):
    """Return None if the network has no such formulation."""
    if formulation >= len(FORMULATIONS[case.kind]):
        return None
    apply = partial(FORMULATIONS[case.kind][formulation], **case.sizes)
    parameters = {
        name: jnp.array(value if "embedding" in name else convert_weight(value))
        for name, value in case.weights.items()
    }
    return Model(lambda parameters, _, x: apply(parameters, x), parameters, {})
