"""Every layer in plain float64 NumPy: `run` returns the output and the backward function."""

import math

import numpy as np

import cynn

TOLERANCES = {np.float32: 1e-4, np.float64: 1e-10}


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softplus(x):
    return np.logaddexp(0, x)


def gelu(x, approximate):
    if approximate == "tanh":
        root = math.sqrt(8 / math.pi)
        gate = sigmoid(root * (x + 0.044715 * x**3))
        return x * gate, gate + x * gate * (1 - gate) * root * (1 + 3 * 0.044715 * x**2)
    gate = np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
    return x * gate, gate + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def elu(x, alpha):
    negative_branch = alpha * np.expm1(np.minimum(x, 0))
    return np.where(x > 0, x, negative_branch), np.where(x > 0, 1, negative_branch + alpha)


def mish(x):
    gate = np.tanh(softplus(x))
    return x * gate, gate + x * (1 - gate**2) * sigmoid(x)


def hard_swish(x):
    gate = np.clip((x + 3) / 6, 0, 1)
    return x * gate, gate + x * (abs(x) < 3) / 6


# Each function returns the value and the derivative.
ACTIVATIONS = {
    "Identity": lambda x: (x, np.ones_like(x)),
    "ReLU": lambda x: (np.maximum(x, 0), 1.0 * (x > 0)),
    "Sigmoid": lambda x: (sigmoid(x), sigmoid(x) * sigmoid(-x)),
    "Tanh": lambda x: (np.tanh(x), 1 - np.tanh(x) ** 2),
    "LeakyReLU": lambda x, negative_slope: (
        np.where(x > 0, x, negative_slope * x),
        np.where(x > 0, 1, negative_slope),
    ),
    "ELU": elu,
    "GELU": gelu,
    "Softplus": lambda x: (softplus(x), sigmoid(x)),
    "Swish": lambda x: (x * sigmoid(x), sigmoid(x) * (1 + x * sigmoid(-x))),
    "HardSwish": hard_swish,
    "Mish": mish,
}


def get_output_shape(layer, sample_shape):
    return layer.predict(np.zeros((1, *sample_shape))).shape[1:]


def get_effective_kernel_sizes(config):
    kernel = config["kernel_size"]
    dilation = config.get("dilation", (1,) * len(kernel))
    return [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]


