"""Networks with sequences, branches and derivatives: six fixed ones, and any number from a seed.

graph_torch.py and graph_jax.py build the same networks, from the same sizes and weights.
"""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from networks import BATCH_COUNT, LEARNING_RATE, MAX_FLOPS, draw_log_uniform

import cynn

VISCOSITY = 0.01


def build_lstm(shape, hidden_size, class_count):
    recurrent = cynn.LSTM(shape[-1], hidden_size, return_sequences=False)
    return cynn.Sequential(recurrent, cynn.Linear(hidden_size, class_count))


def build_gru(shape, hidden_size, class_count):
    recurrent = cynn.GRU(shape[-1], hidden_size, return_sequences=False)
    return cynn.Sequential(recurrent, cynn.Linear(hidden_size, class_count))


def build_transformer(shape, token_count, width, depth, head_count, hidden_size, class_count):
    return cynn.Sequential(
        cynn.Embedding(token_count, width),
        cynn.PositionalEmbedding(shape[0], width),
        *[
            cynn.TransformerEncoderLayer(width, head_count, hidden_size, dropout=0)
            for _ in range(depth)
        ],
        cynn.GlobalAvgPool(),
        cynn.Linear(width, class_count),
    )


def build_unet(shape, width):
    def convolve(x, in_channels, out_channels):
        return cynn.ReLU()(cynn.Conv2d(in_channels, out_channels, 3, padding=1)(x))

    image = cynn.Input(shape)
    skip = convolve(convolve(image, shape[-1], width), width, width)
    x = convolve(convolve(cynn.MaxPool2d()(skip), width, 2 * width), 2 * width, 2 * width)
    x = cynn.ConvTranspose2d(2 * width, width, 2, stride=2)(x)
    x = convolve(cynn.concatenate([skip, x]), 2 * width, width)
    return cynn.Model(image, cynn.Conv2d(width, 1, 1)(x))


def apply_scalar_mlp(x, feature_count, width, depth):
    for in_features, out_features in pairwise([feature_count, *[width] * depth]):
        x = cynn.Tanh()(cynn.Linear(in_features, out_features)(x))
    return cynn.Linear(width, 1)(x)


def build_forces(shape, width, depth):
    """Each output row is the energy, then its gradient."""
    positions = cynn.Input(shape)
    energy = apply_scalar_mlp(positions, shape[0], width, depth)
    return cynn.Model(positions, cynn.concatenate([energy, cynn.gradient(energy, positions)]))


def build_burgers(shape, width, depth):
    """The residual of Burgers' equation, at rows of (x, t)."""
    points = cynn.Input(shape)
    u = apply_scalar_mlp(points, 2, width, depth)
    gradient = cynn.gradient(u, points)
    u_x, u_t = gradient[:, :1], gradient[:, 1:]
    u_xx = cynn.gradient(u_x, points)[:, :1]
    return cynn.Model(points, u_t + u * u_x - VISCOSITY * u_xx)


BUILDERS = {
    "lstm": build_lstm, "gru": build_gru, "transformer": build_transformer,
    "unet": build_unet, "forces": build_forces, "burgers": build_burgers,
}  # fmt: skip


def load_weights(network, weights):
    """Give each parameter the first unused array of `weights` with its shape and last word."""

    def get_signature(name, array):
        last_word = re.split(r"[._]", name.removesuffix("_l0"))[-1]
        if re.search(r"norm\d\.(weight|bias)$", name):
            last_word = {"weight": "gamma", "bias": "beta"}[last_word]
        return last_word, array.shape

    arrays = list(weights.values())
    signatures = [get_signature(*item) for item in weights.items()]
    for name, value in network.parameters().items():
        index = signatures.index(get_signature(name, value))
        value[...] = arrays.pop(index)
        del signatures[index]
    if signatures:
        raise ValueError(f"the network has no parameters for {signatures}")


