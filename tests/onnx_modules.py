"""PyTorch modules whose exports cover the importer: name -> (module, sample shape)."""

import torch
from torch import nn
from torch.nn import functional

MEAN = torch.tensor([0.5, 0.2]).view(1, 2, 1, 1)


class Apply(nn.Module):
    """``function(x, *layers)``."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def create_block(inputs, outputs):
    body = nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1), nn.BatchNorm2d(outputs), nn.SiLU()
    )
    shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, 2)
    return Apply(lambda x, shortcut, body: torch.relu(shortcut(x) + body(x)), shortcut, body)


def run_unet(x, first, second, up, last):
    skip = first(x)
    hidden = up(second(functional.max_pool2d(skip, 2)))
    return last(torch.cat([skip, hidden], 1))


def run_resized_unet(x, first, second):
    hidden = functional.interpolate(first(x), size=x.shape[2:], mode="bilinear")
    return second(functional.pad(torch.cat([x, hidden], 1), (1, 1, 1, 1), "reflect"))


def run_squeeze_excitation(x, convolution, gate):
    x = convolution(x)
    a, b = (x * functional.hardsigmoid(gate(x.mean((2, 3), keepdim=True)))).chunk(2, 1)
    return functional.relu6(a * b).amax((2, 3))


def run_final_states(x, gru, head):
    state = gru(x)[1]
    return head(torch.cat([state[-2], state[-1]], 1))


def run_time_major(x, first, lstm, head):
    return head(lstm(first(x.transpose(0, 1)).tanh())[0]).softmax(-1).transpose(0, 1)


def run_tensor_operators(x, layer):
    y = functional.normalize(layer(x), dim=-1)
    y = torch.stack([y[:, 0], y[:, -1].abs().sqrt(), 1 - y.sum(1)], 1).flip(2)
    return torch.maximum(y[..., ::2], y[..., 1::2].exp().clamp(max=1.2)).flatten(1)


CHAINS = {
    "residual": lambda: (nn.Sequential(
        Apply(lambda x: (x - MEAN) / (MEAN + 1)), create_block(2, 4), create_block(4, 4),
        nn.BatchNorm2d(4), nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 1, 1),
        nn.AdaptiveAvgPool2d(1), Apply(lambda x: x.view(x.size(0), -1)), nn.Linear(4, 3),
        nn.LogSoftmax(1),
    ), (2, 9, 9)),
    "flattened": lambda: (nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2), nn.Hardswish(), nn.Flatten(), nn.Dropout(),
        nn.Linear(36, 5, bias=False), nn.BatchNorm1d(5), nn.Softmax(1),
    ), (2, 5, 5)),
    "signal": lambda: (nn.Sequential(
        nn.Conv1d(2, 4, 3, dilation=2), nn.LeakyReLU(), nn.MaxPool1d(2), nn.AvgPool1d(2),
        nn.Linear(4, 6), nn.ELU(), nn.AdaptiveAvgPool1d(1),
    ), (2, 20)),
    "activations": lambda: (nn.Sequential(
        nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6), nn.GELU("tanh"), nn.Softplus(), nn.Mish(),
        nn.Tanh(), nn.Sigmoid(), Apply(lambda x: x.mean(1)),
    ), (3, 4)),
    "decoder": lambda: (nn.Sequential(
        nn.Conv2d(2, 8, 3), nn.GroupNorm(2, 8), nn.PReLU(8), nn.PixelShuffle(2),
        nn.InstanceNorm2d(2, affine=True), nn.Upsample(scale_factor=2), nn.ZeroPad2d((1, 0, 2, 1)),
        nn.Conv2d(2, 3, 3),
    ), (2, 5, 6)),
}  # fmt: skip
GRAPHS = {
    "unet": lambda: (Apply(
        run_unet, nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 6, 3, padding=1),
        nn.ConvTranspose2d(6, 4, 2, 2), nn.Conv2d(8, 2, 1),
    ), (2, 8, 12)),
    "resized unet": lambda: (
        Apply(run_resized_unet, nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(6, 2, 3)), (2, 7, 10)
    ),
    "squeeze and excitation": lambda: (
        Apply(run_squeeze_excitation, nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 1)), (2, 6, 7)
    ),
    "stacked lstm": lambda: (Apply(
        lambda x, lstm, head: head(lstm(x)[0][:, -1]),
        nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), nn.Linear(8, 2),
    ), (6, 3)),
    "final states": lambda: (Apply(
        run_final_states, nn.GRU(3, 4, 2, batch_first=True, bidirectional=True), nn.Linear(8, 2)
    ), (6, 3)),
    "time major": lambda: (
        Apply(run_time_major, nn.Linear(3, 5), nn.LSTM(5, 4), nn.Linear(4, 2)), (6, 3)
    ),
    "tensor operators": lambda: (Apply(run_tensor_operators, nn.Linear(3, 4)), (6, 3)),
}  # fmt: skip
