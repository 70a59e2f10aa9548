"""A cynn network as an equivalent PyTorch module, for the tests and the benchmarks."""

import math

import numpy as np
import torch
from reference import ACTIVATIONS, get_output_shape, resolve_padding
from torch import nn

import cynn

TORCH_NAMES = {"Swish": "SiLU", "HardSwish": "Hardswish"}
CHANNELS_FIRST_LAYERS = [
    "BatchNorm", "GlobalAvgPool", "GroupNorm", "PReLU", "PixelShuffle", "Upsample",
]  # fmt: skip


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class CroppedTransposedConvolution(nn.Module):
    """PyTorch's own `padding` is symmetric."""

    def __init__(self, kind, config, pads):
        super().__init__()
        self.convolution, self.pads = kind(**config | {"padding": 0}), pads
        self.weight, self.bias = self.convolution.weight, self.convolution.bias

    def forward(self, x):
        return nn.functional.pad(self.convolution(x), [-amount for amount in self.pads])


class Recurrent(nn.Module):
    """Has cynn's parameter names, and returns one tensor."""

    def __init__(self, layer):
        super().__init__()
        self.return_sequences = layer.return_sequences
        self.rnn = getattr(nn, type(layer).__name__)(
            layer.input_size, layer.hidden_size, batch_first=True, bidirectional=layer.bidirectional
        )
        for name, parameter in self.rnn.named_parameters():
            setattr(self, name.replace("_l0", ""), parameter)

    def forward(self, x):
        sequences, final = self.rnn(x)
        hidden = final[0] if isinstance(final, tuple) else final
        return sequences if self.return_sequences else torch.cat(list(hidden), dim=1)


