"""The networks of graph_networks.py in PyTorch. They take and return cynn's layouts."""

from functools import partial
from itertools import pairwise

import torch
from graph_networks import VISCOSITY
from torch import nn
from torch.nn.functional import linear


class Recurrent(nn.Module):
    def __init__(self, module_class, shape, hidden_size, class_count):
        super().__init__()
        self.recurrent = module_class(shape[-1], hidden_size, batch_first=True)
        self.head = nn.Linear(hidden_size, class_count)

    def forward(self, x):
        state = self.recurrent(x)[1]
        return self.head((state[0] if isinstance(state, tuple) else state)[0])


class Transformer(nn.Module):
    def __init__(self, shape, token_count, width, depth, head_count, hidden_size, class_count):
        super().__init__()
        self.token_embedding = nn.Embedding(token_count, width)
        self.position_embedding = nn.Embedding(shape[0], width)
        block = partial(nn.TransformerEncoderLayer, dropout=0, batch_first=True)
        self.blocks = nn.Sequential(*[block(width, head_count, hidden_size) for _ in range(depth)])
        self.head = nn.Linear(width, class_count)

    def forward(self, tokens):
        x = self.token_embedding(tokens) + self.position_embedding.weight
        return self.head(self.blocks(x).mean(1))


class UNet(nn.Module):
    def __init__(self, shape, width):
        super().__init__()
        channels = [shape[-1], width, width, 2 * width, 2 * width]
        self.down = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(channels))
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.merge = nn.Conv2d(2 * width, width, 3, padding=1)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, image):
        skip = self.down[1](self.down[0](image.permute(0, 3, 1, 2)).relu_()).relu_()
        x = self.down[3](self.down[2](nn.functional.max_pool2d(skip, 2)).relu_()).relu_()
        x = self.merge(torch.cat([skip, self.up(x)], 1)).relu_()
        return self.head(x).permute(0, 2, 3, 1)


class ScalarMLP(nn.Module):
    """Subclasses write the derivatives out.

    That takes fewer operations than `autograd.grad`, and unlike it compiles and exports to ONNX.
    """

    def __init__(self, shape, width, depth):
        super().__init__()
        self.hidden = nn.ModuleList(
            nn.Linear(*pair) for pair in pairwise([*shape, *[width] * depth])
        )
        self.head = nn.Linear(width, 1)


class Forces(ScalarMLP):
    def forward(self, x):
        activations = []
        for layer in self.hidden:
            activations.append(x := layer(x).tanh())
        gradient = self.head.weight
        for layer, h in reversed(list(zip(self.hidden, activations, strict=True))):
            gradient = (gradient * (1 - h * h)) @ layer.weight
        return torch.cat([self.head(x), gradient], 1)


class Burgers(ScalarMLP):
    def forward(self, points):
        first = self.hidden[0]
        u, u_x, u_t, u_xx = first(points), first.weight[:, 0], first.weight[:, 1], 0
        for layer in [*self.hidden[1:], self.head]:
            h = u.tanh()
            derivative = 1 - h * h
            h_x, h_t = derivative * u_x, derivative * u_t
            h_xx = derivative * u_xx - 2 * h * h_x * u_x
            u, (u_x, u_t, u_xx) = layer(h), (linear(d, layer.weight) for d in (h_x, h_t, h_xx))
        return u_t + u * u_x - VISCOSITY * u_xx


MODULES = {
    "lstm": partial(Recurrent, nn.LSTM), "gru": partial(Recurrent, nn.GRU),
    "transformer": Transformer, "unet": UNet, "forces": Forces, "burgers": Burgers,
}  # fmt: skip


def initialize_weights(case):
    """Return arrays in the order of the layers' first calls, for each kind of parameter."""
    torch.manual_seed(0)
    module = MODULES[case.kind](case.shape, **case.sizes)
    for name, value in module.state_dict().items():
        # PyTorch's defaults leave little input dependence in the output, and its norms are all
        # equal, so wrong wiring could pass the comparison between backends.
        if value.ndim == 1:
            value += 0.1 * torch.randn_like(value)
        elif "embedding" not in name:
            nn.init.xavier_normal_(value)
    return {name: value.numpy() for name, value in module.state_dict().items()}


def create_module(case):
    module = MODULES[case.kind](case.shape, **case.sizes)
    module.load_state_dict({name: torch.tensor(value) for name, value in case.weights.items()})
    return module.to(memory_format=torch.channels_last)
