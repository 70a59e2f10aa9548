"""The networks that are timed: eight fixed ones, and any number drawn from a seed."""

from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import harness  # noqa: F401 (it puts the reference models on sys.path)
import numpy as np
from reference import get_output_shape

import cynn
from cynn import BatchNorm, Conv2d, Flatten, Linear, MaxPool2d, ReLU, Sigmoid, Tanh

LEARNING_RATE = 1e-4  # small, and cycled over several batches: nothing is memorised
BATCH_COUNT = 8


@dataclass(eq=False)
class Case:
    """It pickles as `constructor`, so each process builds the network with its own cynn."""

    constructor: tuple  # a function and its arguments
    name: str
    shape: tuple
    batch: int
    network: cynn.Layer
    loss: cynn.Loss = field(default_factory=cynn.CrossEntropy)
    optimizer: cynn.Optimizer = field(default_factory=lambda: cynn.Adam(LEARNING_RATE))
    is_graph = False

    def __post_init__(self):
        # He normal from NumPy, so that any two versions of cynn start from the same weights.
        rng = np.random.default_rng(0)
        for value in self.network.parameters().values():
            if value.ndim > 1:
                value[...] = rng.normal(0, (2 / value[0].size) ** 0.5, value.shape)

    def __reduce__(self):
        return self.constructor

    @property
    def flops(self):
        return self.network.summary(self.shape).flops

    def generate_data(self, rows, batches=BATCH_COUNT):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((batches, rows, *self.shape), np.float32)
        outputs = get_output_shape(self.network, self.shape)[0]
        if isinstance(self.loss, cynn.CrossEntropy):
            return x, rng.integers(outputs, size=(batches, rows))
        return x, rng.random((batches, rows, outputs), np.float32)

    def create_torch_module(self):
        import torch
        from torch_reference import ReferenceModel

        module = ReferenceModel(self.network, self.shape).module
        return module.to(memory_format=torch.channels_last)

    def prepare_export(self, x):
        """Return the PyTorch module and `x`, both channels-first."""
        from torch_reference import ReferenceModel

        module = ReferenceModel(self.network, self.shape, channels_first=True).module
        return module, np.ascontiguousarray(np.moveaxis(x, -1, 1))

    def create_jax_model(self, formulation):
        import jax_reference

        return jax_reference.convert_network(self.network)


def build_dense_layers(sizes, activation, batch_norm=False):
    layers = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [Linear(inputs, outputs), *[BatchNorm(outputs)] * batch_norm, activation()]
    return [*layers, Linear(*sizes[-2:])]


def build_conv_block(inputs, outputs):
    return [Conv2d(inputs, outputs, 3, padding=1), BatchNorm(outputs), ReLU()]


def build_lenet():
    layers = [Conv2d(1, 6, 5, padding=2), Sigmoid(), MaxPool2d(), Conv2d(6, 16, 5), Sigmoid()]
    return [*layers, MaxPool2d(), Flatten(), *build_dense_layers([400, 120, 84, 10], Sigmoid)]


def build_convbn():
    layers = [*build_conv_block(1, 32), MaxPool2d(), *build_conv_block(32, 64), MaxPool2d()]
    return [*layers, Flatten(), *build_dense_layers([3136, 128, 10], ReLU)]


def build_vgg():
    layers = [*build_conv_block(3, 32), *build_conv_block(32, 32), MaxPool2d()]
    layers += [*build_conv_block(32, 64), *build_conv_block(64, 64), MaxPool2d()]
    return [*layers, *build_conv_block(64, 128), MaxPool2d(), Flatten(), Linear(2048, 10)]


# The sample shape, the training batch size and the layers' builder.
STANDARD_CASES = {
    "tiny": ((2,), 32, partial(build_dense_layers, [2, 10, 10, 2], ReLU)),
    "surrogate": ((8,), 64, partial(build_dense_layers, [8, 64, 64, 4], Tanh)),
    "tabular": ((32,), 64, partial(build_dense_layers, [32, 128, 128, 10], ReLU, batch_norm=True)),
    "mlp": ((784,), 128, partial(build_dense_layers, [784, 256, 128, 10], ReLU)),
    "wide": ((1024,), 256, partial(build_dense_layers, [1024, 1024, 1024, 10], ReLU)),
    "lenet": ((28, 28, 1), 64, build_lenet),
    "convbn": ((28, 28, 1), 64, build_convbn),
    "vgg": ((32, 32, 3), 64, build_vgg),
}