class ReferenceModel:
    """`module` takes cynn's arrays or, if `channels_first`, PyTorch's; it returns cynn's.

    `tensors` maps the names of `network.state()` to the module's tensors.
    """

    def __init__(self, network, shape, channels_first=False):
        self.tensors, self.dtype = {}, getattr(torch, network.dtype.name)
        self.channels_first = self.permutes_weights = channels_first
        self.flattened = None
        self.module = nn.Sequential(
            *self.convert(network, shape, ""), *self.convert_layout(False, (1, 1))
        )

    def convert_layout(self, channels_first, shape):
        if len(shape) < 2 or channels_first == self.channels_first:
            return []
        self.channels_first = channels_first
        return [
            Apply(
                lambda x: x.movedim(x.ndim - 1, 1) if channels_first else x.movedim(1, x.ndim - 1)
            )
        ]

    def convert(self, layer, shape, prefix):
        if len(shape) < 2:
            self.channels_first = False
        if isinstance(layer, cynn.Sequential):
            modules = []
            for index, child in enumerate(layer):
                modules += self.convert(child, shape, f"{prefix}{index}.")
                shape = get_output_shape(child, shape)
            return modules
        if isinstance(layer, cynn.Residual):
            start, branches = self.channels_first, []
            for name in ("body", "shortcut"):
                child = cynn.Identity() if getattr(layer, name) is None else getattr(layer, name)
                modules = self.convert(child, shape, f"{prefix}{name}.")
                branches.append(nn.Sequential(*modules, *self.convert_layout(start, shape)))
            return [Residual(*branches)]
        class_name = type(layer).__name__
        if class_name in ACTIVATIONS:
            return [getattr(nn, TORCH_NAMES.get(class_name, class_name))(**layer.config())]
        if class_name == "Flatten" and self.channels_first and self.permutes_weights:
            # Permute the columns of the next Linear instead of the activations.
            self.channels_first, self.flattened = False, shape
            return [nn.Flatten()]
        spatial = class_name.endswith(("1d", "2d", *CHANNELS_FIRST_LAYERS))
        convert_layer = self.convert_spatial if spatial else self.convert_nonspatial
        modules = self.convert_layout(spatial, shape) + convert_layer(layer, shape)
        self.channels_first = self.channels_first and class_name != "GlobalAvgPool"
        for name, value in layer.state().items() if class_name != "Standardize" else ():
            if name == "weight" and self.flattened:
                value = np.moveaxis(value.reshape(-1, *self.flattened), -1, 1).reshape(value.shape)
                self.flattened = None
            tensor = getattr(
                modules[-1].to(self.dtype), {"gamma": "weight", "beta": "bias"}.get(name, name)
            )
            tensor.data.copy_(torch.from_numpy(value.copy()))
            self.tensors[prefix + name] = tensor
        return modules

    def convert_spatial(self, layer, shape):
        class_name, config = type(layer).__name__, layer.config()
        if class_name == "BatchNorm":
            norm = nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d
            return [norm(layer.features, layer.eps, 1 - layer.momentum)]
        if class_name == "GlobalAvgPool":
            return [Apply(lambda x: x.mean(tuple(range(2, x.ndim))))]
        if class_name in ("GroupNorm", "PReLU", "PixelShuffle"):
            return [getattr(nn, class_name)(**config)]
        if class_name == "Upsample":
            if layer.mode == "nearest":
                return [nn.Upsample(scale_factor=layer.scale_factor)]
            return [nn.Upsample(**config | {"mode": "bilinear" if len(shape) == 3 else "linear"})]
        paddings = resolve_padding(config, shape[:-1])
        if all(
            before == after and ("Conv" in class_name or 2 * before <= kernel_size)
            for (before, after), kernel_size in zip(paddings, config["kernel_size"], strict=True)
        ):
            return [getattr(nn, class_name)(**config | {"padding": [pair[0] for pair in paddings]})]
        pads = [amount for pair in reversed(paddings) for amount in pair]
        if "Transpose" in class_name:
            return [CroppedTransposedConvolution(getattr(nn, class_name), config, pads)]
        pad = Apply(
            lambda x: nn.functional.pad(x, pads, value=-math.inf if "Max" in class_name else 0)
        )
        window = getattr(nn, class_name)(**config | {"padding": 0})
        if config.get("count_include_pad", True):
            return [pad, window]
        return [Apply(lambda x: window(pad(x)) / window(pad(torch.ones_like(x))))]

    def convert_nonspatial(self, layer, shape):
        class_name, out_shape = type(layer).__name__, get_output_shape(layer, shape)
        if class_name == "Standardize":
            mean, std = (torch.tensor(value) for value in layer.state().values())
            return [Apply(lambda x: x * std + mean if layer.inverted else (x - mean) / std)]
        builders = {
            "Linear": lambda: nn.Linear(**layer.config()),
            "LayerNorm": lambda: nn.LayerNorm(layer.features, layer.eps),
            "LSTM": lambda: Recurrent(layer),
            "GRU": lambda: Recurrent(layer),
            "Softmax": lambda: nn.Softmax(-1),
            "LogSoftmax": lambda: nn.LogSoftmax(-1),
            "Dropout": lambda: nn.Dropout(layer.p),
            "Flatten": nn.Flatten,
            "Reshape": lambda: Apply(lambda x: x.reshape(-1, *out_shape)),
            "ChannelsLast": lambda: Apply(lambda x: x.movedim(1, -1).contiguous()),
            "ChannelsFirst": lambda: Apply(lambda x: x.movedim(-1, 1).contiguous()),
        }
        return [builders[class_name]()]


def convert_loss(loss):
    classes = {
        "CrossEntropy": nn.CrossEntropyLoss, "BinaryCrossEntropy": nn.BCEWithLogitsLoss,
        "MeanSquaredError": nn.MSELoss, "MeanAbsoluteError": nn.L1Loss, "Huber": nn.HuberLoss,
        "Poisson": nn.PoissonNLLLoss,
    }  # fmt: skip
    return classes[loss.name](**{k: v for k, v in loss.config().items() if v is not None})


def convert_optimizer(optimizer, module, **options):
    return getattr(torch.optim, optimizer.name)(
        module.parameters(), **optimizer.config(), **options
    )