def resolve_padding(config, sizes):
    """Return `(before, after)` for each spatial axis."""
    if config["padding"] != "same":
        return list(config["padding"])
    axes = zip(sizes, config["stride"], get_effective_kernel_sizes(config), strict=True)
    totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, s, k in axes]
    return [(total // 2, total - total // 2) for total in totals]


def extract_windows(config, x, pad_value):
    """Return patches as [batch, position..., tap, channel], and the adjoint, a scatter-add."""
    sizes, kernel = x.shape[1:-1], config["kernel_size"]
    dilation = config.get("dilation", (1,) * len(kernel))
    paddings = resolve_padding(config, sizes)
    axes = zip(sizes, paddings, get_effective_kernel_sizes(config), config["stride"], strict=True)
    output_sizes = [(n + sum(padding) - k) // s + 1 for n, padding, k, s in axes]
    padded = np.pad(x, [(0, 0), *paddings, (0, 0)], constant_values=pad_value)
    tap_slices = []
    for tap in np.ndindex(*kernel):
        axis_parameters = zip(tap, dilation, config["stride"], output_sizes, strict=True)
        tap_slices.append(
            (
                slice(None),
                *(slice(t * d, t * d + s * (n - 1) + 1, s) for t, d, s, n in axis_parameters),
            )
        )

    def scatter_add(grads):
        total = np.zeros_like(padded)
        for tap, tap_slice in enumerate(tap_slices):
            total[tap_slice] += grads[..., tap, :]
        return total[
            (slice(None), *(slice(a, a + n) for (a, _), n in zip(paddings, sizes, strict=True)))
        ]

    return np.stack([padded[tap_slice] for tap_slice in tap_slices], -2), scatter_add


def sum_rows(array):
    return array.reshape(-1, array.shape[-1]).sum(0)


def add_bias(layer, out, backward):
    if not layer.has_bias:
        return out, backward

    def backward_with_bias(g):
        grad, parameter_grads = backward(g)
        return grad, parameter_grads | {"bias": sum_rows(g)}

    return out + layer.bias, backward_with_bias


def linear(layer, x):
    weight = layer.weight.astype(float)

    def backward(g):
        return g @ weight, {"weight": g.reshape(-1, g.shape[-1]).T @ x.reshape(-1, x.shape[-1])}

    return add_bias(layer, x @ weight.T, backward)


def convolution(layer, x):
    patches, scatter_add = extract_windows(layer.config(), x, 0)
    groups, taps = layer.groups, patches.shape[-2]
    flat = patches.reshape(-1, taps, groups, x.shape[-1] // groups)
    weight = layer.weight.astype(float).reshape(groups, -1, flat.shape[-1], taps)

    def backward(g):
        g = g.reshape(len(flat), groups, -1)
        grads = np.einsum("pgo,goit->ptgi", g, weight, optimize=True).reshape(patches.shape)
        total = np.einsum("pgo,ptgi->goit", g, flat, optimize=True)
        return scatter_add(grads), {"weight": total.reshape(layer.weight.shape)}

    out = np.einsum("ptgi,goit->pgo", flat, weight, optimize=True)
    return add_bias(layer, out.reshape(*patches.shape[:-2], -1), backward)


def transposed_convolution(layer, x):
    """Add each input pixel's product with each tap to the output, then remove the padding."""
    config, groups, sizes = layer.config(), layer.groups, x.shape[1:-1]
    strides, kernel_sizes = config["stride"], get_effective_kernel_sizes(config)
    axes = zip(sizes, strides, kernel_sizes, config["output_padding"], strict=True)
    full_sizes = [(n - 1) * s + k + extra for n, s, k, extra in axes]
    paddings = zip(config["padding"], full_sizes, strict=True)
    crop = (slice(None), *(slice(before, n - after) for (before, after), n in paddings))
    tap_slices = []
    for tap in np.ndindex(*config["kernel_size"]):
        axes = zip(tap, config["dilation"], strides, sizes, strict=True)
        slices = (slice(t * d, t * d + s * (n - 1) + 1, s) for t, d, s, n in axes)
        tap_slices.append((slice(None), *slices))
    flat = x.reshape(-1, groups, x.shape[-1] // groups)
    weight = layer.weight.astype(float).reshape(*flat.shape[1:], -1, len(tap_slices))
    products = np.einsum("pgi,giot->tpgo", flat, weight, optimize=True)
    full = np.zeros((len(x), *full_sizes, layer.out_channels))
    for tap_slice, product in zip(tap_slices, products, strict=True):
        full[tap_slice] += product.reshape(*x.shape[:-1], -1)

    def backward(g):
        full_grad = np.zeros_like(full)
        full_grad[crop] = g
        grads = np.stack([full_grad[tap_slice] for tap_slice in tap_slices]).reshape(products.shape)
        grad = np.einsum("tpgo,giot->pgi", grads, weight, optimize=True)
        total = np.einsum("tpgo,pgi->giot", grads, flat, optimize=True)
        return grad.reshape(x.shape), {"weight": total.reshape(layer.weight.shape)}

    return add_bias(layer, full[crop], backward)


def create_upsampling_matrix(layer, size, factor):
    indices = np.arange(size * factor)
    if layer.mode == "nearest":
        positions = indices // factor
    elif layer.align_corners:
        positions = indices * (size - 1) / max(size * factor - 1, 1)
    else:
        positions = (indices + 0.5) / factor - 0.5
    return np.stack([np.interp(positions, range(size), row) for row in np.eye(size)])


def upsample(layer, x):
    axes = zip(x.shape[1:-1], np.broadcast_to(layer.scale_factor, x.ndim - 2), strict=True)
    matrices = [create_upsampling_matrix(layer, size, factor) for size, factor in axes]

    def multiply(array, matrices):
        for axis, matrix in enumerate(matrices, 1):
            array = np.moveaxis(np.tensordot(array, matrix, (axis, 0)), -1, axis)
        return array

    return multiply(x, matrices), lambda g: (multiply(g, [matrix.T for matrix in matrices]), {})


def pixel_shuffle(layer, x):
    (rows, height, width, _), r = x.shape, layer.upscale_factor
    blocks = np.einsum("nhwcij->nhiwjc", x.reshape(rows, height, width, -1, r, r))

    def backward(g):
        return np.einsum("nhiwjc->nhwcij", g.reshape(blocks.shape)).reshape(x.shape), {}

    return blocks.reshape(rows, height * r, width * r, -1), backward


def prelu(layer, x):
    slope = np.where(x > 0, 1, layer.weight.astype(float))

    def backward(g):
        return g * slope, {
            "weight": sum_rows((g * np.minimum(x, 0)).reshape(-1, len(layer.weight)))
        }

    return x * slope, backward


def group_norm(layer, x):
    def average(array):
        grouped = array.reshape(len(x), -1, layer.num_groups, x.shape[-1] // layer.num_groups)
        return np.broadcast_to(grouped.mean((1, 3), keepdims=True), grouped.shape).reshape(x.shape)

    centered = x - average(x)
    std = np.sqrt(average(centered**2) + layer.eps)
    z = centered / std

    def backward(g):
        h = g * layer.gamma
        grad = (h - average(h) - z * average(h * z)) / std
        return grad, {"gamma": sum_rows(g * z), "beta": sum_rows(g)}

    return z * layer.gamma + layer.beta, backward


def pool(layer, x):
    config = layer.config()
    if "count_include_pad" in config:
        patches, scatter_add = extract_windows(config, x, 0)
        coefficients = extract_windows(config, np.ones_like(x), config["count_include_pad"])[0]
        coefficients /= coefficients.sum(-2, keepdims=True)
        out = (patches * coefficients).sum(-2)
    else:
        patches, scatter_add = extract_windows(config, x, -np.inf)
        coefficients = np.arange(patches.shape[-2])[:, None] == patches.argmax(-2)[..., None, :]
        out = patches.max(-2)
    return out, lambda g: (scatter_add(g[..., None, :] * coefficients), {})


def normalize(layer, x):
    axes = -1 if isinstance(layer, cynn.LayerNorm) else tuple(range(x.ndim - 1))
    uses_batch_statistics = layer.train_mode or axes == -1
    mean = x.mean(axes, keepdims=True) if uses_batch_statistics else layer.running_mean
    variance = (
        x.var(axes, keepdims=True) if uses_batch_statistics else layer.running_var.astype(float)
    )
    std = np.sqrt(variance + layer.eps)
    z = (x - mean) / std

    def backward(g):
        h = g * layer.gamma
        if uses_batch_statistics:
            h = h - h.mean(axes, keepdims=True) - z * (h * z).mean(axes, keepdims=True)
        return h / std, {"gamma": sum_rows(g * z), "beta": sum_rows(g)}

    return z * layer.gamma + layer.beta, backward


def softmax(layer, x):
    shifted = x - x.max(-1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    p = np.exp(logs)
    if isinstance(layer, cynn.LogSoftmax):
        return logs, lambda g: (g - p * g.sum(-1, keepdims=True), {})
    return p, lambda g: (p * (g - (g * p).sum(-1, keepdims=True)), {})


def prefix_keys(prefix, parameter_grads):
    return {f"{prefix}.{name}": total for name, total in parameter_grads.items()}


def sequential(layers, x, dropout_seeds):
    backward_functions = []
    for layer in layers:
        x, layer_backward = run(layer, x, dropout_seeds)
        backward_functions.append(layer_backward)

    def backward(g):
        parameter_grads = {}
        for index, layer_backward in reversed(list(enumerate(backward_functions))):
            g, layer_grads = layer_backward(g)
            parameter_grads |= prefix_keys(index, layer_grads)
        return g, parameter_grads

    return x, backward


def residual(layer, x, dropout_seeds):
    a, body = run(layer.body, x, dropout_seeds)
    b, shortcut = run(
        cynn.Identity() if layer.shortcut is None else layer.shortcut, x, dropout_seeds
    )

    def backward(g):
        (first, body_grads), (second, shortcut_grads) = body(g), shortcut(g)
        return first + second, prefix_keys("body", body_grads) | prefix_keys(
            "shortcut", shortcut_grads
        )

    return a + b, backward


def apply_elementwise(out, derivative):
    return out, lambda g: (g * derivative, {})


def dropout(layer, x, dropout_seeds):
    """The mask, tested separately, depends on the number of earlier calls with the same seed."""
    seed = layer._settings["seed"]
    if layer.p and layer.train_mode:
        dropout_seeds.append(seed)
    inputs = [cynn.Input(x.shape[1:]) for _ in range(max(1, dropout_seeds.count(seed)))]
    model = cynn.Model(inputs, [layer.astype(np.float64)(source) for source in inputs])
    mask = model.astype(np.float64).forward([np.ones(x.shape)] * len(inputs))[-1]
    return apply_elementwise(x * mask, mask)


def standardize(layer, x):
    mean, std = layer.mean.astype(float), layer.std.astype(float)
    return (
        apply_elementwise(x * std + mean, std)
        if layer.inverted
        else apply_elementwise((x - mean) / std, 1 / std)
    )


def global_mean(_, x):
    flat = x.reshape(len(x), -1, x.shape[-1])
    return flat.mean(1), lambda g: ((g[:, None] / flat.shape[1] + 0 * flat).reshape(x.shape), {})


def reshape(x, shape):
    return x.reshape(len(x), *shape), lambda g: (g.reshape(x.shape), {})


def move_axis(x, start, end):
    return np.moveaxis(x, start, end), lambda g: (np.moveaxis(g, end, start), {})


def lstm_step(input_term, hidden_term, hidden, cell):
    """Return both states, and a function from their gradients to those of the arguments."""
    i, f, g, o = np.split(input_term + hidden_term, 4, axis=1)
    i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
    activated = np.tanh(f * cell + i * g)

    def backward(dh, dc):
        dc = dc + dh * o * (1 - activated**2)
        grads = [dc * g * i * (1 - i), dc * cell * f * (1 - f), dc * i * (1 - g**2)]
        term_grad = np.hstack([*grads, dh * activated * o * (1 - o)])
        return term_grad, term_grad, 0, dc * f

    return o * activated, f * cell + i * g, backward


def gru_step(input_term, hidden_term, hidden, cell):
    a, b = np.split(input_term, 3, axis=1), np.split(hidden_term, 3, axis=1)
    r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
    n = np.tanh(a[2] + r * b[2])

    def backward(dh, dc):
        dn = dh * (1 - z) * (1 - n**2)
        grads = [dn * b[2] * r * (1 - r), dh * (hidden - n) * z * (1 - z)]
        return np.hstack([*grads, dn]), np.hstack([*grads, dn * r]), dh * z, dc

    return (1 - z) * n + z * hidden, cell, backward


def recurrent(layer, x):
    step = lstm_step if isinstance(layer, cynn.LSTM) else gru_step
    parameters = {name: value.astype(float) for name, value in layer.state().items()}
    out = np.zeros((*x.shape[:2], 1 + layer.bidirectional, layer.hidden_size))
    tape = {}
    for direction, suffix in enumerate(["", "_reverse"][: 1 + layer.bidirectional]):
        hidden = cell = np.zeros((len(x), layer.hidden_size))
        for t in range(x.shape[1])[:: 1 - 2 * direction]:
            operands = {f"ih{suffix}": x[:, t], f"hh{suffix}": hidden}
            terms = [
                value @ parameters[f"weight_{key}"].T + parameters[f"bias_{key}"]
                for key, value in operands.items()
            ]
            hidden, cell, step_backward = step(*terms, hidden, cell)
            out[:, t, direction] = hidden
            tape.setdefault(direction, []).append((t, operands, step_backward))
    selection = np.s_[:] if layer.return_sequences else np.s_[:, [-1, 0][: len(tape)], [*tape]]

    def backward(g):
        out_grad, grad = np.zeros_like(out), np.zeros_like(x)
        out_grad[selection] = g.reshape(out[selection].shape)
        grads = {name: np.zeros_like(value) for name, value in parameters.items()}
        for direction, steps in tape.items():
            dh = dc = 0
            for t, operands, step_backward in reversed(steps):
                *term_grads, dh, dc = step_backward(dh + out_grad[:, t, direction], dc)
                operand_grads = []
                for (key, value), term_grad in zip(operands.items(), term_grads, strict=True):
                    grads[f"weight_{key}"] += term_grad.T @ value
                    grads[f"bias_{key}"] += term_grad.sum(0)
                    operand_grads.append(term_grad @ parameters[f"weight_{key}"])
                grad[:, t] += operand_grads[0]
                dh = dh + operand_grads[1]
        return grad, grads

    return out[selection].reshape(*out[selection].shape[:-2], -1), backward


LAYERS = {
    "Linear": linear, "Conv": convolution, "MaxPool": pool, "AvgPool": pool,
    "BatchNorm": normalize, "LayerNorm": normalize, "Softmax": softmax, "LogSoftmax": softmax,
    "Sequential": sequential, "Residual": residual, "Dropout": dropout,
    "Standardize": standardize, "GlobalAvgPool": global_mean,
    "ConvTranspose": transposed_convolution, "Upsample": upsample, "PixelShuffle": pixel_shuffle,
    "PReLU": prelu, "GroupNorm": group_norm, "LSTM": recurrent, "GRU": recurrent,
    "Flatten": lambda _, x: reshape(x, [-1]),
    "Reshape": lambda layer, x: reshape(x, layer.shape),
    "ChannelsLast": lambda _, x: move_axis(x, 1, -1),
    "ChannelsFirst": lambda _, x: move_axis(x, -1, 1),
}  # fmt: skip


def run(layer, x, dropout_seeds=None):
    """`dropout_seeds` lists the seeds of the network's earlier dropout calls."""
    class_name = type(layer).__name__.removesuffix("1d").removesuffix("2d")
    x = np.asarray(x, float)
    if class_name in ACTIVATIONS:
        return apply_elementwise(*ACTIVATIONS[class_name](x, **layer.config()))
    if class_name in ("Sequential", "Residual", "Dropout"):
        return LAYERS[class_name](layer, x, [] if dropout_seeds is None else dropout_seeds)
    return LAYERS[class_name](layer, x)


def assert_close(actual, expected, tolerance, scale=None):
    """Compare with `atol = tolerance * scale`; `scale` defaults to `max(abs(expected))`."""
    assert np.shape(actual) == np.shape(expected)
    scale = np.max(np.abs(expected), initial=0) if scale is None else scale
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_matches_reference(layer, x, dtype):
    layer, x = layer.astype(dtype), x.astype(np.float32)
    expected, backward = run(layer, x)
    next_grad = np.random.default_rng(1).normal(size=expected.shape).astype(np.float32)
    grad, parameter_grads = backward(next_grad.astype(float))
    tolerance = TOLERANCES[dtype]
    assert_close(layer.forward(x), expected, tolerance)
    scale = max(abs(array).max() for array in [grad, next_grad, *parameter_grads.values()])
    assert_close(layer.backward(x, next_grad), grad, tolerance, max(1, abs(grad).max()))
    assert layer.gradients().keys() == parameter_grads.keys()
    for name, mean in layer.gradients().items():
        assert_close(mean * len(x), parameter_grads[name], tolerance, scale)
    layer.set_train_mode(False)
    expected = run(layer, x)[0]
    assert_close(layer.predict(x), expected, tolerance)
    frozen = layer.freeze(x.shape[1:])
    assert_close(frozen.predict(x), expected, tolerance)
    assert_close(frozen.predict(x[0]), expected[0], tolerance, abs(expected).max())


def assert_same_state(first, second):
    assert first.state().keys() == second.state().keys()
    for name, value in first.state().items():
        np.testing.assert_array_equal(value, second.state()[name], name)