def create_standard_case(name):
    shape, batch, build_layers = STANDARD_CASES[name]
    constructor = create_standard_case, (name,)
    return Case(constructor, name, shape, batch, cynn.Sequential(*build_layers()))


ACTIVATIONS = [ReLU, ReLU, Tanh, Sigmoid, cynn.LeakyReLU, cynn.ELU, cynn.GELU, cynn.Softplus]
ACTIVATIONS += [cynn.Swish, cynn.HardSwish, cynn.Mish]
LOSSES = [cynn.CrossEntropy, cynn.CrossEntropy, cynn.BinaryCrossEntropy, cynn.MeanSquaredError]
LOSSES += [cynn.MeanAbsoluteError, cynn.Huber]
MAX_FLOPS = 3e9  # in one forward pass of a drawn network's batch


def draw_log_uniform(rng, low, high):
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_case(seed):
    rng = np.random.default_rng(seed)
    draw = partial(draw_log_uniform, rng)

    def choose(choices):
        return choices[rng.integers(len(choices))]

    axes, activation, batch = (choose([0, 0, 1, 2, 2]), choose(ACTIVATIONS), draw(1, 4096))
    norm = choose([None, None, BatchNorm, BatchNorm, cynn.LayerNorm])
    norm = None if norm is BatchNorm and batch < 4 else norm
    shape = [(draw(2, 1000),), (draw(32, 1000), draw(1, 12))][min(axes, 1)]
    if axes == 2:
        shape = (draw(8, 64),) * 2 + (choose([1, 2, 3]),)
    layers, name_parts = [], []

    def get_current_shape():
        return get_output_shape(cynn.Sequential(*layers), shape)

    def append_block(layer, label):
        layers.append(layer)
        name_parts.append(label)
        layers.extend([norm(get_current_shape()[-1]), activation()] if norm else [activation()])

    conv = getattr(cynn, f"Conv{axes}d", None)
    for depth in range(rng.integers(1, 5) if axes else 0):
        channels, kernel = get_current_shape()[-1], choose([1, 3, 3, 3, 5, 7])
        kind = choose(["plain", "plain", "strided", "depthwise", "residual"][: 5 if depth else 3])
        if kind == "residual":
            body = conv(channels, channels, kernel, padding=kernel // 2)
            append_block(cynn.Residual(body), f"res{kernel}")
        elif kind == "depthwise":
            append_block(
                conv(channels, channels, kernel, padding=kernel // 2, groups=channels),
                f"dw{kernel}",
            )
        else:
            outputs, stride = draw(4, 96), 1 + (kind == "strided")
            layer = conv(channels, outputs, kernel, padding=kernel // 2, stride=stride)
            append_block(layer, f"c{outputs}k{kernel}" + "s" * (stride - 1))
        if get_current_shape()[0] >= 4 and rng.random() < 0.5:
            layers.append(getattr(cynn, f"{choose(['Max', 'Max', 'Avg'])}Pool{axes}d")(2))
            name_parts.append("p")
    if axes:
        layers.append(Flatten() if np.prod(get_current_shape()) < 8000 else cynn.GlobalAvgPool())
    for _ in range(rng.integers(0, 2) if axes else rng.integers(1, 5)):
        outputs = draw(5, 700)
        append_block(Linear(get_current_shape()[0], outputs), str(outputs))
    network = cynn.Sequential(*layers, Linear(get_current_shape()[0], draw(2, 30)))
    batch = min(
        batch, max(4, int(MAX_FLOPS / network.summary(shape).flops)), 2**22 // np.prod(shape)
    )
    optimizer = choose(
        [
            cynn.Adam(LEARNING_RATE),
            cynn.AdamW(LEARNING_RATE),
            cynn.SGD(LEARNING_RATE),
            cynn.SGD(LEARNING_RATE, momentum=0.9),
        ]
    )
    name_parts += [activation.__name__, *([norm.__name__] if norm else [])]
    name = f"{seed}: {batch}x{'x'.join(map(str, shape))} {' '.join(name_parts)}"
    return Case((draw_case, (seed,)), name, shape, int(batch), network, choose(LOSSES)(), optimizer)