@dataclass(eq=False)
class GraphCase:
    """`sizes` are the builders' arguments, and `weights` is the PyTorch module's state."""

    name: str
    kind: str
    shape: tuple
    batch: int
    sizes: dict
    is_graph = True

    def __post_init__(self):
        import graph_torch

        self.weights = graph_torch.initialize_weights(self)
        self.loss = cynn.CrossEntropy() if "class_count" in self.sizes else cynn.MeanSquaredError()
        self.optimizer = cynn.Adam(LEARNING_RATE)

    @cached_property
    def network(self):
        network = BUILDERS[self.kind](self.shape, **self.sizes)
        load_weights(network, self.weights)
        return network

    @property
    def flops(self):
        """An estimate for one sample, used only to bound the length of a run."""
        weight_count = sum(w.size for name, w in self.weights.items() if "embedding" not in name)
        positions = self.shape if self.kind == "transformer" else self.shape[:-1]
        return (
            2 * weight_count * math.prod(positions) * {"forces": 2, "burgers": 4}.get(self.kind, 1)
        )

    def generate_data(self, rows, batches=BATCH_COUNT):
        rng, shape = np.random.default_rng(0), (batches, rows, *self.shape)
        if self.kind == "transformer":
            x = rng.integers(self.sizes["token_count"], size=shape)
        else:
            x = rng.standard_normal(shape, np.float32)
        if "class_count" in self.sizes:
            return x, rng.integers(self.sizes["class_count"], size=(batches, rows))
        output_count = 1 + shape[-1] if self.kind == "forces" else 1
        return x, rng.random((*shape[:-1], output_count), np.float32)

    def create_torch_module(self):
        import graph_torch

        return graph_torch.create_module(self)

    def prepare_export(self, x):
        return self.create_torch_module(), x

    def create_jax_model(self, formulation):
        import graph_jax

        return graph_jax.create_model(self, formulation)


STANDARD_CASES = {
    "lstm": ((100, 8), 64, {"hidden_size": 64, "class_count": 4}),
    "gru": ((200, 1), 32, {"hidden_size": 32, "class_count": 4}),
    "transformer": ((64,), 32, {
        "token_count": 1000, "width": 64, "depth": 2, "head_count": 4, "hidden_size": 128,
        "class_count": 4,
    }),
    "unet": ((64, 64, 1), 8, {"width": 16}),
    "forces": ((30,), 128, {"width": 64, "depth": 2}),
    "burgers": ((2,), 1024, {"width": 32, "depth": 4}),
}  # fmt: skip


def create_standard_case(name):
    return GraphCase(name, name, *STANDARD_CASES[name])


def draw_case(kind, seed):
    rng = np.random.default_rng(seed)

    def draw(low, high):
        return draw_log_uniform(rng, low, high)

    if kind in ("lstm", "gru"):
        shape, batch = (draw(10, 400), draw(1, 64)), draw(1, 256)
        sizes = {"hidden_size": draw(8, 256), "class_count": draw(2, 30)}
    elif kind == "transformer":
        shape, batch, head_count = (draw(8, 256),), draw(1, 128), draw(1, 8)
        width = head_count * draw(4, 32)
        sizes = {"token_count": draw(30, 5000), "width": width, "depth": draw(1, 4)}
        sizes |= {"head_count": head_count, "hidden_size": draw(width, 4 * width)}
        sizes |= {"class_count": draw(2, 30)}
    elif kind == "unet":
        shape, batch = (2 * draw(8, 64), 2 * draw(8, 64), draw(1, 4)), draw(1, 32)
        sizes = {"width": draw(4, 40)}
    else:
        shape, batch = (3 * draw(2, 60) if kind == "forces" else 2,), draw(8, 4096)
        sizes = {"width": draw(10, 200), "depth": draw(1, 6)}
    case = GraphCase("", kind, shape, batch, sizes)
    case.batch = min(batch, max(1, int(MAX_FLOPS / case.flops)))
    options = " ".join(f"{key}={value}" for key, value in sizes.items())
    case.name = f"{seed}: {'x'.join(map(str, (case.batch, *shape)))} {kind} {options}"
    return case
